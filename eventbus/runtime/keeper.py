"""The thread that does a subscriber's database work, so that its loop never waits for it."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

from django.db import transaction

from eventbus.core.commands import Forget, Load, Park
from eventbus.core.engine import Engine
from eventbus.core.lanes import Inheritance, NotYet
from eventbus.core.records import Partition
from eventbus.core.work import LaneKey
from eventbus.models import DeadLetter
from eventbus.ports.broker import Assignment
from eventbus.ports.executor import Fence
from eventbus.runtime.persistence import Abandoned, close_connections, explain, persist
from eventbus.runtime.plan import Plan
from eventbus.runtime.router import Router
from eventbus.store.claims import Claim, Superseded
from eventbus.store.letters import Letters, wished_for
from eventbus.store.turns import in_turn

logger = logging.getLogger("eventbus")

T = TypeVar("T")
Errand = Park | Forget | Load
Reply = Callable[[], None]

_ERRANDS_A_TRANSACTION = 200
_LOOK_EVERY = 0.5


class Client(Protocol):
    """The loop. Only `post` may be called from here; the rest is for what is posted."""

    engine: Engine

    def post(self, action: Reply) -> None: ...
    def superseded(self, partition: Partition, epoch: int) -> None: ...
    def buried(self, dead_letter: DeadLetter) -> None: ...


@dataclass(eq=False)
class _Tenure:
    epoch: int
    claim: Claim
    letters: Letters
    ended: bool = False
    has_rows: bool = False
    handed_over: set[LaneKey] = field(default_factory=set)
    fenced: set[LaneKey] = field(default_factory=set)


class Keeper:
    """Does what it is given in order, and gives up on nothing while the subscriber runs."""

    def __init__(self, plan: Plan, router: Router, fence: Fence | None, client: Client) -> None:
        self._plan = plan
        self._router = router
        self._fence = fence
        self._client = client
        self._tenures: dict[int, _Tenure] = {}
        self._unreleased: dict[int, _Tenure] = {}
        """The loop's own view, which is ahead of the queue."""
        self._postponed: list[Errand | Reply] = []
        """Queued again at the next look, so that what they wait for holds up nothing else."""
        self._fence_is_down = False
        self._queue: queue.SimpleQueue[Errand | Reply] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._next_look = 0.0
        self.put: Callable[[Errand | Reply], None] = self._queue.put

    def claim(self, assignment: Assignment, epoch: int) -> Claim:
        plan = self._plan
        claim = Claim(plan.name, plan.group, assignment.partition, plan.connection.database)
        tenure = _Tenure(epoch, claim, Letters(claim, self._router))
        self._unreleased[epoch] = tenure
        self.put(partial(self._take, tenure, assignment))
        return claim

    def release(self, epoch: int, action: Callable[[], None]) -> None:
        """Ends a tenure with `action`, once everything given before is done."""

        def end() -> None:
            self._tenures.pop(epoch, None)
            self._persist("let a partition go in the database", action)

        self._unreleased.pop(epoch).ended = True
        self.put(end)

    def close(self) -> None:
        self._closed.set()
        self.put(lambda: None)

    def run(self) -> None:
        with contextlib.suppress(Abandoned):
            while not self._closed.is_set():
                watching = self._postponed or any(
                    tenure.has_rows or tenure.handed_over or tenure.fenced
                    for tenure in self._tenures.values()
                )
                if not watching and self._queue.empty():
                    close_connections()
                self.step(_LOOK_EVERY if watching else None)
        close_connections()

    def step(self, timeout: float | None) -> None:
        errands: list[Errand] = []
        with contextlib.suppress(queue.Empty):
            item = self._queue.get(timeout=timeout)
            while True:
                if callable(item):
                    self._run(errands)
                    errands = []
                    item()
                    break
                errands.append(item)
                if len(errands) == _ERRANDS_A_TRANSACTION:
                    break
                item = self._queue.get_nowait()
        self._run(errands)
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY
            self._look()

    def _persist(self, what: str, action: Callable[[], T]) -> T:
        attempt = partial(in_turn, self._plan.connection.database, action, urgent=True)
        return persist(self._plan.name, what, attempt, self._closed)

    def _take(self, tenure: _Tenure, assignment: Assignment) -> None:
        claim, what = tenure.claim, "claim a partition in the database"
        if not (tenure.ended or self._put_up_fence(tenure)):
            self._postponed.append(partial(self._take, tenure, assignment))
            return

        def take() -> bool:
            # After an outage the partition may be another's by now, and must not be taken from it.
            if tenure.ended:
                raise Abandoned
            return claim.take(assignment.offset)

        try:
            suspicious = self._persist(what, take)
        except Abandoned:
            return
        if tenure.ended:
            return
        stored = self._persist(what, tenure.letters.survey)
        tenure.has_rows = stored.below > 0
        tenure.handed_over = self._persist(what, claim.busy_lanes)
        if suspicious and (assignment.end > assignment.offset or stored.released):
            logger.warning(
                "%s has died more than once at %s@%d, so it runs events from there singly for a "
                "while, to find out whether one of them kills it.",
                *(self._plan.name, claim.partition, assignment.offset),
            )
        self._tenures[tenure.epoch] = tenure
        left = Inheritance(
            held=stored.held,
            released=stored.released,
            stored_below=min(stored.below, assignment.end),
            busy=tenure.handed_over | tenure.fenced,
            suspects_below=assignment.end if suspicious else 0,
        )
        self._tell(self._client.engine.inherit, tenure, left)

    def _put_up_fence(self, tenure: _Tenure) -> bool:
        try:
            tenure.fenced = self._fence.claim(tenure.claim.partition) if self._fence else set()
        except Exception as error:
            if not self._fence_is_down:
                text = "%s waits to fence its Celery tasks in Redis: %s"
                logger.warning(text, self._plan.name, explain(error))
            self._fence_is_down = True
        else:
            self._fence_is_down = False
        return not self._fence_is_down

    def _run(self, errands: Sequence[Errand]) -> None:
        by_epoch: dict[int, list[Errand]] = {}
        for errand in errands:
            by_epoch.setdefault(errand.epoch, []).append(errand)
        for epoch, group in by_epoch.items():
            if tenure := self._tenures.get(epoch):
                tenure.has_rows = True
                work = partial(self._perform, tenure.letters, group)
                for reply in self._fenced(tenure, "store dead letters", work) or ():
                    self._client.post(reply)

    def _perform(self, letters: Letters, errands: Sequence[Errand]) -> list[Reply]:
        engine = self._client.engine
        replies: list[Reply] = []
        for errand in errands:
            if isinstance(errand, Forget):
                letters.forget(errand.deliveries)
            elif isinstance(errand, Park):
                if errand.verdict is not None:
                    replies.append(partial(self._client.buried, letters.bury(errand.verdict)))
                letters.park(errand.waiting)
                replies.append(partial(engine.parked, errand))
            else:
                try:
                    rows = letters.load(errand.lane, errand.count, errand.size)
                except NotYet:
                    replies.append(partial(self.put, partial(self._postponed.append, errand)))
                else:
                    replies.append(partial(engine.loaded, errand, rows))
        return replies

    def _fenced(self, tenure: _Tenure, what: str, action: Callable[[], T]) -> T | None:
        """`action` in a transaction; None if the partition has another owner by now."""

        def attempt() -> T | None:
            try:
                with transaction.atomic(tenure.claim.using):
                    tenure.claim.verify()
                    return action()
            except Superseded:
                del self._tenures[tenure.epoch]
                self._tell(self._client.superseded, tenure)
                return None

        return self._persist(what, attempt)

    def _look(self) -> None:
        while self._postponed:
            self.put(self._postponed.pop(0))
        tenures = {tenure.claim: tenure for tenure in self._tenures.values()}
        with_rows = [claim for claim, tenure in tenures.items() if tenure.has_rows]
        for claim in self._persist("look for replays", partial(wished_for, with_rows)):
            self._fenced(tenures[claim], "look for replays", partial(self._grant, tenures[claim]))
            self._next_look = 0.0
            self.put(lambda: None)
        for tenure in tenures.values():
            if tenure.handed_over or tenure.fenced:
                self._look_for_freed(tenure)

    def _grant(self, tenure: _Tenure) -> None:
        # Told before the commit, whose answer may be lost. The loads that follow wait for it.
        for lane in tenure.letters.take_wishes():
            self._tell(self._client.engine.released, tenure, lane)

    def _look_for_freed(self, tenure: _Tenure) -> None:
        before = tenure.handed_over | tenure.fenced
        try:
            if tenure.handed_over:
                tenure.handed_over &= tenure.claim.busy_lanes()
            if tenure.fenced and self._fence is not None:
                tenure.fenced &= self._fence.busy(tenure.claim.partition, tenure.fenced)
        except Exception:
            logger.debug("Cannot tell which lanes are still running elsewhere.", exc_info=True)
            close_connections()
        for lane in before - tenure.handed_over - tenure.fenced:
            self._tell(self._client.engine.freed, tenure, lane)

    def _tell(self, method: Callable[..., None], tenure: _Tenure, *more: object) -> None:
        self._client.post(partial(method, tenure.claim.partition, tenure.epoch, *more))
