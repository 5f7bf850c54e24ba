"""Collects garbage rarely while that saves time, and sooner when the process grows.

Events make no reference cycles, so most collections find nothing. Python counts objects and not
bytes, though, so with a high threshold alone a handler's large cycles would pile up to gigabytes.
"""

import gc
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

_HIGH_THRESHOLD = 50_000
_IDLE_THRESHOLD = 100
"""Low, since a burst may begin just after a look, and an idle process has time to spare."""
_LOWEST_THRESHOLD = 50
_LEAST_GROWTH = 16 * 1024 * 1024
_GROWTH_SHARE = 0.125
"""Of the process's size, so that a heap that is large for a reason is not searched often."""
_STRIKES = 2
"""The first collection finds what the start-up has left, so one proves nothing."""
_LOOKS_AFTER_GARBAGE = 25
"""A threshold that was fitted to the garbage stays until so many looks have seen no more."""
_LOOK_EVERY = 0.02
_LOOK_WHILE_IDLE_EVERY = 0.25
_BUSY_SHARE = 0.2
"""Of a core."""
_MEMORY = Path("/proc/self/statm")


class GarbageWatcher:
    """Collects whenever the process has grown, and sets the threshold by what that finds.

    Freed memory is often not given back to the system, and garbage then refills it unseen. So once
    growth has turned out to be garbage twice in a row, the threshold is never high again.
    """

    def __init__(self, resident_bytes: Callable[[], int]) -> None:
        self._resident_bytes = resident_bytes
        self._size = resident_bytes()
        """After the last of its collections."""
        self._usual = self._for_garbage = gc.get_threshold()[0]
        self._strikes = self._looks_to_wait = self._collected = 0

    def look(self, *, is_busy: bool) -> None:
        self._looks_to_wait -= 1
        growth = self._resident_bytes() - self._size
        if growth >= max(_LEAST_GROWTH, _GROWTH_SHARE * self._size):
            self._collect(growth)
        if self._looks_to_wait > 0:
            collected = sum(each["collected"] for each in gc.get_stats())
            if collected > self._collected:
                self._collected, self._looks_to_wait = collected, _LOOKS_AFTER_GARBAGE
            gc.set_threshold(self._for_garbage)
        elif is_busy:
            gc.set_threshold(_HIGH_THRESHOLD if self._strikes < _STRIKES else self._usual)
        else:
            gc.set_threshold(_IDLE_THRESHOLD)

    def _collect(self, growth: int) -> None:
        found, self._size = gc.collect(), self._resident_bytes()
        if self._strikes < _STRIKES:
            self._strikes = self._strikes + 1 if found else 0
        if found:
            fitting = found * _LEAST_GROWTH // growth
            self._for_garbage = min(self._usual, max(_LOWEST_THRESHOLD, fitting))
            self._looks_to_wait = _LOOKS_AFTER_GARBAGE


def tune_collector() -> None:
    """For a process that is ours alone, once Django has loaded.

    It leaves the threshold alone where it cannot watch the memory, and if the project has turned
    the collector off or raised the threshold as far itself.
    """
    gc.freeze()
    if _MEMORY.exists() and gc.isenabled() and 0 < gc.get_threshold()[0] < _HIGH_THRESHOLD:
        threading.Thread(target=_keep_watching, name="eventbus-garbage", daemon=True).start()


def _keep_watching() -> None:
    page, file = os.sysconf("SC_PAGE_SIZE"), os.open(_MEMORY, os.O_RDONLY)
    watcher = GarbageWatcher(lambda: page * int(os.pread(file, 128, 0).split()[1]))
    is_busy = False
    while True:
        began, cpu = time.monotonic(), time.process_time()
        time.sleep(_LOOK_EVERY if is_busy else _LOOK_WHILE_IDLE_EVERY)
        is_busy = time.process_time() - cpu > _BUSY_SHARE * (time.monotonic() - began)
        watcher.look(is_busy=is_busy)
