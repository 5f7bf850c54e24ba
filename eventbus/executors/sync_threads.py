"""Where `sync_to_async`, and so Django's async ORM, runs for a subscriber's coroutines."""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from functools import partial
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from eventbus.executors.connections import of_this_thread
from eventbus.executors.thread_pool import ThreadPool


class SyncCalls:
    """The synchronous calls of one call of a coroutine handler. They run one at a time.

    Each takes any free thread. A thread is kept between two of them only while it has a
    transaction or a cursor open, and then serves no other coroutine.
    """

    __slots__ = (
        "_changed",
        "_handler",
        "_has_failed",
        "_left",
        "_waiting",
        "abandoned",
        "has_ended",
        "were_made",
    )

    def __init__(self, handler: str) -> None:
        self._handler = handler
        self.were_made = False
        self.abandoned: tuple[Future[Any], ...] = ()
        """Calls on the event loop's default threads that were cancelled, and are still running."""
        self.has_ended = False
        """The handler has returned. Later calls come from tasks that it left running."""

    def add(self, work: Callable[[], bool]) -> bool:
        """Returns whether a thread has to be found to `serve` it."""
        if not self.were_made:
            # Made only now, since many coroutines never need them.
            self._changed = threading.Condition()
            self._waiting: deque[Callable[[], bool]] = deque()
            self._left: Future[None] | None = None
            self._has_failed = False
            self.were_made = True
        with self._changed:
            self._waiting.append(work)
            self._changed.notify()
            if self._left is not None:
                return False
            self._left = Future()
            self._left.set_running_or_notify_cancel()
            return True

    async def end(self, error: BaseException | None) -> BaseException | None:
        """Waits for the thread, which a cancelled coroutine leaves running.

        Returns the call's error: the one given, or that it left a transaction open.
        """
        with self._changed:
            self.has_ended, self._has_failed = True, error is not None
            self._changed.notify()
            left = self._left
        if left is None:
            return error
        while not left.done():
            try:
                await asyncio.wrap_future(left)
            except BaseException as raised:
                error = error or raised
        return error or left.exception()

    def serve(self) -> bool:
        """Runs on the thread. Returns whether all went well."""
        opened, went_well = of_this_thread(), True
        cursors = opened.cursors = weakref.WeakSet()
        while True:
            needs_this_thread = bool(cursors) or opened.any_is_unsettled
            with self._changed:
                if needs_this_thread:
                    self._changed.wait_for(lambda: self._waiting or self.has_ended)
                if not self._waiting:
                    left, self._left = self._left, None
                    break
                work = self._waiting.popleft()
            earlier = list(cursors)
            if not work():
                went_well = False
                # The exception's traceback keeps the failed query's cursor alive.
                cursors.intersection_update(earlier)
            del earlier, work
        assert left is not None
        try:
            opened.end_call(self._handler, failed=self._has_failed)
        except Exception as error:
            left.set_exception(error)
            return False
        left.set_result(None)
        return went_well


sync_calls: ContextVar[SyncCalls] = ContextVar("sync_calls")


class SyncThreads(Executor):
    """Left alone, asgiref gives all coroutines one thread, so one slow query would stop them all.

    A thread for each would open as many connections. Here they share up to `limit` threads.
    """

    def __init__(self, name: str, limit: int) -> None:
        self._limit = limit
        self._crew = ThreadPool(f"{name}-sync")
        self._lock = threading.Lock()
        self._wanted = 0
        self._is_shut_down = False
        self._context = ThreadSensitiveContext()  # type: ignore[no-untyped-call,unused-ignore]
        executors: Any = SyncToAsync.context_to_thread_executor
        executors[self._context] = self

    def adopt(self) -> None:
        """Takes the synchronous calls of tasks that are created in the present context."""
        SyncToAsync.thread_sensitive_context.set(self._context)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def work() -> bool:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)
                return False
            return True

        calls = sync_calls.get()
        if calls.has_ended:
            calls = SyncCalls("A handler's background task")
            calls.has_ended = True
        if calls.add(work):
            with self._lock:
                self._wanted += 1
                if self._crew.size < min(self._wanted, self._limit):
                    self._crew.hire()
                self._crew.put(partial(self._serve, calls))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """A coroutine that outlives its subscriber still gets threads."""
        with self._lock:
            self._is_shut_down = True
            self._crew.retire(self._crew.size)

    def _serve(self, calls: SyncCalls) -> bool:
        try:
            return calls.serve()
        finally:
            with self._lock:
                self._wanted -= 1
                if self._is_shut_down:
                    self._crew.retire(self._crew.size)
