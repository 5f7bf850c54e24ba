"""What one seed stands for: a log, its handlers, the limits, and how much goes wrong."""

from collections import defaultdict
from random import Random
from typing import NamedTuple

from eventbus.core.engine import EngineLimits
from eventbus.core.records import Partition, Record
from eventbus.core.retry import RetryPolicy
from eventbus.core.work import Delivery, DirectRoute, HandlerPolicy, PoolSize, RawEvent, lane_key

LARGEST_RECORD = 40
TROUBLES = (
    "crash",
    "rebalance",
    "cut_off",
    "database",
    "outage",
    "suspend",
    "operator",
    "silent",
    "slow",
    "frozen",
)


class Task(NamedTuple):
    """Names a delivery, whoever makes it and however often. A lane's tasks sort in its order."""

    partition: int
    offset: int
    index: int
    step: int


class SimulatedEvent(RawEvent):
    @property
    def record(self):
        return self.source

    @property
    def lane(self):
        return self.delivery.lane


def task_of(delivery):
    if isinstance(delivery, RawEvent):
        delivery = delivery.delivery
    record = delivery.record
    return Task(record.partition, record.offset, delivery.index, delivery.step)


class Scenario:
    def __init__(self, seed):
        self.seed = seed
        self.random = random = Random(seed)
        pick = random.choice
        self.consumers = pick([1, 2, 2, 3])
        self.ordering = pick(["key", "key", "key", "key", "partition", "none"])
        self.limits = EngineLimits(
            max_pending=pick([1, 2, 4, 4, 8, 12, 1000]),
            max_pending_bytes=pick([60, 1 << 20, 1 << 20]),
            max_stuck_seconds=pick([0.3, 3600]),
            isolation_seconds=0.5,
            least_stretch=pick([1, 1, 2, 100]),
            stretch_retry_seconds=pick([0, 0.1]),
        )
        self.metadata_limit = pick([0, 44, 4096, 4096])
        self.fetch_size = pick([1, 3, 8])
        self.tenants = pick([(), (), ("x",), ("x", "x", "x", "y"), ("x", "y", "z", None)])
        self.is_plain = pick([False, False, True])
        """Nothing about its handlers or records keeps them from running in stretches."""
        if self.is_plain:
            self.tenants = ()
        names = "abc"[: pick([1, 1, 2, 3])]
        may_debounce = len(names) == 1 and self.ordering == "key"
        self.policies = {name: self._policy(name, may_debounce) for name in names}
        self.storm = pick([0.5, 2, 4])
        """Seconds for which records arrive and troubles strike."""
        self.troubles = random.sample(TROUBLES, random.randint(1, 5))
        self.flakiness = pick([0, 0.03, 0.3])
        self.slowest_call = pick([0.0005, 0.02, 0.2])
        self.slowest_query = pick([0.002, 0.03, 0.3])
        self.drain_timeout = pick([0, 0.05, 1])

        self.handler_of, self.lane_of, self.tenant_of = {}, {}, {}
        self.tasks_at, self.lanes = defaultdict(list), defaultdict(list)
        self.partitions = [Partition("t", number) for number in range(pick([1, 1, 2, 3]))]
        size, keys = pick([8, 20, 20, 60]) // len(self.partitions), pick([1, 3, 6, 50])
        self.logs = [self._log(each.number, size, keys) for each in self.partitions]
        self.ends = [log[-1].offset + pick([1, 1, 2]) for log in self.logs]
        tasks = list(self.handler_of)
        self.poison = set(random.sample(tasks, min(len(tasks), pick([0, 1, 1, 2, 6]))))
        self.hanging = set(random.sample(tasks, min(len(tasks), pick([0, 0, 1, 2]))))
        self.poison_defers = pick([False, False, False, True])
        """The handler raises `Defer` for them, and they never fail."""
        self.replaces_hung = pick([True, False])
        slots = pick([1, 2, 6]) + (0 if self.replaces_hung else len(self.hanging))
        self.pools = {
            "thread": PoolSize(slots, stretches=True),
            "celery": PoolSize(slots, chunks=False),
        }

    def deliveries(self, record):
        return [
            self.delivery(task, record) for task in self.tasks_at[record.partition, record.offset]
        ]

    def raw_event(self, record):
        """None unless the record has exactly one delivery."""
        if len(tasks := self.tasks_at[record.partition, record.offset]) != 1:
            return None
        route = DirectRoute(self.handler_of[tasks[0]], "", self.ordering, self.deliveries)
        return SimulatedEvent(route, record.offset, b"", b"", record.size, record)

    def delivery(self, task, record):
        handler, (_, key) = self.handler_of[task], self.lane_of[task]
        return Delivery(
            handler, key, record, None, task.index, task.step, tenant=self.tenant_of[task]
        )

    def superseded_by(self, task):
        """The earlier tasks that may finish without a call once this one has succeeded."""
        if not self.policies[self.handler_of[task]].debounce:
            return []
        lane = self.lanes[self.lane_of[task]]
        earlier = lane[: lane.index(task)]
        return [each for each in earlier if self.tenant_of[each] == self.tenant_of[task]]

    def finished_by(self, call):
        return [each for task in call.tasks for each in (*self.superseded_by(task), task)]

    def __str__(self):
        handlers = "".join(f"\n  {each}" for each in self.policies.values())
        return (
            f"ordering={self.ordering} {self.limits} {self.pools} troubles={self.troubles}\n"
            f"tenants={self.tenants} poison_defers={self.poison_defers}\n"
            f"poison={sorted(self.poison)} hanging={sorted(self.hanging)}{handlers}"
        )

    def _policy(self, name, may_debounce):
        pick = self.random.choice
        batch, rate = pick([None, None, None, 2, 7]), pick([None] * 6 + [100, 10])
        debounce = pick([None, None, 0.01, 0.2]) if may_debounce else None
        if self.is_plain:
            rate = debounce = None
        scopes = [None, *["tenant"] * bool(self.tenants), *["aggregate"] * (self.ordering == "key")]
        return HandlerPolicy(
            name=name,
            pool="thread" if self.is_plain else pick(["thread", "thread", "celery"]),
            batch=batch,
            retry=RetryPolicy(
                attempts=pick([1, 2, 4, 30]),
                delay=pick([0, 0.02, 0.3]),
                max_delay=1,
                detect_outages=pick([True, False]),
            ),
            on_failure=pick(["hold"] * 5 + ["skip"] * 3 + ["stop"]),
            rate=rate,
            rate_per=pick(scopes) if rate else None,
            rate_is_shared=pick([True, False]),
            wait=pick([None, 0.05, 0.5]) if batch and not (debounce or self.is_plain) else None,
            debounce=debounce,
        )

    def _tenant(self, number):
        return self.tenants[number % len(self.tenants)] if self.tenants else None

    def _log(self, partition, size, keys):
        random, log = self.random, []
        offset = random.choice([0, 1 << 31])
        holes, bundles = random.choice([0, 0.2]), 0 if self.is_plain else random.choice([0, 0, 0.3])
        hot = random.choice([0, 0, 0.6])
        for _ in range(size):
            offset += random.randint(1, 3) if random.random() < holes else 0
            log.append(
                Record("t", partition, offset, None, b"", (), offset, random.choice([1, 10, 40]))
            )
            for index in range(random.randint(0, 3) if random.random() < bundles else 1):
                number = 0 if random.random() < hot else random.randrange(keys)
                aggregate = None if random.random() < 0.05 else f"k{number}"
                # Two tenants may use the same aggregate id.
                tenant = self._tenant(number + (random.random() < 0.1))
                lane = partition, lane_key(self.ordering, aggregate, offset)
                wanting = [name for name in self.policies if random.random() < 0.85]
                if self.is_plain and wanting:
                    wanting = [random.choice(wanting)]
                for step, name in enumerate(wanting):
                    task = Task(partition, offset, index, step)
                    self.handler_of[task], self.lane_of[task] = name, lane
                    self.tenant_of[task] = tenant
                    self.tasks_at[partition, offset].append(task)
                    self.lanes[lane].append(task)
            offset += 1
        return log
