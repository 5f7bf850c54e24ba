"""One seed's life: a storm of troubles, a calm in which only bad events remain, then their fix."""

import itertools

from eventbus.core.engine import Engine
from tests.simulation.broker import Broker
from tests.simulation.clock import Clock
from tests.simulation.consumer import Consumer
from tests.simulation.database import Database
from tests.simulation.history import Discarded, Dispatched, Ended, Finished, Measured, Mended
from tests.simulation.scenario import LARGEST_RECORD

_LOOK_EVERY = 0.25
_PATIENCE = 300


class World:
    def __init__(self, scenario, make_engine=Engine):
        self.scenario = scenario
        self.make_engine = make_engine
        self.random = scenario.random
        self.clock = Clock()
        self.history = []
        self.stormy = True
        self.mended = False
        self.when_mended = []
        self.outages = {}
        self.celery_jobs = []
        self.commit_chance = self.random.choice([0.01, 0.1, 0.5])
        self.broker = Broker(self)
        self.database = Database(self)
        self.consumer_numbers = itertools.count()
        self.consumers = [Consumer(self) for _ in range(scenario.consumers)]
        self._unhandled = dict.fromkeys(scenario.handler_of)
        self._moments = 0
        self._ambushes = {}
        """Troubles that strike when something has just happened, rather than at a time."""

    def live(self):
        """Returns the history."""
        self._plan_the_storm()
        for _ in range(int(self.scenario.storm / _LOOK_EVERY)):
            self._pass_time()
        self.stormy = False
        self.record(Mended(self._wait_out(self._bystanders)))
        self.mended = True
        for action in self.when_mended:
            action()
        self.record(Finished(self._wait_out(self._leftovers)))
        return self.history

    def record(self, event):
        self.history.append(event)
        if self.stormy and type(event) not in (Measured, Dispatched):
            self._moments += 1
            if trouble := self._ambushes.get(self._moments):
                self.clock.after(self.delay(0.01), trouble)
        if type(event) is Ended and event.succeeded:
            for task in self.scenario.finished_by(event.call):
                self._unhandled.pop(task, None)
        elif type(event) is Discarded:
            self._unhandled.pop(event.task, None)

    def chance(self, probability):
        """Of a passing trouble. There are none after the storm."""
        return self.stormy and self.random.random() < probability

    def delay(self, longest):
        return longest * self.random.random() ** 3

    def restart(self, consumer):
        if consumer.alive:
            consumer.crash()
            self.consumers[self.consumers.index(consumer)] = Consumer(self)

    def _plan_the_storm(self):
        scenario, random, clock = self.scenario, self.random, self.clock
        for number, log in enumerate(scenario.logs):
            self.broker.give_out(number)
            self.broker.write(number, random.choice([0, len(log) // 2, len(log)]))
            for _ in range(4):
                clock.at(random.uniform(0, scenario.storm), self.broker.write, number, 4)
            clock.at(scenario.storm * 0.9, self.broker.write, number, len(log))
        for _ in range(random.choice([2, 6, 15])):
            trouble = getattr(self, f"_{random.choice(scenario.troubles)}")
            if random.random() < 0.3:
                clock.at(random.uniform(0, scenario.storm), trouble)
            else:
                self._ambushes[random.randint(1, 3 * len(scenario.handler_of) + 1)] = trouble

    def _wait_out(self, remaining):
        for _ in range(int(_PATIENCE / _LOOK_EVERY)):
            if not (left := remaining()):
                break
            for task in self.database.failed():
                if self.mended or task not in self.scenario.poison:
                    self.database.wish(task, "replayed")
            self._pass_time()
        return left

    def _pass_time(self):
        for assignment in self._owners():
            consumer = assignment.consumer
            if not assignment.looking and (
                assignment.busy or self.database.requests(assignment.number)
            ):
                assignment.looking = True
                consumer.store.put(consumer.store.look, assignment)
            if self.mended:
                consumer.post(consumer.commit, assignment)
        if "operator" in self.scenario.troubles and self.chance(0.5):
            self._operator()
        self.clock.run_for(_LOOK_EVERY)

    def _owners(self):
        return [assignment for assignment in self.broker.owners if assignment]

    def _bystanders(self):
        scenario = self.scenario
        bad = scenario.poison | scenario.hanging
        if any(
            scenario.policies[scenario.handler_of[t]].on_failure == "stop" for t in scenario.poison
        ):
            return []
        # A hung batch takes its other lanes with it, and so does a hung run that is handed over.
        jobs = [job for each in self.consumers for job in each.jobs.values()] + self.celery_jobs
        for job in jobs:
            if job.call and not scenario.hanging.isdisjoint(job.call.tasks):
                bad = bad.union(job.call.tasks)
        broken = {scenario.lane_of[task] for task in bad}
        broken.update(lane for lane, job in self.database.leases if not job.over)
        limits = scenario.limits
        room = min(limits.max_pending, limits.max_pending_bytes / LARGEST_RECORD)
        # A tenant gets only half of it.
        only_deferred = scenario.poison_defers and not scenario.hanging
        if not only_deferred and len(broken) >= (room / 2 if scenario.tenants else room):
            # So many may take all the room that there is for lanes with rows.
            return []
        return [task for task in self._unhandled if scenario.lane_of[task] not in broken]

    def _leftovers(self):
        levels = [commit.level for commit in self.broker.commits]
        engines = [consumer.engine for consumer in self.consumers]
        found = {
            "unhandled": list(self._unhandled),
            "rows": self.database.rows,
            "levels short of the end": levels != self.scenario.ends and levels,
            "engines that are not idle": sum(
                not all(map(each.is_idle, each._partitions)) for each in engines
            ),
            "slots never given back": sum(
                size.slots - engine._dispatcher.pools[name].free
                for engine in engines
                for name, size in self.scenario.pools.items()
            ),
        }
        return [f"{name}: {what}" for name, what in found.items() if what]

    # Troubles

    def _crash(self):
        self.restart(self.random.choice(self.consumers))

    def _rebalance(self):
        if assignment := self.random.choice(self.broker.owners):
            assignment.consumer.post(
                assignment.consumer.revoke, assignment, self.scenario.drain_timeout
            )

    def _cut_off(self):
        """The group gives a partition away, and its owner finds out later."""
        if assignment := self.random.choice(self.broker.owners):
            assignment.cut_off = True
            self.broker.take_back(assignment)
            consumer = assignment.consumer
            self.clock.after(self.delay(1), consumer.post, consumer.revoke, assignment, 0)

    def _silent(self):
        self._impair("silent_until")

    def _slow(self):
        self._impair("slow_until")

    def _frozen(self):
        self._impair("frozen_until")

    def _impair(self, until):
        """For less than a session, or for long enough to be evicted."""
        if self.stormy:
            consumer = self.random.choice(self.consumers)
            setattr(consumer, until, self.clock.now + self.random.uniform(0.1, 1.5))

    def _database(self):
        self.database.down_until = self.clock.now + self.random.uniform(0.1, 1.5)

    def _outage(self):
        name = self.random.choice(list(self.scenario.policies))
        self.outages[name] = self.clock.now + self.random.uniform(0.1, 2)

    def _suspend(self):
        if assignment := self.random.choice(self.broker.owners):
            consumer = assignment.consumer
            consumer.post(consumer.suspend, assignment, True)
            self.clock.after(self.delay(1), consumer.post, consumer.suspend, assignment, False)

    def _operator(self):
        for task in self.database.failed():
            if wish := self.random.choice(["replayed", "replayed", "discarded", None]):
                self.database.wish(task, wish)
