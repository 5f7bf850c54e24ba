"""Looking at a Kafka cluster, and changing its topics and groups."""

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    OffsetSpec,
    ResourceType,
    TopicMetadata,
)
from confluent_kafka.cimpl import NewPartitions, NewTopic

from eventbus.brokers.kafka.calls import Call, Calls
from eventbus.brokers.kafka.messages import sort_into_runs
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.brokers.offsets import position
from eventbus.core.records import Checkpoint, Partition, Record
from eventbus.ports.broker import BrokerError, Capabilities, Position, Span, TopicSpec

Commits = Mapping[Partition, Checkpoint]

_LEADERLESS = {
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.OFFSET_NOT_AVAILABLE,
}
_HAS_MEMBERS = {KafkaError.UNKNOWN_MEMBER_ID, KafkaError.REBALANCE_IN_PROGRESS}
_RETRY_SECONDS = 0.05
_EARLIEST, _LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


class KafkaAdmin:
    def __init__(self, settings: ClientSettings, capabilities: Capabilities) -> None:
        self._settings = settings
        self._capabilities = capabilities
        self._calls = Calls(settings)

    def partitions(self, topics: Sequence[str], timeout: float) -> list[Partition]:
        with self._calls.to(f"look up {_quoted(topics)}", timeout) as call:
            return _partitions(call, topics)

    def commits(
        self, groups: Mapping[str, Sequence[Partition]], timeout: float
    ) -> dict[str, Commits]:
        with self._calls.to(f"read the commits of {_quoted(groups)}", timeout) as call:
            return _commits(call, groups)

    def spans_of(
        self, partitions: Sequence[Partition], timeout: float, reaching: Iterable[Commits] = ()
    ) -> dict[Partition, Span]:
        with self._calls.to("list offsets", timeout) as call:
            return _spans(call, partitions, reaching)

    def spans(self, topics: Sequence[str], timeout: float) -> dict[Partition, Span]:
        with self._calls.to(f"list the offsets of {_quoted(topics)}", timeout) as call:
            return _spans(call, _partitions(call, topics))

    def positions(self, groups: Mapping[str, Sequence[str]], timeout: float) -> list[Position]:
        with self._calls.to(f"measure the lag of {_quoted(groups)}", timeout) as call:
            everything = _partitions(call, [topic for each in groups.values() for topic in each])
            wanted = {
                group: [each for each in everything if each.topic in topics]
                for group, topics in groups.items()
            }
            # Commits first, so that a busy group is never seen ahead of the end.
            commits = _commits(call, wanted)
            spans = _spans(call, everything, commits.values())
        return [
            position(group, each, spans[each], point.level if point else None)
            for group, partitions in wanted.items()
            for each in partitions
            for point in [commits[group].get(each)]
        ]

    def offsets_at(
        self, partitions: Sequence[Partition], time: datetime, timeout: float
    ) -> dict[Partition, int]:
        if not self._capabilities.seek_by_time:
            raise BrokerError("This broker cannot find offsets by time.")
        with self._calls.to("find offsets by time", timeout) as call:
            existing = set(_partitions(call, [each.topic for each in partitions]))
            known = [each for each in partitions if each in existing]
            ends = _offsets(call, known, _LATEST)
            # Negative timestamps are Kafka's codes for other questions.
            milliseconds = max(int(time.timestamp() * 1000), 0)
            found = _offsets(call, known, OffsetSpec.for_timestamp(milliseconds))
        return {each: ends[each] if offset < 0 else offset for each, offset in found.items()}

    def read(self, ranges: Mapping[Partition, Span], timeout: float) -> list[Record]:
        with self._calls.to("read records", timeout) as call:
            existing = _partitions(call, [each.topic for each in ranges])
            wanted = {}
            for each, span in _spans(call, [each for each in existing if each in ranges]).items():
                start, end = max(span.start, ranges[each].start), min(span.end, ranges[each].end)
                if start < end:
                    wanted[each] = Span(start, end)
            return self._read(call, wanted) if wanted else []

    def set_offsets(self, group: str, offsets: Mapping[Partition, int], timeout: float) -> None:
        if not offsets:
            return
        moves = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
        with self._calls.to(f"move {group}", timeout) as call:
            futures = call.client.alter_consumer_group_offsets(
                [ConsumerGroupTopicPartitions(group, moves)], request_timeout=call.left
            )
            try:
                _checked(call.result(futures[group]).topic_partitions)
            except KafkaException as error:
                if error.args[0].code() in _HAS_MEMBERS:
                    raise BrokerError(f"{group} has members. Stop its consumers first.") from None
                raise

    def describe_topics(self, topics: Sequence[str], timeout: float) -> dict[str, TopicSpec]:
        with self._calls.to(f"describe {_quoted(topics)}", timeout) as call:
            found = _metadata(call, topics)
            configs: dict[str, Mapping[str, ConfigEntry]] = {name: {} for name in found}
            if found and self._capabilities.manages_topics:
                resources = [ConfigResource(ResourceType.TOPIC, name) for name in found]
                futures = call.client.describe_configs(resources, request_timeout=call.left)
                configs = {each.name: call.result(future) for each, future in futures.items()}
        return {
            name: TopicSpec(
                name=name,
                partitions=len(topic.partitions),
                replication=min(len(each.replicas) for each in topic.partitions.values()),
                config={key: e.value for key, e in configs[name].items() if e.value is not None},
            )
            for name, topic in found.items()
        }

    def group_settings(self, group: str, timeout: float) -> dict[str, str]:
        """Empty where the broker has none to show."""
        if not self._capabilities.manages_topics:
            return {}
        with self._calls.to(f"describe {group}", timeout) as call:
            resource = ConfigResource(ResourceType.GROUP, group)
            futures = call.client.describe_configs([resource], request_timeout=call.left)
            return {name: entry.value for name, entry in call.result(futures[resource]).items()}

    def create_topic(self, spec: TopicSpec, timeout: float) -> None:
        self._require_management()
        topic = NewTopic(
            spec.name, spec.partitions, spec.replication or -1, config=dict(spec.config)
        )
        with self._calls.to(f'create "{spec.name}"', timeout) as call:
            call.result(call.client.create_topics([topic], request_timeout=call.left)[spec.name])
            _await_partitions(call, spec)

    def alter_topic(self, spec: TopicSpec, timeout: float) -> None:
        self._require_management()
        with self._calls.to(f'change "{spec.name}"', timeout) as call:
            if not (partitions := _partitions(call, [spec.name])):
                raise BrokerError(f'The topic "{spec.name}" does not exist.')
            if spec.config:
                entries = [
                    ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
                    for name, value in spec.config.items()
                ]
                topic = ConfigResource(ResourceType.TOPIC, spec.name, incremental_configs=entries)
                futures = call.client.incremental_alter_configs([topic], request_timeout=call.left)
                call.result(futures[topic])
            if spec.partitions > len(partitions):
                more = [NewPartitions(spec.name, spec.partitions)]
                added = call.client.create_partitions(more, request_timeout=call.left)
                call.result(added[spec.name])
                _await_partitions(call, spec)

    def _require_management(self) -> None:
        if not self._capabilities.manages_topics:
            raise BrokerError("This broker makes topics on first use, and cannot change them.")

    def _read(self, call: Call, wanted: dict[Partition, Span]) -> list[Record]:
        # librdkafka insists on a group's name, though this consumer never joins or commits.
        settings = self._settings.consumer("eventbus.reader") | {"fetch.wait.max.ms": 10}
        note = self._calls.diagnosis.note
        records: list[Record] = []
        with contextlib.closing(self._settings.build(Consumer, settings, note)) as reader:
            reader.assign([TopicPartition(*each, span.start) for each, span in wanted.items()])
            while wanted:
                if call.expired:
                    raise TimeoutError
                for partition, run in sort_into_runs(reader.consume(2000, 0.01), note).items():
                    if span := wanted.get(partition):
                        records += [r for r in run.records if span.start <= r.offset < span.end]
                        if run.end is not None or run.records[-1].offset + 1 >= span.end:
                            del wanted[partition]
                            reader.pause([TopicPartition(*partition)])
        return sorted(records, key=lambda record: (record.topic, record.partition, record.offset))


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _checked(answers: list[TopicPartition]) -> list[TopicPartition]:
    for answer in answers:
        if answer.error is not None:
            raise KafkaException(answer.error)
    return answers


def _metadata(call: Call, topics: Iterable[str]) -> dict[str, TopicMetadata]:
    found = {}
    for name in dict.fromkeys(topics):
        topic = call.client.list_topics(name, timeout=call.left).topics[name]
        if topic.error is None and topic.partitions:
            found[name] = topic
        elif topic.error is not None and topic.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(topic.error)
    return found


def _partitions(call: Call, topics: Iterable[str]) -> list[Partition]:
    return [
        Partition(name, number)
        for name, topic in _metadata(call, topics).items()
        for number in sorted(topic.partitions)
    ]


def _await_partitions(call: Call, spec: TopicSpec) -> None:
    """The controller answers before the brokers have heard."""
    while len(_partitions(call, [spec.name])) < spec.partitions and not call.expired:
        time.sleep(_RETRY_SECONDS)


def _commits(call: Call, groups: Mapping[str, Sequence[Partition]]) -> dict[str, Commits]:
    # All are made first, so that they look for their coordinators at the same time.
    onlookers = {group: call.onlooker(group) for group, wanted in groups.items() if wanted}
    commits: dict[str, Commits] = {group: {} for group in groups}
    for group, onlooker in onlookers.items():
        try:
            answers = onlooker.committed([TopicPartition(*p) for p in groups[group]], call.left)
        finally:
            onlooker.poll(0)
        commits[group] = {
            Partition(each.topic, each.partition): Checkpoint(each.offset, each.metadata or "")
            for each in _checked(answers)
            if each.offset >= 0
        }
    return commits


def _spans(
    call: Call, partitions: Sequence[Partition], reaching: Iterable[Commits] = ()
) -> dict[Partition, Span]:
    """An end is the last stable offset, unless a commit of `reaching` lies validly above it.

    Other clients commit inside open transactions, and that must not pass for a recreated topic.
    """
    starts = _offsets(call, partitions, _EARLIEST)
    ends = _offsets(call, partitions, _LATEST)
    above = [
        (partition, point.level)
        for commits in reaching
        for partition, point in commits.items()
        if point.level > ends.get(partition, point.level)
    ]
    unstable = [*{partition for partition, _ in above}]
    written = _offsets(call, unstable, _LATEST, IsolationLevel.READ_UNCOMMITTED)
    for partition, level in above:
        if ends[partition] < level <= written[partition]:
            ends[partition] = level
    return {each: Span(starts[each], max(starts[each], ends[each])) for each in partitions}


def _offsets(
    call: Call,
    partitions: Sequence[Partition],
    spec: Any,
    isolation: IsolationLevel = IsolationLevel.READ_COMMITTED,
) -> dict[Partition, int]:
    while partitions:
        futures = call.client.list_offsets(
            {TopicPartition(*partition): spec for partition in partitions},
            isolation_level=isolation,
            request_timeout=call.left,
        )
        try:
            return {
                Partition(each.topic, each.partition): call.result(future).offset
                for each, future in futures.items()
            }
        except KafkaException as error:
            if error.args[0].code() not in _LEADERLESS or call.expired:
                raise
        time.sleep(_RETRY_SECONDS)
    return {}
