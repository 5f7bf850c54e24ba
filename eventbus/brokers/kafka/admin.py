"""Reads a Kafka cluster's offsets and settings, and changes its topics and groups."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ResourceType,
)
from confluent_kafka.cimpl import NewPartitions, NewTopic

from eventbus.brokers.base import (
    BrokerError,
    Capabilities,
    GroupPosition,
    OffsetRange,
    PartialAnswer,
    TopicSpec,
)
from eventbus.brokers.forks import PerProcess
from eventbus.brokers.kafka.commit_readers import CommitReaders
from eventbus.brokers.kafka.commits import Commit
from eventbus.brokers.kafka.errors import ErrorTranslator, checked
from eventbus.brokers.kafka.messages import PartitionBatch, group_by_partition
from eventbus.brokers.kafka.queries import (
    RETRY_SECONDS,
    AdminCall,
    LogOffsets,
    TopicListing,
    list_logs,
    list_topics,
    offsets_at,
    raise_first,
    topic_ids,
)
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.brokers.offsets import position
from eventbus.core.records import Checkpoint, Partition, Record

_HAS_MEMBERS = {KafkaError.UNKNOWN_MEMBER_ID, KafkaError.REBALANCE_IN_PROGRESS}
_SLOW_LEADER = 0.5
"""Seconds that a member waits for one leader when the others have answered."""


class KafkaAdmin:
    def __init__(self, settings: ClientSettings, capabilities: Capabilities) -> None:
        self._settings = settings
        self._capabilities = capabilities
        self._translator = translator = ErrorTranslator(settings.address, settings.safe)
        self._client = PerProcess(
            lambda: settings.build(AdminClient, settings.admin(), translator.note)
        )
        rarely = {"topic.metadata.refresh.interval.ms": 300_000}
        self.commit_readers = PerProcess(
            lambda: CommitReaders(lambda group: self._consumer(group, rarely))
        )

    # For consumers

    def topics(self, names: Sequence[str], timeout: float) -> TopicListing:
        with self._call(f"look up {_quoted(names)}", timeout) as call:
            return list_topics(call, names)

    def topic_ids(self, names: Sequence[str], timeout: float) -> dict[str, str]:
        with self._call(f"describe {_quoted(names)}", timeout) as call:
            return topic_ids(call, names)

    def commits(
        self, group: str, partitions: Sequence[Partition], timeout: float
    ) -> dict[Partition, Commit]:
        with self._call(f'read the commits of "{group}"', timeout) as call:
            return self.commit_readers.get().read(group, partitions, call.left)

    def logs(
        self,
        leaders: Mapping[Partition, int],
        commits: Iterable[tuple[Partition, int]],
        timeout: float,
    ) -> LogOffsets:
        with self._call("list offsets", timeout) as call:
            return list_logs(call, leaders, _SLOW_LEADER, commits)

    def intact_below(
        self, read_to: Mapping[Partition, tuple[int, int]], timeout: float
    ) -> dict[Partition, int]:
        """For each offset and leader epoch, where a consumer that had read that far must go on.

        That is a lower offset if the log was cut short: librdkafka asks the leader where the
        epoch ends before it fetches. A partition that does not answer in time is left out.
        """
        found: dict[Partition, int] = {}
        if read_to:
            starts = [TopicPartition(*p, at, leader_epoch=e) for p, (at, e) in read_to.items()]
            with self._call("check offsets", timeout) as call, self._reader(starts) as reader:
                while len(found) < len(read_to) and not call.expired:
                    for partition, batch in self._fetch(reader).items():
                        first = batch.records[0].offset if batch.records else batch.end
                        found.setdefault(partition, first or 0)
                        reader.pause([TopicPartition(*partition)])
        return found

    # The Admin interface

    def offset_ranges(self, topics: Sequence[str], timeout: float) -> dict[Partition, OffsetRange]:
        with self._call(f"list the offsets of {_quoted(topics)}", timeout) as call:
            listed = list_topics(call, topics)
            logs = list_logs(call, listed.leaders, timeout)
        errors = [*listed.refused.values(), *logs.failures.values()]
        if errors and listed.found:
            raise PartialAnswer(str(errors[0]), missing=logs.failures, offset_ranges=logs.ranges)
        listed.complete()
        return logs.ranges

    def positions(self, groups: Mapping[str, Sequence[str]], timeout: float) -> list[GroupPosition]:
        with self._call(f"measure the lag of {_quoted(groups)}", timeout) as call:
            listed = list_topics(call, [topic for each in groups.values() for topic in each])
            leaders = listed.leaders
            wanted = {
                group: partitions
                for group, topics in groups.items()
                if (partitions := [each for each in leaders if each.topic in topics])
            }
            # Commits first, so that a busy group is never seen ahead of the end.
            levels, unread = self._committed_offsets(call, wanted)
            commits = [item for each in levels.values() for item in each.items()]
            logs = list_logs(call, leaders, timeout, commits)
        positions = [
            position(group, each, logs.ranges[each], committed.get(each))
            for group, committed in levels.items()
            for each in wanted[group]
            if each in logs.ranges
        ]
        errors = [*listed.refused.values(), *unread.values(), *logs.failures.values()]
        if errors and levels:
            missing = {*logs.failures, *(each for group in unread for each in wanted[group])}
            raise PartialAnswer(str(errors[0]), missing=missing, positions=positions)
        raise_first(errors)
        return positions

    def offsets_at(
        self, partitions: Sequence[Partition], time: datetime, timeout: float
    ) -> dict[Partition, int]:
        if not self._capabilities.seek_by_time:
            raise BrokerError("This broker cannot find offsets by time.")
        with self._call("find offsets by time", timeout) as call:
            return offsets_at(call, _leaders_of(call, partitions), time)

    def read(self, ranges: Mapping[Partition, OffsetRange], timeout: float) -> list[Record]:
        with self._call("read records", timeout) as call:
            logs = list_logs(call, _leaders_of(call, list(ranges)), timeout)
            raise_first(logs.failures.values())
            wanted = {}
            for each, span in logs.ranges.items():
                start, end = max(span.start, ranges[each].start), min(span.end, ranges[each].end)
                if start < end:
                    wanted[each] = OffsetRange(start, end)
            return self._read(call, wanted) if wanted else []

    def set_offsets(self, group: str, offsets: Mapping[Partition, int], timeout: float) -> None:
        self.set_commits(group, {each: Checkpoint(at) for each, at in offsets.items()}, timeout)

    def set_commits(
        self, group: str, commits: Mapping[Partition, Checkpoint], timeout: float
    ) -> None:
        """`set_offsets`, with metadata."""
        if not commits:
            return
        moves = [TopicPartition(*p, each.level, each.metadata) for p, each in commits.items()]
        with self._call(f"move {group}", timeout) as call:
            futures = call.client.alter_consumer_group_offsets(
                [ConsumerGroupTopicPartitions(group, moves)], request_timeout=call.left
            )
            try:
                checked(call.result(futures[group]).topic_partitions)
            except KafkaException as error:
                if error.args[0].code() in _HAS_MEMBERS:
                    raise BrokerError(f"{group} has members. Stop its consumers first.") from None
                raise

    def describe_topics(self, topics: Sequence[str], timeout: float) -> dict[str, TopicSpec]:
        with self._call(f"describe {_quoted(topics)}", timeout) as call:
            found = list_topics(call, topics).complete().found
            configs: dict[str, Mapping[str, ConfigEntry]] = {name: {} for name in found}
            if found and self._capabilities.manages_topics:
                configs = _configs(call, ResourceType.TOPIC, list(found), min(found))
        return {
            name: TopicSpec(
                name=name,
                partitions=len(topic.partitions),
                replication=min(len(each.replicas) for each in topic.partitions.values()),
                config={key: e.value for key, e in configs[name].items() if e.value is not None},
            )
            for name, topic in found.items()
            if name in configs
        }

    def group_settings(self, group: str, topic: str, timeout: float) -> dict[str, str]:
        """The group's settings, if the broker shows them. `topic` is any that the group reads."""
        if not self._capabilities.manages_topics:
            return {}
        with self._call(f"describe {group}", timeout) as call:
            config = _configs(call, ResourceType.GROUP, [group], topic).get(group, {})
        return {name: entry.value for name, entry in config.items() if entry.value}

    def create_topic(self, spec: TopicSpec, timeout: float) -> None:
        self._require_management()
        topic = NewTopic(
            spec.name, spec.partitions, spec.replication or -1, config=dict(spec.config)
        )
        with self._call(f'create "{spec.name}"', timeout) as call:
            created = call.client.create_topics([topic], **_timeouts(call))
            call.result(created[spec.name])
            _await_partitions(call, spec)

    def alter_topic(self, spec: TopicSpec, timeout: float) -> None:
        self._require_management()
        with self._call(f'change "{spec.name}"', timeout) as call:
            if not (partitions := list_topics(call, [spec.name]).complete().leaders):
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
                added = call.client.create_partitions(more, **_timeouts(call))
                call.result(added[spec.name])
                _await_partitions(call, spec)

    def _require_management(self) -> None:
        if not self._capabilities.manages_topics:
            raise BrokerError("This broker makes topics on first use, and cannot change them.")

    @contextlib.contextmanager
    def _call(self, doing: str, timeout: float) -> Iterator[AdminCall]:
        """Whatever fails inside is raised as a `BrokerError`."""
        client = self._client.get()
        try:
            try:
                client.poll(0)
                yield AdminCall(client, self._translator, doing, timeout)
            finally:
                # Callbacks run only in a poll, and they bring the cause of a failure.
                client.poll(0)
        except KafkaException as error:
            raise self._translator.explain(error.args[0], doing) from None
        except TimeoutError:
            raise self._translator.unreachable() from None
        self._translator.clear()

    def _consumer(self, group: str, overrides: Mapping[str, int]) -> Consumer:
        settings = {**self._settings.consumer(group), **overrides}
        return self._settings.build(Consumer, settings, self._translator.note)

    def _committed_offsets(
        self, call: AdminCall, groups: Mapping[str, Sequence[Partition]]
    ) -> tuple[dict[str, dict[Partition, int]], dict[str, BrokerError]]:
        """The commit levels of each group that answers, and the error of each that does not."""
        readers = self.commit_readers.get()
        readers.prepare(groups)
        levels, errors = {}, {}
        for group, partitions in groups.items():
            # One silent coordinator must leave time for the other groups.
            timeout = call.left / 2 if len(groups) > 1 else call.left
            try:
                commits = readers.read(group, partitions, timeout)
            except KafkaException as error:
                errors[group] = call.explain(error.args[0], f'read the commits of "{group}"')
            else:
                levels[group] = {each: commit.level for each, commit in commits.items()}
        return levels, errors

    @contextlib.contextmanager
    def _reader(self, starts: list[TopicPartition]) -> Iterator[Consumer]:
        # librdkafka insists on a group's name, though this consumer never joins or commits.
        reader = self._consumer("eventbus.reader", {"fetch.wait.max.ms": 10})
        with contextlib.closing(reader):
            reader.assign(starts)
            yield reader

    def _fetch(self, reader: Consumer) -> dict[Partition, PartitionBatch]:
        note = self._translator.note
        return group_by_partition(reader.consume(2000, 0.01), lambda message: note(message.error()))

    def _read(self, call: AdminCall, wanted: dict[Partition, OffsetRange]) -> list[Record]:
        records: list[Record] = []
        with self._reader([TopicPartition(*p, span.start) for p, span in wanted.items()]) as reader:
            while wanted:
                if call.expired:
                    raise TimeoutError
                for partition, batch in self._fetch(reader).items():
                    if span := wanted.get(partition):
                        records += [r for r in batch.records if span.start <= r.offset < span.end]
                        if batch.end is not None or batch.records[-1].offset + 1 >= span.end:
                            del wanted[partition]
                            reader.pause([TopicPartition(*partition)])
        return sorted(records, key=lambda record: (record.topic, record.partition, record.offset))


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _timeouts(call: AdminCall) -> dict[str, float]:
    """For a change that may take longer than `socket.timeout.ms`."""
    return {"request_timeout": call.left, "operation_timeout": call.left}


def _leaders_of(call: AdminCall, partitions: Sequence[Partition]) -> dict[Partition, int]:
    leaders = list_topics(call, [each.topic for each in partitions]).complete().leaders
    return {each: leaders[each] for each in partitions if each in leaders}


def _configs(
    call: AdminCall, kind: ResourceType, names: Sequence[str], any_topic: str
) -> dict[str, Mapping[str, ConfigEntry]]:
    """Leaves out a topic that was deleted after it was listed."""

    def describe(timeout: float) -> dict[str, Mapping[str, ConfigEntry]]:
        resources = [ConfigResource(kind, name) for name in names]
        futures = call.client.describe_configs(resources, request_timeout=timeout)
        call.wait_for_controller(futures.values(), any_topic, timeout)
        configs = {}
        for resource, future in futures.items():
            try:
                configs[resource.name] = call.result(future)
            except KafkaException as error:
                if error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise
        return configs

    return call.ask_any_broker(describe)


def _await_partitions(call: AdminCall, spec: TopicSpec) -> None:
    """Wait for new partitions to be listed: the controller answers before the brokers know."""
    while len(list_topics(call, [spec.name]).leaders) < spec.partitions and not call.expired:
        time.sleep(RETRY_SECONDS)
