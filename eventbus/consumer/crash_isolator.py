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

# A process's subscribers die together, so their suspects take turns together.
_turn = threading.Lock()
_no_longer_alone: list[Callable[[], object]] = []
"""For each suspect that has outlasted its last turn, a function that uncounts its start."""


@dataclass
class _SuspectRun:
    run: Run
    claim: Claim
    ended: threading.Event = field(default_factory=threading.Event)
    is_cancelled: bool = False
    is_recorded: bool = False


class CrashIsolator:
    """Records each suspect's start in the database, and clears that if the process outlives it.

    So a start that is still recorded counts as a death. After `MAX_DEATHS`, the event becomes a
    dead letter without running. The loop calls it, and a thread of its own does the waiting.
    """

    def __init__(self, name: str, start: Callable[[Run], None], report: Report) -> None:
        self._name = name
        self._start = start
        self._report = report
        self._suspects: dict[Run, _SuspectRun] = {}
        self._queue = ThreadPool(f"{name}-isolator", 1, use_own_connections).open_queue()
        self._closed = threading.Event()

    def submit(self, run: Run, claim: Claim) -> None:
        self._suspects[run] = suspect = _SuspectRun(run, claim)
        self._queue.put(partial(self._run_alone, suspect))

    def cancel(self, run: Run) -> None:
        if suspect := self._suspects.get(run):
            suspect.is_cancelled = True

    def is_cancelled(self, run: Run) -> bool:
        return self._suspects[run].is_cancelled

    def ended(self, run: Run) -> None:
        if suspect := self._suspects.pop(run, None):
            suspect.ended.set()
            self._queue.put(partial(self._clear, suspect))

    def close(self) -> None:
        self._closed.set()
        self._queue.close()

    def _run_alone(self, suspect: _SuspectRun) -> bool:
        run = suspect.run
        with _turn, contextlib.suppress(Abandoned):
            if suspect.is_cancelled:
                self._report(Outcome(run, 0))
                return True
            # The next death would be no proof against a suspect that now has company.
            while _no_longer_alone:
                _no_longer_alone.pop()()
            suspect.is_recorded = True
            record = partial(suspect.claim.record_start, run.deliveries[0])
            deaths = retry_forever(self._name, "record a suspect event", record, self._closed)
            if deaths >= MAX_DEATHS:
                text = f"The process died {deaths} times while it was handling this event alone."
                self._report(Outcome(run, 0, Failure("ProcessDied", text, retry=False)))
            else:
                self._start(run)
            if suspect.ended.wait(_ALONE_FOR[min(deaths, MAX_DEATHS - 1)]):
                self._clear(suspect)
            elif deaths == MAX_DEATHS - 1:
                _no_longer_alone.append(partial(self._clear_start, suspect, keep=deaths))
        return True

    def _clear(self, suspect: _SuspectRun) -> bool:
        if suspect.is_recorded:
            suspect.is_recorded = False
            self._clear_start(suspect, keep=0)
        return True

    def _clear_start(self, suspect: _SuspectRun, keep: int) -> None:
        clear = partial(suspect.claim.clear_start, suspect.run.deliveries[0], keep)
        with contextlib.suppress(Abandoned):
            retry_forever(self._name, "clear a suspect event", clear, self._closed)
