"""Forms runs from the lanes that are ready, and counts the workers that they occupy."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from random import Random

from eventbus.core.breaker import BreakerState, CircuitBreaker
from eventbus.core.commands import Booking, BookRate, Command
from eventbus.core.lanes import Lane, PartitionState, Pause, Phase
from eventbus.core.queues import HandlerQueue, TenantQueue, Wait, WorkerSlots, waits_for_batch_until
from eventbus.core.rates import SharedRateLimiter
from eventbus.core.records import Partition
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, HandlerPolicy, PoolSize, RawEvent, Run, Tenant

_FORBIDDEN = -math.inf
_CLOSED = BreakerState.CLOSED
_LONGEST_DEBOUNCE = 10
"""In multiples of `debounce`, from an aggregate's first waiting event."""
_IDLE_TENANTS_KEPT = 1000


@dataclass(eq=False, slots=True)
class ActiveRun:
    """A run without an outcome yet. `lanes` still have deliveries in it, in the run's order.

    Those of a stretch are interleaved, and `queue` is that of its first unfinished event.
    """

    run: Run
    queue: HandlerQueue
    tenant_queue: TenantQueue
    lanes: list[Lane]
    started_at: float
    charged: float
    """The seconds that its tenant has been charged in advance."""
    done: int = 0
    holds_slot: bool = True
    is_hung: bool = False
    was_cut: bool = False
    stretch_of: PartitionState | None = None
    """Until that stretch is split, the run has no lanes."""


def may_finish_event(lane: Lane) -> bool:
    """Whether the lane's next delivery runs although its partition begins no new event.

    It does if the event's earlier handlers have run, since the next owner would repeat those.
    """
    owner, head = lane.owner, lane.queue[0]
    if owner.phase is Phase.CLOSED or Pause.NO_PROOF in owner.pauses:
        return False
    return head.step > 0 and not head.stored and not head.failures


class Dispatcher:
    """Tenants and handlers take turns at their executor's free slots, and lanes at their queue.

    Whatever has to wait does so on a timer, and occupies no slot.
    """

    def __init__(
        self,
        policies: Iterable[HandlerPolicy],
        sizes: Mapping[str, PoolSize],
        partitions: Mapping[Partition, PartitionState],
        timers: Timers,
        commands: list[Command],
        random: Random,
        *,
        has_tenants: bool,
    ) -> None:
        self.has_tenants = has_tenants
        self.pools = {
            name: WorkerSlots(size.slots, size.chunks, size.stretches)
            for name, size in sizes.items()
        }
        self.queues = {
            each.name: HandlerQueue(each, self.pools[each.pool], timers, has_tenants)
            for each in policies
        }
        for queue in self.queues.values():
            queue.slots.queues.append(queue)
        self.active_runs: dict[int, ActiveRun] = {}
        self.newest_run = 0
        self._shared_rates = {
            name: queue.limiter
            for name, queue in self.queues.items()
            if isinstance(queue.limiter, SharedRateLimiter)
        }
        self._most_shares = _IDLE_TENANTS_KEPT
        self._begin_by = math.inf
        self._partitions = partitions
        self._timers = timers
        self._commands = commands
        self._random = random

    def queue_of(self, lane: Lane) -> HandlerQueue:
        return self.queues[lane.queue[0].handler]

    def tenant_queue_of(self, lane: Lane) -> TenantQueue | None:
        return self.queue_of(lane).by_tenant.get(lane.queue[0].tenant)

    def breakers_of(self, lane: Lane) -> list[CircuitBreaker]:
        """Its handler's, and its tenant's if that has one."""
        queue, own = self.queue_of(lane), self.tenant_queue_of(lane)
        return [queue.breaker, own.breaker] if own and own.breaker else [queue.breaker]

    def wait_of(self, lane: Lane) -> tuple[Wait, float] | None:
        """Why, and until when, a lane that has not failed would get no free worker."""
        if lane.running or not lane.queue:
            return None
        queue, own = self.queue_of(lane), self.tenant_queue_of(lane)
        if lane.retry_at is not None:
            is_rate = not queue.policy.debounce or self.waits_for_own_rate(lane)
            wait = Wait.RATE if is_rate else Wait.DEBOUNCE
            return (wait, lane.retry_at) if lane in lane.owner.waiting else None
        if own and own.wait:
            return own.wait, own.wait_ends_at
        return (queue.wait, queue.wait_ends_at) if queue.wait else None

    def waits_for_own_rate(self, lane: Lane) -> bool:
        """Whether the handler has a rate for each aggregate, which this one has used up."""
        return _rate_allows_at(lane, self.queue_of(lane)) > self._timers.now

    def delay(self, lane: Lane, until: float) -> None:
        """The lane, which is in no queue, joins its queue at that time."""
        lane.retry_at = until
        lane.owner.timers[lane] = self._timers.at(until, partial(self.resume, lane))

    def resume(self, lane: Lane) -> None:
        """Ends a `delay`."""
        self._end_delay(lane)
        self.queue_of(lane).add(lane)

    def withdraw(self, owner: PartitionState, lanes: Iterable[Lane]) -> None:
        """Takes lanes that are not running out of wherever they wait."""
        leaving: dict[tuple[HandlerQueue, Tenant], set[Lane]] = defaultdict(set)
        for lane in lanes:
            leaving[self.queue_of(lane), lane.queue[0].tenant].add(lane)
            self._end_delay(lane)
        for (queue, tenant), own in leaving.items():
            queue.remove(own, tenant)
        everyone = set[Lane]().union(*leaving.values())
        owner.halted_lanes = [lane for lane in owner.halted_lanes if lane not in everyone]

    def stop_waiting_for_events(self, owner: PartitionState) -> None:
        """For a partition that is full or halted: no more of its events can come for now."""
        for queue in self.queues.values():
            for own in list(queue.filling):
                queue.wake(own)
        for lane in list(owner.waiting):
            if self.queue_of(lane).policy.debounce:
                self.resume(lane)

    def drop(self, owner: PartitionState) -> None:
        """For an assignment that has ended."""
        self.forbid(owner)
        for lane in list(owner.timers):
            self._end_delay(lane)

    def rate_booked(self, request: BookRate, bookings: Mapping[Tenant, Booking]) -> None:
        queue = self.queues[request.handler]
        for tenant, booking in bookings.items():
            self._shared_rates[request.handler].booked(tenant, booking, self._random)
            if own := queue.by_tenant.get(tenant):
                queue.wake(own)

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
            if not slots.free:
                continue
            waiting = [each for each in slots.queues if each.next_up()]
            while slots.free and waiting:
                queue = min(waiting, key=_turn) if len(waiting) > 1 else waiting[0]
                if (own := queue.next_up()) is None or not self._take_turn(queue, own):
                    waiting.remove(queue)
        for limiter in self._shared_rates.values():
            if request := limiter.take_request():
                self._commands.append(request)
        if self.has_tenants and self._count_shares() > self._most_shares:
            self._forget_idle_tenants()

    def start_stretch(
        self, owner: PartitionState, queue: HandlerQueue, events: list[RawEvent], is_mixed: bool
    ) -> Run:
        self.newest_run = number = self.newest_run + 1
        queue.slots.free -= 1
        name, own = queue.policy.name, queue.by_tenant[None]
        run = Run(number, name, [], begin_by=self._begin_by, events=events, is_mixed=is_mixed)
        self.active_runs[number] = ActiveRun(
            run, queue, own, [], self._timers.now, 0.0, stretch_of=owner
        )
        self._commands.append(run)
        return run

    def _take_turn(self, queue: HandlerQueue, own: TenantQueue) -> bool:
        """Starts a run, or has `own` wait. Returns False if the whole handler has to wait."""
        policy = queue.policy
        if queue.breaker.state is _CLOSED and not (own.breaker or policy.rate or policy.wait):
            queue.wait = None
            size = policy.batch or queue.chunk
            self._start_run(queue, own, size, policy.batch or queue.single_lane_chunk)
            return True
        queue.wait = breaker = None
        if queue.breaker.state is not _CLOSED:
            breaker = queue.breaker
            if breaker.probe_at <= self._timers.now:
                own = queue.queue_to_probe(self._random) or own
        elif own.breaker is not None and own.breaker.state is not _CLOSED:
            breaker = own.breaker
        if not self._must_wait(queue, own, breaker):
            self._start_limited_run(queue, own, breaker)
        return queue.wait is None

    def _must_wait(
        self, queue: HandlerQueue, own: TenantQueue, open_breaker: CircuitBreaker | None
    ) -> bool:
        """If so, it sets the wait of the tenant's queue, or of the handler's."""
        policy, now, limiter = queue.policy, self._timers.now, queue.limiter
        if open_breaker is not None:
            if open_breaker.probe_at > now:
                waiter = own if open_breaker is own.breaker else None
                queue.sleep(waiter, Wait.OUTAGE, open_breaker.probe_at)
                return True
        elif policy.wait:
            due_at, own.batch_room = _batch_due_at(own, policy)
            if due_at > now:
                queue.sleep(own, Wait.BATCH, due_at)
                return True
        if limiter is None or policy.rate_per == "aggregate":
            return False
        key = own.tenant if policy.rate_per else None
        if isinstance(limiter, SharedRateLimiter):
            counted = own.ready if policy.rate_per else queue.lanes()
            limiter.book_if_needed(key, partial(_count_waiting, counted, policy))
        if (allowed_at := limiter.allows_at(key)) > now:
            queue.sleep(own if policy.rate_per else None, Wait.RATE, allowed_at)
        return allowed_at > now

    def _start_limited_run(
        self, queue: HandlerQueue, own: TenantQueue, open_breaker: CircuitBreaker | None
    ) -> None:
        """It is no larger than the rate allows, and is one probe if a breaker is open."""
        policy = queue.policy
        limiter = None if policy.rate_per == "aggregate" else queue.limiter
        key = own.tenant if policy.rate_per else None
        size, single_lane_size = (
            policy.batch or queue.chunk,
            policy.batch or queue.single_lane_chunk,
        )
        if limiter is not None:
            size = single_lane_size = min(size, limiter.allowance(key))
        if open_breaker is not None:
            open_breaker.choose_probe(own.ready, self._timers.now, self._random)
            size = single_lane_size = 1
        if (started := self._start_run(queue, own, size, single_lane_size)) and limiter is not None:
            limiter.spend(key, started)

    def _start_run(
        self, queue: HandlerQueue, own: TenantQueue, size: int, single_lane_size: int
    ) -> int:
        """Returns its number of deliveries, which is 0 if every lane turns out to have to wait."""
        lanes, deliveries, suspect = self._take_deliveries(queue, own, size, single_lane_size)
        if deliveries:
            queue.last_run = self.newest_run = number = self.newest_run + 1
            queue.slots.free -= 1
            name, now = queue.policy.name, self._timers.now
            run = Run(number, name, deliveries, suspect, len(lanes) == 1, self._begin_by)
            charged = queue.charge_start(own, len(deliveries)) if self.has_tenants else 0.0
            self.active_runs[number] = ActiveRun(run, queue, own, lanes, now, charged)
            self._commands.append(run)
        return len(deliveries)

    def _take_deliveries(
        self, queue: HandlerQueue, own: TenantQueue, size: int, single_lane_size: int
    ) -> tuple[list[Lane], list[Delivery], bool]:
        """Takes up to `size` deliveries from the first lanes, or `single_lane_size` from the first.

        Returns the lanes, the deliveries, and whether they are one suspect delivery.
        """
        ready, tenant, policy = own.ready, own.tenant, queue.policy
        name, debounce = policy.name, policy.debounce
        limiter = queue.limiter if policy.rate_per == "aggregate" else None
        lanes_wait = debounce or limiter is not None
        lanes: list[Lane] = []
        deliveries: list[Delivery] = []
        max_batch, suspect = 0, False
        while ready and size > 0:
            lane = ready.popleft()
            owner, head = lane.owner, lane.queue[0]
            most = size if lanes else single_lane_size
            if not owner.may_begin:
                if not may_finish_event(lane):
                    owner.halted_lanes.append(lane)
                    continue
                most = 1
            if lanes_wait and (due_at := _lane_due_at(lane, queue)) > self._timers.now:
                owner.waiting[lane] = None
                self.delay(lane, due_at)
                continue
            if head.record.offset < owner.suspects_below or head.max_batch != max_batch:
                # Parts of a failed batch keep to themselves, and a suspect goes alone.
                if deliveries:
                    ready.appendleft(lane)
                    break
                suspect, max_batch = head.record.offset < owner.suspects_below, head.max_batch
                size = min(size, 1 if suspect else max_batch)
                most = min(most, 1 if suspect else max_batch)
            if debounce:
                lane.running, count = _count_leading(lane, len(lane.queue)), 1
                newest = lane.queue[lane.running - 1]
                # The first counts the attempts, since the newest may be another one next time.
                newest.attempt = head.attempt
                if policy.names_superseded:
                    _name_superseded(newest, lane.queue[: lane.running - 1])
                deliveries.append(newest)
            else:
                if limiter is not None:
                    most = min(most, limiter.allowance(None))
                count = 0
                for delivery in lane.queue:
                    if (
                        count == most
                        or delivery.handler != name
                        or delivery.max_batch != max_batch
                        or delivery.tenant != tenant
                    ):
                        break
                    deliveries.append(delivery)
                    count += 1
                lane.running = count
            if limiter is not None:
                limiter.spend((owner.partition, lane.key), count)
            lanes.append(lane)
            size -= count
        return lanes, deliveries, suspect

    def _end_delay(self, lane: Lane) -> None:
        if lane.retry_at is not None:
            lane.retry_at = None
            self._timers.cancel(lane.owner.timers.pop(lane, None))
            lane.owner.waiting.pop(lane, None)
            for breaker in self.breakers_of(lane):
                breaker.waiting_lanes.pop(lane, None)

    def _count_shares(self) -> int:
        return sum(len(slots.shares) for slots in self.pools.values())

    def _forget_idle_tenants(self) -> None:
        """One with a call running or a lane failing is kept, for its debt and for its breaker."""
        stuck = (lane for owner in self._partitions.values() for lane in owner.stuck.values())
        in_use = {lane.queue[0].tenant for lane in stuck if lane.queue}
        in_use.update(active.tenant_queue.tenant for active in self.active_runs.values())
        for slots in self.pools.values():
            for queue in slots.queues:
                queue.keep_only(in_use)
            slots.shares = {t: own.share for q in slots.queues for t, own in q.by_tenant.items()}
        self._most_shares = 2 * self._count_shares() + _IDLE_TENANTS_KEPT


def _turn(queue: HandlerQueue) -> tuple[float, int]:
    own = queue.next_up()
    return own.share.used if own else -math.inf, queue.last_run


def _count_leading(lane: Lane, most: int) -> int:
    """How many of the lane's first deliveries are of one handler and tenant, up to `most`."""
    head = lane.queue[0]
    for count, delivery in enumerate(lane.queue):
        if count == most or delivery.handler != head.handler or delivery.tenant != head.tenant:
            return count
    return len(lane.queue)


def _name_superseded(newest: Delivery, older: list[Delivery]) -> None:
    for delivery in older:
        delivery.supersedes, delivery.attempt = (), newest.attempt
    newest.supersedes = older


def _count_waiting(lanes: Iterable[Lane], policy: HandlerPolicy, most: int) -> int:
    count = 0
    for lane in lanes:
        count += 1 if policy.debounce else len(lane.queue)
        if count >= most:
            break
    return count


def _batch_due_at(own: TenantQueue, policy: HandlerPolicy) -> tuple[float, int]:
    """When the batch runs, which is at once if it is full, and how many events it lacks."""
    assert policy.batch
    room, due_at = policy.batch, math.inf
    for lane in own.ready:
        room -= _count_leading(lane, room)
        due_at = min(due_at, waits_for_batch_until(lane, policy))
        if not room or due_at == -math.inf:
            return -math.inf, room
    return due_at, room


def _rate_allows_at(lane: Lane, queue: HandlerQueue) -> float:
    if queue.limiter is None or queue.policy.rate_per != "aggregate":
        return -math.inf
    return queue.limiter.allows_at((lane.owner.partition, lane.key))


def _lane_due_at(lane: Lane, queue: HandlerQueue) -> float:
    """When the aggregate has been quiet for long enough, and its own rate allows an event."""
    policy, due_at = queue.policy, _rate_allows_at(lane, queue)
    # A full partition fetches nothing, so waiting would only hold up the other aggregates.
    if policy.debounce and isinstance(lane.key, str) and Pause.FULL not in lane.owner.pauses:
        quiet_at = lane.queue[-1].arrived_at + policy.debounce
        latest = lane.queue[0].arrived_at + _LONGEST_DEBOUNCE * policy.debounce
        due_at = max(due_at, min(quiet_at, latest))
    return due_at
