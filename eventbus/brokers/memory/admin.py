"""Looking at an in-memory broker, and changing its topics and groups."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from eventbus.brokers.base import BrokerError, GroupPosition, OffsetRange, TopicSpec
from eventbus.brokers.memory.cluster import MemoryCluster
from eventbus.brokers.offsets import position
from eventbus.core.records import Checkpoint, Partition, Record


class MemoryAdmin:
    def __init__(self, cluster: MemoryCluster) -> None:
        self._cluster = cluster

    def offset_ranges(self, topics: Sequence[str], timeout: float) -> dict[Partition, OffsetRange]:
        with self._cluster.changed:
            logs = self._cluster.logs
            return {
                each: OffsetRange(0, len(logs[each])) for each in self._cluster.partitions(topics)
            }

    def positions(self, groups: Mapping[str, Sequence[str]], timeout: float) -> list[GroupPosition]:
        with self._cluster.changed:
            return [
                position(group, partition, span, point.level if point else None)
                for group, topics in groups.items()
                for partition, span in self.offset_ranges(topics, timeout).items()
                for point in [self._cluster.group(group).commits.get(partition)]
            ]

    def offsets_at(
        self, partitions: Sequence[Partition], time: datetime, timeout: float
    ) -> dict[Partition, int]:
        with self._cluster.changed:
            known = [each for each in partitions if each in self._cluster.logs]
            return {each: self._cluster.offset_at(each, time) for each in known}

    def read(self, ranges: Mapping[Partition, OffsetRange], timeout: float) -> list[Record]:
        with self._cluster.changed:
            return [
                record
                for partition, span in sorted(ranges.items())
                for log in [self._cluster.logs.get(partition, [])]
                for record in log[max(span.start, 0) : max(span.end, 0)]
            ]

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
