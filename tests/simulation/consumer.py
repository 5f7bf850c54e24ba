"""A process: a real engine, driven as `eventbus.consumer` drives it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from eventbus.clock import TRUSTED_SHARE
from eventbus.core.commands import (
    BookRate,
    CancelRun,
    DeleteRows,
    LoadRows,
    Park,
    ReportProof,
    SetPaused,
    Stop,
)
from eventbus.core.records import Partition
from eventbus.core.work import RoutingDeferred, Run
from tests.simulation.broker import SESSION
from tests.simulation.database import StoreThread
from tests.simulation.executors import Job
from tests.simulation.history import Changed, Dispatched, Measured
from tests.simulation.scenario import task_of

_RELEASE_GRACE = 0.5
_HEARTBEAT = 0.1


@dataclass(eq=False)
class Assignment:
    """One assignment of one partition."""

    consumer: "Consumer"
    partition: Partition
    number: int
    epoch: int
    position: int
    end: int
    paused: bool = False
    fetching: bool = False
    has_unread_fetch: bool = False
    looking: bool = False
    claimed: bool = False
    cut_off: bool = False
    evicted: bool = False
    owned_until: float = 0.0
    handovers: int = 0
    leave_by: float | None = None
    busy: set = field(default_factory=set)


class Consumer:
    def __init__(self, world):
        scenario = world.scenario
        self._world = world
        self._number = next(world.consumer_numbers)
        self.engine = world.make_engine(
            scenario.policies.values(),
            scenario.pools,
            self._route,
            scenario.limits,
            Random(world.random.random()),
            has_tenants=bool(scenario.tenants),
        )
        self.store = StoreThread(world, self)
        self.assignments = {}
        self.jobs = {}
        self.alive = True
        self.stopping = False
        self._inbox = []
        self._alarm = None
        self._states = {}
        self.heard_at = world.clock.now
        self.silent_until = self.frozen_until = self.slow_until = 0.0
        """Its packets to the broker are dropped; it is stopped; the broker's answers come late."""
        self._is_beating = False

    @property
    def is_reachable(self):
        return self.alive and self._world.clock.now >= max(self.silent_until, self.frozen_until)

    def after(self, seconds, action, *arguments):
        """Like the clock's, but it waits for the end of a freeze."""
        self._world.clock.after(seconds, self._when_thawed, action, arguments)

    def _when_thawed(self, action, arguments):
        clock = self._world.clock
        if self.alive and clock.now < self.frozen_until:
            # Its threads wake in no particular order.
            thaw = self.frozen_until + self._world.delay(0.01)
            clock.at(thaw, self._when_thawed, action, arguments)
        else:
            action(*arguments)

    def _beat(self):
        """Once the storm has passed, it needs no more proofs."""
        world, sent_at = self._world, self._world.clock.now
        self._is_beating = self.alive and (world.stormy or not self.is_reachable)
        if self.is_reachable:
            until = sent_at + TRUSTED_SHARE * SESSION if world.stormy else math.inf
            late = world.random.uniform(0, SESSION) if sent_at < self.slow_until else 0
            self.after(late, self.post, self._confirmed, world.broker.heartbeat(self), until)
            for assignment in self.assignments.values():
                self.fetch_soon(assignment)
                if assignment.evicted:
                    self.after(late, self.post, self.revoke, assignment, 0)
        elif self.alive:
            world.broker.evict_if_silent(self)
        if self._is_beating:
            world.clock.after(_HEARTBEAT, self._beat)

    def _confirmed(self, assignments, until):
        for assignment in filter(self._holds, assignments):
            assignment.owned_until = max(assignment.owned_until, until)
            self.engine.confirm({assignment.partition: assignment.owned_until})

    def _hand_over(self, assignment):
        """Leases have a thread of their own, and so never wait behind other database work."""
        running = self.engine.running_lanes(assignment.partition) if self._holds(assignment) else {}
        jobs = [((assignment.number, key), self.jobs[run.number]) for key, run in running.items()]
        leases = [(lane, job) for lane, job in jobs if not job.in_celery]
        world, database = self._world, self._world.database
        wait = max(0, database.down_until - world.clock.now)
        wait += world.delay(world.scenario.slowest_query)
        if self._holds(assignment):
            self.after(
                wait if leases else 0, database.release, assignment, leases, assignment.handovers
            )
        return wait if leases else 0

    def post(self, action, *arguments):
        if not self._inbox:
            self.after(0.0002, self._turn)
        self._inbox.append((action, arguments))

    def crash(self):
        self.alive = False
        for job in self.jobs.values():
            job.die()
        for assignment in self.assignments.values():
            self._world.database.release(assignment, [])
        for assignment in filter(None, self._world.broker.owners):
            if assignment.consumer is self:
                self._world.broker.take_back(assignment)

    def assigned(self, number, epoch, commit):
        partition, end = self._world.scenario.partitions[number], self._world.broker.end(number)
        self.assignments[number] = assignment = Assignment(
            self, partition, number, epoch, commit.level, end
        )
        self.post(self.engine.assign, partition, epoch, commit.level, commit.metadata)
        self.post(self.store.put, self.store.take, assignment)
        self.fetch_soon(assignment)
        self.heard_at = self._world.clock.now
        if not self._is_beating:
            self._is_beating = True
            self._world.clock.after(0, self._beat)
        return assignment

    def fetch_soon(self, assignment):
        if not assignment.fetching:
            assignment.fetching = True
            self._world.clock.after(0.001 + self._world.delay(0.01), self._fetch, assignment)

    def revoke(self, assignment, drain_timeout):
        if self._holds(assignment) and assignment.leave_by is None:
            assignment.leave_by = self._world.clock.now + drain_timeout
            self.engine.drain(assignment.partition)
            self._world.clock.at(assignment.leave_by, self.post, int)

    def superseded(self, assignment):
        self.revoke(assignment, 0)

    def suspend(self, assignment, suspended):
        if self._holds(assignment):
            self.engine.suspend(assignment.partition, suspended)

    def ended(self, outcome):
        del self.jobs[outcome.run.number]
        self.engine.outcome(outcome)

    def commit(self, assignment):
        if self._holds(assignment):
            world = self._world
            world.record(self._measure(assignment))
            checkpoint = self.engine.checkpoint(assignment.partition, world.scenario.metadata_limit)
            if self.is_reachable and not world.chance(0.3):
                world.broker.commit(assignment, checkpoint)

    def _holds(self, assignment):
        return self.assignments.get(assignment.number) is assignment

    def _route(self, record):
        if self._world.chance(0.01):
            raise RoutingDeferred(0.05)
        return self._world.scenario.deliveries(record)

    def _fetch(self, assignment):
        broker = self._world.broker
        assignment.fetching = False
        if assignment.has_unread_fetch:
            # The broker thread polls again when the loop has taken the last poll's records.
            if self.alive:
                self.fetch_soon(assignment)
        elif (
            self.is_reachable
            and self._holds(assignment)
            and broker.owns(assignment)
            and not assignment.paused
        ):
            records, end = broker.read(assignment.number, assignment.position)
            assignment.position = records[-1].offset + 1 if end is None else end
            assignment.has_unread_fetch = True
            self.post(self._fetched, assignment, records, end)
            if end is None:
                self.fetch_soon(assignment)

    def _fetched(self, assignment, records, end):
        assignment.has_unread_fetch = False
        engine, partition, scenario = self.engine, assignment.partition, self._world.scenario
        if records and self._world.random.random() < 0.8:
            # The broker takes its shortcuts.
            end = records[-1].offset + 1 if end is None else end
            wanted = [each for each in records if scenario.tasks_at[each.partition, each.offset]]
            engine.left_out(partition, len(records) - len(wanted))
            records, events = wanted, [scenario.raw_event(each) for each in wanted]
            if events and all(events) and (engine.wants_raw(partition) or self._world.chance(0.3)):
                engine.fetched_raw(partition, events, end)
                return
        engine.fetched(partition, records, end)

    def _turn(self):
        if not self.alive:
            return
        world, engine = self._world, self.engine
        inbox, self._inbox = self._inbox, []
        engine.tick(world.clock.now)
        for action, arguments in inbox:
            action(*arguments)
            self._note_transitions(in_step=False)
        commands = engine.step()
        self._note_transitions(in_step=True)
        for command in commands:
            self._carry_out(command)
        for assignment in list(self.assignments.values()):
            if assignment.partition not in engine._partitions:
                continue
            if assignment.leave_by is not None and (
                world.clock.now >= assignment.leave_by or engine.is_drained(assignment.partition)
            ):
                self._release(assignment)
            elif world.random.random() < world.commit_chance:
                self.commit(assignment)
        deadline = engine.deadline
        if deadline < math.inf and (self._alarm is None or deadline < self._alarm):
            self._alarm = deadline
            world.clock.at(max(deadline, world.clock.now), self._ring, deadline)

    def _note_transitions(self, in_step):
        engine, before = self.engine, self._states
        queues = engine._dispatcher.queues.values()
        breakers = [own.breaker for queue in queues for own in (queue, *queue.by_tenant.values())]
        self._states = {each: each.state for each in breakers if each}
        for owner in engine._partitions.values():
            self._states[owner] = owner.phase
            self._states |= {lane: lane.state for lane in owner.lanes.values()}
        for subject, state in self._states.items():
            if before.get(subject, state) is not state:
                self._world.record(Changed(before[subject], state, in_step))

    def _ring(self, alarm):
        if self._alarm == alarm:
            self._alarm = None
            self._when_thawed(self._turn, ())

    def _carry_out(self, command):
        kind = type(command)
        if kind is Run:
            tasks = [task_of(each) for each in command.items]
            self._world.record(Dispatched(self._world.clock.now, self._number, tasks))
            self.jobs[command.number] = Job(self._world, self, command)
        elif kind is CancelRun:
            if job := self.jobs.get(command.run.number):
                job.cancel()
        elif kind is ReportProof:
            assignment = self.assignments[command.partition.number]
            if command.lapsed:
                self.post(self._hand_over, assignment)
            else:
                self._world.database.resume(assignment)
        elif kind is BookRate:
            self.store.put(self.store.book, command)
        elif kind is Stop:
            self.post(self._stop)
        elif kind in (SetPaused, Park, DeleteRows, LoadRows):
            assignment = self.assignments.get(command.partition.number)
            if assignment is None or assignment.epoch != command.epoch:
                return
            if kind is SetPaused:
                assignment.paused = command.paused
                self.fetch_soon(assignment)
            else:
                self.store.put(self.store.execute, assignment, command)

    def _stop(self):
        if not self.stopping:
            self.stopping = True
            for assignment in self.assignments.values():
                self.post(self.revoke, assignment, self._world.scenario.drain_timeout)
            self._world.clock.after(1.5, self._world.restart, self)

    def _release(self, assignment):
        world = self._world
        checkpoint = self.engine.checkpoint(assignment.partition, world.scenario.metadata_limit)
        leases_take = self._hand_over(assignment)
        self.engine.revoke(assignment.partition)
        del self.assignments[assignment.number]

        def leave():
            if self.is_reachable and not world.chance(0.2):
                world.broker.commit(assignment, checkpoint)
            world.broker.take_back(assignment)

        # It waits a while for its other database work, but for its leases as long as they take.
        self.after(leases_take + 1e-6, self._leave_soon, leave)

    def _leave_soon(self, leave):
        self.store.put(leave)
        self.after(_RELEASE_GRACE, leave)

    def _measure(self, assignment):
        owner = self.engine._partitions[assignment.partition]
        buffered = len(self.engine._intake.buffer.waiting(assignment.partition))
        buffered += len(owner.stretch.events) if owner.stretch else 0
        lanes = len(owner.lanes.keys() - owner.running_elsewhere)
        unstored = [each.tenant for lane in owner.lanes.values() for each in lane.unstored()]
        assert owner.backlog == (Counter(unstored) if self._world.scenario.tenants else {})
        return Measured(len(owner.acks), owner.acks.bytes, buffered, lanes)
