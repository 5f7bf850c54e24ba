"""Keeps clients and their threads from hanging a forked child, or a process that is exiting."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")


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


def in_background(name: str, call: Callable[[], T]) -> Future[T]:
    """Run `call` on a daemon thread. A ThreadPoolExecutor's would keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"eventbus-{name}", daemon=True).start()
    return future
