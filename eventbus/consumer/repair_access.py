"""What a rerun, a rebuild or a restore may ask of a running subscriber, from its own thread."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import TypeVar

from eventbus.consumer.claimed_partition import ClaimedPartition
from eventbus.core.engine import Engine
from eventbus.core.records import Partition
from eventbus.core.snapshot import Phase
from eventbus.core.work import LaneKey

T = TypeVar("T")

_ANSWER_WITHIN = 30.0


class AssignmentEnded(Exception):
    """The partition is being given up, so its next owner starts the repair again."""


class RepairAccess:
    """Each method waits for the loop, and raises `AssignmentEnded` or `TimeoutError`."""

    def __init__(
        self,
        engine: Engine,
        claimed: Mapping[Partition, ClaimedPartition],
        post: Callable[[Callable[[], object]], None],
        wake_store: Callable[[], None],
    ) -> None:
        self._engine = engine
        self._claimed = claimed
        self._post = post
        self._wake_store = wake_store

    def assignment(self, partition: Partition) -> ClaimedPartition | None:
        """This one does not wait."""
        return self._claimed.get(partition)

    def ask(self, claimed: ClaimedPartition, question: Callable[[], T]) -> T:
        """Calls `question` on the loop's thread, unless the assignment is ending."""
        answer: Future[T] = Future()

        def respond() -> None:
            if not answer.set_running_or_notify_cancel():
                return
            if claimed.has_ended or self._engine.phase(claimed.partition) is Phase.DRAINING:
                answer.set_exception(AssignmentEnded())
            else:
                answer.set_result(question())

        self._post(respond)
        try:
            return answer.result(_ANSWER_WITHIN)
        finally:
            answer.cancel()

    def is_active(self, claimed: ClaimedPartition) -> bool:
        return self.ask(claimed, lambda: self._engine.phase(claimed.partition) is Phase.ACTIVE)

    def stop_partition(self, claimed: ClaimedPartition) -> bool:
        """Suspends it. Returns whether its handlers have ended, here and at earlier owners."""
        engine, partition = self._engine, claimed.partition

        def stop() -> bool:
            engine.suspend(partition, True)
            return engine.is_drained(partition) and not engine.runs_elsewhere(partition)

        return self.ask(claimed, stop)

    def watch_rows(self, claimed: ClaimedPartition) -> None:
        """Has the store thread look for replays, although it has stored nothing itself."""
        claimed.was_repaired = True
        self._wake_store()

    @contextlib.contextmanager
    def holding(self, claimed: ClaimedPartition, lanes: Iterable[LaneKey]) -> Iterator[None]:
        """Stops the lanes after their running calls, and parks their later events.

        The hold is in memory only, so a crash or a rebalance ends it.
        """
        keys, on_hold = list(lanes), claimed.store.on_hold

        def load_again() -> None:
            for key in keys:
                self._engine.lane_released(claimed.partition, claimed.epoch, key)

        on_hold.update({key: threading.Event() for key in keys})
        self._post(load_again)
        try:
            yield
        finally:
            for key in keys:
                del on_hold[key]
            self._post(load_again)

    def are_stopped(self, claimed: ClaimedPartition, through: Mapping[LaneKey, int]) -> bool:
        """Whether each held lane has stopped, with its events up to an offset done or parked.

        A load has reached it, so the rows of what it has finished are deleted by now.
        """
        if not all(claimed.store.on_hold[key].is_set() for key in through):
            return self.ask(claimed, lambda: False)
        is_parked, partition = self._engine.is_parked, claimed.partition
        return self.ask(claimed, lambda: all(is_parked(partition, *e) for e in through.items()))
