"""A broker in this process's memory, for tests. Connections with one URL share a cluster."""

import bisect
import logging
import math
import queue
import random
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from eventbus.brokers.base import (
    Assignment,
    BrokerError,
    BrokerUnavailable,
    Capabilities,
    DeliveryCallback,
    FetchResult,
    GroupPosition,
    Membership,
    MetadataTooLarge,
    OffsetRange,
    OutgoingRecord,
    RebalanceListener,
    TopicSpec,
    partition_for,
)
from eventbus.brokers.offsets import position, report_jump, resume_at
from eventbus.conf import Connection
from eventbus.core.records import Checkpoint, Partition, Record, packed

_PARTITIONS = 4
_DEFAULTS = {"cleanup.policy": "delete", "retention.ms": "-1"}


@dataclass
class MemoryGroup:
    commits: dict[Partition, Checkpoint] = field(default_factory=dict)
    members: dict[object, Sequence[str]] = field(default_factory=dict)
    """Each member's topics."""
    plan: dict[Partition, object] = field(default_factory=dict)
    """Who should own each partition."""
    owners: dict[Partition, object] = field(default_factory=dict)
    """Who owns it now. That follows the plan only after the owner has revoked it."""


class MemoryCluster:
    """Whoever reads or changes it holds `changed`. A record's offset is its index in its log."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.topics: dict[str, TopicSpec] = {}
        self.logs: dict[Partition, list[Record]] = {}
        self.groups: dict[str, MemoryGroup] = {}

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

    def span(self, partition: Partition) -> OffsetRange:
        return OffsetRange(0, len(self.logs[partition]))

    def group(self, name: str) -> MemoryGroup:
        return self.groups.setdefault(name, MemoryGroup())

    def offset_at(self, partition: Partition, time: datetime) -> int:
        milliseconds = int(time.timestamp() * 1000)
        return bisect.bisect_left(self.logs[partition], milliseconds, key=lambda r: r.timestamp)

    def rebalance(self, group: MemoryGroup) -> None:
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


_LARGEST_RECORD = 1_000_000  # librdkafka's default, so that a test fails where production would.


class MemoryProducer:
    """A record is readable as soon as `send` returns."""

    def __init__(self, cluster: MemoryCluster) -> None:
        self._cluster = cluster
        self._owed: queue.SimpleQueue[DeliveryCallback] = queue.SimpleQueue()
        self._closed = False

    def send(self, record: OutgoingRecord, report: DeliveryCallback) -> None:
        try:
            self._append(record)
        except BrokerError as error:
            report(error)
        else:
            self._owed.put(report)

    def poll(self, timeout: float) -> None:
        while True:
            try:
                report = self._owed.get(timeout=max(timeout, 0))
            except queue.Empty:
                return
            report(None)
            timeout = 0

    def flush(self, timeout: float) -> int:
        self.poll(0)
        return 0

    def close(self) -> None:
        self._closed = True
        self.poll(0)

    def _append(self, record: OutgoingRecord) -> None:
        if self._closed:
            raise BrokerUnavailable("The producer is closed.")
        topic, key, number = record.topic, record.key, record.partition
        size = len(key or b"") + len(record.value or b"")
        if size + sum(len(k) + len(v or b"") for k, v in record.headers) > _LARGEST_RECORD:
            line = f'The record for "{topic}" is too large: over {_LARGEST_RECORD} bytes.'
            raise BrokerError(line)
        with self._cluster.changed:
            count = self._cluster.topic(topic).partitions
            if number is None:
                number = random.randrange(count) if key is None else partition_for(key, count)
            if (log := self._cluster.logs.get(Partition(topic, number))) is None:
                raise BrokerError(f'The topic "{topic}" has no partition {number}.')
            # Times never fall, so that a log can be searched by them.
            now = max(int(time.time() * 1000), log[-1].timestamp if log else 0)
            headers = packed(tuple(record.headers))
            log.append(Record(topic, number, len(log), key, record.value, headers, now, size))
            self._cluster.changed.notify_all()


logger = logging.getLogger("eventbus.memory")

_BATCH = 2000


class MemoryConsumer:
    """The listener is never called with the cluster's lock held, since it may block."""

    def __init__(
        self, cluster: MemoryCluster, membership: Membership, listener: RebalanceListener
    ) -> None:
        self._cluster = cluster
        self._membership = membership
        self._listener = listener
        self._next: dict[Partition, int] = {}
        self._told_end: dict[Partition, int] = {}
        self._paused: set[Partition] = set()
        self._unconfirmed: set[Partition] = set()
        self._announced = False
        self._closed = False
        self._group = self._join()

    def poll(self, timeout: float) -> list[FetchResult]:
        if self._closed:
            raise BrokerError(f"This consumer of {self._membership.group} is closed.")
        if timeout > 0:
            with self._cluster.changed:
                self._cluster.changed.wait_for(self._has_work, timeout)
        self._rebalance()
        with self._cluster.changed:
            ready = [] if self._lost else self._ready()
            return [self._take(partition, max(_BATCH // len(ready), 1)) for partition in ready]

    def commit(self, checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, BrokerError]:
        refused: dict[Partition, BrokerError] = {}
        group, limit = self._membership.group, Capabilities.commit_metadata
        with self._cluster.changed:
            for partition, point in checkpoints.items():
                if self._lost or partition not in self._next:
                    line = f"This member of {group} does not own {partition}."
                    refused[partition] = BrokerError(line)
                elif len(point.metadata) > limit:
                    line = f"A commit carries at most {limit} characters."
                    refused[partition] = MetadataTooLarge(line)
                else:
                    self._group.commits[partition] = Checkpoint(point.level, point.metadata)
        return refused

    def confirm_ownership(self) -> dict[Partition, float]:
        """A member is never evicted: a partition moves only once its owner has revoked it."""
        confirmed, self._unconfirmed = self._unconfirmed.intersection(self._next), set()
        return dict.fromkeys(confirmed, math.inf)

    def pause(self, partition: Partition) -> None:
        if partition in self._next:
            self._paused.add(partition)

    def resume(self, partition: Partition) -> None:
        self._paused.discard(partition)

    def seek(self, partition: Partition, offset: int) -> None:
        with self._cluster.changed:
            if partition in self._next and not self._lost:
                self._next[partition] = self._valid_offset(partition, offset)
                self._told_end.pop(partition, None)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._release(list(self._next))
        finally:
            with self._cluster.changed:
                del self._group.members[self]
                self._cluster.rebalance(self._group)

    @property
    def _lost(self) -> bool:
        return self._cluster.groups.get(self._membership.group) is not self._group

    def _join(self) -> MemoryGroup:
        with self._cluster.changed:
            for topic in self._membership.topics:
                self._cluster.topic(topic)
            group = self._cluster.group(self._membership.group)
            group.members[self] = self._membership.topics
            self._cluster.rebalance(group)
            return group

    def _has_work(self) -> bool:
        if self._lost or not self._announced:
            return True
        return bool(self._to_revoke() or self._to_assign() or self._ready())

    def _to_revoke(self) -> list[Partition]:
        return [each for each in self._next if self._group.plan.get(each) is not self]

    def _to_assign(self) -> list[Partition]:
        plan, owners = self._group.plan, self._group.owners
        return sorted(each for each in plan if plan[each] is self and each not in owners)

    def _ready(self) -> list[Partition]:
        return [
            partition
            for partition in self._next
            if partition not in self._paused
            and self._told_end.get(partition) != len(self._cluster.logs[partition])
        ]

    def _take(self, partition: Partition, count: int) -> FetchResult:
        log, start = self._cluster.logs[partition], self._next[partition]
        records = log[start : start + count]
        self._next[partition] += len(records)
        if self._next[partition] < len(log):
            return FetchResult(partition, records)
        self._told_end[partition] = len(log)
        return FetchResult(partition, records, len(log))

    def _rebalance(self) -> None:
        if self._lost:
            self._release(list(self._next))
            self._group = self._join()
        self._release(self._to_revoke())
        with self._cluster.changed:
            assignments = [] if self._lost else self._claim(self._to_assign())
        if assignments or not self._announced:
            self._announced = True
            self._listener.assigned(assignments)

    def _claim(self, partitions: list[Partition]) -> list[Assignment]:
        commits = self._group.commits
        fresh = {partition for partition in partitions if partition not in commits}
        new_topics = {each.topic for each in fresh} - {each.topic for each in commits}
        for partition in self._cluster.partitions(new_topics):
            commits[partition] = Checkpoint(self._start_of(partition))
        assignments = []
        for partition in partitions:
            level = commits.setdefault(partition, Checkpoint(0)).level
            if (offset := self._valid_offset(partition, level)) != level:
                commits[partition] = Checkpoint(offset)
            self._group.owners[partition] = self
            self._next[partition] = offset
            self._unconfirmed.add(partition)
            assignments.append(
                Assignment(
                    partition=partition,
                    offset=offset,
                    metadata=commits[partition].metadata,
                    end=len(self._cluster.logs[partition]),
                    fresh=partition in fresh,
                )
            )
        return assignments

    def _start_of(self, partition: Partition) -> int:
        start = self._membership.start
        if isinstance(start, datetime):
            return self._cluster.offset_at(partition, start)
        return len(self._cluster.logs[partition]) if start == "latest" else 0

    def _valid_offset(self, partition: Partition, wanted: int) -> int:
        offset = resume_at(wanted, self._cluster.span(partition))
        report_jump(logger, self._membership.group, partition, wanted, offset)
        return offset

    def _release(self, partitions: list[Partition]) -> None:
        if not partitions:
            return
        try:
            self._listener.revoked(partitions, lost=self._lost)
        finally:
            with self._cluster.changed:
                for partition in partitions:
                    del self._next[partition], self._group.owners[partition]
                    self._told_end.pop(partition, None)
                    self._paused.discard(partition)
                self._cluster.changed.notify_all()


class MemoryAdmin:
    def __init__(self, cluster: MemoryCluster) -> None:
        self._cluster = cluster

    def offset_ranges(self, topics: Sequence[str], timeout: float) -> dict[Partition, OffsetRange]:
        with self._cluster.changed:
            return {each: self._cluster.span(each) for each in self._cluster.partitions(topics)}

    def positions(self, groups: Mapping[str, Sequence[str]], timeout: float) -> list[GroupPosition]:
        with self._cluster.changed:
            positions = []
            for group, topics in groups.items():
                levels = {p: point.level for p, point in self._cluster.group(group).commits.items()}
                for partition, span in self.offset_ranges(topics, timeout).items():
                    positions.append(position(group, partition, span, levels.get(partition)))
            return positions

    def offsets_at(
        self, partitions: Sequence[Partition], time: datetime, timeout: float
    ) -> dict[Partition, int]:
        with self._cluster.changed:
            known = [each for each in partitions if each in self._cluster.logs]
            return {each: self._cluster.offset_at(each, time) for each in known}

    def read(self, ranges: Mapping[Partition, OffsetRange], timeout: float) -> list[Record]:
        with self._cluster.changed:
            records = []
            for partition, span in sorted(ranges.items()):
                log = self._cluster.logs.get(partition, [])
                records += log[max(span.start, 0) : max(span.end, 0)]
            return records

    def set_offsets(self, group: str, offsets: Mapping[Partition, int], timeout: float) -> None:
        with self._cluster.changed:
            state = self._cluster.group(group)
            if state.members:
                raise BrokerError(f"{group} has members. Stop its consumers first.")
            if unknown := offsets.keys() - self._cluster.logs.keys():
                raise BrokerError(f"{min(unknown)} does not exist.")
            state.commits |= {each: Checkpoint(offset) for each, offset in offsets.items()}

    def describe_topics(self, topics: Sequence[str], timeout: float) -> dict[str, TopicSpec]:
        with self._cluster.changed:
            return {name: spec for name, spec in self._cluster.topics.items() if name in topics}

    def create_topic(self, spec: TopicSpec, timeout: float) -> None:
        with self._cluster.changed:
            if spec.name in self._cluster.topics:
                raise BrokerError(f'The topic "{spec.name}" already exists.')
            self._cluster.declare(spec)

    def alter_topic(self, spec: TopicSpec, timeout: float) -> None:
        with self._cluster.changed:
            if spec.name not in self._cluster.topics:
                raise BrokerError(f'The topic "{spec.name}" does not exist.')
            self._cluster.declare(spec)


_clusters: dict[str, MemoryCluster] = {}


class MemoryBroker:
    capabilities = Capabilities(loses_commits=False)

    def __init__(self, cluster: MemoryCluster) -> None:
        self._cluster = cluster

    def consumer(self, membership: Membership, listener: RebalanceListener) -> MemoryConsumer:
        return MemoryConsumer(self._cluster, membership, listener)

    def producer(self) -> MemoryProducer:
        return MemoryProducer(self._cluster)

    def admin(self) -> MemoryAdmin:
        return MemoryAdmin(self._cluster)

    def reset(self) -> None:
        """Forgets every topic and group. Open consumers lose their partitions and join again."""
        self._cluster.reset()


def connect(connection: Connection) -> MemoryBroker:
    return MemoryBroker(_clusters.setdefault(connection.url, MemoryCluster()))
