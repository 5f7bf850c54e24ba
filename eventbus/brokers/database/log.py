"""The lock on the log, under which every append and every change to a topic or a group is made.

Offsets are handed out under the lock, and it is held until the commit. So they become visible
strictly in order, and nothing that holds it can deadlock with anything else that does.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from django.db import transaction

from eventbus.brokers.base import BrokerError
from eventbus.brokers.database.pool import TIMEOUT, ConnectionPool, LogConnection
from eventbus.core.records import Partition
from eventbus.database.waits import postgresql_timeouts, short_transaction
from eventbus.models import Log

T = TypeVar("T")

CHANNEL = "eventbus_log"
_IDLE_TIMEOUT = 5
"""Seconds after which the server takes the lock from a process that has frozen with it."""


class LogUnusable(BrokerError):
    """The log has moved to another broker, or has a newer format. Trying again cannot help."""


@dataclass
class LockedLog:
    """A transaction that holds the lock."""

    db: LogConnection
    sequence: int
    locked_at: int
    new_ends: dict[Partition, int] = field(default_factory=dict)

    def regroup(self) -> None:
        """Has every consumer look at its group again."""
        self.db.change("UPDATE eventbus_log SET regrouped = sequence")


def change_log(
    pool: ConnectionPool,
    work: Callable[[LockedLog], T],
    timeout: float = TIMEOUT,
    *,
    even_if_moved: bool = False,
) -> T:
    """Calls `work` under the lock, and wakes the pollers. It must be safe to repeat."""

    def transact(db: LogConnection) -> tuple[T, LockedLog]:
        with _transaction(db):
            if not (rows := _lock(db)):
                Log.objects.using(db.alias).bulk_create([Log()], ignore_conflicts=True)
                rows = _lock(db)
            version, moved_to, sequence, locked_at = rows[0][:4]
            if error := refusal(db.alias, version, "" if even_if_moved else moved_to):
                raise error
            log = LockedLog(db, sequence, locked_at)
            return work(log), log

    result, log = pool.write(transact, timeout)
    pool.changed(log.new_ends)
    return result


def _transaction(db: LogConnection) -> AbstractContextManager[None]:
    if db.is_postgresql:
        return transaction.atomic(db.alias)
    return short_transaction(db.alias, _IDLE_TIMEOUT)


def _lock(db: LogConnection) -> Sequence[Any]:
    """It begins with a write, or SQLite would not wait for its own lock."""
    columns = "version, moved_to, sequence, locked_at"
    update = (
        "UPDATE eventbus_log SET sequence = sequence + 1, "
        f"locked_at = CASE WHEN locked_at > {db.now} THEN locked_at ELSE {db.now} END"
    )
    if db.is_postgresql:
        # One statement in place of four, since every event waits for them.
        return db.rows(
            f"{update} WHERE ({postgresql_timeouts(_IDLE_TIMEOUT)}) IS NOT NULL "
            f"RETURNING {columns}, pg_notify('{CHANNEL}', '')"
        )
    return db.rows(f"SELECT {columns} FROM eventbus_log") if db.change(update) else []


def refusal(alias: str, version: int, moved_to: str) -> LogUnusable | None:
    if moved_to:
        return LogUnusable(
            f'The log in the database "{alias}" has moved to {moved_to}, so it takes no more '
            'events or consumers. Set "URL" in EVENTBUS to that broker, and restart this process.'
        )
    if version > Log.VERSION:
        return LogUnusable(
            f'The log in the database "{alias}" has version {version}, and this release of '
            f"eventbus knows only version {Log.VERSION}. Upgrade it."
        )
    return None
