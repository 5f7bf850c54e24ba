"""Where a connection's outbox is: in which databases, and in which rows of their tables.

Connections can share a table. A channel is one connection's part: its rows, and its relay's lease.
"""

import hashlib
from typing import TypeVar

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.db.models import CharField, Func, Model, QuerySet
from django.db.models.lookups import In

from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.models import OutboxRow, RelayLease
from eventbus.tracing.context import handling, step_database

_IS_REPLICA = {"postgresql": "SELECT pg_is_in_recovery()", "mysql": "SELECT @@read_only"}
M = TypeVar("M", bound=Model)


def channel_of(connection: Connection) -> str:
    return connection.prefixed(connection.alias)


def home_database(connection: Connection) -> str:
    """The `DATABASE` setting, unless that is "default". Then the routers choose."""
    if connection.database != DEFAULT_DB_ALIAS:
        return connection.database
    return router.db_for_write(OutboxRow)


def callers_database(connection: Connection, using: str | None) -> str:
    """The database whose transaction a `publish(using=...)` joins."""
    if using is None:
        if database := step_database.get():
            return database
        # A deduplicated handler's transaction is there, whatever the routers say.
        if handling.get() is not None and connections[connection.database].in_atomic_block:
            return connection.database
        return home_database(connection)
    if using not in settings.DATABASES:
        raise ConfigurationError(
            "E022", f'using="{using}" is not in DATABASES.', suggest(str(using), settings.DATABASES)
        )
    return using


def outbox_databases(connection: Connection) -> list[str]:
    """Every database that a relay drains. `publish` writes to no other."""
    others = connection.outbox_databases
    if others is None:
        others = tuple(alias for alias in settings.DATABASES if _may_have_outbox(alias))
    for alias in others:
        if alias not in settings.DATABASES:
            raise ConfigurationError(
                "E022",
                f'EVENTBUS["{connection.alias}"]["OUTBOX_DATABASES"] names "{alias}", which is not '
                "in DATABASES.",
                suggest(alias, settings.DATABASES),
            )
    return list(dict.fromkeys([home_database(connection), *others]))


def has_outbox(database: str) -> bool:
    """False for a database that was never migrated, and for a replica."""
    connection = connections[database]
    if query := _IS_REPLICA.get(connection.vendor):
        with connection.cursor() as cursor:
            cursor.execute(query)
            if cursor.fetchone()[0]:
                return False
    return OutboxRow._meta.db_table in connection.introspection.table_names()


def _may_have_outbox(alias: str) -> bool:
    options = connections.settings[alias]
    if options["ENGINE"] == "django.db.backends.dummy" or options["TEST"]["MIRROR"]:
        return False
    return router.allow_migrate_model(alias, OutboxRow)


def rows_of(channel: str, database: str) -> QuerySet[OutboxRow]:
    return _filter_by_channel(OutboxRow.objects.using(database), [channel])


def lease_of(channel: str, database: str) -> QuerySet[RelayLease]:
    return _filter_by_channel(RelayLease.objects.using(database), lease_keys(channel))


def lease_keys(channel: str) -> list[str]:
    """A lease's key, and a spare for MySQL, where "Shop" may have taken the key of "shop"."""
    digest = hashlib.blake2b(channel.encode(), digest_size=8).hexdigest()
    return [channel, f"{channel[:200]} {digest}"]


def case_sensitive(column: str, database: str) -> str:
    """SQL for a text column. MySQL's usual collations take "Shop" and "shop" for the same."""
    if connections[database].vendor == "mysql":
        return f"CONVERT({column} USING utf8mb4) COLLATE utf8mb4_bin"
    return column


def _filter_by_channel(table: QuerySet[M], names: list[str]) -> QuerySet[M]:
    template = case_sensitive("%(expressions)s", table.db)
    exact = Func("channel", template=template, output_field=CharField())
    # The plain comparison is the one that can use an index.
    return table.filter(In(exact, names), channel__in=names)
