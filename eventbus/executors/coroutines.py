"""Runs coroutines on the process's one event loop."""

import asyncio
import functools
import os
import threading
import time
from collections.abc import Awaitable, Sequence

from eventbus.conf import Connection
from eventbus.core.work import Run
from eventbus.declare.handlers import Handler
from eventbus.executors.jobs import InProcessExecutor, Job
from eventbus.executors.sync_threads import Lease, SyncThreads, lease
from eventbus.ports.executor import Report

_starting = threading.Lock()


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for all subscribers, so that they can share clients that are bound to a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="eventbus-asyncio", daemon=True).start()
    return loop


class CoroutineExecutor(InProcessExecutor):
    def __init__(
        self, handlers: Sequence[Handler], connection: Connection, report: Report, threads: int
    ) -> None:
        super().__init__(handlers, connection, report)
        self._sync_threads = SyncThreads(handlers[0].subscriber.name, threads)
        # The event loop keeps only weak references to its tasks.
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        with _starting:
            self._loop = _event_loop(os.getpid())

    def submit(self, runs: Sequence[Run]) -> None:
        self._loop.call_soon_threadsafe(self._start, [self._open(run) for run in runs])

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._sync_threads.shutdown)

    def _start(self, jobs: list[Job]) -> None:
        self._sync_threads.adopt()
        for job in jobs:
            self._tasks[job] = self._loop.create_task(self._work(job))

    async def _work(self, job: Job) -> None:
        call, todo, timeout = job.call, job.todo, job.handler.timeout
        calls, error = 0, None
        lease.set(held := Lease())
        job.since = started = time.monotonic()
        while todo:
            try:
                unit = todo.popleft()
            except IndexError:
                break
            try:
                await (call(unit) if timeout is None else _within(timeout, call(unit)))
            except BaseException as raised:
                error = raised
                break
            calls += 1
        held.ended = True
        if held.crew is not None:
            await held.end()
        del self._tasks[job]
        self._finish(job, calls, error, time.monotonic() - started)


async def _within(seconds: float, attempt: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(seconds) as limit:
            await attempt
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"The attempt took more than {seconds:g} s.") from error.__cause__
        raise
