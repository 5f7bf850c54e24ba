"""The inbox: a row for each deduplicated delivery, written in the handler's transaction."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from uuid import UUID

from django.db import IntegrityError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

from eventbus.core.work import Delivery
from eventbus.database.drivers import postgresql_value
from eventbus.database.waits import RESTORE_LOCK_TIMEOUT, SHORTEN_LOCK_TIMEOUT, mysql_timeouts
from eventbus.declare.envelope import delivery_uuid
from eventbus.declare.handlers import Handler
from eventbus.formats.context import event_id
from eventbus.models import InboxEntry

# Below SQLite's limit on a statement's parameters.
_ROWS_A_STATEMENT = 400
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def keys_of(handler: Handler, delivery: Delivery) -> tuple[UUID, ...]:
    """The keys of a delivery's rows: one for each name that its handler has had."""
    message = delivery.message
    source, subscriber = message.source if message else "", handler.subscriber.name
    event = event_id(delivery.record, message, delivery.index)
    scope = id_scope(handler, delivery)
    return tuple(delivery_uuid(subscriber, name, source, event, scope) for name in handler.names)


def id_scope(handler: Handler, delivery: Delivery) -> str | None:
    """The topic, where an event of the handler's other topics may have the same source and id.

    Producers number each topic's events from 1, or derive an id from the aggregate's. Without
    this, one such event would pass for a copy of the other.
    """
    message = delivery.message
    if not handler.spans or not message.id or (message.source and _UUID.fullmatch(message.id)):
        return None
    return delivery.record.topic


def enter(keys: Iterable[UUID], using: str, at: datetime | None = None) -> set[UUID]:
    """Writes the missing rows in the open transaction, and returns their keys.

    If another transaction is writing one of them, this soon raises the database's lock timeout.
    """
    # One order for everyone, so that overlapping batches cannot deadlock.
    ordered, connection = sorted(set(keys)), connections[using]
    features, at = connection.features, at or timezone.now()
    if not (
        features.supports_update_conflicts_with_target and features.can_return_rows_from_bulk_insert
    ):
        is_mysql = connection.vendor == "mysql"
        with mysql_timeouts(connection) if is_mysql else contextlib.nullcontext():
            return {key for key in ordered if _insert_one(key, using, at)}
    insert = _insert_on_postgresql if connection.vendor == "postgresql" else _insert_many
    fresh: set[UUID] = set()
    for first in range(0, len(ordered), _ROWS_A_STATEMENT):
        fresh.update(insert(ordered[first : first + _ROWS_A_STATEMENT], connection, at))
    return fresh


def withdraw(keys: Iterable[UUID], using: str, at: datetime) -> None:
    """Deletes the rows that were entered `at` that time, if a rollback has not undone them."""
    # A read first, which waits for no other transaction's rows.
    entries = InboxEntry.objects.using(using)
    if left := set(keys).intersection(entries.filter(handled_at=at).values_list("pk", flat=True)):
        entries.filter(pk__in=left).delete()


def clear(keys: Sequence[UUID], using: str) -> None:
    """Deletes the rows, so that their events are handled again."""
    for first in range(0, len(keys), _ROWS_A_STATEMENT):
        InboxEntry.objects.using(using).filter(
            pk__in=keys[first : first + _ROWS_A_STATEMENT]
        ).delete()


def prune(before: datetime, using: str, batch: int = 1000) -> Iterator[int]:
    """Deletes older rows, a short transaction at a time, yielding how many each took."""
    entries = InboxEntry.objects.using(using)
    old = entries.filter(handled_at__lt=before).values_list("pk", flat=True)
    while keys := list(old[:batch]):
        yield entries.filter(pk__in=keys).delete()[0]


def _insert_on_postgresql(
    keys: list[UUID], connection: BaseDatabaseWrapper, at: datetime
) -> list[UUID]:
    """One round trip, after which the handler has its own lock_timeout back."""
    # Several statements cannot take parameters, and neither of these is outside text.
    time = at.isoformat()
    rows = ", ".join(f"('{key.hex}', '{time}')" for key in keys)
    statements = (
        f"SELECT {SHORTEN_LOCK_TIMEOUT}; "
        f"WITH written AS (INSERT INTO {InboxEntry._meta.db_table} (id, handled_at) "
        f"VALUES {rows} ON CONFLICT DO NOTHING RETURNING id) "
        f"SELECT string_agg(id::text, ' '), {RESTORE_LOCK_TIMEOUT} FROM written"
    )
    written = (postgresql_value(connection, statements) or "").split()
    return keys if len(written) == len(keys) else [UUID(key) for key in written]


def _insert_many(keys: list[UUID], connection: BaseDatabaseWrapper, at: datetime) -> list[UUID]:
    # The ORM cannot say which rows an insert that ignores conflicts has written.
    now = connection.ops.adapt_datetimefield_value(at)
    rows = ", ".join(["(%s, %s)"] * len(keys))
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {InboxEntry._meta.db_table} (id, handled_at) VALUES {rows} "
            "ON CONFLICT DO NOTHING RETURNING id",
            [value for key in keys for value in (key.hex, now)],
        )
        if len(written := cursor.fetchall()) == len(keys):
            return keys
        return [UUID(str(key)) for (key,) in written]


def _insert_one(key: UUID, using: str, at: datetime) -> bool:
    try:
        with transaction.atomic(using):
            InboxEntry.objects.using(using).create(id=key, handled_at=at)
    except IntegrityError:
        return False
    return True
