"""A process: a real engine, driven as `eventbus.consumer` drives it."""

import math
from dataclasses import dataclass, field
from random import Random

from eventbus.clock import TRUSTED_SHARE
from eventbus.core.commands import (
    CancelRun,
    DeleteRows,
    LoadRows,
    Park,
    ReportProof,
    SetPaused,
    Stop,
)
from eventbus.core.lanes import RoutingDeferred
from eventbus.core.records import Partition
from eventbus.core.work import Run
from tests.simulation.broker import SESSION
from tests.simulation.database import Keeper
from tests.simulation.executors import Job
from tests.simulation.history import Weighed

_RELEASE_GRACE = 0.5
_HEARTBEAT = 0.1


@dataclass(eq=False)
class Tenure:
    """One assignment of one partition."""

    consumer: "Consumer"
    partition: Partition
    number: int
    epoch: int
    position: int
    end: int
    paused: bool = False
    fetching: bool = False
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
        self.engine = world.make_engine(
            scenario.rules.values(),
            scenario.pools,
            self._route,
            scenario.limits,
            Random(world.random.random()),
        )
        self.keeper = Keeper(world, self)
        self.tenures = {}
        self.jobs = {}
        self.alive = True
        self.stopping = False
        self._inbox = []
        self._alarm = None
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
            for tenure in self.tenures.values():
                self.fetch_soon(tenure)
                if tenure.evicted:
                    self.after(late, self.post, self.let_go, tenure, 0)
        elif self.alive:
            world.broker.evict_if_silent(self)
        if self._is_beating:
            world.clock.after(_HEARTBEAT, self._beat)

    def _confirmed(self, tenures, until):
        for tenure in filter(self._holds, tenures):
            tenure.owned_until = max(tenure.owned_until, until)
            self.engine.confirm({tenure.partition: tenure.owned_until})

    def _hand_over(self, tenure):
        """Leases have a thread of their own, and so never wait behind other database work."""
        running = self.engine.running_lanes(tenure.partition) if self._holds(tenure) else {}
        jobs = [((tenure.number, key), self.jobs[run.number]) for key, run in running.items()]
        leases = [(lane, job) for lane, job in jobs if not job.in_celery]
        world, database = self._world, self._world.database
        wait = max(0, database.down_until - world.clock.now)
        wait += world.delay(world.scenario.slowest_query)
        if self._holds(tenure):
            self.after(wait if leases else 0, database.release, tenure, leases, tenure.handovers)
        return wait if leases else 0

    def post(self, action, *arguments):
        if not self._inbox:
            self.after(0.0002, self._turn)
        self._inbox.append((action, arguments))

    def crash(self):
        self.alive = False
        for job in self.jobs.values():
            job.die()
        for tenure in self.tenures.values():
            self._world.database.release(tenure, [])
        for tenure in filter(None, self._world.broker.owners):
            if tenure.consumer is self:
                self._world.broker.take_back(tenure)

    def assigned(self, number, epoch, commit):
        partition, end = self._world.scenario.partitions[number], self._world.broker.end(number)
        self.tenures[number] = tenure = Tenure(self, partition, number, epoch, commit.level, end)
        self.post(self.engine.assign, partition, epoch, commit.level, commit.metadata)
        self.post(self.keeper.put, self.keeper.take, tenure)
        self.fetch_soon(tenure)
        self.heard_at = self._world.clock.now
        if not self._is_beating:
            self._is_beating = True
            self._world.clock.after(0, self._beat)
        return tenure

    def fetch_soon(self, tenure):
        if not tenure.fetching:
            tenure.fetching = True
            self._world.clock.after(0.001 + self._world.delay(0.01), self._fetch, tenure)

    def let_go(self, tenure, patience):
        if self._holds(tenure) and tenure.leave_by is None:
            tenure.leave_by = self._world.clock.now + patience
            self.engine.drain(tenure.partition)
            self._world.clock.at(tenure.leave_by, self.post, int)

    def superseded(self, tenure):
        self.let_go(tenure, 0)

    def suspend(self, tenure, suspended):
        if self._holds(tenure):
            self.engine.suspend(tenure.partition, suspended)

    def ended(self, outcome):
        del self.jobs[outcome.run.number]
        self.engine.outcome(outcome)

    def commit(self, tenure):
        if self._holds(tenure):
            world = self._world
            world.record(self._weigh(tenure))
            checkpoint = self.engine.checkpoint(tenure.partition, world.scenario.metadata_limit)
            if self.is_reachable and not world.chance(0.3):
                world.broker.commit(tenure, checkpoint)

    def _holds(self, tenure):
        return self.tenures.get(tenure.number) is tenure

    def _route(self, record):
        if self._world.chance(0.01):
            raise RoutingDeferred(0.05)
        return self._world.scenario.deliveries(record)

    def _fetch(self, tenure):
        broker = self._world.broker
        tenure.fetching = False
        if self.is_reachable and self._holds(tenure) and broker.owns(tenure) and not tenure.paused:
            records, end = broker.read(tenure.number, tenure.position)
            tenure.position = records[-1].offset + 1 if end is None else end
            self.post(self.engine.fetched, tenure.partition, records, end)
            if end is None:
                self.fetch_soon(tenure)

    def _turn(self):
        if not self.alive:
            return
        world, engine = self._world, self.engine
        inbox, self._inbox = self._inbox, []
        engine.tick(world.clock.now)
        for action, arguments in inbox:
            action(*arguments)
        for command in engine.step():
            self._carry_out(command)
        for tenure in list(self.tenures.values()):
            if tenure.partition not in engine.owned:
                continue
            if tenure.leave_by is not None and (
                world.clock.now >= tenure.leave_by or engine.is_drained(tenure.partition)
            ):
                self._release(tenure)
            elif world.random.random() < world.commit_chance:
                self.commit(tenure)
        deadline = engine.deadline
        if deadline is not None and (self._alarm is None or deadline < self._alarm):
            self._alarm = deadline
            world.clock.at(max(deadline, world.clock.now), self._ring, deadline)

    def _ring(self, alarm):
        if self._alarm == alarm:
            self._alarm = None
            self._when_thawed(self._turn, ())

    def _carry_out(self, command):
        kind = type(command)
        if kind is Run:
            self.jobs[command.number] = Job(self._world, self, command)
        elif kind is CancelRun:
            if job := self.jobs.get(command.run.number):
                job.recall()
        elif kind is ReportProof:
            tenure = self.tenures[command.partition.number]
            if command.lapsed:
                self.post(self._hand_over, tenure)
            else:
                self._world.database.resume(tenure)
        elif kind is Stop:
            self.post(self._stop)
        elif kind in (SetPaused, Park, DeleteRows, LoadRows):
            tenure = self.tenures.get(command.partition.number)
            if tenure is None or tenure.epoch != command.epoch:
                return
            if kind is SetPaused:
                tenure.paused = command.paused
                self.fetch_soon(tenure)
            else:
                self.keeper.put(self.keeper.errand, tenure, command)

    def _stop(self):
        if not self.stopping:
            self.stopping = True
            for tenure in self.tenures.values():
                self.post(self.let_go, tenure, self._world.scenario.patience)
            self._world.clock.after(1.5, self._world.restart, self)

    def _release(self, tenure):
        world = self._world
        checkpoint = self.engine.checkpoint(tenure.partition, world.scenario.metadata_limit)
        leases_take = self._hand_over(tenure)
        self.engine.revoke(tenure.partition)
        del self.tenures[tenure.number]

        def leave():
            if self.is_reachable and not world.chance(0.2):
                world.broker.commit(tenure, checkpoint)
            world.broker.take_back(tenure)

        # It waits a while for its other database work, but for its leases as long as they take.
        self.after(leases_take + 1e-6, self._leave_soon, leave)

    def _leave_soon(self, leave):
        self.keeper.put(leave)
        self.after(_RELEASE_GRACE, leave)

    def _weigh(self, tenure):
        owner = self.engine.owned[tenure.partition]
        buffered = len(self.engine._intake.buffer.waiting(tenure.partition))
        lanes = len(owner.lanes.keys() - owner.foreign)
        return Weighed(len(owner.acks), owner.acks.bytes, buffered, lanes)
