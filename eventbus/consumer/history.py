"""Reads a subscriber's past events from the broker, without moving its consumer group."""

import time
from collections.abc import Iterator, Mapping, Sequence

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, BrokerUnavailable, OffsetRange
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.router import Router
from eventbus.core.records import Partition, Record
from eventbus.core.work import Delivery, RoutingDeferred

TIMEOUT = 30.0
_FEWEST_A_READ, _MOST_A_READ = 100, 20_000
_BYTES_A_READ = 16 << 20


class HistoryReader:
    """Every method blocks, and raises `BrokerError` rather than leave a record out."""

    def __init__(self, config: SubscriberConfig) -> None:
        self._admin = broker_for(config.connection).admin()
        self._router = Router(config, warns=False)
        self.offsets_a_read = _FEWEST_A_READ
        """As many as should fit in memory, judging by the last read."""

    def offset_ranges(self, topics: Sequence[str]) -> dict[Partition, OffsetRange]:
        return self._admin.offset_ranges(topics, TIMEOUT)

    def offset_range(self, partition: Partition) -> OffsetRange:
        found = self.offset_ranges([partition.topic])
        if partition not in found:
            raise BrokerError(f"{partition} does not exist.")
        return found[partition]

    def read(self, ranges: Mapping[Partition, OffsetRange]) -> list[Record]:
        records = self._admin.read(ranges, TIMEOUT)
        mean_size = sum(record.size for record in records) // max(1, len(records))
        fitting = max(_FEWEST_A_READ, _BYTES_A_READ // max(1, mean_size))
        self.offsets_a_read = min(fitting, 10 * self.offsets_a_read, _MOST_A_READ)
        return records

    def forwards(
        self, partition: Partition, start: int, end: int
    ) -> Iterator[tuple[int, list[Delivery]]]:
        """Yields the offset reached and the deliveries before it, a read at a time."""
        while start < end:
            reached = min(end, start + self.offsets_a_read)
            records = self.read({partition: OffsetRange(start, reached)})
            yield reached, [each for record in records for each in self.deliveries(record)]
            start = reached

    def deliveries(self, record: Record) -> Sequence[Delivery]:
        deadline = None
        while True:
            try:
                return self._router.route(record)
            except RoutingDeferred as deferred:
                deadline = deadline or time.monotonic() + TIMEOUT
                if time.monotonic() >= deadline:
                    cause = deferred.__cause__
                    raise BrokerUnavailable(f"An event cannot be decoded yet. {cause}") from None
                time.sleep(0.05)
