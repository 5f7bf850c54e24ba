"""Runs plain functions on threads, and waits for the futures that they return."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from eventbus.conf import Connection
from eventbus.core.work import PoolSize, Progress, Run
from eventbus.database.sqlite import has_one_writer, serialize_sqlite_write
from eventbus.declare.handlers import Handler
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.executors.base import InlineCall, Report
from eventbus.executors.calls import prepare
from eventbus.executors.jobs import InProcessExecutor, Job
from eventbus.executors.thread_pool import ThreadPool
from eventbus.tracing.context import current_run

logger = logging.getLogger("eventbus")

_LEAST_REPLACEMENTS = 16


class ThreadExecutor(InProcessExecutor):
    """At most `concurrency` calls at once, not counting those past their timeout."""

    def __init__(
        self, handlers: Sequence[Handler], connection: Connection, group: str, report: Report
    ) -> None:
        super().__init__(handlers, connection, group, report)
        self._concurrency = handlers[0].subscriber.concurrency
        self._pool = ThreadPool(handlers[0].subscriber.name)
        self._replaced: list[Job] = []
        """Jobs past their timeout, for each of which the pool has one more thread."""
        for name, (handler, call) in self._calls.items():
            if handler.dedupe and has_one_writer(connection.database):
                serialized = partial(serialize_sqlite_write, connection.database, call)
                self._calls[name] = handler, serialized

    @staticmethod
    def pool_size(subscriber: SubscriberOptions) -> PoolSize:
        # A run waits behind each thread, so that a thread never waits for the loop.
        return PoolSize(2 * subscriber.concurrency)

    @staticmethod
    def inline(handler: Handler, connection: Connection) -> InlineCall:
        call = prepare(handler, connection, handler.target)
        return lambda unit, retries: call(unit)

    def submit(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self._pool.put(partial(self._work, self._open(run)))
        if self._replaced:
            self._remove_replacements()
        self._pool.grow_to(min(self._concurrency + len(self._replaced), len(self._jobs)))

    def watch(self, now: float) -> None:
        super().watch(now)
        self._remove_replacements()

    def close(self) -> None:
        self._pool.remove_threads(self._pool.size)

    def _work(self, job: Job) -> bool:
        call, todo, calls, error = job.call, job.todo, 0, None
        current_run.set(job.run)
        job.since = started = time.monotonic()
        while todo:
            try:
                unit = todo.popleft()
            except IndexError:
                break
            try:
                result = call(unit)
            except BaseException as raised:
                error = raised
                break
            if result is not None and isinstance(result, Future):
                self._await(job, calls, result, started)
                return True
            calls += 1
        self._finish(job, calls, error, time.monotonic() - started)
        return error is None

    def _await(self, job: Job, calls: int, future: Future[Any], started: float) -> None:
        def resolved(_: object) -> None:
            error = future.exception()
            succeeded = calls + 1 if error is None else calls
            self._finish(job, succeeded, error, time.monotonic() - started)

        job.future = future
        self._report(Progress(job.run, calls, frees_slot=True))
        future.add_done_callback(resolved)

    def _replace_worker(self, job: Job) -> bool:
        if job.handler.timeout is None:
            return False
        record = job.run.deliveries[job.size - 1].record
        text = (
            "%s is past its timeout of %g s on %s. Running code cannot be interrupted, so that "
            "aggregate waits for it to end."
        )
        position = f"{record.topic}[{record.partition}]@{record.offset}"
        logger.warning(text, job.handler.name, job.handler.timeout, position)
        if job.future or len(self._replaced) >= max(self._concurrency, _LEAST_REPLACEMENTS):
            return False
        self._replaced.append(job)
        self._pool.grow_to(self._pool.size + 1)
        return True

    def _remove_replacements(self) -> None:
        for job in [job for job in self._replaced if job.run.number not in self._jobs]:
            self._replaced.remove(job)
            self._pool.remove_threads(1)
