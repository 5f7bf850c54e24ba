"""A channel is one connection's part of an outbox table: its rows, and its relay's lease."""

import hashlib
from typing import TypeVar

from django.db import connections
from django.db.models import CharField, Func, Model, QuerySet
from django.db.models.lookups import In

from eventbus.models import OutboxRow, RelayLease

M = TypeVar("M", bound=Model)


def rows_of(channel: str, database: str) -> QuerySet[OutboxRow]:
    return _named(OutboxRow.objects.using(database), [channel])


def lease_of(channel: str, database: str) -> QuerySet[RelayLease]:
    """At most one row."""
    return _named(RelayLease.objects.using(database), lease_keys(channel))


def lease_keys(channel: str) -> list[str]:
    """The second is for MySQL, where a channel that differs only in case may have the first."""
    digest = hashlib.blake2b(channel.encode(), digest_size=8).hexdigest()
    return [channel, f"{channel[:200]} {digest}"]


def case_sensitive(column: str, database: str) -> str:
    """SQL for a text column. MySQL's usual collations take "Shop" and "shop" for the same."""
    if connections[database].vendor == "mysql":
        return f"CONVERT({column} USING utf8mb4) COLLATE utf8mb4_bin"
    return column


def _named(table: QuerySet[M], names: list[str]) -> QuerySet[M]:
    template = case_sensitive("%(expressions)s", table.db)
    exact = Func("channel", template=template, output_field=CharField())
    # The plain comparison is the one that can use an index.
    return table.filter(In(exact, names), channel__in=names)
