"""The tables, with the rules of `eventbus.store`, and the thread that writes them in order."""

from collections import deque
from dataclasses import dataclass

from eventbus.core.commands import DeleteRows, Park
from eventbus.core.engine import RecoveredState
from eventbus.core.rates import book
from eventbus.core.records import Record
from tests.simulation.history import Buried, Discarded, Forgotten, Stored, Usurped
from tests.simulation.scenario import task_of


@dataclass
class Row:
    record: Record
    state: str = "held"
    holds_lane: bool = True

    @property
    def holds(self):
        return self.state == "failed" and self.holds_lane

    @property
    def waits(self):
        return self.state in ("held", "replayed")


class Database:
    def __init__(self, world):
        self._world = world
        self._scenario = world.scenario
        self.rows = {}
        self.claims = {}
        self.leases = []
        """Pairs of a lane and the job that an earlier owner is still running in it."""
        self.booked_until = {}
        self.down_until = 0.0
        self._unreleased = []

    def claim(self, assignment):
        self.claims[assignment.number] = assignment
        for earlier in self._unreleased:
            if earlier.number == assignment.number and earlier.epoch < assignment.epoch:
                self._world.record(Usurped(earlier.epoch))
        self._unreleased.append(assignment)

    def release(self, assignment, leases, handover=None):
        if assignment in self._unreleased and handover in (None, assignment.handovers):
            self._unreleased.remove(assignment)
        self.leases += leases

    def resume(self, assignment):
        """It has a proof again, and may begin what no lease tells of."""
        assignment.handovers += 1
        if assignment not in self._unreleased:
            self._unreleased.append(assignment)

    def busy(self, number):
        self.leases = [(lane, job) for lane, job in self.leases if not job.over]
        return {key for (partition, key), _ in self.leases if partition == number}

    def survey(self, number):
        held, waiting, below = {}, {}, 0
        for task, row in self.rows.items():
            if task.partition == number:
                below = max(below, task.offset + 1)
                if row.holds or row.waits:
                    (held if row.holds else waiting)[self._scenario.lane_of[task][1]] = (
                        self._scenario.tenant_of[task]
                    )
        return list(held), {key: of for key, of in waiting.items() if key not in held}, below

    def park(self, command):
        if failed := command.failed:
            row = self._insert(failed.delivery)
            row.state, row.holds_lane = "failed", failed.holds_lane
            self._world.record(Buried(task_of(failed.delivery), failed.holds_lane))
        for delivery in command.waiting:
            self._insert(delivery)

    def forget(self, command):
        for task in map(task_of, command.deliveries):
            if self.rows.pop(task, None):
                self._world.record(Forgotten(task))

    def load(self, command):
        page, size = [], command.size
        for task in self._scenario.lanes[command.partition.number, command.lane]:
            if (row := self.rows.get(task)) is None or not (row.holds or row.waits):
                continue
            if row.holds:
                return page or None
            if len(page) == command.count or (page and row.record.size > size):
                break
            page.append(self._scenario.delivery(task, row.record))
            size -= row.record.size
        return page

    def book(self, request):
        now, bookings = self._world.clock.now, {}
        for tenant, events in request.events.items():
            booked_for = self.booked_until.get((request.handler, tenant), now) - now
            bookings[tenant], booked_for = book(request.rate, events, booked_for)
            self.booked_until[request.handler, tenant] = now + booked_for
        return bookings

    def failed(self):
        return [task for task, row in self.rows.items() if row.state == "failed"]

    def wish(self, task, state):
        self.rows[task].state = state
        if state == "discarded":
            self._world.record(Discarded(task))

    def requests(self, number):
        return [
            task
            for task, row in self.rows.items()
            if task.partition == number and row.state in ("replayed", "discarded")
        ]

    def grant(self, task):
        if self.rows[task].state == "discarded":
            del self.rows[task]
        else:
            self.rows[task].state = "held"

    def _insert(self, delivery):
        if (task := task_of(delivery)) not in self.rows:
            self.rows[task] = Row(delivery.record)
            self._world.record(Stored(task))
        return self.rows[task]


class StoreThread:
    """One consumer's queue of database work. It dies with the consumer."""

    def __init__(self, world, consumer):
        self._world = world
        self._database = world.database
        self._consumer = consumer
        self._queue = deque()

    def put(self, action, *arguments):
        self._queue.append((action, arguments))
        if len(self._queue) == 1:
            self._schedule()

    def take(self, assignment):
        world, number = self._world, assignment.number
        if assignment.cut_off or self._consumer.assignments.get(number) is not assignment:
            return
        if world.clock.now >= assignment.owned_until:
            world.clock.after(0.02, self.put, self.take, assignment)
            return
        self._database.claim(assignment)
        held, released, below = self._database.survey(number)
        assignment.claimed, assignment.busy = True, self._busy(assignment)
        left = RecoveredState(
            held=held,
            released=released,
            stored_below=min(below, assignment.end),
            running_elsewhere=sorted(assignment.busy, key=str),
            suspects_below=assignment.end if world.chance(0.1) else 0,
        )
        self._tell(self._consumer.engine.claimed, assignment, left)

    def execute(self, assignment, command):
        engine, database = self._consumer.engine, self._database
        if not self._is_owner(assignment):
            return
        if isinstance(command, Park):
            database.park(command)
            self._consumer.post(engine.parked, command)
        elif isinstance(command, DeleteRows):
            database.forget(command)
        else:
            self._consumer.post(engine.loaded, command, database.load(command))

    def book(self, request):
        self._consumer.post(
            self._consumer.engine.rate_booked, request, self._database.book(request)
        )

    def look(self, assignment):
        assignment.looking = False
        if not assignment.claimed:
            return
        engine = self._consumer.engine
        if (requests := self._database.requests(assignment.number)) and self._is_owner(assignment):
            for task in requests:
                self._database.grant(task)
            for key in dict.fromkeys(self._world.scenario.lane_of[task][1] for task in requests):
                self._tell(engine.lane_released, assignment, key)
        for key in sorted(assignment.busy - self._busy(assignment), key=str):
            assignment.busy.remove(key)
            self._tell(engine.ended_elsewhere, assignment, key)

    def _busy(self, assignment):
        return (
            self._database.busy(assignment.number)
            | self._running_here(assignment)
            | {
                key
                for job in self._world.celery_jobs
                for ((number, key), sender) in job.senders
                if number == assignment.number and sender is not assignment
            }
        )

    def _running_here(self, assignment):
        lane_of = self._world.scenario.lane_of
        return {
            lane_of[task][1]
            for job in self._consumer.jobs.values()
            if job.call and not job.over
            for task, epoch in zip(job.call.tasks, job.call.epochs, strict=True)
            if task.partition == assignment.number and epoch != assignment.epoch
        }

    def _is_owner(self, assignment):
        if self._database.claims.get(assignment.number) is assignment:
            return True
        self._consumer.post(self._consumer.superseded, assignment)
        return False

    def _tell(self, method, assignment, *more):
        self._consumer.post(method, assignment.partition, assignment.epoch, *more)

    def _schedule(self):
        world = self._world
        start = max(world.clock.now, self._database.down_until)
        wait = start - world.clock.now + world.delay(world.scenario.slowest_query)
        self._consumer.after(wait, self._work)

    def _work(self):
        for _ in range(self._world.random.choice([1, 1, 20])):
            if not (self._queue and self._consumer.alive):
                return
            action, arguments = self._queue[0]
            action(*arguments)
            self._queue.popleft()
        if self._queue:
            self._schedule()
