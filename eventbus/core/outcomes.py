"""What follows from a run's result: acks, retries, splits and dead letters."""

from random import Random

from eventbus.core.commands import Command, FinalFailure, ReportFailure, ReportOutage, Stop
from eventbus.core.dispatch import ActiveRun, Dispatcher, HandlerQueue
from eventbus.core.intake import Intake
from eventbus.core.lanes import Lane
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

    def progress(self, news: Progress) -> None:
        flight = self._dispatcher.flights.get(news.run.number)
        if flight is None:
            return
        self._succeed(flight, news.done)
        if flight.line.policy.batch is None:
            flight.line.shrink(news.done)
            self._keep_one(flight)
        if news.frees_slot and flight.holds_slot:
            flight.holds_slot = False
            flight.line.pool.free += 1
        for lane in flight.lanes:
            if news.hung and not lane.owner.closed:
                self._parking.stick(lane)

    def outcome(self, outcome: Outcome) -> None:
        flight = self._dispatcher.flights.pop(outcome.run.number, None)
        if flight is None:
            return
        line = flight.line
        line.pool.free += flight.holds_slot
        line.seconds += outcome.seconds
        if outcome.done:
            line.measure(outcome.done, outcome.seconds)
            self._succeed(flight, outcome.done)
        if not flight.lanes:
            return
        if outcome.failure is None:
            self._give_back(flight.lanes)
        elif line.policy.batch is not None and len(outcome.run.deliveries) > 1:
            self._split(flight, outcome.failure)
        else:
            line.shrink(outcome.done)
            self._keep_one(flight)
            self._fail(flight, outcome.failure)

    def _succeed(self, flight: ActiveRun, done: int) -> None:
        left = done - flight.settled
        if left <= 0:
            return
        flight.settled = done
        flight.line.succeeded += left
        move_on, emptied = self._parking.move_on, 0
        for lane in flight.lanes:
            count = lane.running if lane.running < left else left
            left -= count
            lane.running -= count
            emptied += not lane.running
            owner = lane.owner
            finished = lane.queue[:count]
            del lane.queue[:count]
            if owner.closed:
                self.stale += count
            else:
                if lane.behind is None and lane.stuck_since is None:
                    ack = owner.acks.ack
                    for delivery in finished:
                        ack(delivery.record.offset)
                else:
                    self._succeed_after_trouble(lane, finished)
                if owner.full:
                    self._intake.eased(owner)
                if not lane.running:
                    move_on(lane)
            if not left:
                break
        del flight.lanes[:emptied]
        if flight.line.outage.succeeded(flight.run.number):
            self._recover(flight.line)

    def _succeed_after_trouble(self, lane: Lane, finished: list[Delivery]) -> None:
        owner = lane.owner
        for delivery in finished:
            if not delivery.stored:
                owner.acks.ack(delivery.record.offset)
        if stored := [delivery for delivery in finished if delivery.stored]:
            self._parking.forget(owner, stored)
        lane.failure = None
        if lane.behind is None:
            lane.unstick()
            self._parking.revive(owner)

    def _keep_one(self, flight: ActiveRun) -> None:
        if flight.lanes:
            flight.lanes[0].running = 1
            self._give_back(flight.lanes[1:])
            del flight.lanes[1:]

    def _give_back(self, lanes: list[Lane]) -> None:
        """They keep their places at the front of the line."""
        for lane in reversed(lanes):
            lane.running = 0
            self._dispatcher.lines[lane.queue[0].handler].ready.appendleft(lane)

    def _split(self, flight: ActiveRun, failure: Failure) -> None:
        deliveries = flight.run.deliveries
        flight.line.failed += not failure.deferred
        wait = failure.retry_after or 0.0
        # A batch that is told how long to wait is not waiting for any one of its events.
        if not (failure.deferred and wait):
            for delivery in deliveries:
                delivery.cap = (len(deliveries) + 1) // 2
        self._commands.append(ReportFailure(deliveries, failure, deliveries[0].attempt, wait))
        if not wait:
            self._give_back(flight.lanes)
            return
        for lane in flight.lanes:
            lane.running = 0
            self._sleep(lane, wait)

    def _fail(self, flight: ActiveRun, failure: Failure) -> None:
        line, (lane,) = flight.line, flight.lanes
        lane.running = 0
        if lane.owner.closed:
            self.stale += 1
            return
        delivery, policy = lane.queue[0], line.policy.retry
        lane.failure = failure
        if failure.deferred:
            self._defer(lane, failure)
            return
        line.failed += 1
        delivery.failures += 1
        delivery.first_failure = delivery.first_failure or self._dispatcher.newest_run
        if line.policy.batch is not None:
            delivery.cap = 1
        attempt = delivery.attempt
        excused = failure.retry and policy.detect_outages and self._excuse(flight, lane, failure)
        if not excused and not (failure.retry and attempt < policy.attempts):
            self._commands.append(ReportFailure([delivery], failure, attempt, None))
            self._give_up(lane, line, failure)
            return
        wait = failure.retry_after
        if wait is None:
            wait = retry_delay(policy, delivery.failures if excused else attempt, self._random)
            if excused:
                line.outage.sleepers[lane] = None
        delivery.attempt += not excused
        self._commands.append(ReportFailure([delivery], failure, attempt, wait, excused))
        self._parking.stick(lane)
        self._sleep(lane, wait)

    def _defer(self, lane: Lane, failure: Failure) -> None:
        delivery = lane.queue[0]
        delivery.deferrals += 1
        wait = failure.retry_after or retry_delay(_WHILE_DEFERRED, delivery.deferrals, self._random)
        self._commands.append(ReportFailure([delivery], failure, delivery.attempt, wait))
        self._parking.stick(lane)
        self._sleep(lane, wait)

    def _excuse(self, flight: ActiveRun, lane: Lane, failure: Failure) -> bool:
        outage = flight.line.outage
        known = outage.open and outage.confirmed
        excused = outage.failed(lane, flight.run.number, self._dispatcher.newest_run)
        if outage.open and outage.confirmed and not known:
            self._commands.append(ReportOutage(flight.run.handler, failure))
        return excused

    def _give_up(self, lane: Lane, line: HandlerQueue, failure: Failure) -> None:
        delivery = lane.queue[0]
        if line.policy.on_failure == "stop":
            # Set aside, and not stuck: it must neither run nor move to the database.
            lane.unstick()
            self._commands.append(Stop(delivery, failure))
            return
        line.dead_lettered += 1
        holds_lane = line.policy.on_failure == "hold"
        self._parking.bury(lane, FinalFailure(delivery, failure, delivery.attempt, holds_lane))

    def _sleep(self, lane: Lane, seconds: float) -> None:
        alarm = lane.alarm = self._timers.now + seconds

        def ring() -> None:
            if lane.alarm == alarm:
                self._wake(lane)

        self._timers.at(alarm, ring)

    def _wake(self, lane: Lane) -> None:
        line = self._dispatcher.lines[lane.queue[0].handler]
        lane.alarm = None
        line.outage.sleepers.pop(lane, None)
        line.ready.append(lane)

    def _recover(self, line: HandlerQueue) -> None:
        if line.outage.confirmed:
            self._commands.append(ReportOutage(line.policy.name, None))
        line.outage.resume(line.ready)
        for lane in list(line.outage.sleepers):
            self._wake(lane)
