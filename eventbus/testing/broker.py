"""The test bus's broker."""

import dataclasses
from collections.abc import Callable

from eventbus.brokers.base import BrokerError, OutgoingRecord, TopicSpec
from eventbus.brokers.memory import MemoryBroker
from eventbus.brokers.memory.cluster import MemoryCluster
from eventbus.brokers.memory.producer import MemoryProducer
from eventbus.core.records import Partition, Record


class _SingleFile(MemoryCluster):
    """One partition a topic, so that a test runs the same way every time."""

    def declare(self, spec: TopicSpec) -> None:
        super().declare(dataclasses.replace(spec, partitions=1))


class RecordingBroker(MemoryBroker):
    """It notes what its producers write, and drops a record whose id it has seen."""

    def __init__(self) -> None:
        self.cluster = _SingleFile()
        super().__init__(self.cluster)
        self.seen: set[str] = set()
        self.unread: list[tuple[str, Record]] = []
        """With their ids."""

    def producer(self) -> MemoryProducer:
        return _Recorder(self)

    def inject(self, record: OutgoingRecord) -> None:
        """Writes it as another service would: unnoted."""
        MemoryProducer(self.cluster).send(record, _raise_refusal)

    def log(self, topic: str) -> list[Record]:
        return self.cluster.logs.get(Partition(topic, 0), [])


class _Recorder(MemoryProducer):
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
