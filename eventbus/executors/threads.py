"""Runs plain functions on threads, and waits for the futures that they return."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from eventbus.conf import Connection
from eventbus.core.work import Progress, Run
from eventbus.database.sqlite import has_one_writer, serialize_sqlite_write
from eventbus.declare.handlers import Handler
from eventbus.executors.base import Report
from eventbus.executors.jobs import InProcessExecutor, Job
from eventbus.executors.thread_pool import ThreadPool
from eventbus.tracing.context import current_run

logger = logging.getLogger("eventbus")

_LEAST_REPLACEMENTS = 16


class ThreadExecutor(InProcessExecutor):
    """At most `concurrency` calls at once, not counting those past their timeout."""

    def __init__(
        self, handlers: Sequence[Handler], connection: Connection, report: Report, concurrency: int
    ) -> None:
        super().__init__(handlers, connection, report)
        self._concurrency = concurrency
        self._crew = ThreadPool(handlers[0].subscriber.name)
        self._replaced: list[Job] = []
        for name, (handler, call) in self._calls.items():
            if handler.dedupe and has_one_writer(connection.database):
                self._calls[name] = (
                    handler,
                    partial(serialize_sqlite_write, connection.database, call),
                )

    def submit(self, runs: Sequence[Run]) -> None:
        crew = self._crew
        for run in runs:
            crew.put(partial(self._work, self._open(run)))
        if self._replaced:
            self._retire_replacements()
        while crew.size < min(self._concurrency + len(self._replaced), len(self._jobs)):
            crew.hire()

    def watch(self, now: float) -> None:
        super().watch(now)
        self._retire_replacements()

    def close(self) -> None:
        self._crew.retire(self._crew.size)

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
            self._finish(job, calls + (error is None), error, time.monotonic() - started)

        job.future = future
        self._report(Progress(job.run, calls, frees_slot=True))
        future.add_done_callback(resolved)

    def _replace_worker(self, job: Job) -> bool:
        if job.handler.timeout is None:
            return False
        record = job.run.deliveries[job.size - 1].record
        logger.warning(
            "%s is past its timeout of %g s on %s[%d]@%d. Running code cannot be interrupted, so "
            "that aggregate waits for it to end.",
            *(job.handler.name, job.handler.timeout, record.topic, record.partition, record.offset),
        )
        if job.future or len(self._replaced) >= max(self._concurrency, _LEAST_REPLACEMENTS):
            return False
        self._replaced.append(job)
        self._crew.hire()
        return True

    def _retire_replacements(self) -> None:
        for job in [job for job in self._replaced if job.run.number not in self._jobs]:
            self._replaced.remove(job)
            self._crew.retire()
