"""The logs and groups of an in-memory broker."""

import bisect
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from eventbus.brokers.base import TopicSpec
from eventbus.core.records import Checkpoint, Partition, Record

_PARTITIONS = 4
_DEFAULTS = {"cleanup.policy": "delete", "retention.ms": "-1"}


@dataclass
class Group:
    commits: dict[Partition, Checkpoint] = field(default_factory=dict)
    members: dict[object, Sequence[str]] = field(default_factory=dict)
    """Each member's topics."""
    plan: dict[Partition, object] = field(default_factory=dict)
    """Who should own each partition."""
    owners: dict[Partition, object] = field(default_factory=dict)
    """Who does. A partition follows the plan only after its owner has let it go."""


class MemoryCluster:
    """Whoever reads or changes it holds `changed`. A record's offset is its index in its log."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.topics: dict[str, TopicSpec] = {}
        self.logs: dict[Partition, list[Record]] = {}
        self.groups: dict[str, Group] = {}

    def reset(self) -> None:
        with self.changed:
            self.topics, self.logs, self.groups = {}, {}, {}
            self.changed.notify_all()

    def topic(self, name: str) -> TopicSpec:
        if name not in self.topics:
            self.declare(TopicSpec(name=name, partitions=_PARTITIONS))
        return self.topics[name]

    def declare(self, spec: TopicSpec) -> None:
        """Makes the topic, or adds to its settings and partitions."""
        old = self.topics.get(spec.name, TopicSpec(name=spec.name, partitions=0, config=_DEFAULTS))
        self.topics[spec.name] = TopicSpec(
            name=spec.name,
            partitions=max(old.partitions, spec.partitions),
            replication=old.replication or spec.replication or 1,
            config={**old.config, **spec.config},
        )
        for partition in self.partitions([spec.name]):
            self.logs.setdefault(partition, [])
        for group in self.groups.values():
            self.rebalance(group)

    def partitions(self, topics: Iterable[str]) -> list[Partition]:
        return [
            Partition(name, number)
            for name in dict.fromkeys(topics)
            if name in self.topics
            for number in range(self.topics[name].partitions)
        ]

    def group(self, name: str) -> Group:
        return self.groups.setdefault(name, Group())

    def offset_at(self, partition: Partition, time: datetime) -> int:
        milliseconds = int(time.timestamp() * 1000)
        return bisect.bisect_left(self.logs[partition], milliseconds, key=lambda r: r.timestamp)

    def rebalance(self, group: Group) -> None:
        """Spreads each topic evenly over its members, moving as little as it can."""
        plan: dict[Partition, object] = {}
        for topic in self.topics:
            shares: dict[object, list[Partition]] = {
                member: [] for member, topics in group.members.items() if topic in topics
            }
            if not shares:
                continue
            free: list[Partition] = []
            for partition in self.partitions([topic]):
                shares.get(group.plan.get(partition), free).append(partition)
            while True:
                least, most = min(shares.values(), key=len), max(shares.values(), key=len)
                if not free and len(most) - len(least) <= 1:
                    break
                least.append((free or most).pop())
            plan |= {each: member for member, share in shares.items() for each in share}
        group.plan = plan
        self.changed.notify_all()
