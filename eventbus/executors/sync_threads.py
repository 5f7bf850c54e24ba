"""The threads on which coroutine handlers run synchronous code, such as Django's async ORM.

Only this module relies on the inner workings of asgiref.
"""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from eventbus.executors.calls import isolated
from eventbus.executors.connections import of_this_thread
from eventbus.executors.thread_pool import ThreadPool, Work, WorkQueue
from eventbus.tracing.context import current_context, handling, members

_BACKGROUND_TASK = "A handler's background task"
# As many as asyncio's own executor has.
MOST_DEFAULT_THREADS = min(32, (os.cpu_count() or 1) + 4)


class SyncCalls:
    """The synchronous calls of one call of a coroutine handler. They run one at a time.

    Each takes any free thread. A thread is kept between two of them only while it has a
    transaction or a cursor open, and then serves no other coroutine.
    """

    __slots__ = (
        "_changed",
        "_handler",
        "_has_failed",
        "_queued_at",
        "_released",
        "_seconds_queued",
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

    def add(self, work: Work) -> bool:
        """Returns whether a thread has to be found to `serve` it."""
        if not self.were_made:
            # Made only now, since many coroutines never need them.
            self._changed = threading.Condition()
            self._waiting: deque[Work] = deque()
            self._released: Future[None] | None = None
            self._has_failed = False
            self._queued_at: float | None = None
            self._seconds_queued = 0.0
            self.were_made = True
        with self._changed:
            self._waiting.append(work)
            self._changed.notify()
            if self._released is not None:
                return False
            self._released = Future()
            self._released.set_running_or_notify_cancel()
            self._queued_at = time.monotonic()
            return True

    def seconds_queued(self) -> float:
        """How long the calls have waited for a free thread, in all."""
        if not self.were_made:
            return 0.0
        with self._changed:
            since = self._queued_at
            return self._seconds_queued + (0.0 if since is None else time.monotonic() - since)

    async def end(self, error: BaseException | None) -> BaseException | None:
        """Waits for the thread, which a cancelled coroutine leaves running.

        Returns the call's error: the one given, or that it left a transaction open.
        """
        with self._changed:
            self.has_ended, self._has_failed = True, error is not None
            self._changed.notify()
            released = self._released
        if released is None:
            return error
        while not released.done():
            try:
                await asyncio.wrap_future(released)
            except BaseException as raised:
                error = error or raised
        return error or released.exception()

    def serve(self) -> bool:
        """Runs on the thread. Returns whether all went well."""
        with self._changed:
            self._seconds_queued, self._queued_at = self.seconds_queued(), None
        opened, went_well = of_this_thread(), True
        cursors = opened.collect_cursors()
        while True:
            needs_this_thread = bool(cursors) or opened.any_is_uncommitted
            with self._changed:
                if needs_this_thread:
                    self._changed.wait_for(lambda: self._waiting or self.has_ended)
                if not self._waiting:
                    released, self._released = self._released, None
                    break
                work = self._waiting.popleft()
            earlier = list(cursors)
            if not work():
                went_well = False
                # The exception's traceback keeps the failed query's cursor alive.
                cursors.intersection_update(earlier)
            del earlier, work
        assert released is not None
        # A plain function may get this thread next. Its `async_to_sync` must not find our event
        # loop here, where a coroutine that blocks would stop every other.
        vars(SyncToAsync.threadlocal).clear()
        opened.cursors = None
        try:
            opened.end_call(self._handler, failed=self._has_failed)
        except Exception as error:
            released.set_exception(error)
            return False
        released.set_result(None)
        return went_well


sync_calls: ContextVar[SyncCalls] = ContextVar("sync_calls")


def _resolve(future: Future[Any], function: Callable[[], Any]) -> bool:
    try:
        if future.set_running_or_notify_cancel():
            future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
        return False
    return True


class SyncThreads(Executor):
    """Left alone, asgiref gives all coroutines one thread, so one slow query would stop them all.

    A thread for each would open as many connections. Here they share the threads of `queue`.
    """

    def __init__(self, queue: WorkQueue) -> None:
        self.queue = queue
        self._context = ThreadSensitiveContext()  # type: ignore[no-untyped-call,unused-ignore]
        executors: Any = SyncToAsync.context_to_thread_executor
        executors[self._context] = self

    def activate(self) -> None:
        """Takes the synchronous calls of tasks that are created in the present context."""
        SyncToAsync.thread_sensitive_context.set(self._context)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        calls = sync_calls.get()
        if calls.has_ended:
            calls = SyncCalls(_BACKGROUND_TASK)
            calls.has_ended = True
        if calls.add(partial(_resolve, future, partial(fn, *args, **kwargs))):
            self.queue.put(calls.serve)
        return future


class _DefaultThreadFuture(Future[Any]):
    """Tells its handler's call when the coroutine stops waiting for code that is running."""

    def __init__(self, calls: SyncCalls | None) -> None:
        super().__init__()
        self._calls = calls

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if not (is_cancelled or self._calls is None or self._calls.has_ended):
            self._calls.abandoned += (self,)
        return is_cancelled


class DefaultThreads(ThreadPoolExecutor):
    """The event loop's default executor, whose threads look after their database connections.

    It runs `asyncio.to_thread` and `sync_to_async(thread_sensitive=False)`. asyncio insists on
    this base class, none of whose own threads is ever started.
    """

    def __init__(self) -> None:
        super().__init__()
        self._queue = ThreadPool("eventbus-asyncio", MOST_DEFAULT_THREADS).open_queue()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = _DefaultThreadFuture(sync_calls.get(None))
        unit: Any = handling.get()
        name = _BACKGROUND_TASK if unit is None else members(unit)[0].handler
        call = isolated(lambda _: fn(*args, **kwargs), name, starting=current_context.get())
        self._queue.put(partial(_resolve, future, partial(call, unit)))
        return future
