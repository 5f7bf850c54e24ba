"""What an operator can see of the outbox, and do to it. Only the database is asked."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import connections
from django.db.models import Count, Max, Min, Q
from django.db.models.functions import Now

from eventbus import clock
from eventbus.conf import Connection
from eventbus.database.waits import own_connection, short_transaction
from eventbus.formats.keys import likely_id
from eventbus.models import OutboxRow
from eventbus.outbox import wakeups
from eventbus.outbox.channels import channel_of, has_outbox, lease_of, outbox_databases, rows_of

State = OutboxRow.State
_ROWS_A_QUERY = 250
_MOST_BYTES_FOUND = 32 * 2**20


class UnsentGroup(NamedTuple):
    """The rows of one topic that are in one state."""

    topic: str
    state: int
    size: int
    oldest_age: timedelta
    error: str
    """That of one of them."""


@dataclass(frozen=True, kw_only=True)
class OutboxStatus:
    database: str
    groups: Sequence[UnsentGroup]
    relay: str | None
    """The host and process id of the relay that is sending, or None if none is alive."""

    @property
    def depth(self) -> int:
        """Rows not yet sent, the failed and held ones included."""
        return sum(group.size for group in self.groups)

    @property
    def failed(self) -> int:
        return sum(group.size for group in self.groups if group.state == State.FAILED)

    @property
    def held(self) -> int:
        return sum(group.size for group in self.groups if group.state == State.HELD)

    @property
    def oldest_age(self) -> timedelta | None:
        return max((group.oldest_age for group in self.groups), default=None)


@dataclass(frozen=True, kw_only=True)
class StuckRow:
    database: str
    id: int
    topic: str
    aggregate_id: str | None
    """For a schedule or a cancellation, the schedule's id."""
    event_id: str
    event_type: str
    created_at: datetime
    attempts: int
    error: str
    retry_at: datetime | None
    held: int
    """How many of the aggregate's rows wait behind it."""


def outbox_statuses(connection: Connection) -> list[OutboxStatus]:
    """A status for each database that has an outbox."""
    statuses = []
    for database in _databases(connection):
        with _in_autocommit_mode(database):
            statuses.append(_status(connection, database))
    return statuses


def stuck_rows(connection: Connection, limit: int = 100) -> list[StuckRow]:
    """The oldest rows that the broker has not taken, without their payloads."""
    found = []
    for database in _databases(connection):
        with _in_autocommit_mode(database):
            found += stuck_rows_in(connection, database, limit)
    return sorted(found, key=lambda row: row.created_at)[:limit]


def find_rows(connection: Connection, which: Q, most: int) -> tuple[list[OutboxRow], bool]:
    """The oldest unsent rows, with their payloads, and whether those are all that match."""
    found: list[OutboxRow] = []
    room = _MOST_BYTES_FOUND
    for database in _databases(connection):
        rows = rows_of(channel_of(connection), database).filter(which, version=OutboxRow.VERSION)
        rows, last = rows.exclude(state=State.DISCARDED).order_by("id"), 0
        with _in_autocommit_mode(database):
            while page := list(rows.filter(id__gt=last)[:_ROWS_A_QUERY]):
                if len(found) >= most or room <= 0:
                    return found, False
                found += page
                room -= sum(len(row.value or b"") for row in page)
                last = page[-1].id
    return found, True


def retry_row(connection: Connection, database: str, id: int) -> bool:
    """Has the relay retry a stuck row now. False if it is not stuck any more."""
    return _update_failed_row(connection, database, id, retry_at=clock.for_database())


def discard_row(connection: Connection, database: str, id: int) -> bool:
    """Gives up on a stuck row for good, and lets those behind it go. False if it is not stuck.

    If it is with the producer at that moment, it may still arrive.
    """
    return _update_failed_row(connection, database, id, state=State.DISCARDED)


def stuck_slice(connection: Connection, database: str, start: int, stop: int) -> list[StuckRow]:
    """A part of one database's stuck rows, oldest first."""
    with _in_autocommit_mode(database):
        return stuck_rows_in(connection, database, stop - start, start)


def stuck_row(connection: Connection, database: str, id: int) -> StuckRow | None:
    if database not in _databases(connection):
        return None
    with _in_autocommit_mode(database):
        return next(iter(stuck_rows_in(connection, database, 1, id=id)), None)


def _update_failed_row(connection: Connection, database: str, id: int, **fields: object) -> bool:
    if database not in outbox_databases(connection):
        return False
    row = rows_of(channel_of(connection), database).filter(id=id, state=State.FAILED)
    with _in_autocommit_mode(database), short_transaction(database):
        changed = row.update(**fields)
        if changed and connection.outbox_notify:
            wakeups.notify(database)
    return bool(changed)


def _in_autocommit_mode(database: str) -> contextlib.AbstractContextManager[None]:
    """With "AUTOCOMMIT": False, nobody would end the transaction that a statement begins."""
    if connections[database].settings_dict["AUTOCOMMIT"]:
        return contextlib.nullcontext()
    return own_connection(database)


def _databases(connection: Connection) -> list[str]:
    home, *others = outbox_databases(connection)
    found = [home]
    for database in others:
        with _in_autocommit_mode(database):
            if has_outbox(database):
                found.append(database)
    return found


def _status(connection: Connection, database: str) -> OutboxStatus:
    rows = rows_of(channel_of(connection), database).exclude(state=State.DISCARDED)
    grouped = rows.values_list("topic", "state").annotate(
        size=Count("*"), oldest=Min("created_at"), cause=Max("error")
    )
    lease = lease_of(channel_of(connection), database)
    lease = lease.filter(token__isnull=False, expires_at__gt=Now())
    return OutboxStatus(
        database=database,
        groups=[
            UnsentGroup(topic, state, size, clock.since(oldest), cause)
            for topic, state, size, oldest, cause in grouped.order_by("topic", "state")
        ],
        relay=lease.values_list("holder", flat=True).first(),
    )


def stuck_rows_in(
    connection: Connection, database: str, limit: int, skip: int = 0, **conditions: int
) -> list[StuckRow]:
    rows = rows_of(channel_of(connection), database)
    in_order = rows.filter(state=State.FAILED, **conditions).order_by("id")
    failed = list(in_order.defer("value", "headers")[skip : skip + limit])
    behind = rows.filter(lane__in=[row.lane for row in failed], state__in=[State.READY, State.HELD])
    held = dict(behind.values_list("lane").annotate(Count("id")))
    return [
        StuckRow(
            database=database,
            id=row.id,
            topic=row.topic,
            aggregate_id=_key_text(row.schedule_id or row.key),
            event_id=row.event_id,
            event_type=row.event_type,
            created_at=row.created_at,
            attempts=row.attempts,
            error=row.error,
            retry_at=row.retry_at,
            held=held.get(row.lane, 0),
        )
        for row in failed
    ]


def _key_text(key: bytes | memoryview | None) -> str | None:
    return None if key is None else likely_id(bytes(key))


def whole_rows(stuck: StuckRow) -> list[OutboxRow]:
    """The stuck row with its payload, unless it has gone."""
    with _in_autocommit_mode(stuck.database):
        return list(OutboxRow.objects.using(stuck.database).filter(pk=stuck.id))


def queue_again(connection: Connection, row: OutboxRow) -> None:
    """Adds a copy of a discarded row to the end of its database's outbox."""
    database = row._state.db or connection.database
    row.pk, row.state, row.created_at = None, State.READY, clock.for_database()
    row.attempts, row.error, row.refused, row.retry_at = 0, "", False, None
    with _in_autocommit_mode(database), short_transaction(database):
        row.save(using=database)
        if connection.outbox_notify:
            wakeups.notify(database)
