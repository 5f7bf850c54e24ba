"""The thread that does a subscriber's database work, so that its loop never waits for it."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Protocol

from eventbus.brokers.base import BrokerUnavailable, SavedCommit
from eventbus.consumer.claimed_partition import ClaimedPartition, StoreCommand
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.handover import Handovers
from eventbus.core.commands import DeleteRows, LoadRows, Park
from eventbus.core.engine import Engine
from eventbus.core.lanes import RecoveredState, RoutingDeferred
from eventbus.core.records import Partition
from eventbus.core.work import LaneKey
from eventbus.database.retrying import Attempts, close_connections, explain
from eventbus.database.sqlite import serialize_sqlite_write
from eventbus.database.waits import short_transaction, use_own_connections
from eventbus.declare.registry import subscribed_handlers
from eventbus.models import DeadLetter
from eventbus.store import claims, commits, known_handlers
from eventbus.store.dead_letters import DeadLetterStore, stored_lanes, with_operator_requests
from eventbus.store.handovers import LeaseReader

logger = logging.getLogger("eventbus")

Reply = Callable[[], None]

_ERRANDS_A_TRANSACTION = 200
_LOOK_EVERY = 0.5
_SAVE_COMMITS_EVERY = 5.0
_ANSWER_WITHIN = 30.0


class StoreListener(Protocol):
    """The loop. Only `post` may be called from here; the rest is for what is posted."""

    engine: Engine

    def post(self, action: Reply) -> None: ...
    def superseded(self, partition: Partition, epoch: int) -> None: ...
    def buried(self, dead_letter: DeadLetter) -> None: ...


class RowLocked(Exception):
    """Another transaction has locked a partition's claim."""


class StoreThread:
    """Does each partition's work in the order given, and gives up on none while it is owned.

    Every attempt is bounded. Work that has failed waits for its next attempt while the rest goes
    on, so a lock on one partition's rows stops no other. The public methods are for any thread.
    """

    def __init__(
        self, config: SubscriberConfig, handovers: Handovers, client: StoreListener
    ) -> None:
        self.attempts = Attempts(config.name)
        self._config = config
        self._using = config.connection.database
        self._handovers = handovers
        self._client = client
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._tenures: dict[int, ClaimedPartition] = {}
        self._with_errands: dict[ClaimedPartition, None] = {}
        """In the order of their turns."""
        self._unclaimed: dict[ClaimedPartition, None] = {}
        self._releases: list[tuple[Collection[ClaimedPartition], Reply]] = []
        self._postponed: list[LoadRows] = []
        """Loads that wait for a schema, and are given again at the next look."""
        self._unsaved: dict[Partition, SavedCommit] = {}
        self._leases = LeaseReader()
        self._is_registered = self._is_closing = False
        self._closed = threading.Event()
        self._next_look = self._next_save = 0.0

    def claim(self, tenures: Collection[ClaimedPartition]) -> None:
        def add() -> None:
            self._tenures |= {tenure.epoch: tenure for tenure in tenures}
            self._unclaimed |= dict.fromkeys(tenures)

        self._inbox.put(add)

    def put(self, errand: StoreCommand) -> None:
        self._inbox.put(partial(self._queue, errand))

    def release(self, tenures: Collection[ClaimedPartition], then: Reply) -> None:
        """Ends tenures, after one attempt at what is left of their work. `then` is posted."""
        self._inbox.put(partial(self._releases.append, (tenures, then)))

    def save_commits(self, accepted: Mapping[Partition, SavedCommit]) -> None:
        self._inbox.put(lambda: self._unsaved.update(accepted))

    def saved_commits(self, partitions: Sequence[Partition]) -> Mapping[Partition, SavedCommit]:
        """Waits a bounded time. Raises `BrokerUnavailable`."""
        answer: Future[Mapping[Partition, SavedCommit]] = Future()

        def load() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    found = commits.load(self._config.group, partitions, self._using)
                    found |= {p: self._unsaved[p] for p in partitions if p in self._unsaved}
                    answer.set_result(found)
                except Exception as error:
                    answer.set_exception(error)
                    close_connections()

        self._inbox.put(load)
        try:
            return answer.result(_ANSWER_WITHIN)
        except Exception as error:
            answer.cancel()
            cause = "It gives no answer." if isinstance(error, TimeoutError) else explain(error)
            raise BrokerUnavailable(f"The database cannot say where it left off: {cause}") from None

    def wake(self) -> None:
        self._inbox.put(lambda: None)

    def close(self, timeout: float) -> None:
        """Waits up to `timeout` for the last commits to be saved."""
        self._inbox.put(partial(setattr, self, "_is_closing", True))
        self._closed.wait(timeout)

    def run(self) -> None:
        use_own_connections()
        try:
            while not self._is_closing:
                self._receive(self._work())
            self._next_save = 0.0
            self._save_commits()
        finally:
            self._closed.set()
            close_connections()

    def _queue(self, errand: StoreCommand) -> None:
        if tenure := self._tenures.get(errand.epoch):
            tenure.errands.append(errand)
            self._with_errands[tenure] = None

    def _receive(self, until: float) -> None:
        if until > time.monotonic() and self._inbox.empty():
            if not (self._with_errands or self._watched()):
                close_connections()
            timeout = None if until == math.inf else max(0.0, until - time.monotonic())
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=timeout)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _work(self) -> float:
        """Makes a few attempts. Returns when there will be more to do."""
        self._release()
        self._claim()
        self._run_next_errands()
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY
            self._look()
        self._save_commits()
        due = [self.attempts.due_at(tenure) for tenure in self._with_errands]
        if self._releases:
            due.append(self.attempts.due_at("release"))
        if self._unclaimed or self._postponed or self._watched():
            due.append(self._next_look)
        if self._unsaved:
            due.append(max(self._next_save, self.attempts.due_at("commits")))
        return min(due, default=math.inf)

    def _attempt(self, subject: object, what: str, action: Callable[[], object]) -> bool:
        return self.attempts.make(
            subject, what, partial(serialize_sqlite_write, self._using, action, urgent=True)
        )

    # Claiming and releasing

    def _claim(self) -> None:
        ready = [t for t in self._unclaimed if t.fenced is not None and t.may_claim]
        if not self._unclaimed:
            self.attempts.forget("claim")
        if not ready:
            return
        what = f"claim {_listed(ready)} in the database"
        self._attempt("claim", what, partial(self._take, ready))

    def _take(self, tenures: Sequence[ClaimedPartition]) -> None:
        if not self._is_registered:
            self._register_handlers()
        suspicious = claims.take({tenure.claim: tenure.assignment.offset for tenure in tenures})
        taken = [tenure for tenure in tenures if tenure.claim in suspicious]
        stored = stored_lanes([tenure.letters for tenure in taken]) if taken else {}
        for tenure, busy in self._busy_lanes(taken).items():
            del self._unclaimed[tenure]
            rows, assignment = stored[tenure.letters], tenure.assignment
            tenure.has_rows, tenure.busy = rows.below > 0, busy
            has_suspects = suspicious[tenure.claim]
            if has_suspects and (assignment.end > assignment.offset or rows.released):
                logger.warning(
                    "%s has died more than once at %s@%d, so it runs events from there singly for "
                    "a while, to find out whether one of them kills it.",
                    *(self._config.name, assignment.partition, assignment.offset),
                )
            left = RecoveredState(
                held=rows.held,
                released=rows.released,
                stored_below=min(rows.below, assignment.end),
                busy=busy,
                suspects_below=assignment.end if has_suspects else 0,
            )
            self._tell(self._client.engine.inherit, tenure, left)
        if len(taken) < len(tenures):
            raise RowLocked("Another process has locked its row in eventbus_ownership.")

    def _register_handlers(self) -> None:
        config, declared = self._config, subscribed_handlers() if self._config.is_declared else {}
        if config.name in declared:
            known_handlers.register(config.name, config.group, declared, config.connection)
        self._is_registered = True

    def _busy_lanes(
        self, tenures: Sequence[ClaimedPartition]
    ) -> dict[ClaimedPartition, set[LaneKey]]:
        """The lanes that an earlier owner is still running: in Celery, elsewhere, or right here."""
        if not tenures:
            return {}
        here = {t: self._handovers.lanes_of(t.claim.partition) for t in tenures}
        leased = self._leases.busy_lanes([tenure.claim for tenure in tenures], time.monotonic())
        return {t: here[t] | leased[t.claim] | (t.fenced or set()) for t in tenures}

    def _release(self) -> None:
        if not self._releases:
            return
        tenures = [tenure for ending, _ in self._releases for tenure in ending]
        can_store = True
        for tenure in tenures:
            # What is dropped was not acked, so the next owner does it again.
            while can_store and tenure.errands and self.attempts.due_at(tenure) <= time.monotonic():
                can_store = self._run_errands(tenure)
            self._drop(tenure)
        release = partial(claims.release, [tenure.claim for tenure in tenures])
        if self._attempt("release", f"let {_listed(tenures)} go in the database", release):
            while self._releases:
                self._client.post(self._releases.pop(0)[1])

    def _drop(self, tenure: ClaimedPartition) -> None:
        tenure.errands.clear()
        self._tenures.pop(tenure.epoch, None)
        self._unclaimed.pop(tenure, None)
        self._with_errands.pop(tenure, None)
        self.attempts.forget(tenure)
        self.attempts.forget((tenure, "replays"))

    # Dead letters

    def _run_next_errands(self) -> None:
        now = time.monotonic()
        if tenure := next((t for t in self._with_errands if self.attempts.due_at(t) <= now), None):
            self._run_errands(tenure)

    def _run_errands(self, tenure: ClaimedPartition) -> bool:
        errands = list(islice(tenure.errands, _ERRANDS_A_TRANSACTION))
        tenure.has_rows = True

        def perform() -> None:
            with self._as_owner(tenure):
                replies = [
                    reply for each in errands for reply in self._perform(tenure.letters, each)
                ]
            for _ in errands:
                tenure.errands.popleft()
            for reply in replies:
                self._client.post(reply)

        went_well = self._fenced(tenure, tenure, "store dead letters", perform)
        self._with_errands.pop(tenure, None)
        if tenure.errands:
            self._with_errands[tenure] = None
        return went_well

    def _perform(self, letters: DeadLetterStore, errand: StoreCommand) -> Iterator[Reply]:
        engine = self._client.engine
        if isinstance(errand, DeleteRows):
            letters.forget(errand.deliveries)
        elif isinstance(errand, Park):
            if errand.verdict is not None:
                yield partial(self._client.buried, letters.bury(errand.verdict))
            letters.park(errand.waiting)
            yield partial(engine.parked, errand)
        else:
            try:
                rows = letters.load(errand.lane, errand.count, errand.size)
            except RoutingDeferred:
                yield partial(self._inbox.put, partial(self._postponed.append, errand))
            else:
                yield partial(engine.loaded, errand, rows)

    @contextlib.contextmanager
    def _as_owner(self, tenure: ClaimedPartition) -> Iterator[None]:
        with short_transaction(self._using):
            tenure.claim.verify()
            yield

    def _fenced(self, tenure: ClaimedPartition, subject: object, what: str, action: Reply) -> bool:
        """Attempts `action`, and drops the tenure if the partition has another owner by now."""

        def attempt() -> None:
            try:
                action()
            except claims.Superseded:
                self._drop(tenure)
                self._tell(self._client.superseded, tenure)

        return self._attempt(subject, f"{what} of {tenure.claim.partition}", attempt)

    # What others have changed

    def _watched(self) -> bool:
        return any(tenure.has_rows or tenure.busy for tenure in self._tenures.values())

    def _look(self) -> None:
        while self._postponed:
            self._queue(self._postponed.pop(0))
        if waiting := [tenure for tenure in self._tenures.values() if tenure.busy]:
            what = "tell which aggregates are still being handled elsewhere"
            self._attempt("leases", what, partial(self._look_for_freed, waiting))
        else:
            self.attempts.forget("leases")
        with_rows = {t.claim: t for t in self._tenures.values() if t.has_rows}
        wished: list[claims.Claim] = []
        self._attempt(
            "replays",
            "look for replays",
            lambda: wished.extend(with_operator_requests([*with_rows])),
        )
        for tenure in map(with_rows.__getitem__, wished):
            if self._fenced(
                tenure, (tenure, "replays"), "start replays", partial(self._grant, tenure)
            ):
                self._next_look = 0.0

    def _grant(self, tenure: ClaimedPartition) -> None:
        with self._as_owner(tenure):
            # Told before the commit, whose answer may be lost. The loads that follow wait for it.
            for lane in tenure.letters.take_wishes():
                self._tell(self._client.engine.released, tenure, lane)

    def _look_for_freed(self, tenures: Sequence[ClaimedPartition]) -> None:
        for tenure, busy in self._busy_lanes(tenures).items():
            for lane in tenure.busy - busy:
                self._tell(self._client.engine.freed, tenure, lane)
            tenure.busy = tenure.busy & busy

    def _save_commits(self) -> None:
        if self._unsaved and time.monotonic() >= self._next_save:
            save = partial(commits.save, self._config.group, self._unsaved, self._using)
            if self._attempt("commits", "record its commits in the database", save):
                self._unsaved.clear()
                self._next_save = time.monotonic() + _SAVE_COMMITS_EVERY

    def _tell(self, method: Callable[..., None], tenure: ClaimedPartition, *more: object) -> None:
        self._client.post(partial(method, tenure.claim.partition, tenure.epoch, *more))


def _listed(tenures: Sequence[ClaimedPartition]) -> str:
    others = f" and {len(tenures) - 1:,} more" if len(tenures) > 1 else ""
    return f"{tenures[0].claim.partition}{others}"
