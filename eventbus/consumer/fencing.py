"""Claims partitions in the executors' fences, such as Celery's in Redis."""

import logging
import threading
from collections.abc import Callable, Collection, Sequence

from eventbus.consumer.claimed_partition import ClaimedPartition
from eventbus.core.records import Partition
from eventbus.core.work import LaneKey
from eventbus.database.retrying import explain
from eventbus.executors.base import Fence
from eventbus.troubles import Troubles

logger = logging.getLogger("eventbus")

_LOOK_EVERY = 0.5


class FenceThread:
    """Keeps each partition's `running_in_workers` up to date, and calls `changed` afterwards.

    It has a thread of its own, so that a silent Redis delays no database work.
    """

    def __init__(
        self, subscriber: str, fences: Sequence[Fence], changed: Callable[[], None]
    ) -> None:
        self._subscriber = subscriber
        self._fences = fences
        self._changed = changed
        self._watched: list[ClaimedPartition] = []
        self._lock = threading.Lock()
        self._added = threading.Event()
        self._is_running = False
        self._troubles = Troubles(logger)

    def add(self, partitions: Collection[ClaimedPartition]) -> None:
        with self._lock:
            self._watched += partitions
            self._added.set()
            if not self._is_running:
                self._is_running = True
                name = f"{self._subscriber}-fencing"
                threading.Thread(target=self._run, name=name, daemon=True).start()

    def _run(self) -> None:
        while watched := self._still_to_watch():
            try:
                self._look({each.partition: each for each in watched})
            except Exception as error:
                line = f"{self._subscriber} waits to fence its tasks: {explain(error)}"
                self._troubles.begin("fence", line)
            else:
                self._troubles.end("fence")
            self._added.wait(_LOOK_EVERY)

    def _still_to_watch(self) -> list[ClaimedPartition]:
        with self._lock:
            self._added.clear()
            self._watched = [
                each
                for each in self._watched
                if not each.has_ended and each.running_in_workers != set()
            ]
            self._is_running = bool(self._watched)
            return self._watched.copy()

    def _look(self, watched: dict[Partition, ClaimedPartition]) -> None:
        new = [
            p for p, each in watched.items() if each.running_in_workers is None and each.may_claim
        ]
        old = {p: each.running_in_workers for p, each in watched.items() if each.running_in_workers}
        running: dict[Partition, set[LaneKey]] = {partition: set() for partition in [*new, *old]}
        for fence in self._fences:
            found = fence.still_running(old) if old else {}
            if new:
                found |= fence.claim_all(new)
            for partition, lanes in found.items():
                running[partition] |= lanes
        for partition, lanes in running.items():
            watched[partition].running_in_workers = lanes
        self._changed()
