"""This consumer's claims in Redis, without which its tasks cannot start."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence

from eventbus.core.records import Partition
from eventbus.core.work import LaneKey
from eventbus.executors.celery.redis_connection import logger
from eventbus.executors.celery.redis_state import RedisSnapshot, RedisState, TaskLease

RECOVERY_WAIT = 2.5
"""Seconds for running tasks to put their leases back, when a group finds no state in Redis.

A consumer that has just started cannot tell a loss from a first start, so this is short.
"""


class Unsettled(Exception):
    """Redis has lost its state too recently to say which tasks are running."""


class RedisClaims:
    """The executor's `Fence`. It never takes a lost claim back: only Kafka knows the owner."""

    def __init__(self, state: RedisState, lease: float, closing: threading.Event) -> None:
        self._state = state
        self._lease = lease
        self._closing = closing
        self._lock = threading.Lock()
        self._claims: dict[Partition, str] = {}
        self._fenced_out: set[Partition] = set()
        self._era: str | None = None
        self.recovered_at = 0.0
        """After Redis has lost its state: until then, a running task may have no lease."""

    def claim_all(self, partitions: Sequence[Partition]) -> dict[Partition, set[LaneKey]]:
        """Three round trips for any number of partitions. If it raises, none is claimed."""
        with self._lock:
            for partition in partitions:
                self._claims.pop(partition, None)
                self._fenced_out.discard(partition)
        claim, era, wait = self._state.claim(map(str, partitions), min(RECOVERY_WAIT, self._lease))
        with self._lock:
            if era != self._era:
                self._lose_era()
                self._era = era
        wait = max(wait, self.recovered_at - time.monotonic())
        if wait > RECOVERY_WAIT or self._closing.wait(wait):
            raise Unsettled(f"Redis lost its state, so running tasks get {wait:.0f} s to report")
        era_now, leases = self._state.leases()
        if era_now != era or not self._state.is_current(era):
            raise Unsettled("Redis lost its state while partitions were being claimed")
        with self._lock:
            self._claims.update(dict.fromkeys(partitions, claim))
        return _running_lanes(partitions, leases.values())

    def still_running(
        self, lanes: Mapping[Partition, set[LaneKey]]
    ) -> dict[Partition, set[LaneKey]]:
        era, leases = self._state.leases()
        if era is None or era != self._era or not self._state.is_current(era):
            # Redis has lost its state, so a missing lease proves nothing.
            return {partition: set(keys) for partition, keys in lanes.items()}
        running = _running_lanes(lanes, leases.values())
        return {partition: keys & running[partition] for partition, keys in lanes.items()}

    def fenced_out(self) -> set[Partition]:
        with self._lock:
            return set(self._fenced_out)

    def current(self, partitions: Iterable[Partition]) -> dict[str, str] | None:
        """None unless every one of the partitions is claimed."""
        try:
            return {str(partition): self._claims[partition] for partition in partitions}
        except KeyError:
            return None

    def verified_snapshot(self, sender: str, position: bytes) -> RedisSnapshot:
        """Takes a snapshot, and counts as lost the claims from before it that it does not show."""
        with self._lock:
            era, claims = self._era, dict(self._claims)
        found = self._state.snapshot(sender, position)
        with self._lock:
            intact = era is None or (found.era == era and self._state.is_current(era))
            if not intact and era == self._era:
                self._lose_era()
            for partition, claim in claims.items():
                kept = intact and self._state.claims_are_valid(found, {str(partition): claim})
                if not kept and self._claims.get(partition) == claim:
                    del self._claims[partition]
                    self._fenced_out.add(partition)
        return found

    def _lose_era(self) -> None:
        if self._era is None:
            return
        self._era = None
        self.recovered_at = time.monotonic() + self._lease
        self._fenced_out.update(self._claims)
        self._claims.clear()
        logger.warning(
            "Redis at %s has restarted or lost its state. Celery tasks are sent again in %g s, "
            "once those still running have reported.",
            self._state.redis.address,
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
