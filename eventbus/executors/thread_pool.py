"""Worker threads that look after Django's database connections."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from django.db import connections, reset_queries

from eventbus.database.waits import bound_connecting, is_short_of_connections
from eventbus.executors.connections import ThreadConnections, of_this_thread

Item = TypeVar("Item")


class WorkQueue(Generic[Item]):
    """Items leave in order, each for the thread that has waited least.

    The standard queues wake the one that has waited longest. Light traffic would then go round
    every thread, and find each with a cold cache and a closed database connection.
    """

    def __init__(self) -> None:
        self._items: deque[Item] = deque()
        self._mutex = threading.Lock()
        self._sleepers: list[threading.Lock] = []
        self._is_waking = False
        """One thread is woken at a time, and it wakes the next if items are left."""

    def put(self, item: Item) -> None:
        self._items.append(item)
        if not self._is_waking:
            self._wake_one()

    def get(self, timeout: float = -1) -> Item:
        """Raises `queue.Empty` once it has slept for `timeout` seconds."""
        while True:
            try:
                item = self._items.popleft()
                break
            except IndexError:
                pass
            with self._mutex:
                if self._items:
                    continue
                wakeup = threading.Lock()
                wakeup.acquire()
                self._sleepers.append(wakeup)
            was_woken = wakeup.acquire(timeout=timeout)
            with self._mutex:
                if not was_woken and wakeup in self._sleepers:
                    self._sleepers.remove(wakeup)
                    raise queue.Empty
                self._is_waking = False
        if self._items and self._sleepers:
            self._wake_one()
        return item

    def _wake_one(self) -> None:
        with self._mutex:
            if self._items and self._sleepers and not self._is_waking:
                self._is_waking = True
                self._sleepers.pop().release()


Work = Callable[[], bool]
"""Returns whether all went well."""

_LINGER = 0.05
_LONGEST_STRETCH = 1.0
_LOOK_FOR_SHORTAGE_EVERY = 1.0


class ThreadPool:
    """Threads that share one queue, and that never keep the process from exiting.

    A stretch of back-to-back work counts as one request: connections are recycled, as
    CONN_MAX_AGE says, when it ends, fails, or has lasted a second. One from Django's pool is given
    back after each piece of work, and so is any while the server has none to spare.
    """

    def __init__(self, name: str) -> None:
        self.size = 0
        self._name = name
        self._queue: WorkQueue[Work | None] = WorkQueue()
        self.put: Callable[[Work], None] = self._queue.put

    def grow_to(self, size: int) -> None:
        while self.size < size:
            self.size += 1
            name = f"{self._name}-{self.size}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    def remove_threads(self, count: int) -> None:
        """They end after the work that is queued now."""
        self.size -= count
        for _ in range(count):
            self._queue.put(None)

    def _serve(self) -> None:
        bound_connecting()
        opened = of_this_thread()
        idle_since = time.monotonic()
        work = self._queue.get()
        while work is not None:
            if time.monotonic() - idle_since > _LONGEST_STRETCH:
                opened.recycle()
                opened.close_dropped()
            if not self._work_a_stretch(work, opened):
                break
            reset_queries()
            opened.recycle()
            idle_since = time.monotonic()
            work = self._wait_for_work(opened)
        connections.close_all()

    def _work_a_stretch(self, work: Work, opened: ThreadConnections) -> bool:
        """False if the thread is to end."""
        ends_at = time.monotonic() + _LONGEST_STRETCH
        while work() and time.monotonic() < ends_at:
            if opened.are_pooled or is_short_of_connections():
                break
            try:
                following = self._queue.get(timeout=_LINGER)
            except queue.Empty:
                break
            if following is None:
                return False
            work = following
        return True

    def _wait_for_work(self, opened: ThreadConnections) -> Work | None:
        """Waits for work, and meanwhile closes its connections if the server runs short."""
        while opened.any_is_open:
            if is_short_of_connections():
                opened.close()
                break
            try:
                return self._queue.get(timeout=_LOOK_FOR_SHORTAGE_EVERY)
            except queue.Empty:
                continue
        return self._queue.get()
