"""What follows from a run's result: acks, retries, split batches and dead letters."""

import math
from collections import Counter
from random import Random

from eventbus.core.breaker import BreakerState, CircuitBreaker
from eventbus.core.commands import (
    Command,
    FinalFailure,
    RecordFailure,
    ReportFailure,
    ReportOutage,
    ReportSuperseded,
    Stop,
)
from eventbus.core.dispatch import ActiveRun, Dispatcher
from eventbus.core.intake import Intake
from eventbus.core.lanes import Lane, Phase
from eventbus.core.parking import Parking
from eventbus.core.queues import HandlerQueue
from eventbus.core.retry import RetryPolicy, retry_delay
from eventbus.core.stretches import Stretches, calls_by_handler
from eventbus.core.timers import Timers
from eventbus.core.work import WHOLE_DEFERRALS, Delivery, Failure, Outcome, Progress

_WHILE_DEFERRED = RetryPolicy(delay=0.1, max_delay=5)
_CLOSED = Phase.CLOSED


class OutcomeHandler:
    """A delivery leaves its lane only by succeeding, or by getting a row in the database."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        parking: Parking,
        intake: Intake,
        stretches: Stretches,
        timers: Timers,
        commands: list[Command],
        random: Random,
    ) -> None:
        self.stale = 0
        """Deliveries that finished after their assignment had ended."""
        self._dispatcher = dispatcher
        self._parking = parking
        self._intake = intake
        self._stretches = stretches
        self._timers = timers
        self._commands = commands
        self._random = random

    def progress(self, progress: Progress) -> None:
        active = self._dispatcher.active_runs.get(progress.run.number)
        if active is None:
            return
        if active.run.events:
            self._succeed_in_stretch(active, progress.done)
        else:
            self._succeed(active, progress.done)
        if active.queue.policy.batch is None:
            self._cut_short(active, progress.done)
        if progress.frees_slot and active.holds_slot:
            active.holds_slot = False
            active.queue.slots.free += 1
        active.is_hung |= progress.hung
        for lane in active.lanes:
            if progress.hung and lane.owner.phase is not Phase.CLOSED:
                lane.is_hung = True
                self._parking.mark_stuck(lane)

    def outcome(self, outcome: Outcome) -> None:
        run = outcome.run
        active = self._dispatcher.active_runs.get(run.number)
        if active is None:
            return
        if active.holds_slot:
            active.queue.slots.free += 1
        if active.is_hung:
            for lane in active.lanes:
                lane.is_hung = False
        self._count_time(active, outcome)
        if run.events:
            self._succeed_in_stretch(active, outcome.done)
        else:
            self._succeed(active, outcome.done)
        del self._dispatcher.active_runs[run.number]
        if not active.lanes:
            return
        if outcome.failure is None:
            self._requeue(active.lanes)
        elif active.queue.policy.batch is not None and len(run.deliveries) > 1:
            self._split_batch(active, outcome.failure)
        else:
            self._cut_short(active, outcome.done)
            self._fail(active, outcome.failure)

    def _count_time(self, active: ActiveRun, outcome: Outcome) -> None:
        """A mixed run's handlers share its time, unless it was cut short for one slow call."""
        queue, calls = active.queue, outcome.done + (outcome.failure is not None)
        if active.run.is_mixed and not active.was_cut:
            for name, count in calls_by_handler(active, 0, calls).items():
                self._dispatcher.queues[name].seconds += outcome.seconds * count / calls
                self._dispatcher.queues[name].fit_chunks(calls, outcome.seconds)
            return
        queue.seconds += outcome.seconds
        if self._dispatcher.has_tenants:
            queue.charge_end(active.tenant_queue, active.charged, calls, outcome.seconds)
        if outcome.done:
            queue.fit_chunks(outcome.done, outcome.seconds)

    def _succeed_in_stretch(self, active: ActiveRun, done: int) -> None:
        """Like `_succeed`. What is left of the run is then in lanes, its next event's first."""
        run, queues, before = active.run, self._dispatcher.queues, active.done
        if done > before:
            active.done = done
            for name, count in calls_by_handler(active, before, done).items():
                queues[name].succeeded += count
                # It ends no outage, since it began while the breaker was closed.
                queues[name].breaker.succeeded(run.number)
        if active.stretch_of is not None:
            if done == len(run.events):
                self._stretches.finish(active)
                return
            self._stretches.split(active.stretch_of)
        finished = Counter(each.lane for each in run.deliveries[before:done])
        for lane in active.lanes:
            if lane.key in finished:
                self._finish(lane, finished[lane.key])
        active.lanes = [lane for lane in active.lanes if lane.running]
        if active.lanes:
            following = run.deliveries[active.done]
            active.lanes.sort(key=lambda lane: lane.key != following.lane)
            active.queue = queues[following.handler]
            active.tenant_queue = active.queue.by_tenant[None]

    def _succeed(self, active: ActiveRun, done: int) -> None:
        """Finishes the run's first `done` deliveries, less those that are finished already."""
        left = done - active.done
        if left <= 0:
            return
        active.done = done
        queue, own = active.queue, active.tenant_queue
        queue.succeeded += left
        own.succeeded += left
        if queue.policy.debounce:
            left = self._with_superseded(active.lanes[:left])
        emptied = 0
        for lane in active.lanes:
            count = lane.running if lane.running < left else left
            left -= count
            self._finish(lane, count)
            if not lane.running:
                emptied += 1
            if not left:
                break
        del active.lanes[:emptied]
        if ended := queue.breaker.succeeded(active.run.number):
            self._end_outage(active, queue.breaker, ended)
        if own.breaker and (ended := own.breaker.succeeded(active.run.number)):
            self._end_outage(active, own.breaker, ended)

    def _finish(self, lane: Lane, count: int) -> None:
        """The lane's first `count` deliveries have succeeded."""
        owner, finished = lane.owner, lane.queue[:count]
        del lane.queue[:count]
        lane.running -= count
        if owner.phase is _CLOSED:
            self.stale += count
            return
        if lane.after_rows is None and lane.stuck_since is None:
            ack = owner.acks.ack
            for delivery in finished:
                ack(delivery.record.offset)
            if owner.backlog:
                owner.leave_backlog(finished)
        else:
            self._succeed_in_stuck_lane(lane, finished)
        if owner.pauses:
            self._intake.resume_if_room(owner)
        if not lane.running:
            self._parking.move_on(lane)

    def _with_superseded(self, lanes: list[Lane]) -> int:
        """For a debounced handler: how many deliveries finish with the newest of these lanes."""
        if superseded := [each for lane in lanes for each in lane.queue[: lane.running - 1]]:
            self._commands.append(ReportSuperseded(superseded))
        return len(lanes) + len(superseded)

    def _succeed_in_stuck_lane(self, lane: Lane, finished: list[Delivery]) -> None:
        owner = lane.owner
        live = [delivery for delivery in finished if not delivery.stored]
        for delivery in live:
            owner.acks.ack(delivery.record.offset)
        owner.leave_backlog(live)
        if stored := [delivery for delivery in finished if delivery.stored]:
            self._parking.delete_rows(owner, stored)
        lane.failure, lane.is_hung = None, False
        if lane.after_rows is None:
            lane.clear_stuck()
            self._parking.load_released(owner)

    def _cut_short(self, active: ActiveRun, done: int) -> None:
        """Leaves in the run only the delivery after the `done` ones, and requeues the rest."""
        active.was_cut = True
        active.queue.shrink_chunks(done)
        if active.lanes:
            if not active.queue.policy.debounce:
                active.lanes[0].running = 1
            self._requeue(active.lanes[1:])
            del active.lanes[1:]

    def _requeue(self, lanes: list[Lane]) -> None:
        """They keep their places at the front of their queue."""
        for lane in reversed(lanes):
            lane.running = 0
            self._dispatcher.queue_of(lane).add_first(lane)

    def _split_batch(self, active: ActiveRun, failure: Failure) -> None:
        deliveries, wait = active.run.deliveries, failure.retry_after or 0.0
        heads = [lane.queue[0] for lane in active.lanes]
        if failure.requested:
            wait = max(self._note_deferral(head, failure) for head in heads)
            # If it is deferred again and again, one of its aggregates may be holding up the rest.
            splits = any(head.deferrals > WHOLE_DEFERRALS for head in heads)
        else:
            # A batch that is told how long to wait is not waiting for any one of its events.
            splits = not (failure.deferred and wait)
        if not failure.deferred:
            active.queue.failed += 1
        for delivery in (*heads, *deliveries) if splits else ():
            delivery.max_batch = (len(deliveries) + 1) // 2
        self._commands.append(ReportFailure(deliveries, failure, deliveries[0].attempt, wait))
        if not wait:
            self._requeue(active.lanes)
            return
        for lane in active.lanes:
            lane.running = 0
            if lane.owner.phase is not Phase.CLOSED:
                lane.failure = failure
                self._retry(lane, wait)

    def _fail(self, active: ActiveRun, failure: Failure) -> None:
        """For a run whose one remaining delivery has failed.

        The lane's first delivery counts the attempts. It is the failed one, unless debounced.
        """
        queue, (lane,) = active.queue, active.lanes
        head, delivery, lane.running = lane.queue[0], lane.queue[lane.running - 1], 0
        if lane.owner.phase is Phase.CLOSED:
            self.stale += 1
            return
        policy, lane.failure = queue.policy.retry, failure
        if head.stored and lane.key in lane.owner.rows.outdated_pages:
            self._parking.reload(lane)
            return
        attempt, wait = head.attempt, failure.retry_after
        if failure.deferred:
            wait = self._note_deferral(head, failure)
            self._commands.append(ReportFailure([delivery], failure, attempt, wait))
            self._retry(lane, wait)
            return
        self._count_failure(active, head, delivery, failure)
        breaker = self._outage(active, failure) if failure.retry and policy.detect_outages else None
        if breaker is not None:
            if wait is None:
                wait = retry_delay(policy, head.failures, self._random)
                breaker.waiting_lanes[lane] = None
        elif failure.retry and attempt < policy.attempts:
            if wait is None:
                wait = retry_delay(policy, attempt, self._random)
            head.attempt += 1
        else:
            self._commands.append(ReportFailure([delivery], failure, attempt, None))
            self._give_up(lane, delivery, queue, failure)
            return
        during_outage = breaker is not None
        self._commands.append(ReportFailure([delivery], failure, attempt, wait, during_outage))
        self._retry(lane, wait)

    def _note_deferral(self, head: Delivery, failure: Failure) -> float:
        """Returns how long it waits."""
        head.deferrals += 1
        if failure.requested and head.deferred_since is None:
            head.deferred_since = self._timers.now
        return failure.retry_after or retry_delay(_WHILE_DEFERRED, head.deferrals, self._random)

    def _count_failure(
        self, active: ActiveRun, head: Delivery, failed: Delivery, failure: Failure
    ) -> None:
        active.queue.failed += 1
        head.failures += 1
        head.first_failure_run = head.first_failure_run or self._dispatcher.newest_run
        if active.queue.policy.batch is not None:
            head.max_batch = 1
        if failed.stored:
            owner = active.lanes[0].owner
            self._commands.append(
                RecordFailure(owner.partition, owner.epoch, failed, failure, head.failures)
            )

    def _outage(self, active: ActiveRun, failure: Failure) -> CircuitBreaker | None:
        """The breaker that puts the failure down to an outage, if one does."""
        common, own = active.queue.breaker, active.tenant_queue
        if self._dispatcher.has_tenants:
            own.breaker = own.breaker or CircuitBreaker()
            if self._trips(active, own.breaker, failure) and common.state is BreakerState.CLOSED:
                common.count(active.lanes[0])
                return own.breaker
        return common if self._trips(active, common, failure) else None

    def _trips(self, active: ActiveRun, breaker: CircuitBreaker, failure: Failure) -> bool:
        before = breaker.state
        is_outage = breaker.failed(active.lanes[0], active.run.number, self._dispatcher.newest_run)
        common = active.queue.breaker
        is_news = breaker is common or common.state is BreakerState.CLOSED
        if is_news and breaker.state is BreakerState.OPEN and before is not BreakerState.OPEN:
            self._report_outage(active, breaker, failure)
        return is_outage

    def _end_outage(self, active: ActiveRun, breaker: CircuitBreaker, ended: BreakerState) -> None:
        queue, own = active.queue, active.tenant_queue
        if ended is BreakerState.OPEN:
            self._report_outage(active, breaker, None)
        breaker.allow_one_try(queue.lanes() if breaker is queue.breaker else own.ready)
        for lane in list(breaker.waiting_lanes):
            self._dispatcher.resume(lane)
        queue.wake(own)

    def _report_outage(
        self, active: ActiveRun, breaker: CircuitBreaker, failure: Failure | None
    ) -> None:
        tenant = None if breaker is active.queue.breaker else active.tenant_queue.tenant
        self._commands.append(ReportOutage(active.run.handler, failure, tenant))

    def _give_up(
        self, lane: Lane, delivery: Delivery, queue: HandlerQueue, failure: Failure
    ) -> None:
        head = lane.queue[0]
        if queue.policy.on_failure == "stop":
            # Not stuck, because it must not be spilled: the event stays in the log.
            lane.clear_stuck()
            lane.retry_at = math.inf
            self._commands.append(Stop(delivery, failure))
            return
        queue.dead_lettered += 1
        final = FinalFailure(delivery, failure, head.attempt, queue.policy.on_failure == "hold")
        if head is not delivery:
            # What the dead letter had superseded is unfinished, and has its own attempts.
            head.failures = head.first_failure_run = 0
            for each in lane.queue:
                each.attempt = 1
        self._parking.dead_letter(lane, final)

    def _retry(self, lane: Lane, seconds: float) -> None:
        self._parking.mark_stuck(lane)
        self._dispatcher.delay(lane, self._timers.now + seconds)
