"""The thread that claims partitions in Redis, so that a silent Redis delays no database work."""

import logging
import threading
from collections.abc import Callable, Collection

from eventbus.consumer.claimed_partition import ClaimedPartition
from eventbus.database.retrying import explain
from eventbus.executors.base import Fence

logger = logging.getLogger("eventbus")

_LOOK_EVERY = 0.5


class FenceThread:
    """Keeps each tenure's `fenced` up to date, and calls `changed` when it has changed one."""

    def __init__(self, subscriber: str, fence: Fence, changed: Callable[[], None]) -> None:
        self._subscriber = subscriber
        self._fence = fence
        self._changed = changed
        self._tenures: list[ClaimedPartition] = []
        self._lock = threading.Lock()
        self._added = threading.Event()
        self._is_running = self._has_failed = False

    def add(self, tenures: Collection[ClaimedPartition]) -> None:
        with self._lock:
            self._tenures += tenures
            self._added.set()
            if not self._is_running:
                self._is_running = True
                name = f"{self._subscriber}-fencing"
                threading.Thread(target=self._run, name=name, daemon=True).start()

    def _run(self) -> None:
        while tenures := self._unsettled():
            try:
                self._look(tenures)
            except Exception as error:
                if not self._has_failed:
                    text = "%s waits to fence its Celery tasks in Redis: %s"
                    logger.warning(text, self._subscriber, explain(error))
                self._has_failed = True
            else:
                self._has_failed = False
            self._added.wait(_LOOK_EVERY)

    def _unsettled(self) -> list[ClaimedPartition]:
        with self._lock:
            self._added.clear()
            self._tenures = [t for t in self._tenures if not t.ended and t.fenced != set()]
            self._is_running = bool(self._tenures)
            return self._tenures.copy()

    def _look(self, tenures: list[ClaimedPartition]) -> None:
        by_partition = {tenure.claim.partition: tenure for tenure in tenures}
        waiting = {partition: t.fenced for partition, t in by_partition.items() if t.fenced}
        running = self._fence.still_running(waiting) if waiting else {}
        if new := [p for p, t in by_partition.items() if t.fenced is None and t.may_claim]:
            running |= self._fence.claim_all(new)
        for partition, lanes in running.items():
            by_partition[partition].fenced = lanes
        self._changed()
