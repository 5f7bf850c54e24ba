"""Finds the event that kills its process, by running the suspects one at a time."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from eventbus.core.work import Failure, Outcome, Run
from eventbus.database.retrying import Abandoned, retry_forever
from eventbus.database.waits import use_own_connections
from eventbus.executors.base import Report
from eventbus.executors.thread_pool import ThreadPool
from eventbus.store.claims import Claim

MAX_DEATHS = 3
_ALONE_FOR = (2.0, 10.0, 60.0)
"""Seconds for which a suspect keeps the others waiting, by the deaths counted against it."""

# Subscribers die together, so they take turns together.
_turn = threading.Lock()
_on_last_trial: list[Callable[[], object]] = []
"""For each suspect that has outlasted its last turn: takes the death counted in advance back."""


@dataclass
class _SuspectRun:
    run: Run
    claim: Claim
    ended: threading.Event = field(default_factory=threading.Event)
    recalled: bool = False
    acquitted: bool = False


def _use_own_connections() -> bool:
    use_own_connections()
    return True


class CrashIsolator:
    """A suspect has its row before it starts, and loses it only if the process outlives it."""

    def __init__(self, name: str, start: Callable[[Run], None], report: Report) -> None:
        self._name = name
        self._start = start
        self._report = report
        self._trials: dict[int, _SuspectRun] = {}
        self._crew = ThreadPool(f"{name}-probation")
        self._closed = threading.Event()

    def submit(self, run: Run, claim: Claim) -> None:
        if not self._crew.size:
            self._crew.hire()
            self._crew.put(_use_own_connections)
        self._trials[run.number] = trial = _SuspectRun(run, claim)
        self._crew.put(partial(self._try, trial))

    def recall(self, run: Run) -> None:
        if trial := self._trials.get(run.number):
            trial.recalled = True

    def is_recalled(self, run: Run) -> bool:
        return self._trials[run.number].recalled

    def ended(self, run: Run) -> None:
        if trial := self._trials.pop(run.number, None):
            trial.ended.set()
            self._crew.put(partial(self._acquit, trial))

    def close(self) -> None:
        self._closed.set()
        self._crew.retire(self._crew.size)

    def _try(self, trial: _SuspectRun) -> bool:
        run = trial.run
        with _turn, contextlib.suppress(Abandoned):
            if trial.recalled:
                trial.acquitted = True
                self._report(Outcome(run, 0))
                return True
            # The next death would be no proof against one that is no longer alone.
            while _on_last_trial:
                _on_last_trial.pop()()
            deaths = retry_forever(
                self._name,
                "record a suspect event",
                partial(trial.claim.accuse, run.deliveries[0]),
                self._closed,
            )
            if deaths >= MAX_DEATHS:
                text = f"The process died {deaths} times while it was handling this event alone."
                self._report(Outcome(run, 0, Failure("ProcessDied", text, retry=False)))
            else:
                self._start(run)
            if trial.ended.wait(_ALONE_FOR[min(deaths, MAX_DEATHS - 1)]):
                self._acquit(trial)
            elif deaths == MAX_DEATHS - 1:
                _on_last_trial.append(partial(self._take_back, trial, deaths))
        return True

    def _take_back(self, trial: _SuspectRun, deaths: int) -> None:
        take_back = partial(trial.claim.acquit, trial.run.deliveries[0], keep=deaths)
        with contextlib.suppress(Abandoned):
            retry_forever(self._name, "clear a suspect event", take_back, self._closed)

    def _acquit(self, trial: _SuspectRun) -> bool:
        if not trial.acquitted:
            trial.acquitted = True
            acquit = partial(trial.claim.acquit, trial.run.deliveries[0])
            with contextlib.suppress(Abandoned):
                retry_forever(self._name, "clear a suspect event", acquit, self._closed)
        return True
