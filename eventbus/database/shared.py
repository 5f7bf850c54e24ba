"""The few connections that a process's store threads share, so that ten do not open ten."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from eventbus.database.waits import bound_waits

SHARED_CONNECTIONS = 2
"""For each database. A thread that cannot get one soon opens its own, for that one block."""
KEPT_FOR = 10.0
_LONGEST_WAIT = 0.5


class SharedConnections:
    """Thread-safe. A stuck query delays the other threads once, and by `_LONGEST_WAIT` at most."""

    def __init__(self, using: str) -> None:
        self._using = using
        self._returned = threading.Condition()
        self._lent_at: dict[BaseDatabaseWrapper, float] = {}
        self._idle: dict[BaseDatabaseWrapper, float] = {}
        """Since when, oldest first."""

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """The ORM uses one of them within the block, with waits bounded as by `bound_waits`."""
        own = connections[self._using]
        if own.vendor == "sqlite":
            # It has no limit on connections, and its writers have a queue of their own.
            yield
            return
        connections[self._using] = connection = self._take()
        is_sound = False
        try:
            yield
            is_sound = True
        finally:
            connections[self._using] = own
            self._give_back(connection, is_sound=is_sound)

    def close_idle(self, seconds: float = 0) -> None:
        """Closes those that nobody has used for so long."""
        with self._returned:
            now = time.monotonic()
            closing = [each for each, since in self._idle.items() if since + seconds <= now]
            for connection in closing:
                del self._idle[connection]
        for connection in closing:
            _close(connection)

    def _take(self) -> BaseDatabaseWrapper:
        asked_at = time.monotonic()
        with self._returned:
            while not self._idle and len(self._lent_at) >= SHARED_CONNECTIONS:
                # Loans that are all older than the wait are taken for stuck.
                since = min(asked_at, max(self._lent_at.values()))
                if not self._returned.wait(since + _LONGEST_WAIT - time.monotonic()):
                    break
            connection = self._idle.popitem()[0] if self._idle else self._new()
            self._lent_at[connection] = time.monotonic()
            return connection

    def _new(self) -> BaseDatabaseWrapper:
        """It connects at its first query."""
        connection = connections.create_connection(self._using)
        connection.inc_thread_sharing()
        bound_waits(connection)
        return connection

    def _give_back(self, connection: BaseDatabaseWrapper, *, is_sound: bool) -> None:
        connection.queries_log.clear()
        with self._returned:
            del self._lent_at[connection]
            is_kept = is_sound and len(self._idle) + len(self._lent_at) < SHARED_CONNECTIONS
            if is_kept:
                self._idle[connection] = time.monotonic()
            self._returned.notify()
        if not is_kept:
            _close(connection)
        if not is_sound:
            # What has broken one connection has probably broken the idle ones too.
            self.close_idle()


def _close(connection: BaseDatabaseWrapper) -> None:
    with contextlib.suppress(Exception):
        connection.close()


_by_database: dict[str, SharedConnections] = {}
_of_parent: list[SharedConnections] = []


def shared_connections(using: str) -> SharedConnections:
    return _by_database.setdefault(using, SharedConnections(using))


def _leave_to_parent() -> None:
    """A forked child must neither use nor free them: either would end the parent's sessions."""
    _of_parent.extend(_by_database.values())
    _by_database.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
