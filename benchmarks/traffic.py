"""Topics of binary CloudEvents, each key's events numbered in order."""

import itertools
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
    tenants: int = 0
    has_hot_key: bool = False
    """Key 0 gets every fifth event."""
    padding: int = 0
    """So many spaces follow each event's JSON."""
    compression: str = "none"


def encode(
    number: int, step: int, id: bytes, kind: int = 0, sent: int = 0
) -> tuple[bytes, bytes, list[tuple[str, bytes]]]:
    """The key, value and headers of one key's `step`th event."""
    headers = [
        ("ce_specversion", b"1.0"),
        ("ce_id", id),
        ("ce_source", b"/shop"),
        ("ce_type", b"order.kind%d" % kind),
        ("ce_time", b"2026-01-01T12:00:00.000000Z"),
        ("content-type", b"application/json"),
    ]
    return b"o-%d" % number, _VALUE % (number, number, step, sent), headers


class Writer:
    def __init__(self, kafka: Kafka, traffic: Traffic, *, linger_ms: int = 50) -> None:
        self.topic = kafka.create_topic(partitions=traffic.partitions)
        self._traffic = traffic
        self._producer = Producer(
            {
                "bootstrap.servers": kafka.bootstrap,
                "enable.idempotence": True,
                "linger.ms": linger_ms,
                "compression.type": traffic.compression,
                "log_level": 3,  # A new broker's warnings would break up the table.
            }
        )
        self._ids = str(uuid.uuid4())[:24].encode()
        self._count = itertools.count()

    def send(self, count: int, sent: int = 0) -> None:
        traffic = self._traffic
        if not traffic.has_hot_key:
            step, number = divmod(count, traffic.keys)
        elif count % 5:
            step, number = divmod(count - count // 5 - 1, traffic.keys - 1)
            number += 1
        else:
            step, number = count // 5, 0
        tenant = b"t%d" % (count % traffic.tenants) if traffic.tenants else None
        self.send_event(number, step, sent, tenant)

    def send_event(
        self, number: int, step: int, sent: int = 0, tenant: bytes | None = None
    ) -> None:
        traffic, id = self._traffic, b"%s%012d" % (self._ids, next(self._count))
        key, value, headers = encode(number, step, id, (step + number) % traffic.kinds, sent)
        value += b" " * traffic.padding
        if tenant is not None:
            headers.append(("tenant", tenant))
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

    def flush(self) -> None:
        if self._producer.flush(300):
            raise RuntimeError("Kafka did not take the benchmark's events.")

    def _finish(self) -> None:
        self.flush()
        self._producer.close()
