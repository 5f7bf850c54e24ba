"""Worker threads that look after Django's database connections."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable

from django.db import close_old_connections, connections, reset_queries

from eventbus.executors.work_queue import WorkQueue

logger = logging.getLogger("eventbus")

Work = Callable[[], bool]
"""Returns whether all went well."""

_LINGER = 0.05
_LONGEST_STRETCH = 1.0


class Crew:
    """Threads that share one queue, and that never keep the process from exiting.

    A stretch of back-to-back work counts as one request: connections are recycled, as
    CONN_MAX_AGE says, when it ends, fails, or has lasted a second.
    """

    def __init__(self, name: str) -> None:
        self.size = 0
        self.pinned = 0
        """While above zero, someone may have a cursor open between two pieces of work."""
        self._name = name
        self._queue: WorkQueue[Work | None] = WorkQueue()
        self.put: Callable[[Work], None] = self._queue.put

    def hire(self) -> None:
        self.size += 1
        threading.Thread(target=self._serve, name=f"{self._name}-{self.size}", daemon=True).start()

    def retire(self, count: int = 1) -> None:
        """After the work that is queued now."""
        self.size -= count
        for _ in range(count):
            self._queue.put(None)

    def _serve(self) -> None:
        take, clock = self._queue.get, time.monotonic
        rested_at = clock()
        work = take()
        while work is not None:
            if clock() - rested_at > _LONGEST_STRETCH:
                if not self.pinned:
                    _recycle()
                _close_dropped()
            ends_at = clock() + _LONGEST_STRETCH
            try:
                while (went_well := work()) and clock() < ends_at:
                    if (work := take(timeout=_LINGER)) is None:
                        connections.close_all()
                        return
            except queue.Empty:
                pass
            reset_queries()
            if not (self.pinned and went_well):
                _recycle()
            rested_at = clock()
            work = take()
        connections.close_all()


def _recycle() -> None:
    try:
        close_old_connections()
    except Exception:
        logger.debug("A database connection could not be closed.", exc_info=True)


def _close_dropped() -> None:
    """A server drops idle connections, and a handler should not pay an attempt for that."""
    for connection in connections.all(initialized_only=True):
        # Inside a transaction, its owner has to hear that the work so far is gone.
        if connection.connection is None or connection.in_atomic_block:
            continue
        with contextlib.suppress(Exception):
            if not connection.is_usable():
                connection.close()
