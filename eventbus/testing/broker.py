"""The test bus's broker, and how what was published to it is read back."""

import dataclasses
from collections.abc import Callable

from eventbus.brokers.base import BrokerError, OutgoingRecord, TopicSpec
from eventbus.brokers.memory import MemoryBroker, MemoryCluster, MemoryProducer
from eventbus.conf import Connection
from eventbus.core.records import Partition, Record
from eventbus.declare.events import Event, Tombstone
from eventbus.declare.registry import declared_events
from eventbus.formats import format_for
from eventbus.formats.payloads import decoder_for
from eventbus.sagas.definition import declared_sagas


class _OnePartitionCluster(MemoryCluster):
    """One partition a topic, so that a test runs the same way every time."""

    def declare(self, spec: TopicSpec) -> None:
        super().declare(dataclasses.replace(spec, partitions=1))


class RecordingBroker(MemoryBroker):
    """It notes what its producers write, and drops a record whose id it has seen."""

    def __init__(self) -> None:
        self.cluster = _OnePartitionCluster()
        super().__init__(self.cluster)
        self.seen: set[str] = set()
        self.unread: list[tuple[str, Record]] = []
        """Published records that the bus has not yet listed, each with its id."""

    def producer(self) -> MemoryProducer:
        return _RecordingProducer(self)

    def inject(self, record: OutgoingRecord) -> None:
        """Writes it as another service would, so that it does not count as published."""
        MemoryProducer(self.cluster).send(record, _raise_refusal)

    def log(self, topic: str) -> list[Record]:
        return self.cluster.logs.get(Partition(topic, 0), [])


class _RecordingProducer(MemoryProducer):
    def __init__(self, broker: RecordingBroker) -> None:
        super().__init__(broker.cluster)
        self._broker = broker

    def send(self, record: OutgoingRecord, report: Callable[[BrokerError | None], None]) -> None:
        broker = self._broker
        if record.id in broker.seen:
            report(None)
            return
        length = len(broker.log(record.topic))
        super().send(record, report)
        if record.id is not None and (written := broker.log(record.topic)[length:]):
            broker.seen.add(record.id)
            broker.unread.append((record.id, written[0]))


def _raise_refusal(error: BrokerError | None) -> None:
    if error is not None:
        raise error


def event_in(record: Record, connection: Connection) -> Event:
    """As a handler would get it, so that an event which cannot make the trip fails its test."""
    timeouts = [saga.timeout_event for saga in declared_sagas()]
    for cls in reversed([*timeouts, *declared_events()]):
        aggregate = cls.__wire__.aggregate
        if aggregate is None or _topic_of(aggregate, connection) != record.topic:
            continue
        (message,) = format_for(connection, aggregate).read(record)
        if message.type in cls.__wire__.names:
            event: Event = decoder_for(cls)(message)
            return event
    if record.value is None:
        named = [
            each for each in connection.aggregates if _topic_of(each, connection) == record.topic
        ]
        aggregate = named[0] if named else record.topic.removeprefix(connection.prefixed(""))
        (message,) = format_for(connection, aggregate).read(record)
        return Tombstone(aggregate_type=aggregate, aggregate_id=message.aggregate_id)
    raise AssertionError(
        f'What was published to "{record.topic}" reads back as no declared event. Check the '
        'aggregate\'s "FORMAT" and "TYPE", or look at bus.records.'
    )


def _topic_of(aggregate: str, connection: Connection) -> str:
    return connection.prefixed(connection.aggregate(aggregate).topic or aggregate)
