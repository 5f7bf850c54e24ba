"""Topics of binary CloudEvents, each key's events numbered in order."""

import time
import uuid
from dataclasses import dataclass

from confluent_kafka import Producer

from tests.services import Kafka

_VALUE = (
    b'{"order_id":"o-%d","number":%d,"step":%d,"total":1250,"currency":"EUR",'
    b'"note":"Leave it with the neighbour.","sent":%d}'
)


@dataclass(frozen=True)
class Traffic:
    events: int
    keys: int = 1000
    partitions: int = 4
    kinds: int = 1


class Writer:
    def __init__(self, kafka: Kafka, traffic: Traffic, *, linger_ms: int = 50) -> None:
        self.topic = kafka.create_topic(partitions=traffic.partitions)
        self._traffic = traffic
        self._producer = Producer(
            {
                "bootstrap.servers": kafka.bootstrap,
                "enable.idempotence": True,
                "linger.ms": linger_ms,
                "log_level": 3,  # A new broker's warnings would break up the table.
            }
        )
        self._ids = str(uuid.uuid4())[:24].encode()

    def send(self, count: int, sent: int = 0) -> None:
        traffic = self._traffic
        step, number = divmod(count, traffic.keys)
        headers = [
            ("ce_specversion", b"1.0"),
            ("ce_id", b"%s%012d" % (self._ids, count)),
            ("ce_source", b"/shop"),
            ("ce_type", b"order.kind%d" % ((step + number) % traffic.kinds)),
            ("ce_time", b"2026-01-01T12:00:00.000000Z"),
            ("content-type", b"application/json"),
        ]
        value, key = _VALUE % (number, number, step, sent), b"o-%d" % number
        while True:
            try:
                partition = number % traffic.partitions
                self._producer.produce(self.topic, value, key, partition, headers=headers)
                return
            except BufferError:
                self._producer.poll(0.05)

    def fill(self) -> str:
        for count in range(self._traffic.events):
            self.send(count)
            if not count % 5000:
                self._producer.poll(0)
        self._finish()
        return self.topic

    def pace(self, per_second: int) -> None:
        """Stamps each event with the time of sending."""
        began = time.monotonic()
        for count in range(self._traffic.events):
            time.sleep(max(0, began + count / per_second - time.monotonic()))
            self.send(count, time.monotonic_ns())
        self._finish()

    def _finish(self) -> None:
        if self._producer.flush(300):
            raise RuntimeError("Kafka did not take the benchmark's events.")
        self._producer.close()
