"""Tells a broken dependency from broken events."""

from collections import deque
from collections.abc import Iterable
from random import Random

from eventbus.core.lanes import Lane
from eventbus.core.records import Partition
from eventbus.core.retry import backoff
from eventbus.core.work import LaneKey

LANES = 3
"""How many lanes must fail, with no success between, before it counts as an outage."""

_FIRST_GAP = 0.05
_LONGEST_GAP = 1.0
_PICKS = 8


class CircuitBreaker:
    """Of one handler. While `open`, deliveries go out one at a time, and failures are free.

    Runs are numbered as they start. Only a success that started after a failure says anything
    about it: one that was already under way may have got through just before the fault.
    """

    def __init__(self) -> None:
        self.open = False
        self.confirmed = False
        """A probe has failed too, so it is worth telling people."""
        self.probe_at = 0.0
        self.sleepers: dict[Lane, None] = {}
        """Lanes to wake as soon as it is over."""
        self._failing: set[tuple[Partition, LaneKey]] = set()
        self._untried: set[tuple[Partition, int]] = set()
        self._since = 0
        self._newest_success = 0
        self._probes = 0

    def succeeded(self, run: int) -> bool:
        """True if that ended an outage."""
        if run > self._newest_success:
            self._newest_success = run
        if not self._failing or run <= self._since:
            return False
        was_open, self.open = self.open, False
        self._failing.clear()
        return was_open

    def resume(self, ready: Iterable[Lane]) -> None:
        """Whatever has waited out the outage gets one free try before another can begin.

        Otherwise the rest of a run of poison would begin one at once, ahead of good events.
        """
        self._untried = {_position(lane) for lane in ready if not lane.queue[0].failures}

    def failed(self, lane: Lane, run: int, newest_run: int) -> bool:
        """True if the failure is excused."""
        if self.open:
            self.confirmed |= run > self._since
            return True
        head = lane.queue[0]
        if head.failures == 1 and _position(lane) in self._untried:
            self._untried.remove(_position(lane))
            head.first_failure = run
            return True
        if self._newest_success > head.first_failure:
            # Others have succeeded since this event first failed, so the fault is its own.
            return False
        if not self._failing:
            self._since = newest_run
        self._failing.add((lane.owner.partition, lane.key))
        if len(self._failing) >= LANES:
            self.open, self.confirmed, self._since = True, False, newest_run
            self.probe_at, self._probes = 0.0, 0
        return self.open

    def probe(self, ready: deque[Lane], now: float, random: Random) -> None:
        """Brings a lane to the front: if it can, one that has not failed yet.

        Every other probe tries the newest, which is the likeliest to lie past a run of poison.
        """
        if self._probes % 2 == 0:
            candidates: Iterable[Lane] = reversed(ready)
        else:
            candidates = random.choices(ready, k=_PICKS)
        fresh = (lane for lane in candidates if not lane.queue[0].failures)
        lane = next(fresh, None) or random.choice(ready)
        ready.remove(lane)
        ready.appendleft(lane)
        self._probes += 1
        self.probe_at = now + backoff(self._probes, _FIRST_GAP, _LONGEST_GAP)


def _position(lane: Lane) -> tuple[Partition, int]:
    return lane.owner.partition, lane.queue[0].record.offset
