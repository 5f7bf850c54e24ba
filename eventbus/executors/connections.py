"""The database connections of a thread that calls handlers.

Each call finds them outside any transaction, and has failed unless it leaves them so.
"""

import contextlib
import logging
import re
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

from django.core.cache import caches
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.transaction import TransactionManagementError
from django.dispatch import receiver

from eventbus.database import drivers
from eventbus.database.sqlite import queue_sqlite_writes
from eventbus.database.waits import answer_within, is_read_only
from eventbus.tracing.context import handling, members

logger = logging.getLogger("eventbus")

_PING_TIMEOUT = 3.0
_COMMIT_TIMEOUT = 60.0
_MYSQL_DEADLOCK = 1213
_MAY_BEGIN = re.compile(r"\s*(BEGIN|START|XA|SET\b.*\bautocommit)\b", re.IGNORECASE)
_WRITES_NOTHING = re.compile(
    r"[\s(]*(SELECT|SAVEPOINT|RELEASE|ROLLBACK|SET|SHOW|BEGIN)\b", re.IGNORECASE
)

_local = threading.local()


def broken_transaction(handler: str) -> TransactionManagementError:
    return TransactionManagementError(
        f"{handler} returned from a broken transaction, so none of its writes were kept. Put "
        "transaction.atomic() around the query whose error it catches, and close no connection "
        "inside a transaction."
    )


class _WatchedConnection:
    """One connection. A commit that the server would turn into a rollback raises here.

    Django, too, rolls back without an error: an `atomic` block in which a failed write was caught,
    or whose connection was closed. If that undoes other writes, `has_lost_writes` is set.
    """

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
        self.has_lost_writes = False
        self._is_read_only = False
        self._was_rolled_back = False
        self._may_have_begun = False
        self._written_in: set[str | None] = set()
        """The savepoints with uncommitted writes. None stands for the whole transaction."""
        self._query_has_failed = self._rollback_is_wanted = False
        drivers.around_transaction_ends(
            connection,
            commit=self._commit,
            rollback=self._rollback,
            savepoint_rollback=self._savepoint_rollback,
            set_rollback=self._set_rollback,
            close=self._close,
        )
        connection.execute_wrappers.insert(0, self._watch_query)

    def is_in_transaction(self) -> bool:
        connection = self.connection
        if connection.in_atomic_block:
            return not drivers.is_in_test_transaction(connection)
        if connection.connection is None:
            return False
        if not connection.autocommit:
            return True
        if self._may_have_begun:
            self._may_have_begun = _mysql_is_in_transaction(connection)
            return self._may_have_begun
        return bool(drivers.driver_in_transaction(connection))

    def reset(self) -> None:
        """After a call. Django would keep a connection to a former primary: it still answers."""
        self.has_lost_writes = False
        if self.connection.autocommit:
            self._forget_transaction()
        if self._is_read_only and not self.connection.in_atomic_block:
            self._is_read_only = False
            drivers.discard(self.connection)

    def _commit(self, commit: Callable[[], None]) -> None:
        if (unit := handling.get()) is None:
            commit()
        elif self.has_lost_writes or self._was_rolled_back or drivers.is_aborted(self.connection):
            self.has_lost_writes = False
            raise broken_transaction(members(unit)[0].handler)
        else:
            with answer_within(self.connection, _COMMIT_TIMEOUT):
                commit()
        self._forget_transaction()

    def _rollback(self, rollback: Callable[[], None]) -> None:
        if self._has_caught_an_error():
            self._note_loss(None)
        self._forget_transaction()
        with answer_within(self.connection, _COMMIT_TIMEOUT):
            rollback()

    def _savepoint_rollback(self, rollback: Callable[[str], None], savepoint: str) -> None:
        if self._has_caught_an_error():
            self._note_loss(savepoint)
        # If it fails, Django goes on to roll the enclosing block back.
        self._query_has_failed, self._rollback_is_wanted = True, False
        rollback(savepoint)
        self._query_has_failed = False

    def _set_rollback(self, set_rollback: Callable[[bool], None], is_wanted: bool) -> None:
        set_rollback(is_wanted)
        self._rollback_is_wanted = is_wanted

    def _close(self, close: Callable[[], None]) -> None:
        if not self.connection.autocommit:
            self._note_loss(None)
        self._forget_transaction()
        close()

    def _has_caught_an_error(self) -> bool:
        has_failed = drivers.take_rollback_cause(self.connection) or self._query_has_failed
        return bool(has_failed) and not self._rollback_is_wanted

    def _note_loss(self, savepoint: str | None) -> None:
        """A rollback for an exception that is under way comes as no surprise to the handler."""
        if savepoint in self._written_in and sys.exception() is None and handling.get() is not None:
            self.has_lost_writes = True

    def _forget_transaction(self) -> None:
        self._written_in.clear()
        self._was_rolled_back = self._query_has_failed = self._rollback_is_wanted = False

    def _watch_query(self, execute: Callable[..., Any], sql: Any, *more: Any) -> Any:
        connection = self.connection
        # MySQL's drivers do not say whether a transaction is open, or was ended by a deadlock.
        is_mysql = connection.vendor == "mysql"
        if is_mysql and isinstance(sql, str) and _MAY_BEGIN.match(sql):
            self._may_have_begun = True
        try:
            result = execute(sql, *more)
        except Error as error:
            self._query_has_failed |= connection.in_atomic_block
            self._is_read_only |= is_read_only(error)
            if is_mysql and error.args[:1] == (_MYSQL_DEADLOCK,) and not connection.autocommit:
                self._was_rolled_back = True
            raise
        if not (connection.autocommit or (isinstance(sql, str) and _WRITES_NOTHING.match(sql))):
            self._written_in.update([None, *connection.savepoint_ids])
        return result


def _mysql_is_in_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Outside a transaction, a savepoint is gone as soon as it is made."""
    try:
        with connection.cursor() as cursor:
            cursor.execute("SAVEPOINT eventbus_probe")
            cursor.execute("RELEASE SAVEPOINT eventbus_probe")
    except Error:
        return False
    return True


class ThreadConnections:
    """The connections that one thread has opened. A handler without queries pays nothing."""

    def __init__(self) -> None:
        self.watched: list[_WatchedConnection] = []
        self.are_pooled = False
        self.cursors: weakref.WeakSet[Any] | None = None
        """Where the cursors in use are being collected."""

    def add(self, connection: BaseDatabaseWrapper) -> None:
        queue_sqlite_writes(connection)
        if any(each.connection is connection for each in self.watched):
            return
        self.watched.append(_WatchedConnection(connection))
        self.are_pooled |= bool(connection.settings_dict["OPTIONS"].get("pool"))
        if self.cursors is not None:
            self._watch_cursors(connection)

    def collect_cursors(self) -> weakref.WeakSet[Any]:
        """The cursors that are used from now on, until `cursors` is set to None."""
        self.cursors = weakref.WeakSet()
        for each in self.watched:
            self._watch_cursors(each.connection)
        return self.cursors

    @property
    def any_is_open(self) -> bool:
        return any(each.connection.connection is not None for each in self.watched)

    @property
    def any_is_uncommitted(self) -> bool:
        """Whether `end_call` has anything to commit, roll back or report."""
        return any(each.has_lost_writes or each.is_in_transaction() for each in self.watched)

    def in_atomic_blocks(self) -> list[BaseDatabaseWrapper]:
        return [each.connection for each in self.watched if each.connection.in_atomic_block]

    def begin_call(self) -> None:
        """In a Celery worker, a task that is not a handler may have left a transaction open."""
        if alias := _roll_back(self.watched):
            logger.warning('An earlier task left a transaction open on "%s". It is undone.', alias)

    def end_call(
        self, handler: str, *, failed: bool, except_for: Collection[BaseDatabaseWrapper] = ()
    ) -> None:
        """Raises if a call that has not failed otherwise leaves uncommitted work."""
        watched = [each for each in self.watched if each.connection not in except_for]
        try:
            if not failed and any(each.has_lost_writes for each in watched):
                raise broken_transaction(handler)
            for each in watched:
                connection = each.connection
                is_manual = not connection.settings_dict["AUTOCOMMIT"]
                if is_manual and not (failed or connection.in_atomic_block):
                    connection.commit()
        except BaseException:
            _roll_back(watched, manual_too=True)
            raise
        if (alias := _roll_back(watched, manual_too=failed)) and not failed:
            raise TransactionManagementError(
                f'{handler} left a transaction open on the database "{alias}", so its writes there '
                "were rolled back. Use `with transaction.atomic():`, and leave autocommit on."
            )

    def recycle(self) -> None:
        """Closes broken and expired connections, as Django does at the end of a request."""
        for each in self.watched:
            with contextlib.suppress(Exception), answer_within(each.connection, _PING_TIMEOUT):
                each.connection.close_if_unusable_or_obsolete()

    def close_dropped(self) -> None:
        """A server drops idle connections, and a handler should not pay an attempt for that."""
        for each in self.watched:
            connection = each.connection
            with contextlib.suppress(Exception), answer_within(connection, _PING_TIMEOUT):
                if connection.connection is not None and not connection.is_usable():
                    connection.close()

    def close(self) -> None:
        for each in self.watched:
            with contextlib.suppress(Exception):
                each.connection.close()

    def _watch_cursors(self, connection: BaseDatabaseWrapper) -> None:
        if self._note_cursor not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, self._note_cursor)

    def _note_cursor(self, execute: Callable[..., Any], *arguments: Any) -> Any:
        if self.cursors is not None and (cursor := arguments[-1]["cursor"]) is not None:
            self.cursors.add(cursor)
        return execute(*arguments)


def _roll_back(watched: list[_WatchedConnection], *, manual_too: bool = False) -> str | None:
    """Returns the alias of a database that had a transaction open."""
    alias = None
    for each in watched:
        connection = each.connection
        is_manual = not (connection.settings_dict["AUTOCOMMIT"] or connection.in_atomic_block)
        if (manual_too or not is_manual) and each.is_in_transaction():
            alias = connection.alias
            drivers.abandon_transaction(connection)
        each.reset()
    return alias


def of_this_thread() -> ThreadConnections:
    try:
        opened: ThreadConnections = _local.opened
    except AttributeError:
        opened = _local.opened = ThreadConnections()
        for connection in connections.all(initialized_only=True):
            if connection.connection is not None:
                opened.add(connection)
        # Django keeps these in the context. Made in a call's own copy of it, each would be new.
        for alias in caches:
            with contextlib.suppress(Exception):
                caches[alias]
    return opened


@receiver(connection_created)
def _watch(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    opened = getattr(_local, "opened", None)
    # A connection that a handler has made for itself is its own business.
    if opened is not None and any(connection is each for each in connections.all(True)):
        opened.add(connection)
        drivers.keep_alive(connection)
