"""Which partitions this consumer may send tasks for."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence

from eventbus.core.records import Partition
from eventbus.core.work import LaneKey
from eventbus.executors.celery.outages import logger
from eventbus.executors.celery.redis_state import RedisSnapshot, RedisState, TaskLease

ROLL_CALL = 2.5
"""Seconds for running tasks to put their leases back, when a group finds no state in Redis.

A consumer that has just started cannot tell a loss from a first start, so this is short.
"""


class Unsettled(Exception):
    """Redis has lost its state too recently to say which tasks are running."""


class RedisClaims:
    """A lost claim is never taken back here: only the broker knows who the owner is."""

    def __init__(self, board: RedisState, lease: float, closing: threading.Event) -> None:
        self._board = board
        self._lease = lease
        self._closing = closing
        self._lock = threading.Lock()
        self._held: dict[Partition, str] = {}
        self._lost: set[Partition] = set()
        self._era: str | None = None
        self.settled_at = 0.0
        """Until then a running task may have no lease."""

    def claim_all(self, partitions: Sequence[Partition]) -> dict[Partition, set[LaneKey]]:
        if not partitions:
            return {}
        with self._lock:
            for partition in partitions:
                self._held.pop(partition, None)
                self._lost.discard(partition)
        claim, era, wait = self._board.claim(map(str, partitions), min(ROLL_CALL, self._lease))
        with self._lock:
            if era != self._era:
                self._lose_era()
                self._era = era
        wait = max(wait, self.settled_at - time.monotonic())
        if wait > ROLL_CALL or self._closing.wait(wait):
            raise Unsettled(f"Redis lost its state, so running tasks get {wait:.0f} s to report")
        era_now, leases = self._board.leases()
        if era_now != era or not self._board.is_current(era):
            raise Unsettled("Redis lost its state while partitions were being claimed")
        with self._lock:
            self._held.update(dict.fromkeys(partitions, claim))
        return _running_lanes(partitions, leases.values())

    def still_running(
        self, lanes: Mapping[Partition, set[LaneKey]]
    ) -> dict[Partition, set[LaneKey]]:
        if not lanes:
            return {}
        era, leases = self._board.leases()
        if era is None or era != self._era or not self._board.is_current(era):
            # Redis has lost its state, so a missing lease proves nothing.
            return {partition: set(keys) for partition, keys in lanes.items()}
        running = _running_lanes(lanes, leases.values())
        return {partition: keys & running[partition] for partition, keys in lanes.items()}

    def lost(self) -> set[Partition]:
        with self._lock:
            return set(self._lost)

    def in_force(self, partitions: Iterable[Partition]) -> dict[str, str] | None:
        """None unless every one of the partitions is claimed."""
        try:
            return {str(partition): self._held[partition] for partition in partitions}
        except KeyError:
            return None

    def remember(self) -> tuple[str | None, Mapping[Partition, str]]:
        """What the next snapshot should show. Claims made later are not judged by it."""
        with self._lock:
            return self._era, dict(self._held)

    def verify(self, era: str | None, held: Mapping[Partition, str], found: RedisSnapshot) -> None:
        with self._lock:
            intact = era is None or (found.era == era and self._board.is_current(era))
            if not intact and era == self._era:
                self._lose_era()
            for partition, claim in held.items():
                kept = intact and self._board.shows(found, {str(partition): claim})
                if not kept and self._held.get(partition) == claim:
                    del self._held[partition]
                    self._lost.add(partition)

    def _lose_era(self) -> None:
        if self._era is None:
            return
        self._era = None
        self.settled_at = time.monotonic() + self._lease
        self._lost.update(self._held)
        self._held.clear()
        logger.warning(
            "Redis at %s has restarted or lost its state. Celery tasks are sent again in %g s, "
            "once those still running have reported.",
            self._board.link.address,
            self._lease,
        )


def _running_lanes(
    partitions: Iterable[Partition], leases: Iterable[TaskLease]
) -> dict[Partition, set[LaneKey]]:
    by_name: dict[str, set[LaneKey]] = {}
    for lease in leases:
        for name, lanes in lease.lanes.items():
            by_name.setdefault(name, set()).update(lanes)
    return {partition: by_name.get(str(partition), set()) for partition in partitions}
