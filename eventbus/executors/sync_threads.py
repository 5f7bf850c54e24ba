"""Where `sync_to_async`, and so Django's async ORM, runs for a subscriber's coroutines."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from eventbus.executors.crew import Crew


class Lease:
    """One run's hold on one thread, taken at its first synchronous call."""

    __slots__ = ("calls", "crew", "ended")

    def __init__(self) -> None:
        self.crew: Crew | None = None
        self.calls: set[Future[Any]] = set()
        self.ended = False

    async def end(self) -> None:
        """A cancelled coroutine leaves its thread running, and its lane has to wait for that."""
        if unfinished := [call for call in list(self.calls) if not call.done()]:
            await asyncio.wait([asyncio.wrap_future(call) for call in unfinished])
        if self.crew is not None:
            self.crew.pinned -= 1
            self.crew.put(lambda: True)


lease: ContextVar[Lease] = ContextVar("lease")


class SyncThreads(Executor):
    """Left alone, asgiref gives all coroutines one thread, so one slow query would stop them all.

    A thread for each would open as many connections. Here they share up to `limit` threads.
    """

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._crews: list[Crew] = []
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

        held = lease.get()
        if held.crew is None:
            held.crew = self._least_used()
            held.crew.pinned += not held.ended
        held.calls.add(future)
        future.add_done_callback(held.calls.discard)
        held.crew.put(work)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for crew in self._crews:
            if not crew.pinned:
                crew.retire()

    def _least_used(self) -> Crew:
        if len(self._crews) < self._limit and all(crew.pinned for crew in self._crews):
            self._crews.append(Crew(f"{self._name}-sync{len(self._crews)}"))
            self._crews[-1].hire()
        return min(self._crews, key=lambda crew: crew.pinned)
