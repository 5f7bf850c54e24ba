"""The queue that a crew's threads take from."""

import queue
import threading
from collections import deque
from typing import Generic, TypeVar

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
                (bell := threading.Lock()).acquire()
                self._sleepers.append(bell)
            was_rung = bell.acquire(timeout=timeout)
            with self._mutex:
                if not was_rung and bell in self._sleepers:
                    self._sleepers.remove(bell)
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
