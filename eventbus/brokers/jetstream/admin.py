"""Reads and changes JetStream's streams and durables, under Kafka's names for their settings."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

from eventbus.brokers.base import BrokerError, GroupPosition, OffsetRange, TopicSpec
from eventbus.brokers.forks import PerProcess
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.api import NANOSECONDS
from eventbus.brokers.jetstream.connection import NatsConnection, NatsSession, NatsSettings
from eventbus.brokers.jetstream.lease import DurableLease
from eventbus.brokers.jetstream.takeover import buffer_size_for, finish_restart
from eventbus.brokers.jetstream.wire import name_of, subjects_of
from eventbus.brokers.offsets import position
from eventbus.core.records import Partition, Record

T = TypeVar("T")

_READS_AT_ONCE = 200


class JetStreamAdmin:
    def __init__(self, settings: NatsSettings) -> None:
        self._connection = PerProcess(lambda: NatsConnection(settings))

    def offset_ranges(self, topics: Sequence[str], timeout: float) -> dict[Partition, OffsetRange]:
        found = self._run(lambda session: _streams(session, topics), timeout)
        return {Partition(topic, 0): stream.span for topic, stream in found.items()}

    def positions(self, groups: Mapping[str, Sequence[str]], timeout: float) -> list[GroupPosition]:
        async def ask(session: NatsSession) -> list[GroupPosition]:
            pairs = [(topic, group) for group, topics in groups.items() for topic in topics]
            durables = await asyncio.gather(*(api.durable(session, *pair) for pair in pairs))
            found = await _streams(session, [topic for topic, _ in pairs])
            return [
                _position(group, Partition(topic, 0), found[topic].span, durable)
                for (topic, group), durable in zip(pairs, durables, strict=True)
                if topic in found
            ]

        return self._run(ask, timeout)

    def offsets_at(
        self, partitions: Sequence[Partition], time: datetime, timeout: float
    ) -> dict[Partition, int]:
        async def ask(session: NatsSession) -> dict[Partition, int]:
            return {
                Partition(topic, 0): await api.offset_at(session, topic, stream.span, time)
                for topic, stream in (await _streams(session, _topics(partitions))).items()
            }

        return self._run(ask, timeout)

    def read(self, ranges: Mapping[Partition, OffsetRange], timeout: float) -> list[Record]:
        async def ask(session: NatsSession) -> list[Record]:
            return [
                record
                for topic, stream in (await _streams(session, _topics(ranges))).items()
                for record in await _read(session, topic, stream, ranges[Partition(topic, 0)])
            ]

        return self._run(ask, timeout)

    def set_offsets(self, group: str, offsets: Mapping[Partition, int], timeout: float) -> None:
        async def move(session: NatsSession) -> None:
            found = await _streams(session, _topics(offsets))
            if unknown := offsets.keys() - {Partition(topic, 0) for topic in found}:
                raise BrokerError(f"{min(unknown)} does not exist.")
            leases = {topic: DurableLease(self._connection.get(), topic, group) for topic in found}
            try:
                for topic, lease in leases.items():
                    while not await lease.acquire(found[topic].config["num_replicas"]):
                        if lease.owner_is_alive:
                            raise BrokerError(f"{group} has members. Stop its consumers first.")
                        await asyncio.sleep(0.1)
                for topic, lease in leases.items():
                    await lease.plan_restart(offsets[Partition(topic, 0)])
                    await finish_restart(session, lease)
            finally:
                for lease in leases.values():
                    if lease.is_held:
                        await lease.release()

        self._run(move, timeout)

    def describe_topics(self, topics: Sequence[str], timeout: float) -> dict[str, TopicSpec]:
        found = self._run(lambda session: _streams(session, topics), timeout)
        return {topic: spec_of(topic, stream.config) for topic, stream in found.items()}

    def create_topic(self, spec: TopicSpec, timeout: float) -> None:
        async def create(session: NatsSession) -> None:
            if await api.stream(session, spec.name):
                raise BrokerError(f'The topic "{spec.name}" already exists.')
            config = {
                "name": name_of(spec.name),
                "subjects": [subjects_of(spec.name)],
                "storage": "file",
                "retention": "limits",
                "num_replicas": spec.replication or 1,
            }
            await api.put_stream(session, "create", changed_config(config, spec))

        self._run(create, timeout)

    def alter_topic(self, spec: TopicSpec, timeout: float) -> None:
        async def alter(session: NatsSession) -> None:
            stream = await api.existing_stream(session, spec.name)
            await api.put_stream(session, "update", changed_config(stream.config, spec))

        if spec.partitions > 1:
            raise BrokerError(f'JetStream cannot add partitions to "{spec.name}".')
        self._run(alter, timeout)

    def _run(self, work: Callable[[NatsSession], Awaitable[T]], timeout: float) -> T:
        async def connected() -> T:
            return await work(await connection.session())

        connection = self._connection.get()
        return connection.run(connected(), timeout)


def _topics(partitions: Iterable[Partition]) -> list[str]:
    return sorted(each.topic for each in partitions if each.number == 0)


async def _streams(session: NatsSession, topics: Sequence[str]) -> dict[str, api.Stream]:
    names = list(dict.fromkeys(topics))
    found = await asyncio.gather(*(api.stream(session, name) for name in names))
    return {name: stream for name, stream in zip(names, found, strict=True) if stream}


def _position(
    group: str, partition: Partition, span: OffsetRange, durable: api.Durable | None
) -> GroupPosition:
    if durable is None:
        return position(group, partition, span, None)
    floor = durable.ack_floor if durable.num_ack_pending else durable.delivered
    lag = durable.num_pending + durable.num_ack_pending
    # Until its first ack, a durable that starts further in reports a floor of 0.
    start = durable.config.get("opt_start_seq", 1) - 1
    committed = max(floor.stream_seq, start) if lag else span.end
    return GroupPosition(
        group=group, partition=partition, offset_range=span, committed=committed, lag=lag
    )


async def _read(
    session: NatsSession, topic: str, stream: api.Stream, span: OffsetRange
) -> list[Record]:
    step = buffer_size_for(_READS_AT_ONCE, stream.state.messages, stream.state.bytes)
    first, last = max(span.start, stream.span.start) + 1, min(span.end, stream.span.end)
    records: dict[int, Record] = {}
    while first <= last:
        wanted = range(first, min(first + step, last + 1))
        found = await asyncio.gather(*(api.message_from(session, topic, each) for each in wanted))
        records |= {each.seq: each.record(topic) for each in found if each and each.seq <= last}
        first = found[-1].seq + 1 if found[-1] else last + 1
    return list(records.values())


_UNLIMITED = -1
_DUPLICATE_WINDOW = 120 * NANOSECONDS
_POLICY = "cleanup.policy"
# The stream's setting, its units in one of Kafka's, and its value for no limit.
_LIMITS = {
    "retention.ms": ("max_age", NANOSECONDS // 1000, 0),
    "retention.bytes": ("max_bytes", 1, -1),
    "max.message.bytes": ("max_msg_size", 1, -1),
}
SETTINGS = frozenset({_POLICY, *_LIMITS})


def changed_config(config: dict[str, Any], spec: TopicSpec) -> dict[str, Any]:
    config = dict(config)
    for name, value in spec.config.items():
        if name in _LIMITS and value.removeprefix("-").isdecimal():
            setting, unit, unlimited = _LIMITS[name]
            config[setting] = unlimited if int(value) < 0 else max(int(value), 1) * unit
        elif (name, value) != (_POLICY, "delete"):
            raise BrokerError(f'JetStream cannot give "{spec.name}" the setting {name}={value}.')
    # The server refuses to remember ids for longer than it keeps their messages.
    window = config.get("duplicate_window") or _DUPLICATE_WINDOW
    return config | {"duplicate_window": min(window, config.get("max_age") or window)}


def spec_of(topic: str, config: dict[str, Any]) -> TopicSpec:
    limits = {
        name: str(config[setting] // unit if config.get(setting, 0) > 0 else _UNLIMITED)
        for name, (setting, unit, _) in _LIMITS.items()
    }
    settings = {_POLICY: "delete", **limits}
    return TopicSpec(name=topic, partitions=1, replication=config["num_replicas"], config=settings)
