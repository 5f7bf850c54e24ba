"""Runs coroutines on the process's one event loop."""

import asyncio
import contextlib
import functools
import os
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context, copy_context

from asgiref.sync import async_to_sync

from eventbus.conf import Connection
from eventbus.core.work import PoolSize, Run
from eventbus.declare.handlers import Handler
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.executors.base import InlineCall, Report
from eventbus.executors.calls import isolated, prepare
from eventbus.executors.jobs import InProcessExecutor, Job
from eventbus.executors.shared_pool import open_queue
from eventbus.executors.sync_threads import DefaultThreads, SyncCalls, SyncThreads, sync_calls
from eventbus.tracing.context import current_run

_LEAST_RECHECK = 0.02
_starting = threading.Lock()


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for all subscribers, so that they can share clients that are bound to a loop."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(DefaultThreads())
    threading.Thread(
        target=_keep_running, args=[loop], name="eventbus-asyncio", daemon=True
    ).start()
    return loop


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """A `sys.exit()` in any task ends `run_forever`, which would leave every coroutine hanging."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


class CoroutineExecutor(InProcessExecutor):
    def __init__(
        self, handlers: Sequence[Handler], connection: Connection, group: str, report: Report
    ) -> None:
        super().__init__(handlers, connection, group, report)
        subscriber = handlers[0].subscriber
        self._sync_threads = SyncThreads(open_queue(subscriber, f"{subscriber.name}-sync"))
        # The event loop keeps only weak references to its tasks.
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._unstarted: dict[Job, Callable[[], None]] = {}
        with _starting:
            self._loop = _event_loop(os.getpid())

    @staticmethod
    def pool_size(subscriber: SubscriberOptions) -> PoolSize:
        return PoolSize(subscriber.async_concurrency)

    @staticmethod
    def inline(handler: Handler, connection: Connection) -> InlineCall:
        call = isolated(async_to_sync(prepare(handler, connection, handler.target)), handler.name)
        return lambda unit, retries: call(unit)

    def submit(self, runs: Sequence[Run]) -> None:
        self._loop.call_soon_threadsafe(self._start, [self._open(run) for run in runs])

    def watch(self, now: float) -> None:
        super().watch(now)
        if self._unstarted:
            self._loop.call_soon_threadsafe(self._restart_cancelled)

    def close(self) -> None:
        self._sync_threads.queue.close()

    def _start(self, jobs: list[Job]) -> None:
        self._sync_threads.activate()
        for job in jobs:
            job.since = time.monotonic()
            self._continue(job, 0, job.since, copy_context())

    def _continue(self, job: Job, calls: int, started: float, clean: Context) -> None:
        work = self._work(job, calls, started, clean)
        self._tasks[job] = self._loop.create_task(work, context=clean.copy())
        self._unstarted[job] = functools.partial(self._continue, job, calls, started, clean)

    def _restart_cancelled(self) -> None:
        """A handler may cancel every task. One that has not started would never report."""
        for job, start in list(self._unstarted.items()):
            if self._tasks[job].cancelled():
                start()

    async def _work(self, job: Job, calls: int, started: float, clean: Context) -> None:
        """A task costs more than a quick call, so calls share one until one changes its context."""
        del self._unstarted[job]
        call, todo, timeout = job.call, job.todo, job.handler.timeout
        error: BaseException | None = None
        current_run.set(job.run)
        synchronous = SyncCalls(job.handler.name)
        sync_calls.set(synchronous)
        before = copy_context() if len(todo) > 1 else None
        while todo:
            try:
                unit = todo.popleft()
            except IndexError:
                break
            try:
                await (call(unit) if timeout is None else _within(timeout, call(unit), synchronous))
            except BaseException as raised:
                error = raised
            if synchronous.were_made:
                error = await synchronous.end(error)
            if error is not None:
                # The retry must not run beside a thread that this attempt has left running.
                for running in synchronous.abandoned:
                    with contextlib.suppress(BaseException):
                        await asyncio.wrap_future(running)
                break
            calls += 1
            if todo and (
                synchronous.were_made or synchronous.abandoned or copy_context() != before
            ):
                self._continue(job, calls, started, clean)
                return
        synchronous.has_ended = True
        del self._tasks[job]
        self._finish(job, calls, error, time.monotonic() - started)


async def _within(seconds: float, attempt: Awaitable[None], synchronous: SyncCalls) -> None:
    """The wait for a thread does not count: another aggregate or subscriber may have them all."""
    loop = asyncio.get_running_loop()
    due_at = loop.time() + seconds
    timer: asyncio.TimerHandle

    def expire() -> None:
        nonlocal timer
        if (left := due_at + synchronous.seconds_queued() - loop.time()) > 0:
            timer = loop.call_later(max(left, _LEAST_RECHECK), expire)
        else:
            limit.reschedule(due_at)

    timer = loop.call_at(due_at, expire)
    try:
        async with asyncio.timeout(None) as limit:
            await attempt
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"The attempt took more than {seconds:g} s.") from error.__cause__
        raise
    finally:
        timer.cancel()
