"""Writes to an in-memory broker. A record is readable as soon as `send` returns."""

import contextlib
import queue
import random
import time
from collections.abc import Callable

from eventbus.brokers.base import BrokerError, BrokerUnavailable, OutgoingRecord, partition_for
from eventbus.brokers.memory.cluster import MemoryCluster
from eventbus.core.records import Partition, Record, packed

_LARGEST_RECORD = 1_000_000  # librdkafka's default, so that a test fails where production would.


class MemoryProducer:
    def __init__(self, cluster: MemoryCluster) -> None:
        self._cluster = cluster
        self._owed: queue.SimpleQueue[Callable[[BrokerError | None], None]] = queue.SimpleQueue()
        self._closed = False

    def send(self, record: OutgoingRecord, report: Callable[[BrokerError | None], None]) -> None:
        try:
            self._append(record)
        except BrokerError as error:
            report(error)
        else:
            self._owed.put(report)

    def poll(self, timeout: float) -> None:
        while True:
            report = None
            with contextlib.suppress(queue.Empty):
                report = self._owed.get(timeout=max(timeout, 0))
            if report is None:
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
            raise BrokerError(
                f'The record for "{topic}" is too large: over {_LARGEST_RECORD} bytes.'
            )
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
