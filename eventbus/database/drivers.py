"""What Django has no public way to do with a connection."""

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import DatabaseErrorWrapper

# libpq's PGTransactionStatusType.
_IDLE, _IN_TRANSACTION, _IN_FAILED_TRANSACTION = 0, 2, 3
# libpq's ExecStatusType.
_COMMAND_OK, _TUPLES_OK = 1, 2
_ADAPTER = "eventbus_adapter"
_NOTED_SOCKET = "eventbus_socket"
_STATES = "eventbus_transaction_states"
_KEEPALIVE = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 4,
    "TCP_USER_TIMEOUT": 30_000,
}


def thread_connections() -> list[BaseDatabaseWrapper]:
    """This thread's connection for each database that can be used. None of them is opened."""
    found = []
    for alias in connections:
        with contextlib.suppress(ImproperlyConfigured):
            found.append(connections[alias])
    return found


def around_driver_calls(
    connection: BaseDatabaseWrapper,
    before: Callable[[], None],
    after: Callable[[BaseException | None], None],
) -> None:
    """Has the two called around each connect, query, fetch, commit and rollback."""

    class Wrapper(DatabaseErrorWrapper):
        def __enter__(self) -> None:
            before()

        def __exit__(self, *exception: Any) -> None:
            after(exception[1])
            super().__exit__(*exception)

    vars(connection)["wrap_database_errors"] = Wrapper(connection)


def driver_in_transaction(connection: BaseDatabaseWrapper) -> bool | None:
    """Whether the server has a transaction open, whatever Django believes. None if unknown."""
    driver = connection.connection
    if driver is None:
        return False
    if connection.vendor == "postgresql":
        return _postgresql_status(driver) in (_IN_TRANSACTION, _IN_FAILED_TRANSACTION)
    return bool(driver.in_transaction) if connection.vendor == "sqlite" else None


def is_aborted(connection: BaseDatabaseWrapper) -> bool:
    """Whether PostgreSQL would answer a COMMIT by rolling back, which it does without an error."""
    if connection.vendor != "postgresql" or connection.connection is None:
        return False
    return _postgresql_status(connection.connection) == _IN_FAILED_TRANSACTION


def skip_to_last_result(cursor: Any) -> None:
    """After several statements, psycopg 3 is at the first result. psycopg2 has only the last."""
    while hasattr(cursor.cursor, "pgresult") and cursor.nextset():
        pass


def postgresql_value(connection: BaseDatabaseWrapper, statements: str) -> str | None:
    """Runs statements that take no parameters, and returns the first value of the last result.

    Where they open a transaction, they go in one round trip with its BEGIN, straight to libpq.
    Django's cursor would take two, and far more processor time.
    """
    if not _may_skip_cursor(connection, _IDLE):
        with connection.cursor() as cursor:
            cursor.execute(statements)
            skip_to_last_result(cursor)
            value: str | None = cursor.fetchone()[0]
        return value
    query = b"%s; %s" % (_begin(connection.connection), statements.encode())
    found = _run_in_libpq(connection, statements, query).get_value(0, 0)
    return None if found is None else str(found, "ascii")


def fetch_row(
    connection: BaseDatabaseWrapper, statements: str, parameters: Sequence[Any]
) -> tuple[Any, ...] | None:
    """The first row of the last result, if it has one. Only PostgreSQL takes several statements.

    In an open transaction they go straight to libpq if they may, as in `postgresql_value`.
    """
    if _may_skip_cursor(connection, _IN_TRANSACTION) and not connection.needs_rollback:
        with connection.wrap_database_errors:
            adapter = _adapter_of(connection)
            literals = [b"NULL" if p is None else adapter.as_literal(p) for p in parameters]
        result = _run_in_libpq(connection, statements, statements.encode() % tuple(literals))
        if not result.ntuples:
            return None
        with connection.wrap_database_errors:
            adapter.set_pgresult(result)
            return tuple(adapter.load_row(0, tuple))
    with connection.cursor() as cursor:
        if connection.settings_dict["OPTIONS"].get("server_side_binding"):
            # The server takes no parameters for several statements.
            cursor.execute(connection.ops.compose_sql(statements, parameters))  # type: ignore[attr-defined]
        else:
            cursor.execute(statements, parameters)
        skip_to_last_result(cursor)
        row = cursor.fetchone() if cursor.description else None
    return None if row is None else tuple(row)


def _adapter_of(connection: Any) -> Any:
    """psycopg's converter of values, as Django's cursors have it. A new one is slow to warm up."""
    made_for, adapter = vars(connection).get(_ADAPTER, (None, None))
    if made_for != (connection.connection, connection.timezone):
        from psycopg.adapt import Transformer

        with connection.create_cursor() as cursor:
            adapter = Transformer(cursor)
        setattr(connection, _ADAPTER, ((connection.connection, connection.timezone), adapter))
    return adapter


def _run_in_libpq(connection: Any, statements: str, query: bytes) -> Any:
    """Sends `query`. Our execute wrappers see `statements`, since they track writes and errors."""
    driver, psycopg = connection.connection, connection.Database

    def send(*_: Any) -> Any:
        with connection.wrap_database_errors:
            with driver.lock:
                result = driver.pgconn.exec_(query)
            if result.status not in (_COMMAND_OK, _TUPLES_OK):
                error = psycopg.errors.error_from_result(result, encoding=driver.info.encoding)
                raise error if error.sqlstate else psycopg.OperationalError(str(error))
        return result

    execute: Callable[..., Any] = send
    for wrapper in reversed(connection.execute_wrappers):
        execute = functools.partial(wrapper, execute)
    return execute(statements, None, False, {"connection": connection, "cursor": None})


def _may_skip_cursor(connection: BaseDatabaseWrapper, status: int) -> bool:
    """Not if anyone could be counting on the cursor, as a backend that sets a schema in it does."""
    driver = connection.connection
    return (
        type(connection).__module__ == "django.db.backends.postgresql.base"
        and hasattr(driver, "pgconn")
        and driver.pgconn.transaction_status == status
        and not (driver.autocommit or driver.pgconn.pipeline_status or connection.queries_logged)
        and driver.read_only is driver.deferrable is None
        and all(_is_ours(each) for each in connection.execute_wrappers)
        # libpq's own wait would stop every green thread.
        and not ("gevent" in sys.modules or "eventlet" in sys.modules)
    )


def _is_ours(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("eventbus.")


def _begin(driver: Any) -> bytes:
    if (level := driver.isolation_level) is None:
        return b"BEGIN"
    return f"BEGIN ISOLATION LEVEL {level.name.replace('_', ' ')}".encode()


def around_transaction_ends(
    connection: BaseDatabaseWrapper,
    *,
    commit: Callable[[Callable[[], None]], None],
    rollback: Callable[[Callable[[], None]], None],
    savepoint_rollback: Callable[[Callable[[str], None], str], None],
    set_rollback: Callable[[Callable[[bool], None], bool], None],
    close: Callable[[Callable[[], None]], None],
) -> None:
    """Each is called in place of the connection's own method, which it is given."""
    private: Any = connection
    private._commit = functools.partial(commit, private._commit)
    private._rollback = functools.partial(rollback, private._rollback)
    private._savepoint_rollback = functools.partial(savepoint_rollback, private._savepoint_rollback)
    private.set_rollback = functools.partial(set_rollback, private.set_rollback)
    private._close = functools.partial(close, private._close)


def transaction_state(connection: BaseDatabaseWrapper) -> dict[str, Any] | None:
    """A dictionary that lasts as long as the open transaction. None if there is none.

    A test's own transaction is not one: inside it, the outermost `atomic` block counts.
    """
    autocommit = connection.autocommit
    if connection.connection is None:
        autocommit = connection.settings_dict["AUTOCOMMIT"]
    if autocommit:
        return None
    blocks: list[Any] = connection.atomic_blocks
    scope = None
    if blocks and blocks[0]._from_testcase:
        depth = sum(1 for _ in takewhile(lambda block: not block._from_testcase, reversed(blocks)))
        if not depth:
            return None
        # The block alone is not enough, since a decorator enters the same one at every call.
        scope = (blocks[-depth], connection.savepoint_ids[-depth])
    states = _transaction_states(connection)
    if scope not in states:
        states.clear()
    return states.setdefault(scope, {})


def _transaction_states(connection: BaseDatabaseWrapper) -> dict[object, dict[str, Any]]:
    """The connection's states, which are emptied whenever a transaction ends."""
    if _STATES not in vars(connection):
        vars(connection)[_STATES] = {}

        def end(original: Callable[[], None]) -> None:
            vars(connection)[_STATES].clear()
            original()

        private: Any = connection
        for name in ("_commit", "_rollback", "_close"):
            setattr(private, name, functools.partial(end, getattr(private, name)))
    return vars(connection)[_STATES]  # type: ignore[no-any-return]


def take_rollback_cause(connection: BaseDatabaseWrapper) -> BaseException | None:
    """The error of a `save` that has marked its `atomic` block for rollback. It is told once."""
    private: Any = connection
    cause: BaseException | None = private.rollback_exc
    private.rollback_exc = None
    return cause


def commit_hooks(connection: BaseDatabaseWrapper) -> list[Callable[[], object]]:
    """The waiting `on_commit` callbacks."""
    hooks: list[Any] = connection.run_on_commit
    return [hook for _, hook, _ in hooks]


def drop_commit_hooks(connection: BaseDatabaseWrapper, first: int) -> None:
    del connection.run_on_commit[first:]


def wrap_commit_hooks(
    connection: BaseDatabaseWrapper, first: int, wrap: Callable[[Any], Callable[[], None]]
) -> None:
    """Replaces the waiting `on_commit` callbacks, from the `first` on."""
    hooks: list[Any] = connection.run_on_commit
    hooks[first:] = [(savepoints, wrap(hook), robust) for savepoints, hook, robust in hooks[first:]]


def atomic_like_a_test(connection: BaseDatabaseWrapper) -> contextlib.AbstractContextManager[None]:
    """An `atomic` block inside which, as in a `TestCase`, a durable one may be opened."""
    block: Any = transaction.atomic(connection.alias)
    block._from_testcase = True
    return block  # type: ignore[no-any-return]


def has_test_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Whether any open `atomic` block is a test's own."""
    blocks: list[Any] = connection.atomic_blocks
    return any(block._from_testcase for block in blocks)


def is_in_test_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Whether the innermost `atomic` block is a test's own."""
    blocks: list[Any] = connection.atomic_blocks
    return bool(blocks and blocks[-1]._from_testcase)


def abandon_transaction(connection: BaseDatabaseWrapper) -> None:
    """Rolls back and closes, however many `atomic` blocks were entered and never left.

    A test's transaction is kept.
    """
    blocks: list[Any] = connection.atomic_blocks
    if has_test_transaction(connection):
        while not is_in_test_transaction(connection):
            blocks[-1].__exit__(RuntimeError, RuntimeError(), None)
        return
    connection.in_atomic_block = connection.closed_in_transaction = False
    connection.savepoint_ids, connection.atomic_blocks = [], []
    with contextlib.suppress(Exception):
        connection.rollback()
        # An in-memory SQLite database is never closed.
        connection.set_autocommit(connection.settings_dict["AUTOCOMMIT"])
    connection.needs_rollback = False
    with contextlib.suppress(Exception):
        connection.close()


def discard(connection: BaseDatabaseWrapper) -> None:
    """Closes it for good. `close` alone would put it back in Django's pool."""
    with contextlib.suppress(Exception):
        connection.connection.close()
    with contextlib.suppress(Exception):
        connection.close()


def keep_alive(connection: BaseDatabaseWrapper) -> None:
    """Has the kernel give up within 30 s on a server that has vanished from the network."""
    if any(name.startswith(("keepalives", "tcp_")) for name in connection.settings_dict["OPTIONS"]):
        return
    with contextlib.suppress(OSError), _socket_of(connection) as opened:
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def note_socket(connection: BaseDatabaseWrapper) -> None:
    """Call it before a wait that `interrupt` may end: mysqlclient names no socket while in use."""
    driver, noted = connection.connection, vars(connection).get(_NOTED_SOCKET)
    if driver is not None and (noted is None or noted.driver is not driver):
        with contextlib.suppress(OSError):
            vars(connection)[_NOTED_SOCKET] = _find_socket(driver)


def interrupt(connection: BaseDatabaseWrapper) -> bool:
    """Makes the call that another thread is waiting in raise. False if there is no socket."""
    try:
        with _socket_of(connection) as opened:
            opened.shutdown(socket.SHUT_RDWR)
    except OSError:
        return False
    return True


def _postgresql_status(driver: Any) -> int:
    # psycopg2 has no `pgconn`, and psycopg 3's `info` is slow.
    holder = driver.pgconn if hasattr(driver, "pgconn") else driver.info
    return int(holder.transaction_status)


class _Socket(NamedTuple):
    driver: Any
    descriptor: int
    inode: int


def _find_socket(driver: Any) -> _Socket:
    try:
        # PyMySQL keeps a socket object; the other drivers give its descriptor.
        descriptor = getattr(driver, "_sock", driver).fileno()
    except Exception as error:
        raise OSError("The connection has no socket.") from error
    return _Socket(driver, descriptor, os.fstat(descriptor).st_ino)


@contextlib.contextmanager
def _socket_of(connection: BaseDatabaseWrapper) -> Iterator[socket.socket]:
    """Raises `OSError` if it has none."""
    driver, found = connection.connection, vars(connection).get(_NOTED_SOCKET)
    if found is None or found.driver is not driver:
        found = _find_socket(driver)
    duplicate = os.dup(found.descriptor)
    if os.fstat(duplicate).st_ino != found.inode:
        os.close(duplicate)
        raise OSError("The driver has closed its socket, and the descriptor is another file's.")
    # Making a socket object applies the default timeout, which the duplicate would share.
    was_blocking = os.get_blocking(duplicate)
    with socket.socket(fileno=duplicate) as opened:
        os.set_blocking(duplicate, was_blocking)
        yield opened
