"""What one seed stands for: a log, its handlers, the limits, and how much goes wrong."""

from collections import defaultdict
from random import Random
from typing import NamedTuple

from eventbus.core.engine import EngineLimits
from eventbus.core.records import Partition, Record
from eventbus.core.retry import RetryPolicy
from eventbus.core.work import Delivery, HandlerPolicy, PoolSize, lane_key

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


def task_of(delivery):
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
            max_pending=pick([1, 2, 4, 4, 8, 1000]),
            max_pending_bytes=pick([60, 1 << 20, 1 << 20]),
            max_stuck_seconds=pick([0.3, 3600]),
            isolation_seconds=0.5,
        )
        self.metadata_limit = pick([0, 44, 4096, 4096])
        self.fetch_size = pick([1, 3, 8])
        self.policies = {name: self._policy(name) for name in "abc"[: pick([1, 1, 2, 3])]}
        self.storm = pick([0.5, 2, 4])
        """Seconds for which records arrive and troubles strike."""
        self.troubles = random.sample(TROUBLES, random.randint(1, 5))
        self.flakiness = pick([0, 0.03, 0.3])
        self.slowest_call = pick([0.0005, 0.02, 0.2])
        self.slowest_query = pick([0.002, 0.03, 0.3])
        self.drain_timeout = pick([0, 0.05, 1])

        self.handler_of, self.lane_of = {}, {}
        self.tasks_at, self.lanes = defaultdict(list), defaultdict(list)
        self.partitions = [Partition("t", number) for number in range(pick([1, 1, 2, 3]))]
        size, keys = pick([8, 20, 20, 60]) // len(self.partitions), pick([1, 3, 6, 50])
        self.logs = [self._log(each.number, size, keys) for each in self.partitions]
        self.ends = [log[-1].offset + pick([1, 1, 2]) for log in self.logs]
        tasks = list(self.handler_of)
        self.poison = set(random.sample(tasks, min(len(tasks), pick([0, 1, 1, 2, 6]))))
        self.hanging = set(random.sample(tasks, min(len(tasks), pick([0, 0, 1, 2]))))
        self.replaces_hung = pick([True, False])
        slots = pick([1, 2, 6]) + (0 if self.replaces_hung else len(self.hanging))
        self.pools = {"thread": PoolSize(slots), "celery": PoolSize(slots, chunks=False)}

    def deliveries(self, record):
        return [
            self.delivery(task, record) for task in self.tasks_at[record.partition, record.offset]
        ]

    def delivery(self, task, record):
        handler, (_, key) = self.handler_of[task], self.lane_of[task]
        return Delivery(handler, key, record, None, task.index, task.step)

    def __str__(self):
        handlers = "".join(f"\n  {each}" for each in self.policies.values())
        return (
            f"ordering={self.ordering} {self.limits} {self.pools} troubles={self.troubles}\n"
            f"poison={sorted(self.poison)} hanging={sorted(self.hanging)}{handlers}"
        )

    def _policy(self, name):
        pick = self.random.choice
        return HandlerPolicy(
            name=name,
            pool=pick(["thread", "thread", "celery"]),
            batch=pick([None, None, None, 2, 7]),
            retry=RetryPolicy(
                attempts=pick([1, 2, 4, 30]),
                delay=pick([0, 0.02, 0.3]),
                max_delay=1,
                detect_outages=pick([True, False]),
            ),
            on_failure=pick(["hold"] * 5 + ["skip"] * 3 + ["stop"]),
            rate=pick([None] * 5 + [100]),
        )

    def _log(self, partition, size, keys):
        random, log = self.random, []
        offset = random.choice([0, 1 << 31])
        holes, bundles = random.choice([0, 0.2]), random.choice([0, 0, 0.3])
        for _ in range(size):
            offset += random.randint(1, 3) if random.random() < holes else 0
            log.append(
                Record("t", partition, offset, None, b"", (), offset, random.choice([1, 10, 40]))
            )
            for index in range(random.randint(0, 3) if random.random() < bundles else 1):
                aggregate = None if random.random() < 0.05 else f"k{random.randrange(keys)}"
                lane = partition, lane_key(self.ordering, aggregate, offset)
                wanting = [name for name in self.policies if random.random() < 0.85]
                for step, name in enumerate(wanting):
                    task = Task(partition, offset, index, step)
                    self.handler_of[task], self.lane_of[task] = name, lane
                    self.tasks_at[partition, offset].append(task)
                    self.lanes[lane].append(task)
            offset += 1
        return log
