"""A circuit breaker, which tells a broken dependency from broken events.

A handler has one for each tenant, and one for all, which no single tenant can trip.
"""

from collections import deque
from collections.abc import Iterable
from random import Random

from eventbus.core.lanes import Lane
from eventbus.core.lifecycle import Lifecycle, followed_by
from eventbus.core.records import Partition
from eventbus.core.retry import backoff
from eventbus.core.work import LaneKey, Tenant

FAILED_BEFORE = -1
"""The `first_failure_run` of a replayed dead letter. Its failing again is no sign of an outage."""

_LANES_TO_TRIP = 3
_FIRST_PROBE_GAP, _LONGEST_PROBE_GAP = 0.05, 1.0
_RANDOM_PICKS = 8


class BreakerState(Lifecycle):
    CLOSED = followed_by("TRIPPED")
    # Three lanes have failed with no success between. Deliveries go out one at a time, as probes,
    # and a failure uses no attempt.
    TRIPPED = followed_by("OPEN", "CLOSED")
    # The same, after a probe has failed too. Only now is it reported as an outage.
    OPEN = followed_by("CLOSED")


class CircuitBreaker:
    """Runs are numbered as they start, and only one that started after a failure can end it.

    A run that was already under way may have got through just before the fault.
    """

    def __init__(self, tenants_to_trip: int = 1) -> None:
        self.state = BreakerState.CLOSED
        self.probe_at = 0.0
        self.waiting_lanes: dict[Lane, None] = {}
        """Lanes that failed during the outage, to be retried as soon as it is over."""
        self._tenants_to_trip = tenants_to_trip
        self._failing: dict[tuple[Partition, LaneKey], Tenant] = {}
        self._untried: set[tuple[Partition, int]] = set()
        self._failing_since_run = 0
        self._newest_successful_run = 0
        self._probes = 0

    @property
    def is_failing(self) -> bool:
        """Whether a lane has failed since the last success."""
        return bool(self._failing)

    def succeeded(self, run: int) -> BreakerState | None:
        """Returns the state that this success has ended, if it has closed the breaker."""
        if run > self._newest_successful_run:
            self._newest_successful_run = run
        if not self._failing or run <= self._failing_since_run:
            return None
        self._failing.clear()
        before, self.state = self.state, self.state.to(BreakerState.CLOSED)
        return None if before is BreakerState.CLOSED else before

    def forget(self, lane: Lane) -> None:
        """The lane's failures no longer count. If they were the last, the breaker closes."""
        self._failing.pop((lane.owner.partition, lane.key), None)
        if not self._failing:
            self.state = self.state.to(BreakerState.CLOSED)

    def count(self, lane: Lane) -> None:
        """For a failure that its tenant's breaker has put down to an outage. It cannot trip this
        one, but if another tenant fails before any success, the outage may be everyone's.
        """
        if self.state is BreakerState.CLOSED and len(self._failing) < _LANES_TO_TRIP:
            self._failing[lane.owner.partition, lane.key] = lane.queue[0].tenant

    def allow_one_try(self, ready: Iterable[Lane]) -> None:
        """Lets what has waited out an outage fail once without tripping the breaker again.

        Otherwise the rest of a series of bad events would trip it at once, ahead of good ones.
        """
        self._untried = {_position(lane) for lane in ready if not lane.queue[0].failures}

    def failed(self, lane: Lane, run: int, newest_run: int) -> bool:
        """Returns whether the failure is put down to an outage, and so uses no attempt."""
        if self.state is not BreakerState.CLOSED:
            if run > self._failing_since_run:
                self.state = self.state.to(BreakerState.OPEN)
            return True
        head = lane.queue[0]
        if head.failures == 1 and _position(lane) in self._untried:
            self._untried.remove(_position(lane))
            head.first_failure_run = run
            return True
        if self._newest_successful_run > head.first_failure_run:
            # Others have succeeded since this event first failed, so the fault is its own.
            return False
        if not self._failing:
            self._failing_since_run = newest_run
        self._failing[lane.owner.partition, lane.key] = head.tenant
        tenants = len(set(self._failing.values()))
        if len(self._failing) < _LANES_TO_TRIP or tenants < self._tenants_to_trip:
            return False
        self.state = self.state.to(BreakerState.TRIPPED)
        self._failing_since_run, self.probe_at, self._probes = newest_run, 0.0, 0
        return True

    def choose_probe(self, ready: deque[Lane], now: float, random: Random) -> None:
        """Brings a lane to the front of `ready`: if it can, one that has not failed yet.

        Every other probe tries the newest, which is the likeliest to lie past the bad events.
        """
        if self._probes % 2 == 0:
            candidates: Iterable[Lane] = reversed(ready)
        else:
            candidates = random.choices(ready, k=_RANDOM_PICKS)
        fresh = (lane for lane in candidates if not lane.queue[0].failures)
        lane = next(fresh, None) or random.choice(ready)
        ready.remove(lane)
        ready.appendleft(lane)
        self._probes += 1
        self.probe_at = now + backoff(self._probes, _FIRST_PROBE_GAP, _LONGEST_PROBE_GAP)


def _position(lane: Lane) -> tuple[Partition, int]:
    return lane.owner.partition, lane.queue[0].record.offset
