"""A process: a real engine, driven as `eventbus.runtime` drives it."""

from dataclasses import dataclass, field
from random import Random

from eventbus.core.commands import Fetch, Forget, Load, Park, Recall, Stop
from eventbus.core.lanes import NotYet
from eventbus.core.records import Partition
from eventbus.core.work import Run
from tests.simulation.database import Keeper
from tests.simulation.executors import Job
from tests.simulation.history import Weighed

_RELEASE_GRACE = 0.5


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

    def post(self, action, *arguments):
        if not self._inbox:
            self._world.clock.after(0.0002, self._turn)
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
            if not world.chance(0.3):
                world.broker.commit(tenure, checkpoint)

    def _holds(self, tenure):
        return self.tenures.get(tenure.number) is tenure

    def _route(self, record):
        if self._world.chance(0.01):
            raise NotYet(0.05)
        return self._world.scenario.deliveries(record)

    def _fetch(self, tenure):
        broker = self._world.broker
        tenure.fetching = False
        if self.alive and self._holds(tenure) and broker.owns(tenure) and not tenure.paused:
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
            self._turn()

    def _carry_out(self, command):
        kind = type(command)
        if kind is Run:
            self.jobs[command.number] = Job(self._world, self, command)
        elif kind is Recall:
            if job := self.jobs.get(command.run.number):
                job.recall()
        elif kind is Stop:
            self.post(self._stop)
        elif kind in (Fetch, Park, Forget, Load):
            tenure = self.tenures.get(command.partition.number)
            if tenure is None or tenure.epoch != command.epoch:
                return
            if kind is Fetch:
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
        jobs = [
            ((tenure.number, key), self.jobs[run.number])
            for key, run in self.engine.revoke(tenure.partition).items()
        ]
        del self.tenures[tenure.number]

        def leave():
            if self.alive and not world.chance(0.2):
                world.broker.commit(tenure, checkpoint)
            world.broker.take_back(tenure)

        self.keeper.put(world.database.release, tenure, [j for j in jobs if not j[1].in_celery])
        self.keeper.put(leave)
        world.clock.after(_RELEASE_GRACE, leave)

    def _weigh(self, tenure):
        owner = self.engine.owned[tenure.partition]
        buffered = len(self.engine._intake.buffer.waiting(tenure.partition))
        lanes = len(owner.lanes.keys() - owner.foreign)
        return Weighed(len(owner.acks), owner.acks.bytes, buffered, lanes)
