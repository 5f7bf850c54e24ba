"""Bounds on eventbus's own waits for the database: for a connection, an answer or a lock."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from django.db import Error, OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import BooleanField, Model, QuerySet
from django.db.models.expressions import RawSQL

from eventbus.core.retry import backoff
from eventbus.database import drivers

M = TypeVar("M", bound=Model)

CONNECT_TIMEOUT = 5
ANSWER_TIMEOUT = 10.0
LOCK_TIMEOUT = 1
SQLITE_LOCK_TIMEOUT = 5
IDLE_TIMEOUT = 10
"""Seconds after which the server ends a transaction of ours that a frozen process has left open."""

_LONGEST_ANSWER_TIMEOUT = 640.0
_SHORTAGE_LASTS = 3.0
_CHECK_EVERY = 0.5
# PostgreSQL expressions, for statements that run in a handler's transaction. The wait is short,
# because a worker thread waits it out for each lock that a frozen peer has.
SHORTEN_LOCK_TIMEOUT = (
    "set_config('eventbus.lock_timeout', current_setting('lock_timeout'), true), "
    "set_config('lock_timeout', '50ms', true)"
)
RESTORE_LOCK_TIMEOUT = "set_config('lock_timeout', current_setting('eventbus.lock_timeout'), true)"
_LOCK_NOT_AVAILABLE, _DEADLOCK = "55P03", "40P01"
_MYSQL_LOCK_ERRORS = (1205, 1213)
_MYSQL_CONNECTION_LIMITS = (1040, 1203, 1226)
_READ_ONLY = "25006"
_MYSQL_READ_ONLY = (1290, 1792, 1836)
_POSTGRESQL_CONNECTION_LIMITS = (
    "too many clients",
    "too many connections",
    "remaining connection slots",
    "no more connections allowed",
)

_shortage_until = 0.0


class NoAnswer(OperationalError):
    """The database was silent for too long, and the connection has been shut."""

    def __init__(self, alias: str, seconds: float) -> None:
        super().__init__(f'The database "{alias}" gave no answer within {seconds:g} s.')


def use_own_connections() -> None:
    """Bounds every wait of this thread's connections. Call it before the thread's first query.

    It is for threads that run only eventbus's SQL. Their connections are always in autocommit
    mode, and are never taken from Django's pool, which handlers may exhaust.
    """
    for connection in drivers.thread_connections():
        bound_waits(connection)


def bound_connecting() -> None:
    """For a thread of ours that runs handlers: their queries may take as long as they like."""
    for connection in drivers.thread_connections():
        if connection.vendor in ("postgresql", "mysql"):
            options = dict(connection.settings_dict["OPTIONS"])
            options.setdefault("connect_timeout", 2 * CONNECT_TIMEOUT)
            connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}


def bound_waits(connection: BaseDatabaseWrapper, answer_timeout: float | None = None) -> None:
    """What `use_own_connections` does, for one connection that is not open yet."""
    options = dict(connection.settings_dict["OPTIONS"])
    options.pop("pool", None)
    if connection.vendor in ("postgresql", "mysql"):
        options.setdefault("connect_timeout", CONNECT_TIMEOUT)
        limit = _AnswerLimit(connection, answer_timeout)
        drivers.around_driver_calls(connection, limit.start, limit.stop)
    elif connection.vendor == "sqlite":
        options.setdefault("timeout", SQLITE_LOCK_TIMEOUT)
    connection.settings_dict = {**connection.settings_dict, "OPTIONS": options, "AUTOCOMMIT": True}


@contextlib.contextmanager
def own_connection(using: str) -> Iterator[None]:
    """What `use_own_connections` does, for one block on a thread that is not ours.

    The block gets a new connection. The thread's own, and its transaction, are left alone.
    """
    previous, connection = connections[using], connections.create_connection(using)
    bound_waits(connection)
    connections[using] = connection
    try:
        yield
    finally:
        connections[using] = previous
        with contextlib.suppress(Error):
            connection.close()


class _AnswerLimit:
    """It doubles each time that it is reached, so that a query that is only slow does finish."""

    def __init__(self, connection: BaseDatabaseWrapper, usual: float | None) -> None:
        self._connection = connection
        self._usual = usual
        self._seconds = usual or ANSWER_TIMEOUT
        self._reached_at = 0.0
        self._depth = 0

    def start(self) -> None:
        self._depth += 1
        if self._depth == 1:
            if time.monotonic() > self._reached_at + 2 * self._seconds:
                self._seconds = self._usual or ANSWER_TIMEOUT
            watchdog.start(self._connection, self._seconds)
        else:
            # The queries that set up a new connection, which had no socket at the outer call.
            drivers.note_socket(self._connection)

    def stop(self, error: BaseException | None) -> None:
        self._depth -= 1
        if self._depth:
            return
        if error is not None and is_connection_limit(error):
            note_shortage()
        if watchdog.stop(self._connection) and error is not None:
            waited, self._reached_at = self._seconds, time.monotonic()
            self._seconds = backoff(2, waited, _LONGEST_ANSWER_TIMEOUT)
            self._connection.errors_occurred = True
            raise NoAnswer(self._connection.alias, waited) from error


def answer_within(
    connection: BaseDatabaseWrapper, seconds: float
) -> contextlib.AbstractContextManager[None]:
    """Bounds statements of ours on a handler's connection. Raises `NoAnswer`."""
    if drivers.has_test_transaction(connection):
        # The `bus` fixture starts no thread.
        return contextlib.nullcontext()
    return _Deadline(connection, seconds)


@dataclass(slots=True)
class _Deadline:
    """A class, because a generator would cost several times as much at each commit."""

    connection: BaseDatabaseWrapper
    seconds: float

    def __enter__(self) -> None:
        watchdog.start(self.connection, self.seconds)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if watchdog.stop(self.connection) and isinstance(error, Error):
            raise NoAnswer(self.connection.alias, self.seconds) from error


@contextlib.contextmanager
def short_transaction(using: str, idle: int = IDLE_TIMEOUT) -> Iterator[None]:
    """`atomic`, which neither waits long for a lock nor keeps its own if the process freezes.

    Inside another transaction, as in a test, it is a plain `atomic`.
    """
    connection = connections[using]
    is_outermost = not connection.in_atomic_block
    with contextlib.ExitStack() as stack:
        if is_outermost and connection.vendor == "mysql":
            stack.enter_context(mysql_timeouts(connection, idle=idle))
        stack.enter_context(transaction.atomic(using))
        if is_outermost and connection.vendor == "postgresql":
            # Local to the transaction, so that PgBouncer gives them to no other client.
            with connection.cursor() as cursor:
                cursor.execute(f"SELECT {postgresql_timeouts(idle)}")
        yield


def postgresql_timeouts(idle: int) -> str:
    """SQL expressions that set the timeouts of `short_transaction`, until the transaction ends."""
    return (
        f"set_config('lock_timeout', '{LOCK_TIMEOUT}s', true), "
        f"set_config('idle_in_transaction_session_timeout', '{idle}s', true), "
        f"set_config('tcp_user_timeout', '{idle}s', true)"
    )


def short_read(using: str) -> contextlib.AbstractContextManager[None]:
    """`short_transaction` for queries that only read. On SQLite it would take the write lock."""
    if connections[using].vendor == "sqlite":
        return contextlib.nullcontext()
    return short_transaction(using)


@contextlib.contextmanager
def short_update(rows: QuerySet[M]) -> Iterator[QuerySet[M]]:
    """`short_transaction` for one `update` of what it yields, which an idle process repeats.

    On PostgreSQL that is one statement in place of four. It waits briefly for a row's lock, but
    for a lock on the whole table as long as for any answer.
    """
    connection = connections[rows.db]
    if connection.vendor != "postgresql" or connection.in_atomic_block:
        with short_transaction(rows.db):
            yield rows
        return
    sets_timeout = f"set_config('lock_timeout', '{LOCK_TIMEOUT}s', true) IS NOT NULL"
    yield rows.filter(RawSQL(sets_timeout, [], BooleanField()))


@contextlib.contextmanager
def mysql_timeouts(connection: BaseDatabaseWrapper, idle: int | None = None) -> Iterator[None]:
    """Shortens the session's waits for locks, and then puts them back."""
    limits = {"innodb_lock_wait_timeout": LOCK_TIMEOUT, "lock_wait_timeout": LOCK_TIMEOUT}
    if idle is not None:
        limits["wait_timeout"] = idle
    changes = (f"@eventbus_{name} = @@{name}, {name} = {value}" for name, value in limits.items())
    with connection.cursor() as cursor:
        cursor.execute(f"SET {', '.join(changes)}")
    session = connection.connection
    try:
        yield
    finally:
        # It fails only on a connection that is broken, and so about to be closed.
        if connection.connection is session:
            with contextlib.suppress(Error), connection.cursor() as cursor:
                cursor.execute(f"SET {', '.join(f'{name} = @eventbus_{name}' for name in limits)}")


def is_lock_timeout(error: BaseException) -> bool:
    """Whether a statement failed only because another transaction has a lock."""
    if not isinstance(error, OperationalError):
        return False
    return (
        _postgresql_code(error) in (_LOCK_NOT_AVAILABLE, _DEADLOCK)
        or _mysql_code(error) in _MYSQL_LOCK_ERRORS
        or "database is locked" in str(error)
    )


def is_read_only(error: Error) -> bool:
    """Whether the server takes no writes, like the former primary after a failover."""
    return _postgresql_code(error) == _READ_ONLY or _mysql_code(error) in _MYSQL_READ_ONLY


def is_connection_limit(error: BaseException) -> bool:
    """Whether connecting failed because the server, or Django's pool, has none to spare."""
    if _is_pool_timeout(error):
        return True
    if type(error).__name__ != "OperationalError":
        return False
    # PostgreSQL's drivers give no code for a failure to connect.
    return (
        any(text in str(error) for text in _POSTGRESQL_CONNECTION_LIMITS)
        or _mysql_code(error) in _MYSQL_CONNECTION_LIMITS
        or _is_pool_timeout(error.__cause__)
    )


def note_shortage() -> None:
    """Asks this process's worker threads to close their connections whenever they can."""
    global _shortage_until
    _shortage_until = time.monotonic() + _SHORTAGE_LASTS


def is_short_of_connections() -> bool:
    return time.monotonic() < _shortage_until


def _is_pool_timeout(error: BaseException | None) -> bool:
    """By name, since psycopg may not be installed. HTTP clients have a PoolTimeout too."""
    return type(error).__name__ == "PoolTimeout" and type(error).__module__.startswith("psycopg")


def _postgresql_code(error: BaseException) -> object:
    cause = error.__cause__
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)


def _mysql_code(error: BaseException) -> object:
    return error.args[0] if error.args else None


class Watchdog:
    """Interrupts overdue database calls from one thread, which sleeps while none is watched."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._is_asleep = True
        """Its thread waits for a deadline, or does not exist."""
        self._deadlines: dict[BaseDatabaseWrapper, float] = {}
        self._interrupted: set[BaseDatabaseWrapper] = set()
        self._thread: threading.Thread | None = None

    def start(self, connection: BaseDatabaseWrapper, seconds: float) -> None:
        """Interrupts the connection unless `stop` is called within `seconds`."""
        drivers.note_socket(connection)
        with self._lock:
            self._deadlines[connection] = time.monotonic() + seconds
            if not self._is_asleep:
                return
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=self._run, name="eventbus-database-watchdog", daemon=True
                )
                self._thread.start()
            self._changed.notify()

    def stop(self, connection: BaseDatabaseWrapper) -> bool:
        """Returns whether it was interrupted."""
        with self._lock:
            self._deadlines.pop(connection, None)
            was_interrupted = connection in self._interrupted
            self._interrupted.discard(connection)
            return was_interrupted

    def _run(self) -> None:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._deadlines)
                self._is_asleep = False
            try:
                slept_from = time.monotonic()
                time.sleep(_CHECK_EVERY)
                # After a freeze of this process, the answer may be waiting unread.
                if (now := time.monotonic()) - slept_from < 4 * _CHECK_EVERY:
                    self._interrupt_overdue(now)
            finally:
                self._is_asleep = True

    def _interrupt_overdue(self, now: float) -> None:
        # Under the lock, so that the waiting thread cannot close the socket meanwhile.
        with self._lock:
            for connection, deadline in list(self._deadlines.items()):
                if now >= deadline and drivers.interrupt(connection):
                    del self._deadlines[connection]
                    self._interrupted.add(connection)


watchdog = Watchdog()
