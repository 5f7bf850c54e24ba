"""Where `asyncio.to_thread`, and `sync_to_async(thread_sensitive=False)`, run for coroutines."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from eventbus.executors.connections import of_this_thread
from eventbus.executors.sync_threads import SyncCalls, sync_calls
from eventbus.executors.thread_pool import ThreadPool
from eventbus.tracing.context import handling, members

# As many as asyncio's own executor has.
_LIMIT = min(32, (os.cpu_count() or 1) + 4)


class _Result(Future[Any]):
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

    asyncio insists on this base class, none of whose own threads is ever started.
    """

    def __init__(self) -> None:
        super().__init__()
        self._crew = ThreadPool("eventbus-asyncio")
        self._lock = threading.Lock()
        self._wanted = 0

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future, unit = _Result(sync_calls.get(None)), handling.get()

        def call() -> Any:
            handling.set(unit)
            name = "A handler's background task" if unit is None else members(unit)[0].handler
            try:
                result = fn(*args, **kwargs)
            except BaseException:
                of_this_thread().end_call(name, failed=True)
                raise
            of_this_thread().end_call(name, failed=False)
            return result

        def work() -> bool:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(copy_context().run(call))
            except BaseException as error:
                future.set_exception(error)
                return False
            finally:
                with self._lock:
                    self._wanted -= 1
            return True

        with self._lock:
            self._wanted += 1
            if self._crew.size < min(self._wanted, _LIMIT):
                self._crew.hire()
            self._crew.put(work)
        return future
