"""The thread that does a subscriber's database work, so that its loop never waits for it."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from eventbus.brokers.base import BrokerUnavailable, SavedCommit
from eventbus.consumer.claimed_partition import ClaimedPartition, Reply
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.failure_reporter import FailureReporter
from eventbus.consumer.handover import Handovers
from eventbus.core.commands import BookRate, LoadRows, Park, RecordFailure, StoreCommand
from eventbus.core.engine import Engine, RecoveredState
from eventbus.core.records import Partition
from eventbus.core.work import LaneKey
from eventbus.database.retrying import Attempts, close_connections, explain
from eventbus.database.shared import KEPT_FOR, shared_connections
from eventbus.database.sqlite import serialize_sqlite_write
from eventbus.database.waits import short_transaction, use_own_connections
from eventbus.declare.registry import subscribed_handlers
from eventbus.store import claims, commits, known_handlers, rates
from eventbus.store.dead_letters import stored_lanes, with_operator_requests, without_rows
from eventbus.store.handovers import LeaseReader

logger = logging.getLogger("eventbus")

_ROWS_A_TRANSACTION = 2_000
_DEAD_LETTERS_A_TRANSACTION = 200
_GATHER_FOR = 0.02
"""Seconds after a transaction, so that rows that finish one by one still share the next."""
_POLL_EVERY = 0.5
_SAVE_COMMITS_EVERY = 5.0
_LOOK_FOR_EMPTIED_EVERY = 10.0
_PRUNE_RATES_EVERY = 600.0
_ANSWER_WITHIN = 30.0


class StoreListener(Protocol):
    """The loop. The store thread calls only `post`; other calls are posted."""

    def post(self, action: Reply) -> None: ...
    def superseded(self, partition: Partition, epoch: int) -> None: ...


class RowLocked(Exception):
    """Another transaction has locked a partition's claim."""


class StoreThread:
    """Does each partition's work in the order given, and gives up on none while it is owned.

    Every attempt is bounded. Work that has failed waits for its next attempt while the rest goes
    on, so a lock on one partition's rows stops no other. The public methods are for any thread.
    It never calls the engine, but posts those calls to the loop.
    """

    def __init__(
        self,
        config: SubscriberConfig,
        loop: StoreListener,
        engine: Engine,
        reporter: FailureReporter,
        handovers: Handovers,
    ) -> None:
        self._config = config
        self._using = config.connection.database
        self._loop = loop
        self._engine = engine
        self._reporter = reporter
        self._handovers = handovers
        self._attempts = Attempts(config.name)
        self._shared = shared_connections(self._using)
        self._disconnect_at = math.inf
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._by_epoch: dict[int, ClaimedPartition] = {}
        self._with_commands: dict[ClaimedPartition, None] = {}
        """In the order of their turns."""
        self._unclaimed: dict[ClaimedPartition, None] = {}
        self._releases: list[tuple[Collection[ClaimedPartition], threading.Event]] = []
        self._deferred_loads: list[StoreCommand] = []
        """They wait for a schema, and are tried again at the next poll."""
        self._unbooked: deque[BookRate] = deque()
        self._unsaved: dict[Partition, SavedCommit] = {}
        self._leases = LeaseReader()
        self._has_registered_handlers = False
        self._closing, self._closed = threading.Event(), threading.Event()
        self._next_poll = self._next_save = self._next_prune = self._next_emptied = 0.0

    @property
    def troubles(self) -> list[str]:
        return self._attempts.troubles

    def claim(self, partitions: Collection[ClaimedPartition]) -> None:
        """Claims each once its ownership is proved, and then calls `Engine.claimed`."""

        def add() -> None:
            self._by_epoch |= {each.epoch: each for each in partitions}
            self._unclaimed |= dict.fromkeys(partitions)

        self._inbox.put(add)

    def put(self, command: StoreCommand) -> None:
        self._inbox.put(partial(self._queue, command))

    def book(self, request: BookRate) -> None:
        """Books a shared rate, and then calls `Engine.rate_booked`."""
        wanted, size = list(request.events.items()), rates.TENANTS_A_TRANSACTION
        for first in range(0, len(wanted), size):
            part = BookRate(request.handler, request.rate, dict(wanted[first : first + size]))
            self._inbox.put(partial(self._unbooked.append, part))

    def release(self, partitions: Collection[ClaimedPartition], done: threading.Event) -> None:
        """Makes one attempt at what is left of their work, and marks a clean exit."""
        if partitions:
            self._inbox.put(partial(self._releases.append, (partitions, done)))
        else:
            done.set()

    def save_commits(self, accepted: Mapping[Partition, SavedCommit]) -> None:
        self._inbox.put(lambda: self._unsaved.update(accepted))

    def saved_commits(self, partitions: Sequence[Partition]) -> Mapping[Partition, SavedCommit]:
        """Waits a bounded time. Raises `BrokerUnavailable`."""
        answer: Future[Mapping[Partition, SavedCommit]] = Future()

        def load() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    with self._connected():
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
        self._inbox.put(self._closing.set)
        self._closed.wait(timeout)

    def run(self) -> None:
        use_own_connections()
        try:
            while not self._closing.is_set():
                next_due = self._work()
                self._read_inbox(until=next_due)
            self._next_save = 0.0
            self._save_commits()
        finally:
            self._shared.close_idle()
            self._closed.set()
            close_connections()

    def _queue(self, command: StoreCommand) -> None:
        if claimed := self._by_epoch.get(command.epoch):
            claimed.commands.append(command)
            self._with_commands[claimed] = None

    def _read_inbox(self, until: float) -> None:
        if until > time.monotonic() and self._inbox.empty():
            timeout = None if until == math.inf else max(0.0, until - time.monotonic())
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=timeout)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _work(self) -> float:
        """Makes a few attempts. Returns when there will be more to do."""
        self._release()
        self._claim()
        self._book_rates()
        now = time.monotonic()
        if claimed := next((p for p in self._with_commands if self._due_at(p) <= now), None):
            self._execute_commands(claimed)
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _POLL_EVERY
            self._poll()
        self._save_commits()
        if time.monotonic() >= self._disconnect_at:
            self._disconnect_at = math.inf
            self._shared.close_idle(KEPT_FOR)
            close_connections()
        due = [self._disconnect_at, *map(self._due_at, self._with_commands)]
        if self._unbooked:
            due.append(self._attempts.due_at("rates"))
        if self._releases:
            due.append(self._attempts.due_at("release"))
        if self._unclaimed or self._deferred_loads or self._needs_polling():
            due.append(self._next_poll)
        if self._unsaved:
            due.append(max(self._next_save, self._attempts.due_at("commits")))
        return min(due)

    def _due_at(self, claimed: ClaimedPartition) -> float:
        return max(self._attempts.due_at(claimed), claimed.gathers_until)

    def _attempt(self, subject: object, what: str, action: Callable[[], object]) -> bool:
        def attempt() -> None:
            with self._connected(is_retry=bool(self._attempts.due_at(subject))):
                serialize_sqlite_write(self._using, action, urgent=True)

        return self._attempts.make(subject, what, attempt)

    @contextlib.contextmanager
    def _connected(self, *, is_retry: bool = False) -> Iterator[None]:
        """A retry may well be stuck again, so it takes no connection that others wait for."""
        try:
            if is_retry:
                yield
                close_connections()
            else:
                with self._shared.borrowed():
                    yield
        finally:
            self._disconnect_at = time.monotonic() + KEPT_FOR

    def _post(self, method: Callable[..., None], claimed: ClaimedPartition, *more: object) -> None:
        self._loop.post(partial(method, claimed.partition, claimed.epoch, *more))

    # Claiming and releasing

    def _claim(self) -> None:
        if not self._unclaimed:
            self._attempts.forget("claim")
        ready = [p for p in self._unclaimed if p.running_in_workers is not None and p.may_claim]
        if ready:
            what = f"claim {_listed(ready)} in the database"
            self._attempt("claim", what, partial(self._take_over, ready))

    def _take_over(self, partitions: Sequence[ClaimedPartition]) -> None:
        if not self._has_registered_handlers:
            self._register_handlers()
        has_suspects = claims.take({each.claim: each.assignment.offset for each in partitions})
        taken = [each for each in partitions if each.claim in has_suspects]
        stored = stored_lanes([each.store for each in taken]) if taken else {}
        for claimed, running in self._running_elsewhere(taken).items():
            del self._unclaimed[claimed]
            rows, assignment = stored[claimed.store], claimed.assignment
            claimed.has_rows, claimed.running_elsewhere = rows.below > 0, running
            if has_suspects[claimed.claim] and (
                assignment.end > assignment.offset or rows.released
            ):
                text = (
                    "%s has died more than once at %s@%d, so it runs events from there singly for "
                    "a while, to find out whether one of them kills it."
                )
                logger.warning(text, self._config.name, claimed.partition, assignment.offset)
            found = RecoveredState(
                held=rows.held,
                released=rows.released,
                stored_below=min(rows.below, assignment.end),
                rows=rows.rows,
                size=rows.size,
                largest=rows.largest,
                running_elsewhere=running,
                suspects_below=assignment.end if has_suspects[claimed.claim] else 0,
            )
            self._post(self._engine.claimed, claimed, found)
        if len(taken) < len(partitions):
            raise RowLocked("Another process has locked its row in eventbus_ownership.")

    def _register_handlers(self) -> None:
        config = self._config
        declared = subscribed_handlers() if config.is_declared else {}
        if config.name in declared:
            known_handlers.register(config.name, config.group, declared, config.connection)
        self._has_registered_handlers = True

    def _running_elsewhere(
        self, partitions: Sequence[ClaimedPartition]
    ) -> dict[ClaimedPartition, set[LaneKey]]:
        """The lanes still running for an earlier assignment: here, in a peer, or in a worker."""
        if not partitions:
            return {}
        here = {each: self._handovers.lanes_of(each.partition) for each in partitions}
        leased = self._leases.leased_lanes([each.claim for each in partitions], time.monotonic())
        return {p: here[p] | leased[p.claim] | (p.running_in_workers or set()) for p in partitions}

    def _release(self) -> None:
        if not self._releases:
            return
        ending = [each for partitions, _ in self._releases for each in partitions]
        can_store = True
        for claimed in ending:
            # What is dropped was not acked, so the next owner does it again.
            while can_store and claimed.commands and self._attempts.is_due(claimed):
                can_store = self._execute_commands(claimed)
            self._drop(claimed)
        release = partial(claims.release, [each.claim for each in ending])
        if self._attempt("release", f"let {_listed(ending)} go in the database", release):
            for _, done in self._releases:
                done.set()
            self._releases.clear()

    def _drop(self, claimed: ClaimedPartition) -> None:
        claimed.commands.clear()
        self._by_epoch.pop(claimed.epoch, None)
        self._unclaimed.pop(claimed, None)
        self._with_commands.pop(claimed, None)
        self._attempts.forget(claimed)
        self._attempts.forget((claimed, "replays"))

    # Dead letters

    def _execute_commands(self, claimed: ClaimedPartition) -> bool:
        """Runs the partition's next commands in one transaction. Returns whether it committed."""
        commands = list(_for_one_transaction(claimed.commands))

        def execute() -> None:
            with self._transaction_as_owner(claimed):
                replies, deferred = claimed.execute(commands, self._engine, self._reporter)
            for _ in commands:
                claimed.commands.popleft()
            self._deferred_loads += deferred
            for reply in replies:
                self._loop.post(reply)

        went_well = self._attempt_as_owner(claimed, claimed, "store dead letters", execute)
        self._with_commands.pop(claimed, None)
        if claimed.commands:
            self._with_commands[claimed] = None
        else:
            claimed.gathers_until = time.monotonic() + _GATHER_FOR
        return went_well

    @contextlib.contextmanager
    def _transaction_as_owner(self, claimed: ClaimedPartition) -> Iterator[None]:
        with short_transaction(self._using):
            claimed.claim.verify()
            yield

    def _attempt_as_owner(
        self, claimed: ClaimedPartition, subject: object, what: str, action: Callable[[], None]
    ) -> bool:
        """Attempts `action`, and drops the partition if another process has claimed it."""

        def attempt() -> None:
            try:
                action()
            except claims.Superseded:
                self._drop(claimed)
                self._post(self._loop.superseded, claimed)

        return self._attempt(subject, f"{what} of {claimed.partition}", attempt)

    # Shared rates

    def _book_rates(self) -> None:
        def book_first() -> None:
            request = self._unbooked[0]
            bookings = rates.book_rate(self._config.group, request, self._using)
            self._loop.post(partial(self._engine.rate_booked, self._unbooked.popleft(), bookings))
            if time.monotonic() >= self._next_prune:
                self._next_prune = time.monotonic() + _PRUNE_RATES_EVERY
                rates.prune_rates(self._using)

        for _ in range(len(self._unbooked)):
            self._attempt("rates", "book a shared rate in the database", book_first)

    # Polling for what operators and earlier owners have changed

    def _needs_polling(self) -> bool:
        return any(each.may_have_rows or each.running_elsewhere for each in self._by_epoch.values())

    def _poll(self) -> None:
        while self._deferred_loads:
            self._queue(self._deferred_loads.pop(0))
        if waiting := [each for each in self._by_epoch.values() if each.running_elsewhere]:
            what = "tell which aggregates are still being handled elsewhere"
            self._attempt("leases", what, partial(self._report_ended_elsewhere, waiting))
        else:
            self._attempts.forget("leases")
        with_rows = {each.claim: each for each in self._by_epoch.values() if each.may_have_rows}
        requested: list[claims.Claim] = []

        def find_requests() -> None:
            requested.extend(with_operator_requests(list(with_rows)))
            if time.monotonic() >= self._next_emptied:
                self._next_emptied = time.monotonic() + _LOOK_FOR_EMPTIED_EVERY
                for claim in without_rows(list(with_rows)):
                    with_rows[claim].has_rows = False

        if with_rows:
            self._attempt("replays", "look for replays", find_requests)
        else:
            self._attempts.forget("replays")
        for claim in requested:
            claimed = with_rows[claim]
            start = partial(self._start_replays, claimed)
            if self._attempt_as_owner(claimed, (claimed, "replays"), "start replays", start):
                self._next_poll = 0.0

    def _start_replays(self, claimed: ClaimedPartition) -> None:
        with self._transaction_as_owner(claimed):
            # Told before the commit, whose answer may be lost. The loads that follow wait for it.
            for lane in claimed.store.apply_operator_requests():
                self._post(self._engine.lane_released, claimed, lane)

    def _report_ended_elsewhere(self, partitions: Sequence[ClaimedPartition]) -> None:
        for claimed, running in self._running_elsewhere(partitions).items():
            for lane in claimed.running_elsewhere - running:
                self._post(self._engine.ended_elsewhere, claimed, lane)
            # A new set, since the engine was given the first.
            claimed.running_elsewhere = claimed.running_elsewhere & running

    def _save_commits(self) -> None:
        if self._unsaved and time.monotonic() >= self._next_save:
            save = partial(commits.save, self._config.group, self._unsaved, self._using)
            if self._attempt("commits", "record its commits in the database", save):
                self._unsaved.clear()
                self._next_save = time.monotonic() + _SAVE_COMMITS_EVERY


def _for_one_transaction(commands: Iterable[StoreCommand]) -> Iterator[StoreCommand]:
    """The first of them: few enough that other partitions soon have their turn."""
    rows = dead_letters = 0
    for command in commands:
        yield command
        if isinstance(command, Park):
            rows += len(command.waiting)
            dead_letters += command.failed is not None
        elif isinstance(command, RecordFailure):
            dead_letters += 1
        else:
            rows += command.count if isinstance(command, LoadRows) else len(command.deliveries)
        if rows >= _ROWS_A_TRANSACTION or dead_letters >= _DEAD_LETTERS_A_TRANSACTION:
            return


def _listed(partitions: Sequence[ClaimedPartition]) -> str:
    others = f" and {len(partitions) - 1:,} more" if len(partitions) > 1 else ""
    return f"{partitions[0].partition}{others}"
