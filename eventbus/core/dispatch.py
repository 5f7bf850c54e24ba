"""Forms runs from the lanes that are ready, and counts the workers that they occupy."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from random import Random

from eventbus.core.breaker import BreakerState, CircuitBreaker
from eventbus.core.commands import Command
from eventbus.core.lanes import Lane, PartitionState, Pause, Phase
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, HandlerPolicy, PoolSize, Run

# Handing a run to a thread costs more than a quick call does, so a run holds a chunk of calls.
CHUNK_SECONDS = 0.002
SINGLE_LANE_CHUNK_SECONDS = 0.05
"""One lane's calls run in sequence anyway, so a run with no other lane may be longer."""
MAX_CHUNK = 512
_FORBIDDEN = -math.inf
_RATE_SLACK = 0.02
"""Seconds of a rate's allowance that may be spent at once."""


@dataclass(eq=False, slots=True)
class WorkerSlots:
    """Of one executor."""

    free: int
    takes_chunks: bool
    queues: list["HandlerQueue"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class HandlerQueue:
    """The ready lanes whose next delivery is for one handler, and that handler's figures."""

    policy: HandlerPolicy
    slots: WorkerSlots
    ready: deque[Lane] = field(default_factory=deque)
    breaker: CircuitBreaker = field(default_factory=CircuitBreaker)
    chunk: int = 1
    """How many calls a run may hold."""
    single_lane_chunk: int = 1
    last_run: int = 0
    rate_allows_at: float = 0.0
    timer_at: float = 0.0
    """When a wait for the rate or for the next probe ends."""
    succeeded: int = 0
    failed: int = 0
    dead_lettered: int = 0
    seconds: float = 0.0

    def fit_chunks(self, calls: int, seconds: float) -> None:
        """Sizes chunks by the pace of a finished run. They shrink at once, and grow in steps."""
        if self.slots.takes_chunks:
            pace = calls / seconds if seconds > 0 else MAX_CHUNK / CHUNK_SECONDS
            most = min(MAX_CHUNK, max(self.single_lane_chunk, calls * 4))
            self.chunk = min(int(CHUNK_SECONDS * pace), most) or 1
            self.single_lane_chunk = min(int(SINGLE_LANE_CHUNK_SECONDS * pace), most) or 1

    def shrink_chunks(self, calls: int) -> None:
        """For a run that was cut short after `calls`."""
        self.single_lane_chunk = calls or 1
        self.chunk = min(self.chunk, self.single_lane_chunk)


@dataclass(eq=False, slots=True)
class ActiveRun:
    """A run without an outcome yet. `lanes` still have deliveries in it, in the run's order."""

    run: Run
    queue: HandlerQueue
    lanes: list[Lane]
    started_at: float
    done: int = 0
    holds_slot: bool = True


def may_finish_event(lane: Lane) -> bool:
    """Whether the lane's next delivery runs although its partition begins no new event.

    It does if the event's earlier handlers have run, since the next owner would repeat those.
    """
    owner, head = lane.owner, lane.queue[0]
    if owner.phase is Phase.CLOSED or Pause.NO_PROOF in owner.pauses:
        return False
    return head.step > 0 and not head.stored and not head.failures


class Dispatcher:
    """Handlers take turns at their executor's free slots, and lanes take turns at their handler."""

    def __init__(
        self,
        policies: Iterable[HandlerPolicy],
        sizes: Mapping[str, PoolSize],
        timers: Timers,
        commands: list[Command],
        random: Random,
    ) -> None:
        self.pools = {name: WorkerSlots(size.slots, size.chunks) for name, size in sizes.items()}
        self.queues = {each.name: HandlerQueue(each, self.pools[each.pool]) for each in policies}
        for queue in self.queues.values():
            queue.slots.queues.append(queue)
        self.active_runs: dict[int, ActiveRun] = {}
        self.newest_run = 0
        self._begin_by = math.inf
        self._timers = timers
        self._commands = commands
        self._random = random

    def queue_of(self, lane: Lane) -> HandlerQueue:
        return self.queues[lane.queue[0].handler]

    def withdraw(self, owner: PartitionState, lanes: Iterable[Lane]) -> None:
        """Takes lanes that are not running out of wherever they wait."""
        leaving = set(lanes)
        owner.halted_lanes = [lane for lane in owner.halted_lanes if lane not in leaving]
        for queue in self.queues.values():
            queue.ready = deque(lane for lane in queue.ready if lane not in leaving)
        for lane in leaving:
            lane.retry_at = None
            self.queue_of(lane).breaker.waiting_lanes.pop(lane, None)

    def allow_until(self, time: float) -> None:
        """Sets `begin_by` of later runs, and of the active ones that `forbid` has not stopped."""
        self._begin_by = time
        for active in self.active_runs.values():
            if active.run.begin_by != _FORBIDDEN:
                active.run.begin_by = time

    def forbid(self, owner: PartitionState) -> None:
        """Stops even a call that a worker has taken, unless the handler's own code has begun."""
        for active in self.active_runs_of(owner):
            active.run.begin_by = _FORBIDDEN

    def active_runs_of(self, owner: PartitionState) -> list[ActiveRun]:
        runs = self.active_runs.values()
        return [each for each in runs if any(lane.owner is owner for lane in each.lanes)]

    def dispatch(self) -> None:
        """Starts runs for as long as there are free slots and ready lanes."""
        for slots in self.pools.values():
            if not slots.free or not (waiting := [each for each in slots.queues if each.ready]):
                continue
            turns = deque(sorted(waiting, key=attrgetter("last_run")))
            while slots.free and turns:
                queue = turns.popleft()
                if self._start_run(queue) and queue.ready:
                    turns.append(queue)

    def _start_run(self, queue: HandlerQueue) -> bool:
        """Returns False if the handler has to wait, for its rate or its breaker."""
        policy, now = queue.policy, self._timers.now
        size = policy.batch or queue.chunk
        single_lane_size = policy.batch or queue.single_lane_chunk
        if policy.rate:
            if self._must_wait(queue, queue.rate_allows_at):
                return False
            seconds = 1 if policy.batch else _RATE_SLACK
            size = single_lane_size = min(size, max(1, int(policy.rate * seconds)))
        if queue.breaker.state is not BreakerState.CLOSED:
            if self._must_wait(queue, queue.breaker.probe_at):
                return False
            queue.breaker.choose_probe(queue.ready, now, self._random)
            size = single_lane_size = 1
        lanes, deliveries, suspect = _take_deliveries(queue, size, single_lane_size)
        if deliveries:
            queue.last_run = self.newest_run = number = self.newest_run + 1
            queue.slots.free -= 1
            run = Run(number, policy.name, deliveries, suspect, len(lanes) == 1, self._begin_by)
            self.active_runs[number] = ActiveRun(run, queue, lanes, now)
            self._commands.append(run)
            if policy.rate:
                spent = len(deliveries) / policy.rate
                queue.rate_allows_at = max(queue.rate_allows_at, now - _RATE_SLACK) + spent
        return True

    def _must_wait(self, queue: HandlerQueue, until: float) -> bool:
        """If so, it makes sure that the engine steps again by then."""
        now = self._timers.now
        if until > now and not now < queue.timer_at <= until:
            queue.timer_at = until
            self._timers.at(until, lambda: None)
        return until > now


def _take_deliveries(
    queue: HandlerQueue, size: int, single_lane_size: int
) -> tuple[list[Lane], list[Delivery], bool]:
    """Takes up to `size` deliveries from the first lanes, or `single_lane_size` from the first.

    Returns the lanes, the deliveries, and whether they are one suspect delivery.
    """
    ready, name = queue.ready, queue.policy.name
    lanes: list[Lane] = []
    deliveries: list[Delivery] = []
    max_batch = 0
    while ready and size > 0:
        lane = ready.popleft()
        owner, head = lane.owner, lane.queue[0]
        most = size if lanes else single_lane_size
        if not owner.may_begin:
            if not may_finish_event(lane):
                owner.halted_lanes.append(lane)
                continue
            most = 1
        suspect = head.record.offset < owner.suspects_below
        if suspect or head.max_batch != max_batch:
            # Parts of a failed batch keep to themselves, and a suspect goes alone.
            if deliveries:
                ready.appendleft(lane)
                break
            if suspect:
                lane.running = 1
                return [lane], [head], True
            max_batch = head.max_batch
            size = min(size, max_batch)
            most = min(most, max_batch)
        count = 0
        for delivery in lane.queue:
            if count == most or delivery.handler != name or delivery.max_batch != max_batch:
                break
            deliveries.append(delivery)
            count += 1
        lane.running = count
        lanes.append(lane)
        size -= count
    return lanes, deliveries, False
