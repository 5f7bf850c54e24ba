"""While its handlers are quick, a partition's events run in the log's order, as a *stretch*.

That keeps every aggregate's order, so they need no deliveries and no lanes, and are acked as a
range. As soon as one of them could hold up another, the stretch is *split* into ordinary lanes.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from eventbus.core.breaker import BreakerState
from eventbus.core.dispatch import ActiveRun, Dispatcher
from eventbus.core.intake import Intake
from eventbus.core.lanes import EngineLimits, PartitionState, Stretch
from eventbus.core.queues import HandlerQueue
from eventbus.core.timers import Timers
from eventbus.core.work import RawEvent

_LOOK_EVERY = 0.025
"""A stretch that has finished nothing in so many seconds is split."""

_route_of, _size_of, _handler_of = (
    attrgetter("route"),
    attrgetter("size"),
    attrgetter("route.handler"),
)


class Stretches:
    """A stretch comes after all that is in lanes, and its partition's buffer is empty.

    Its events are not tracked: the commit stays before them, since `acks.next` does.
    """

    def __init__(
        self, limits: EngineLimits, dispatcher: Dispatcher, intake: Intake, timers: Timers
    ) -> None:
        self._limits = limits
        self._dispatcher = dispatcher
        self._intake = intake
        self._timers = timers
        self._open: dict[PartitionState, Stretch] = {}
        self._queues = {
            name: queue for name, queue in dispatcher.queues.items() if self._may_stretch(queue)
        }

    def are_wanted(self, owner: PartitionState) -> bool:
        """Whether `add` is likely to take the partition's next events."""
        return self._timers.now >= owner.no_stretch_until and any(
            map(self._is_quick, self._queues.values())
        )

    def add(self, owner: PartitionState, events: Sequence[RawEvent]) -> bool:
        """Takes all of these newly fetched events, or none."""
        stretch = owner.stretch or Stretch()
        handlers = stretch.handlers | {route.handler for route in set(map(_route_of, events))}
        if not (self._run_together(handlers) and self._may_follow(owner, stretch, events)):
            self._rest(owner)
            return False
        stretch.events += events
        stretch.handlers = handlers
        if owner.stretch is None:
            self._open[owner] = owner.stretch = stretch
            self._look_later(owner, stretch)
        return True

    def dispatch(self) -> None:
        """Starts a run for each stretch that has none, unless one of its aggregates is busy."""
        for owner, stretch in list(self._open.items()):
            if stretch.run is not None:
                continue
            queue = self._queues[stretch.events[0].route.handler]
            if not self._run_together(stretch.handlers):
                self.split(owner)
            elif queue.slots.free:
                self._start(owner, stretch, queue)

    def finish(self, active: ActiveRun) -> None:
        """Every event of the run has succeeded, and its stretch has not been split."""
        owner, events = active.stretch_of, active.run.events
        assert owner is not None and owner.stretch is not None
        stretch = owner.stretch
        owner.acks.finish_untracked(len(events), events[-1].offset + 1)
        del stretch.events[: len(events)]
        # Freed now, their memory serves the next poll while it is still in the processor's cache.
        stretch.run, active.run.events = None, ()
        if not stretch.events:
            self._close(owner, stretch)
        self._intake.update_flow(owner)

    def split(self, owner: PartitionState) -> None:
        """Puts the running events in lanes, and the rest in the buffer. Their run goes on."""
        if (stretch := owner.stretch) is None:
            return
        self._close(owner, stretch)
        self._rest(owner)
        running = stretch.run.events if stretch.run else ()
        waiting = [event.record for event in stretch.events[len(running) :]]
        self._intake.buffer.put(owner.partition, waiting)
        if stretch.run is not None:
            stretch.run.deliveries = [event.delivery for event in running]
            active = self._dispatcher.active_runs[stretch.run.number]
            active.stretch_of = None
            self._intake.admit_running(owner, active)
        self._intake.update_flow(owner)

    def _start(self, owner: PartitionState, stretch: Stretch, queue: HandlerQueue) -> None:
        events = stretch.events[: min(queue.policy.batch or queue.chunk, owner.acks.room)]
        keys = {event.lane for event in events} if owner.lanes or owner.rows.parked else set()
        if not (events and keys.isdisjoint(owner.stuck) and keys.isdisjoint(owner.rows.parked)):
            self.split(owner)
        # Healthy lanes are worth waiting for, or a busy partition would never get out of them.
        elif keys.isdisjoint(owner.lanes):
            is_mixed = len(stretch.handlers) > 1
            stretch.run = self._dispatcher.start_stretch(owner, queue, events, is_mixed)

    def _may_follow(
        self, owner: PartitionState, stretch: Stretch, events: Sequence[RawEvent]
    ) -> bool:
        """Whether nothing has to come before the events, and there is room for them."""
        acks, limits = owner.acks, self._limits
        if not owner.may_begin or owner.pauses or self._intake.buffer.waiting(owner.partition):
            return False
        # Each of these needs a look at every record.
        if owner.suspects_below or acks.has_inherited or acks.next < owner.rows.below:
            return False
        follows = stretch.events[-1].offset + 1 if stretch.events else acks.next
        together = [*stretch.events, *events]
        return (
            events[0].offset >= follows
            and len(together) <= acks.room
            and acks.bytes + sum(map(_size_of, together)) <= limits.max_pending_bytes
        )

    def _rest(self, owner: PartitionState) -> None:
        """Raw events that end up in lanes have cost more than records would have."""
        owner.no_stretch_until = self._timers.now + self._limits.stretch_retry_seconds

    def _close(self, owner: PartitionState, stretch: Stretch) -> None:
        del self._open[owner]
        owner.stretch = None
        self._timers.cancel(stretch.timer)

    def _look_later(self, owner: PartitionState, stretch: Stretch) -> None:
        look = partial(self._look, owner, stretch, stretch.events[0].offset)
        stretch.timer = self._timers.after(_LOOK_EVERY, look)

    def _look(self, owner: PartitionState, stretch: Stretch, first_before: int) -> None:
        if stretch.events[0].offset == first_before:
            self.split(owner)
        else:
            self._look_later(owner, stretch)

    def _may_stretch(self, queue: HandlerQueue) -> bool:
        policy = queue.policy
        # Small batches, one after another, would spend their time in changing threads.
        is_small_batch = policy.batch is not None and policy.batch < self._limits.least_stretch
        takes_turns = self._dispatcher.has_tenants or policy.rate or policy.wait or policy.debounce
        return queue.slots.takes_stretches and not (is_small_batch or takes_turns)

    def _is_quick(self, queue: HandlerQueue) -> bool:
        is_working = queue.breaker.state is BreakerState.CLOSED
        return is_working and queue.chunk >= self._limits.least_stretch

    def _run_together(self, handlers: set[str]) -> bool:
        """Whether all are quick, and one run can hold calls of them all."""
        queues = [self._queues.get(name) for name in handlers]
        return all(
            queue and self._is_quick(queue) and (queue.policy.batch is None or len(queues) == 1)
            for queue in queues
        )


def calls_by_handler(active: ActiveRun, start: int, stop: int) -> dict[str, int]:
    """For that part of a stretch's run."""
    if active.run.is_mixed:
        return Counter(map(_handler_of, active.run.events[start:stop]))
    return {active.run.handler: stop - start}
