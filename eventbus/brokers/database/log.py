"""The lock on the log, under which every append and every change to a topic or a group is made.

Offsets are handed out under the lock, and it is held until the commit. So they become visible
strictly in order, and nothing that holds it can deadlock with anything else that does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from eventbus.brokers.base import BrokerError
from eventbus.brokers.database.pool import TIMEOUT, ConnectionPool, LogConnection
from eventbus.database.notifications import notify
from eventbus.database.waits import short_transaction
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

    def transact(db: LogConnection) -> T:
        with short_transaction(db.alias, _IDLE_TIMEOUT):
            lock = (
                "UPDATE eventbus_log SET sequence = sequence + 1, "
                f"locked_at = CASE WHEN locked_at > {db.now} THEN locked_at ELSE {db.now} END"
            )
            # A write comes first, or SQLite would not wait for its own lock.
            if not db.change(lock):
                Log.objects.using(db.alias).bulk_create([Log()], ignore_conflicts=True)
                db.change(lock)
            query = "SELECT version, moved_to, sequence, locked_at FROM eventbus_log"
            ((version, moved_to, sequence, locked_at),) = db.rows(query)
            if error := refusal(db.alias, version, "" if even_if_moved else moved_to):
                raise error
            notify(db.alias, CHANNEL)
            return work(LockedLog(db, sequence, locked_at))

    result = pool.write(transact, timeout)
    pool.on_change()
    return result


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
