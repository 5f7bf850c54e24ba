"""The few connections on which a process runs all of the database broker's SQL."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from django.db import Error, connections

from eventbus.brokers.base import BrokerUnavailable
from eventbus.brokers.forks import PerProcess
from eventbus.core.records import Partition
from eventbus.database.retrying import explain
from eventbus.database.sqlite import serialize_sqlite_write
from eventbus.database.waits import NoAnswer, bound_waits, is_lock_timeout

T = TypeVar("T")

TIMEOUT = 3.0
"""The usual bound on waiting for a free connection or a lock."""
_MOST_CONNECTIONS = 4
_NOW = {
    "postgresql": "floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint",
    "mysql": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)",
    "sqlite": "CAST(round((julianday('now') - 2440587.5) * 86400000) AS integer)",
}


class LogConnection:
    """A connection with bounded waits, which is in no caller's transaction.

    Appending, fetching and polling use raw SQL: the ORM would take longer than the database does.
    """

    def __init__(self, alias: str, answer_timeout: float | None = None) -> None:
        self.alias = alias
        self._django = connections.create_connection(alias)
        self._django.inc_thread_sharing()
        # With DEBUG, Django would keep the text of the last 9,000 inserts.
        vars(self._django)["make_debug_cursor"] = self._django.make_cursor
        bound_waits(self._django, answer_timeout)
        self.is_postgresql = self._django.vendor == "postgresql"
        self.now = _NOW[self._django.vendor]
        """SQL for the database's time, in milliseconds since the epoch."""

    def call(self, work: "Callable[[LogConnection], T]") -> T:
        """Calls `work`, during which the ORM uses this connection for its alias."""
        previous = connections[self.alias]
        connections[self.alias] = self._django
        try:
            return work(self)
        finally:
            connections[self.alias] = previous

    def rows(self, sql: str, parameters: Sequence[Any] | None = None) -> Sequence[Any]:
        with self._django.cursor() as cursor:
            cursor.execute(sql, parameters)
            found: Sequence[Any] = cursor.fetchall()
        if found and self._django.Database.__name__ == "psycopg2":  # type: ignore[attr-defined]
            return [tuple(bytes(c) if type(c) is memoryview else c for c in row) for row in found]
        return found

    def change(self, sql: str, parameters: Sequence[Any] | None = None) -> int:
        """Returns how many rows the statement has matched."""
        with self._django.cursor() as cursor:
            cursor.execute(sql, parameters)
            return int(cursor.rowcount)

    def close(self) -> None:
        with contextlib.suppress(Error):
            self._django.close()


def listed(numbers: Iterable[int]) -> str:
    """SQL for the right side of IN."""
    return f"({','.join(f'{number:d}' for number in numbers) or 'NULL'})"


def unavailable(alias: str, error: Error) -> BrokerUnavailable:
    return BrokerUnavailable(f'The log in the database "{alias}" cannot be used: {explain(error)}')


class _ProcessState:
    def __init__(self) -> None:
        self.slots = threading.Semaphore(_MOST_CONNECTIONS)
        self.lock = threading.Lock()
        self.idle: list[LogConnection] = []
        self.users: set[object] = set()
        self.watcher: Callable[[Mapping[Partition, int]], None] = lambda new_ends: None


class ConnectionPool:
    """Thread-safe. It keeps connections open only while it has a user, such as a consumer."""

    def __init__(self, alias: str) -> None:
        self.alias = alias
        self.connects = 0
        """Counts new connections. One may lead to another server, after a failover."""
        self._state = PerProcess(_ProcessState)

    def watch(self, watcher: Callable[[Mapping[Partition, int]], None]) -> None:
        self._state.get().watcher = watcher

    def changed(self, new_ends: Mapping[Partition, int]) -> None:
        """Tells this process's poller of a change to the log, without waiting for its poll."""
        self._state.get().watcher(new_ends)

    def add_user(self, user: object) -> None:
        state = self._state.get()
        with state.lock:
            state.users.add(user)

    def remove_user(self, user: object) -> None:
        state = self._state.get()
        with state.lock:
            state.users.discard(user)
        self._close_idle(unless_used=True)

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """Counts as a user for the length of the block."""
        user = object()
        self.add_user(user)
        try:
            yield
        finally:
            self.remove_user(user)

    def write(self, work: Callable[[LogConnection], T], timeout: float = TIMEOUT) -> T:
        """Like `read`, but on SQLite it waits for its turn among this process's writers."""
        return serialize_sqlite_write(self.alias, lambda: self.read(work, timeout), urgent=True)

    def read(self, work: Callable[[LogConnection], T], timeout: float = TIMEOUT) -> T:
        """Calls `work`, and turns an error of the database into `BrokerUnavailable`.

        It calls it again after a lock timeout, and after finding that an idle connection was dead.
        So `work` must be safe to repeat, even if it has committed.
        """
        state, deadline = self._state.get(), time.monotonic() + timeout
        if not state.slots.acquire(timeout=max(timeout, 0)):
            raise BrokerUnavailable(f'The log in the database "{self.alias}" is slow to answer.')
        try:
            while True:
                with state.lock:
                    reused = state.idle.pop() if state.idle else None
                    self.connects += reused is None
                try:
                    return self._attempt(reused or LogConnection(self.alias), work)
                except Error as error:
                    may_be_stale = reused is not None and not isinstance(error, NoAnswer)
                    if time.monotonic() > deadline or not (may_be_stale or is_lock_timeout(error)):
                        raise unavailable(self.alias, error) from error
        finally:
            state.slots.release()

    def _attempt(self, connection: LogConnection, work: Callable[[LogConnection], T]) -> T:
        state, is_sound = self._state.get(), True
        try:
            return connection.call(work)
        except Error as error:
            is_sound = is_lock_timeout(error)
            raise
        finally:
            if is_sound:
                with state.lock:
                    state.idle.append(connection)
            else:
                connection.close()
            # What has broken one connection has probably broken the idle ones too.
            self._close_idle(unless_used=is_sound)

    def _close_idle(self, *, unless_used: bool) -> None:
        state = self._state.get()
        with state.lock:
            if unless_used and state.users:
                return
            closing, state.idle = state.idle, []
        for connection in closing:
            connection.close()
