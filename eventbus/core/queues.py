"""Where ready lanes wait for a worker, and whose turn it is.

Each handler has a queue for each tenant. The tenant that has used the least handler time goes
next, which is start-time fair queueing.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto
from random import Random

from eventbus.core.breaker import CircuitBreaker
from eventbus.core.lanes import Lane, Pause
from eventbus.core.rates import RateLimiter, SharedRateLimiter
from eventbus.core.timers import Timer, Timers
from eventbus.core.work import HandlerPolicy, Tenant

# Handing a run to a thread costs more than a quick call does, so a run holds a chunk of calls.
CHUNK_SECONDS = 0.002
SINGLE_LANE_CHUNK_SECONDS = 0.1
"""One lane's calls run in sequence anyway, so a run with no other lane may be longer."""
MAX_CHUNK = 512

_LEAST_CHARGE = 1e-6
_MOST_DEBT = 60.0
"""Seconds by which a tenant may be ahead, so that a hung call does not cost it an hour's turns."""
_RANDOM_PICKS = 8


class Wait(StrEnum):
    """Why something that is ready does not get a free worker."""

    RATE = auto()
    # For its batch to fill.
    BATCH = auto()
    # For its aggregate to be quiet.
    DEBOUNCE = auto()
    # For the next probe of an open circuit breaker.
    OUTAGE = auto()


@dataclass(eq=False, slots=True)
class TenantShare:
    """One tenant's use of one executor, over all handlers."""

    used: float = -math.inf
    """Seconds of handler time, counted from `WorkerSlots.clock` at the time that it came."""
    is_newcomer: bool = True
    """It has had no run since it was last idle."""


@dataclass(eq=False, slots=True)
class WorkerSlots:
    """One executor's free slots, and the handlers and tenants that share them."""

    free: int
    takes_chunks: bool
    takes_stretches: bool
    queues: list["HandlerQueue"] = field(default_factory=list)
    shares: dict[Tenant, TenantShare] = field(default_factory=dict)
    clock: float = 0.0
    """What the tenants that have turns have used. One that was idle starts here, with no credit."""


@dataclass(eq=False, slots=True)
class TenantQueue:
    """The ready lanes whose next delivery is for one handler and one tenant."""

    tenant: Tenant
    share: TenantShare
    ready: deque[Lane] = field(default_factory=deque)
    breaker: CircuitBreaker | None = None
    """Made at the tenant's first failure."""
    call_seconds: float | None = None
    """For each delivery of its last run."""
    succeeded: int = 0
    has_turn: bool = False
    """It is in its handler's heap."""
    wait: Wait | None = None
    wait_ends_at: float = 0.0
    timer: Timer | None = None
    batch_room: int = 0
    """While it waits for a batch to fill: at least this many events are missing."""


class HandlerQueue:
    """One handler's ready lanes, by tenant, and that handler's figures."""

    def __init__(
        self, policy: HandlerPolicy, slots: WorkerSlots, timers: Timers, has_tenants: bool
    ) -> None:
        self.policy = policy
        self.slots = slots
        self.breaker = CircuitBreaker(tenants_to_trip=2 if has_tenants else 1)
        self.limiter = _limiter(policy, timers)
        self.by_tenant: dict[Tenant, TenantQueue] = {}
        self.filling: dict[TenantQueue, None] = {}
        """Those that wait for a batch to fill."""
        self.chunk = 1
        """How many calls a run may hold."""
        self.single_lane_chunk = 1
        self.last_run = 0
        self.wait: Wait | None = None
        """What held back all of its tenants when it last had a turn."""
        self.wait_ends_at = 0.0
        self.timer: Timer | None = None
        self.succeeded = self.failed = self.dead_lettered = 0
        self.seconds = 0.0
        self._timers = timers
        self._turns: list[tuple[float, int, TenantQueue]] = []
        self._order = itertools.count()
        self._newest_healthy: TenantQueue | None = None
        self._probes = 0
        self._only = None if has_tenants or policy.wait else self._queue_for(None)
        """With no tenants and no `wait`, there are no turns to keep track of."""
        self.add: Callable[[Lane], None] = self._only.ready.append if self._only else self._add
        """Puts a lane at the back of its queue."""

    def add_first(self, lane: Lane) -> None:
        queue = self._queue_for(lane.queue[0].tenant)
        queue.ready.appendleft(lane)
        self.wake(queue)

    def lanes(self) -> Iterator[Lane]:
        return (lane for queue in self.by_tenant.values() for lane in queue.ready)

    def remove(self, lanes: Collection[Lane], tenant: Tenant) -> None:
        if queue := self.by_tenant.get(tenant):
            staying = [lane for lane in queue.ready if lane not in lanes]
            queue.ready.clear()
            queue.ready.extend(staying)

    def next_up(self) -> TenantQueue | None:
        """The queue whose turn it is, of those that have lanes and do not wait."""
        if self._only is not None:
            return self._only if self._only.ready else None
        turns = self._turns
        while turns:
            used, _, queue = turns[0]
            if queue.wait or not queue.ready:
                heapq.heappop(turns)
                queue.has_turn = False
            elif used < queue.share.used:
                heapq.heapreplace(turns, (queue.share.used, next(self._order), queue))
            else:
                return queue
        return None

    def queue_to_probe(self, random: Random) -> TenantQueue | None:
        """While every tenant is held back: if it can, one with an event that has not failed.

        Every other probe tries the last to get an event, of the tenants that are not failing.
        """
        if len(self._turns) > 1:
            picks = [each[2] for each in random.choices(self._turns, k=_RANDOM_PICKS)]
            self._probes += 1
            if self._probes % 2 and self._newest_healthy is not None:
                picks.insert(0, self._newest_healthy)
            for queue in picks:
                if queue.ready and not (queue.wait or queue.ready[-1].queue[0].failures):
                    return queue
        return self.next_up()

    def sleep(self, queue: TenantQueue | None, wait: Wait, until: float) -> None:
        """The queue gets no turn until that time, which may be infinite, or until `wake`.

        With no queue it is the handler that waits. That is asked again at every step, so its timer
        only makes the engine step.
        """
        waiter = queue or self
        waiter.wait = wait
        if queue is not None and wait is Wait.BATCH:
            self.filling[queue] = None
        if until != waiter.wait_ends_at:
            self._timers.cancel(waiter.timer)
            waiter.wait_ends_at = until
            if until < math.inf:
                waiter.timer = self._timers.at(until, lambda: self.wake(queue) if queue else None)

    def wake(self, queue: TenantQueue) -> None:
        """Gives the queue its turns again. If it still has to wait, its next turn finds that."""
        queue.wait = None
        self.filling.pop(queue, None)
        if queue.has_turn or queue is self._only or not queue.ready:
            return
        share = queue.share
        if share.used < self.slots.clock:
            share.used, share.is_newcomer = self.slots.clock, True
        queue.has_turn = True
        heapq.heappush(self._turns, (share.used, next(self._order), queue))

    def add_to_batch(self, queue: TenantQueue, events: int) -> None:
        """Wakes a queue whose batch may be full now. Counting it at every event would be slow."""
        queue.batch_room -= events
        if queue.batch_room <= 0:
            self.wake(queue)

    def charge_start(self, queue: TenantQueue, deliveries: int) -> float:
        """Charges a run's likely time, so that one tenant does not get all slots that are free."""
        each = queue.call_seconds or self.seconds / max(1, self.succeeded + self.failed)
        estimate = max(each, _LEAST_CHARGE) * deliveries
        share, slots = queue.share, self.slots
        slots.clock = max(slots.clock, share.used)
        if share.is_newcomer:
            # Otherwise a stream of new tenants would stop the clock, and starve the old ones.
            slots.clock += estimate / max(1, len(self._turns))
            share.is_newcomer = False
        share.used += estimate
        return estimate

    def charge_end(self, queue: TenantQueue, estimate: float, calls: int, seconds: float) -> None:
        seconds = max(seconds, _LEAST_CHARGE * calls)
        queue.share.used = min(queue.share.used - estimate + seconds, self.slots.clock + _MOST_DEBT)
        if calls:
            queue.call_seconds = seconds / calls

    def keep_only(self, tenants: Collection[Tenant]) -> None:
        """Forgets the other tenants, unless they have lanes here."""
        for tenant, queue in list(self.by_tenant.items()):
            if not (queue.ready or queue.has_turn or tenant in tenants):
                self._timers.cancel(queue.timer)
                self.filling.pop(queue, None)
                del self.by_tenant[tenant]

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

    def _add(self, lane: Lane) -> None:
        queue = self._queue_for(lane.queue[0].tenant)
        if queue.breaker is None or not (lane.queue[0].failures or queue.breaker.is_failing):
            self._newest_healthy = queue
        queue.ready.append(lane)
        if queue.wait is Wait.BATCH:
            if waits_for_batch_until(lane, self.policy) < queue.wait_ends_at:
                self.wake(queue)
            else:
                self.add_to_batch(queue, len(lane.queue))
        elif not (queue.has_turn or queue.wait):
            self.wake(queue)

    def _queue_for(self, tenant: Tenant) -> TenantQueue:
        if (queue := self.by_tenant.get(tenant)) is None:
            share = self.slots.shares.setdefault(tenant, TenantShare())
            queue = self.by_tenant[tenant] = TenantQueue(tenant, share)
        return queue


def waits_for_batch_until(lane: Lane, policy: HandlerPolicy) -> float:
    """A part of a failed batch does not wait, nor does an event whose partition fetches nothing."""
    owner, head = lane.owner, lane.queue[0]
    if not policy.wait or head.max_batch or not owner.may_begin or Pause.FULL in owner.pauses:
        return -math.inf
    return head.arrived_at + policy.wait


def _limiter(policy: HandlerPolicy, timers: Timers) -> RateLimiter | None:
    if policy.rate is None:
        return None
    # One process at a time handles an aggregate, so its rate is shared without the database.
    is_booked = policy.rate_is_shared and policy.rate_per != "aggregate"
    return SharedRateLimiter(policy, timers) if is_booked else RateLimiter(policy, timers)
