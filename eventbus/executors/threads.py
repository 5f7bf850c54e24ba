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
from eventbus.executors.calls import prepare, prepare_direct
from eventbus.executors.jobs import InProcessExecutor, Job
from eventbus.executors.shared_pool import open_queue, thread_count
from eventbus.tracing.context import current_run

logger = logging.getLogger("eventbus")


class ThreadExecutor(InProcessExecutor):
    """Each run takes one of the subscriber's threads. One past its timeout is replaced."""

    def __init__(
        self, handlers: Sequence[Handler], connection: Connection, group: str, report: Report
    ) -> None:
        super().__init__(handlers, connection, group, report)
        subscriber = handlers[0].subscriber
        self._threads = open_queue(subscriber, subscriber.name)
        for name, (handler, call) in self._calls.items():
            if handler.dedupe and has_one_writer(connection.database):
                serialized = partial(serialize_sqlite_write, connection.database, call)
                self._calls[name] = handler, serialized
            elif direct := prepare_direct(handler, connection):
                self._direct_calls[name] = direct
        self.direct_handlers = self._direct_calls.keys()

    @staticmethod
    def pool_size(subscriber: SubscriberOptions) -> PoolSize:
        # A run waits behind each thread, so that a thread never waits for the loop.
        return PoolSize(2 * thread_count(subscriber), stretches=True)

    @staticmethod
    def inline(handler: Handler, connection: Connection) -> InlineCall:
        call = prepare(handler, connection, handler.target)
        return lambda unit, retries: call(unit)

    def submit(self, runs: Sequence[Run]) -> None:
        for run in runs:
            job = self._open(run)
            self._threads.put(partial(self._work, job), tag=job)

    def close(self) -> None:
        self._threads.close()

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
        record = job.run.items[job.size - 1].record
        text = (
            "%s is past its timeout of %g s on %s. Running code cannot be interrupted, so that "
            "aggregate waits for it to end."
        )
        position = f"{record.topic}[{record.partition}]@{record.offset}"
        logger.warning(text, job.handler.name, job.handler.timeout, position)
        return self._threads.replace_thread(job)
