"""Keeps clients and their threads from hanging a forked child, or a process that is exiting."""

import ctypes
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_Job = Callable[[], None]

_MOST_SPARE = 4
_SPARE_FOR = 3.0


class PerProcess(Generic[T]):
    """A client made on first use. A forked child makes its own.

    The child lacks the threads of its parent's client, so using or even freeing that would hang.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self.current: T | None = None
        _holders.add(self)

    def get(self) -> T:
        if (value := self.current) is not None:
            return value
        with self._lock:
            if self.current is None:
                self.current = self._make()
            return self.current

    def discard(self, value: T) -> None:
        """The next `get` makes another, unless another thread has replaced this one already."""
        with self._lock:
            if self.current is value:
                self.current = None

    def _abandon(self) -> None:
        if self.current is not None:
            # A reference that nothing owns outlives even the interpreter's shutdown.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.current))
        self.current = None
        self._lock = threading.Lock()


_holders: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()


def _abandon_all() -> None:
    for holder in list(_holders):
        holder._abandon()


os.register_at_fork(after_in_child=_abandon_all)


class _SpareThreads:
    """Starting a thread costs more than a commit does, so one that has finished waits for more."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[queue.SimpleQueue[_Job]] = []

    def run(self, job: _Job) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.pop().put(job)
                return
        inbox: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        inbox.put(job)
        threading.Thread(target=self._serve, args=[inbox], daemon=True).start()

    def _serve(self, inbox: queue.SimpleQueue[_Job]) -> None:
        while True:
            try:
                Context().run(inbox.get(timeout=_SPARE_FOR))
            except queue.Empty:
                with self._lock:
                    if inbox in self._waiting:
                        self._waiting.remove(inbox)
                        return
            else:
                with self._lock:
                    if len(self._waiting) >= _MOST_SPARE:
                        return
                    self._waiting.append(inbox)


_spare_threads = PerProcess(_SpareThreads)


def in_background(name: str, call: Callable[[], T]) -> Future[T]:
    """Run `call` on a daemon thread. A ThreadPoolExecutor's would keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        threading.current_thread().name = f"eventbus-{name}"
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    _spare_threads.get().run(run)
    return future
