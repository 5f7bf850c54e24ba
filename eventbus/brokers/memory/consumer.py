"""One member of an in-memory group."""

import logging
import math
from collections.abc import Mapping
from datetime import datetime

from eventbus.brokers.base import (
    Assignment,
    BrokerError,
    Capabilities,
    FetchResult,
    Membership,
    MetadataTooLarge,
    OffsetRange,
    RebalanceListener,
)
from eventbus.brokers.memory.cluster import Group, MemoryCluster
from eventbus.brokers.offsets import report_jump, resume_at
from eventbus.core.records import Checkpoint, Partition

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
                self._cluster.changed.wait_for(self._has_news, timeout)
        self._follow_the_plan()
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
        """A member is never evicted: a partition moves only once its owner has let it go."""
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
                self._next[partition] = self._inside(partition, offset)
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

    def _join(self) -> Group:
        with self._cluster.changed:
            for topic in self._membership.topics:
                self._cluster.topic(topic)
            group = self._cluster.group(self._membership.group)
            group.members[self] = self._membership.topics
            self._cluster.rebalance(group)
            return group

    def _has_news(self) -> bool:
        if self._lost or not self._announced:
            return True
        return bool(self._leaving() or self._arriving() or self._ready())

    def _leaving(self) -> list[Partition]:
        return [each for each in self._next if self._group.plan.get(each) is not self]

    def _arriving(self) -> list[Partition]:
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

    def _follow_the_plan(self) -> None:
        if self._lost:
            self._release(list(self._next))
            self._group = self._join()
        self._release(self._leaving())
        with self._cluster.changed:
            assignments = [] if self._lost else self._claim(self._arriving())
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
            if (offset := self._inside(partition, level)) != level:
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

    def _inside(self, partition: Partition, wanted: int) -> int:
        offset = resume_at(wanted, OffsetRange(0, len(self._cluster.logs[partition])))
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
