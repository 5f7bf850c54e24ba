"""What the in-process executors share: runs whose remainder can be taken back."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from eventbus.conf import Connection
from eventbus.core.work import Outcome, Progress, Run
from eventbus.declare.handlers import Handler
from eventbus.executors.base import HUNG_AFTER, Report
from eventbus.executors.calls import Call, prepare
from eventbus.executors.failures import OwnershipLapsed, failure_of
from eventbus.tracing.context import Unit

_CUT_AFTER = 0.025
"""Seconds after which a chunk is taken to have met a slow event."""
_CUT_ONE_LANE_AFTER = 0.15


class Job:
    """A worker takes calls from the left of `todo` while the loop may empty it from the right.

    Each call goes to exactly one of them, and a worker takes the next only after a success.
    """

    __slots__ = ("call", "future", "handler", "hung", "is_cut", "run", "since", "size", "todo")

    def __init__(self, run: Run, handler: Handler, call: Call) -> None:
        self.run = run
        self.handler = handler
        self.call = call
        self.todo: deque[Unit] = deque(
            run.deliveries if handler.policy.batch is None else [run.deliveries]
        )
        self.size = len(self.todo)
        self.since: float | None = None
        """The latest time at which the call now running may have begun."""
        self.is_cut = self.size == 1
        self.hung = False
        self.future: Future[Any] | None = None

    def cut(self) -> int:
        """Takes back the calls that have not begun. Returns how many have."""
        self.is_cut = True
        try:
            while True:
                self.todo.pop()
                self.size -= 1
        except IndexError:
            return self.size


class InProcessExecutor:
    def __init__(self, handlers: Sequence[Handler], connection: Connection, report: Report) -> None:
        self._calls = {
            handler.name: (handler, prepare(handler, connection, handler.target))
            for handler in handlers
        }
        self._report = report
        self._jobs: dict[int, Job] = {}

    def recall(self, run: Run) -> None:
        if (job := self._jobs.get(run.number)) is None:
            return
        if begun := job.cut():
            self._report(Progress(run, begun - 1))
        else:
            del self._jobs[run.number]
            self._report(Outcome(run, 0))

    def watch(self, now: float) -> None:
        for job in list(self._jobs.values()):
            if job.since is None or job.hung or now - job.since < _CUT_AFTER:
                continue
            if not job.is_cut:
                if job.run.one_lane and now - job.since < _CUT_ONE_LANE_AFTER:
                    continue
                self.recall(job.run)
                if job.size > 1:
                    job.since = now
            elif now - job.since >= (job.handler.timeout or HUNG_AFTER):
                job.hung = True
                replaced = self._replace_worker(job)
                self._report(Progress(job.run, job.size - 1, hung=True, frees_slot=replaced))

    def _replace_worker(self, job: Job) -> bool:
        return False

    def _open(self, run: Run) -> Job:
        self._jobs[run.number] = job = Job(run, *self._calls[run.handler])
        return job

    def _finish(self, job: Job, calls: int, error: BaseException | None, seconds: float) -> None:
        """`calls` have succeeded. With neither that nor an error, `recall` took them all."""
        if not calls and error is None:
            return
        run, policy = job.run, job.handler.policy
        self._jobs.pop(run.number, None)
        done = calls if policy.batch is None else calls * len(run.deliveries)
        failure = None
        if error is not None and not isinstance(error, OwnershipLapsed):
            failure = failure_of(error, policy.retry)
        self._report(Outcome(run, done, failure, seconds))
