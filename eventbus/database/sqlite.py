"""Lets threads and processes share a SQLite file without meeting "database is locked".

SQLite admits one writer. A transaction that has read is refused the write lock at once, without
waiting. Other waiters poll, so a busy thread or process can starve them.
"""

import contextlib
import os
import re
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from eventbus.conf import aliases, get_connection
from eventbus.database import drivers
from eventbus.declare.errors import ConfigurationError

T = TypeVar("T")

_LOCK_TIMEOUT = 30
_LONGEST_TURN = 5.0
"""Seconds after which the others stop waiting for a turn, and meet the database's own timeout."""
_LONGEST_STRETCH = 0.5
_BREAK = 0.12
"""Seconds that the file is left free after each stretch. A waiting process polls every 0.1 s."""
_TAKES_WRITE_LOCK = re.compile(
    r"\s*(BEGIN\s+(IMMEDIATE|EXCLUSIVE)|INSERT|UPDATE|DELETE|REPLACE)\b", re.IGNORECASE
)


class _Ticket:
    def __init__(self, *, urgent: bool = False) -> None:
        self.thread = threading.current_thread()
        self.is_urgent = urgent


class _WriterQueue:
    """This process's writers of one file, in order of arrival."""

    def __init__(self) -> None:
        self._waiting: deque[_Ticket] = deque()
        """The first has the turn."""
        self._moved = threading.Condition()
        self._stretch = 0.0
        """Seconds of writing since the last break."""
        self._began_at = self._ended_at = 0.0

    def enter(self, *, urgent: bool = False, first: bool = False) -> _Ticket | None:
        """Blocks until it is the caller's turn. None if its thread has the turn already."""
        ticket, waiting = _Ticket(urgent=urgent or first), self._waiting
        with self._moved:
            # A thread that has given up waiting writes from further back in the queue.
            if any(each.thread is ticket.thread for each in waiting):
                return None
            if first:
                waiting.insert(1, ticket)
            else:
                waiting.insert(self._urgent_place() if urgent else len(waiting), ticket)
        try:
            self._wait_for_turn(ticket)
        except BaseException:
            self.leave(ticket)
            raise
        return ticket

    def leave(self, ticket: _Ticket | None) -> None:
        with self._moved:
            if ticket is None or ticket not in self._waiting:
                return
            if self._waiting[0] is ticket:
                self._ended_at = time.monotonic()
                self._stretch += self._ended_at - self._began_at
                self._moved.notify_all()
            self._waiting.remove(ticket)

    def _urgent_place(self) -> int:
        """Between the first two ordinary writers, so that those get every other turn at least."""
        pairs = enumerate(pairwise(self._waiting), 1)
        places = (place for place, pair in pairs if not (pair[0].is_urgent or pair[1].is_urgent))
        return next(places, len(self._waiting))

    def _wait_for_turn(self, ticket: _Ticket) -> None:
        with self._moved:
            while (first := self._waiting[0]) is not ticket:
                if not self._moved.wait(_LONGEST_TURN):
                    # Its thread may have died in a transaction, and would then never leave.
                    self.leave(first)
                    return
        rest_of_break = self._ended_at + _BREAK - time.monotonic()
        if rest_of_break <= 0 or self._stretch >= _LONGEST_STRETCH:
            time.sleep(max(0, rest_of_break))
            self._stretch = 0
        self._began_at = time.monotonic()


_queues: dict[str, _WriterQueue] = {}
os.register_at_fork(after_in_child=_queues.clear)


def _queue_of(connection: BaseDatabaseWrapper) -> _WriterQueue:
    name = str(connection.settings_dict["NAME"])
    return _queues.get(name) or _queues.setdefault(name, _WriterQueue())


class _QueuedWrites:
    """Holds a connection's turn from the statement that takes the write lock until it is free."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self._ticket: _Ticket | None = None

    def __call__(self, execute: Callable[..., Any], sql: str, *more: Any) -> Any:
        if self._is_in_transaction() or not _TAKES_WRITE_LOCK.match(sql):
            return execute(sql, *more)
        self._ticket = _queue_of(self._connection).enter()
        try:
            return execute(sql, *more)
        finally:
            self.leave_if_done()

    def leave_if_done(self, error: BaseException | None = None) -> None:
        if self._ticket is not None and not self._is_in_transaction():
            ticket, self._ticket = self._ticket, None
            _queue_of(self._connection).leave(ticket)

    def _is_in_transaction(self) -> bool:
        # A closed connection raises.
        with contextlib.suppress(sqlite3.ProgrammingError):
            return bool(drivers.driver_in_transaction(self._connection))
        return False


def queue_sqlite_writes(connection: BaseDatabaseWrapper) -> None:
    """Has a connection that has just opened wait its turn to write. Other databases are left alone.

    A "transaction_mode" or a "timeout" in the database's OPTIONS wins over ours.
    """
    sqlite: Any = connection
    if connection.vendor != "sqlite" or sqlite.is_in_memory_db():
        return
    options = connection.settings_dict["OPTIONS"]
    if "transaction_mode" not in options:
        sqlite.transaction_mode = "IMMEDIATE"
    if "timeout" not in options and "busy_timeout" not in options.get("init_command", ""):
        sqlite.connection.execute(f"PRAGMA busy_timeout = {_LOCK_TIMEOUT * 1000}")
    if not any(isinstance(each, _QueuedWrites) for each in connection.execute_wrappers):
        writes = _QueuedWrites(connection)
        connection.execute_wrappers.insert(0, writes)
        drivers.around_driver_calls(connection, lambda: None, writes.leave_if_done)


def queue_writes_beside_a_log(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    """Receives `connection_created` in every process, `runserver` included.

    With "database://", `consume` writes all the time, so a view's transactions must wait too.
    """
    if connection.vendor != "sqlite":
        return
    # The system checks report wrong settings.
    with contextlib.suppress(ConfigurationError):
        for each in map(get_connection, aliases()):
            if each.scheme == "database" and connection.alias in (each.address, each.database):
                queue_sqlite_writes(connection)


def has_one_writer(using: str) -> bool:
    return connections[using].vendor == "sqlite"


def serialize_sqlite_write(
    using: str, action: Callable[..., T], *arguments: Any, urgent: bool = False, first: bool = False
) -> T:
    """On SQLite, all of `action` runs in one turn. An `urgent` one jumps the queue.

    `first` takes the very next turn. It is for a heartbeat, which is too rare to starve others.
    """
    if not has_one_writer(using):
        return action(*arguments)
    writers = _queue_of(connections[using])
    ticket = writers.enter(urgent=urgent, first=first)
    try:
        return action(*arguments)
    finally:
        writers.leave(ticket)
