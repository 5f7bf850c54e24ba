"""Forms runs from the lanes that are ready, and counts the workers they occupy."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from random import Random

from eventbus.core.breaker import CircuitBreaker
from eventbus.core.commands import Command
from eventbus.core.lanes import Lane, PartitionState
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, HandlerPolicy, Run

CHUNK_SECONDS = 0.002
STREAK_SECONDS = 0.05
MAX_CHUNK = 512
_FORBIDDEN = -math.inf
_RATE_SLACK = 0.02
"""Seconds of a rate's allowance that may be spent at once."""


@dataclass(frozen=True)
class PoolSize:
    slots: int
    """How many runs may be open."""
    chunks: bool = True
    """Whether a run may hold several calls."""


@dataclass(eq=False, slots=True)
class WorkerSlots:
    free: int
    chunks: bool
    lines: list["HandlerQueue"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class HandlerQueue:
    """The lanes whose next delivery is for one handler, and that handler's figures."""

    policy: HandlerPolicy
    pool: WorkerSlots
    ready: deque[Lane] = field(default_factory=deque)
    outage: CircuitBreaker = field(default_factory=CircuitBreaker)
    chunk: int = 1
    """How many calls a run may hold."""
    streak: int = 1
    """How many it may hold if they are all of one lane, and so keep no other waiting."""
    last_run: int = 0
    allowed_at: float = 0.0
    wakes_at: float = 0.0
    succeeded: int = 0
    failed: int = 0
    dead_lettered: int = 0
    seconds: float = 0.0

    def measure(self, calls: int, seconds: float) -> None:
        """Chunks shrink at once, and grow in steps."""
        if self.pool.chunks:
            pace = calls / seconds if seconds > 0 else MAX_CHUNK / CHUNK_SECONDS
            most = min(MAX_CHUNK, max(self.streak, calls * 4))
            self.chunk = min(int(CHUNK_SECONDS * pace), most) or 1
            self.streak = min(int(STREAK_SECONDS * pace), most) or 1

    def shrink(self, calls: int) -> None:
        """A run was cut short after `calls`."""
        self.streak = calls or 1
        self.chunk = min(self.chunk, self.streak)


@dataclass(eq=False, slots=True)
class ActiveRun:
    """An open run. `lanes` are those that still have deliveries in it, in the run's order."""

    run: Run
    line: HandlerQueue
    lanes: list[Lane]
    started_at: float
    settled: int = 0
    holds_slot: bool = True


def finishes_an_event(delivery: Delivery) -> bool:
    """Leaving it undone would make the next owner repeat the event's earlier handlers."""
    return delivery.step > 0 and not delivery.stored and not delivery.failures


class Dispatcher:
    """Handlers take turns at their pool's free slots, and lanes take turns at their handler."""

    def __init__(
        self,
        policy: Iterable[HandlerPolicy],
        sizes: Mapping[str, PoolSize],
        timers: Timers,
        commands: list[Command],
        random: Random,
    ) -> None:
        self.pools = {name: WorkerSlots(size.slots, size.chunks) for name, size in sizes.items()}
        self.lines = {each.name: HandlerQueue(each, self.pools[each.pool]) for each in policy}
        for line in self.lines.values():
            line.pool.lines.append(line)
        self.flights: dict[int, ActiveRun] = {}
        self.newest_run = 0
        self._begin_by = math.inf
        self._timers = timers
        self._commands = commands
        self._random = random

    def enqueue(self, lane: Lane) -> None:
        self.lines[lane.queue[0].handler].ready.append(lane)

    def withdraw(self, owner: PartitionState, lanes: Iterable[Lane]) -> None:
        """Takes lanes that are not running out of wherever they wait."""
        leaving = set(lanes)
        owner.shelved = [lane for lane in owner.shelved if lane not in leaving]
        for line in self.lines.values():
            line.ready = deque(lane for lane in line.ready if lane not in leaving)
        for lane in leaving:
            lane.alarm = None
            self.lines[lane.queue[0].handler].outage.sleepers.pop(lane, None)

    def allow_until(self, time: float) -> None:
        """Sets `begin_by` of later runs, and of the open ones that `forbid` has not stopped."""
        self._begin_by = time
        for flight in self.flights.values():
            if flight.run.begin_by != _FORBIDDEN:
                flight.run.begin_by = time

    def forbid(self, owner: PartitionState) -> None:
        """Stops even a call that a worker has taken, unless the handler's own code has begun."""
        for flight in self.flights_of(owner):
            flight.run.begin_by = _FORBIDDEN

    def flights_of(self, owner: PartitionState) -> list[ActiveRun]:
        flights = self.flights.values()
        return [each for each in flights if any(lane.owner is owner for lane in each.lanes)]

    def dispatch(self) -> None:
        for pool in self.pools.values():
            if not pool.free or not (waiting := [line for line in pool.lines if line.ready]):
                continue
            turns = deque(sorted(waiting, key=attrgetter("last_run")))
            while pool.free and turns:
                line = turns.popleft()
                if self._start(line) and line.ready:
                    turns.append(line)

    def _start(self, line: HandlerQueue) -> bool:
        """False if the handler has to wait."""
        policy, now = line.policy, self._timers.now
        size, streak = policy.batch or line.chunk, policy.batch or line.streak
        if policy.rate:
            if self._waits(line, line.allowed_at):
                return False
            allowed = max(1, int(policy.rate * (1 if policy.batch else _RATE_SLACK)))
            size = streak = min(size, allowed)
        if line.outage.open:
            if self._waits(line, line.outage.probe_at):
                return False
            line.outage.probe(line.ready, now, self._random)
            size = streak = 1
        lanes, deliveries, suspect = _gather(line, size, streak)
        if deliveries:
            line.last_run = self.newest_run = number = self.newest_run + 1
            line.pool.free -= 1
            run = Run(number, policy.name, deliveries, suspect, len(lanes) == 1, self._begin_by)
            self.flights[number] = ActiveRun(run, line, lanes, now)
            self._commands.append(run)
            if policy.rate:
                spent = len(deliveries) / policy.rate
                line.allowed_at = max(line.allowed_at, now - _RATE_SLACK) + spent
        return True

    def _waits(self, line: HandlerQueue, until: float) -> bool:
        now = self._timers.now
        if until > now and not now < line.wakes_at <= until:
            line.wakes_at = until
            self._timers.at(until, lambda: None)
        return until > now


def _gather(line: HandlerQueue, size: int, streak: int) -> tuple[list[Lane], list[Delivery], bool]:
    """Up to `size` deliveries from the first lanes, or `streak` from one; and if it is suspect."""
    ready, name = line.ready, line.policy.name
    lanes: list[Lane] = []
    deliveries: list[Delivery] = []
    cap = 0
    while ready and size > 0:
        lane = ready.popleft()
        owner, queue = lane.owner, lane.queue
        head, most = queue[0], size if lanes else streak
        if owner.halted:
            if owner.closed or owner.owned_until is None or not finishes_an_event(head):
                owner.shelved.append(lane)
                continue
            most = 1
        suspect = head.record.offset < owner.suspects_below
        if suspect or head.cap != cap:
            # Parts of a failed batch keep to themselves, and a suspect goes alone.
            if deliveries:
                ready.appendleft(lane)
                break
            if suspect:
                lane.running = 1
                return [lane], [head], True
            cap = head.cap
            size = min(size, cap)
            most = min(most, cap)
        count = 0
        for delivery in queue:
            if count == most or delivery.handler != name or delivery.cap != cap:
                break
            deliveries.append(delivery)
            count += 1
        lane.running = count
        lanes.append(lane)
        size -= count
    return lanes, deliveries, False
