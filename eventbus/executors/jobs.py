"""What the thread and coroutine executors share: runs whose later calls can be cancelled."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from eventbus.conf import Connection
from eventbus.core.work import Outcome, Progress, Run
from eventbus.declare.handlers import Handler
from eventbus.executors.base import HUNG_AFTER, Executor, Report
from eventbus.executors.calls import prepare
from eventbus.executors.failures import OwnershipLapsed, failure_of
from eventbus.tracing.context import Call, Unit

_SLOW_AFTER = 0.025
"""Seconds after which a run of several calls is taken to have met a slow event."""
_ONE_LANE_SLOW_AFTER = 0.3


@dataclass(eq=False, slots=True)
class Job:
    """A run in progress. Its worker takes calls from the left of `todo`, while the loop may empty
    it from the right. Each call goes to exactly one of them.
    """

    run: Run
    handler: Handler
    """In a mixed run, it is the running call's only once that `is_last_call`."""
    call: Call
    todo: deque[Unit]
    size: int
    """How many calls it has, not counting those that were cancelled."""
    is_last_call: bool
    since: float | None = None
    """The latest time at which the call now running may have begun."""
    hung: bool = False
    future: Future[Any] | None = None

    def cancel_remaining(self) -> int:
        """Takes back the calls that have not begun. Returns how many have."""
        self.is_last_call = True
        try:
            while True:
                self.todo.pop()
                self.size -= 1
        except IndexError:
            return self.size


class InProcessExecutor(Executor):
    """When a call turns out slow, the rest of its run goes back to the engine for other workers."""

    def __init__(
        self, handlers: Sequence[Handler], connection: Connection, group: str, report: Report
    ) -> None:
        self._calls = {
            handler.name: (handler, prepare(handler, connection, handler.target))
            for handler in handlers
        }
        self._direct_calls: dict[str, Call] = {}
        self._report = report
        self._jobs: dict[int, Job] = {}

    def cancel(self, run: Run) -> None:
        if (job := self._jobs.get(run.number)) is None:
            return
        if begun := job.cancel_remaining():
            job.handler = self._handler_of(job, begun - 1)
            self._report(Progress(run, begun - 1))
        else:
            del self._jobs[run.number]
            self._report(Outcome(run, 0))

    def watch(self, now: float) -> None:
        for job in list(self._jobs.values()):
            if job.since is None or job.hung or now - job.since < _SLOW_AFTER:
                continue
            if not job.is_last_call:
                if job.run.one_lane and now - job.since < _ONE_LANE_SLOW_AFTER:
                    continue
                self.cancel(job.run)
                if job.size > 1:
                    job.since = now
            elif now - job.since >= (job.handler.timeout or HUNG_AFTER):
                job.hung = True
                replaced = self._replace_worker(job)
                self._report(Progress(job.run, job.size - 1, hung=True, frees_slot=replaced))

    def _replace_worker(self, job: Job) -> bool:
        """Returns whether the hung job no longer takes up one of the pool's slots."""
        return False

    def _open(self, run: Run) -> Job:
        handler, call = self._calls[run.handler]
        if run.events:
            call = self._call_own_handler if run.is_mixed else self._direct_calls[run.handler]
        items: Any = run.items
        todo: deque[Unit] = deque(items if handler.policy.batch is None else [items])
        self._jobs[run.number] = job = Job(run, handler, call, todo, len(todo), len(todo) == 1)
        return job

    def _call_own_handler(self, event: Any) -> Any:
        return self._direct_calls[event.route.handler](event)

    def _handler_of(self, job: Job, call: int) -> Handler:
        return self._calls[job.run.items[call].handler][0]

    def _finish(self, job: Job, calls: int, error: BaseException | None, seconds: float) -> None:
        """`calls` have succeeded. With neither that nor an error, `cancel` took them all."""
        if not calls and error is None:
            return
        run = job.run
        self._jobs.pop(run.number, None)
        done = calls if job.handler.policy.batch is None else calls * len(run.items)
        failure = None
        if error is not None and not isinstance(error, OwnershipLapsed):
            failure = failure_of(error, self._handler_of(job, calls).policy.retry)
        self._report(Outcome(run, done, failure, seconds))
