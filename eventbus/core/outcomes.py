"""What follows from a run's result: acks, retries, split batches and dead letters."""

import math
from random import Random

from eventbus.core.breaker import BreakerState
from eventbus.core.commands import (
    Command,
    FinalFailure,
    RecordFailure,
    ReportFailure,
    ReportOutage,
    Stop,
)
from eventbus.core.dispatch import ActiveRun, Dispatcher, HandlerQueue
from eventbus.core.intake import Intake
from eventbus.core.lanes import Lane, Phase
from eventbus.core.parking import Parking
from eventbus.core.retry import RetryPolicy, retry_delay
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, Failure, Outcome, Progress

_WHILE_DEFERRED = RetryPolicy(delay=0.1, max_delay=5)


class OutcomeHandler:
    """A delivery leaves its lane only by succeeding, or by getting a row in the database."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        parking: Parking,
        intake: Intake,
        timers: Timers,
        commands: list[Command],
        random: Random,
    ) -> None:
        self.stale = 0
        """Deliveries that finished after their assignment had ended."""
        self._dispatcher = dispatcher
        self._parking = parking
        self._intake = intake
        self._timers = timers
        self._commands = commands
        self._random = random

    def progress(self, progress: Progress) -> None:
        active = self._dispatcher.active_runs.get(progress.run.number)
        if active is None:
            return
        self._succeed(active, progress.done)
        if active.queue.policy.batch is None:
            self._cut_short(active, progress.done)
        if progress.frees_slot and active.holds_slot:
            active.holds_slot = False
            active.queue.slots.free += 1
        for lane in active.lanes:
            if progress.hung and lane.owner.phase is not Phase.CLOSED:
                self._parking.mark_stuck(lane)

    def outcome(self, outcome: Outcome) -> None:
        active = self._dispatcher.active_runs.pop(outcome.run.number, None)
        if active is None:
            return
        queue = active.queue
        if active.holds_slot:
            queue.slots.free += 1
        queue.seconds += outcome.seconds
        if outcome.done:
            queue.fit_chunks(outcome.done, outcome.seconds)
            self._succeed(active, outcome.done)
        if not active.lanes:
            return
        if outcome.failure is None:
            self._requeue(active.lanes)
        elif queue.policy.batch is not None and len(outcome.run.deliveries) > 1:
            self._split_batch(active, outcome.failure)
        else:
            self._cut_short(active, outcome.done)
            self._fail(active, outcome.failure)

    def _succeed(self, active: ActiveRun, done: int) -> None:
        """Finishes the run's first `done` deliveries, less those that are finished already."""
        left = done - active.done
        if left <= 0:
            return
        active.done = done
        active.queue.succeeded += left
        move_on, closed, emptied = self._parking.move_on, Phase.CLOSED, 0
        for lane in active.lanes:
            count = lane.running if lane.running < left else left
            left -= count
            lane.running -= count
            owner = lane.owner
            finished = lane.queue[:count]
            del lane.queue[:count]
            if owner.phase is closed:
                self.stale += count
            elif lane.after_rows is None and lane.stuck_since is None:
                ack = owner.acks.ack
                for delivery in finished:
                    ack(delivery.record.offset)
            else:
                self._succeed_in_stuck_lane(lane, finished)
            if owner.pauses:
                self._intake.resume_if_room(owner)
            if not lane.running:
                emptied += 1
                if owner.phase is not closed:
                    move_on(lane)
            if not left:
                break
        del active.lanes[:emptied]
        if ended := active.queue.breaker.succeeded(active.run.number):
            self._end_outage(active.queue, ended)

    def _succeed_in_stuck_lane(self, lane: Lane, finished: list[Delivery]) -> None:
        owner = lane.owner
        for delivery in finished:
            if not delivery.stored:
                owner.acks.ack(delivery.record.offset)
        if stored := [delivery for delivery in finished if delivery.stored]:
            self._parking.delete_rows(owner, stored)
        lane.failure = None
        if lane.after_rows is None:
            lane.clear_stuck()
            self._parking.load_released(owner)

    def _cut_short(self, active: ActiveRun, done: int) -> None:
        """Leaves in the run only the delivery after the `done` ones, and requeues the rest."""
        active.queue.shrink_chunks(done)
        if active.lanes:
            active.lanes[0].running = 1
            self._requeue(active.lanes[1:])
            del active.lanes[1:]

    def _requeue(self, lanes: list[Lane]) -> None:
        """They keep their places at the front of their queue."""
        for lane in reversed(lanes):
            lane.running = 0
            self._dispatcher.queue_of(lane).ready.appendleft(lane)

    def _split_batch(self, active: ActiveRun, failure: Failure) -> None:
        deliveries, wait = active.run.deliveries, failure.retry_after or 0.0
        if not failure.deferred:
            active.queue.failed += 1
        # A batch that is told how long to wait is not waiting for any one of its events.
        if not (failure.deferred and wait):
            for delivery in deliveries:
                delivery.max_batch = (len(deliveries) + 1) // 2
        self._commands.append(ReportFailure(deliveries, failure, deliveries[0].attempt, wait))
        if not wait:
            self._requeue(active.lanes)
            return
        for lane in active.lanes:
            lane.running = 0
            self._retry_after(lane, wait)

    def _fail(self, active: ActiveRun, failure: Failure) -> None:
        """For a run whose one remaining delivery has failed."""
        queue, (lane,) = active.queue, active.lanes
        lane.running = 0
        if lane.owner.phase is Phase.CLOSED:
            self.stale += 1
            return
        delivery, policy, lane.failure = lane.queue[0], queue.policy.retry, failure
        if delivery.stored and lane.key in lane.owner.rows.outdated_pages:
            self._parking.reload(lane)
            return
        attempt, wait = delivery.attempt, failure.retry_after
        if failure.deferred:
            delivery.deferrals += 1
            wait = wait or retry_delay(_WHILE_DEFERRED, delivery.deferrals, self._random)
            self._retry(lane, ReportFailure([delivery], failure, attempt, wait))
            return
        queue.failed += 1
        delivery.failures += 1
        if delivery.stored:
            partition, epoch = lane.owner.partition, lane.owner.epoch
            self._commands.append(
                RecordFailure(partition, epoch, delivery, failure, delivery.failures)
            )
        delivery.first_failure_run = delivery.first_failure_run or self._dispatcher.newest_run
        if queue.policy.batch is not None:
            delivery.max_batch = 1
        if failure.retry and policy.detect_outages and self._is_outage(active, failure):
            if wait is None:
                wait = retry_delay(policy, delivery.failures, self._random)
                queue.breaker.waiting_lanes[lane] = None
            self._retry(lane, ReportFailure([delivery], failure, attempt, wait, during_outage=True))
        elif failure.retry and attempt < policy.attempts:
            if wait is None:
                wait = retry_delay(policy, attempt, self._random)
            delivery.attempt += 1
            self._retry(lane, ReportFailure([delivery], failure, attempt, wait))
        else:
            self._commands.append(ReportFailure([delivery], failure, attempt, None))
            self._give_up(lane, queue, failure)

    def _is_outage(self, active: ActiveRun, failure: Failure) -> bool:
        breaker, run = active.queue.breaker, active.run
        before = breaker.state
        is_outage = breaker.failed(active.lanes[0], run.number, self._dispatcher.newest_run)
        if breaker.state is BreakerState.OPEN and before is not BreakerState.OPEN:
            self._commands.append(ReportOutage(run.handler, failure))
        return is_outage

    def _give_up(self, lane: Lane, queue: HandlerQueue, failure: Failure) -> None:
        delivery = lane.queue[0]
        if queue.policy.on_failure == "stop":
            # Not stuck, because it must not be spilled: the event stays in the log.
            lane.clear_stuck()
            lane.retry_at = math.inf
            self._commands.append(Stop(delivery, failure))
            return
        queue.dead_lettered += 1
        holds_lane = queue.policy.on_failure == "hold"
        final = FinalFailure(delivery, failure, delivery.attempt, holds_lane)
        self._parking.dead_letter(lane, final)

    def _retry(self, lane: Lane, report: ReportFailure) -> None:
        self._commands.append(report)
        self._parking.mark_stuck(lane)
        self._retry_after(lane, report.wait or 0.0)

    def _retry_after(self, lane: Lane, seconds: float) -> None:
        retry_at = lane.retry_at = self._timers.now + seconds

        def retry_if_still_due() -> None:
            if lane.retry_at == retry_at:
                self._retry_now(lane)

        self._timers.at(retry_at, retry_if_still_due)

    def _retry_now(self, lane: Lane) -> None:
        queue = self._dispatcher.queue_of(lane)
        lane.retry_at = None
        queue.breaker.waiting_lanes.pop(lane, None)
        queue.ready.append(lane)

    def _end_outage(self, queue: HandlerQueue, ended: BreakerState) -> None:
        if ended is BreakerState.OPEN:
            self._commands.append(ReportOutage(queue.policy.name, None))
        queue.breaker.allow_one_try(queue.ready)
        for lane in list(queue.breaker.waiting_lanes):
            self._retry_now(lane)
