"""Where fetched records wait until there is room for them in lanes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from eventbus.core.records import Partition, Record


class BufferSlice(NamedTuple):
    partition: Partition
    records: list[Record]
    last_offset: int


class TakenRecords(NamedTuple):
    slices: list[BufferSlice]
    total: int


class RecordBuffer:
    """A ring of per-partition queues. No partition gets a second turn before the others' first."""

    def __init__(self) -> None:
        self._ring: dict[Partition, list[Record]] = {}
        self._blocked: dict[Partition, list[Record]] = {}

    def __bool__(self) -> bool:
        """Whether `take` has anything to give."""
        return bool(self._ring)

    def waiting(self, partition: Partition) -> Sequence[Record]:
        return self._ring.get(partition) or self._blocked.get(partition, ())

    def put(self, partition: Partition, records: Sequence[Record]) -> None:
        if records:
            self._queue(partition).extend(records)

    def put_back(self, partition: Partition, records: Sequence[Record]) -> None:
        if records:
            self._queue(partition)[:0] = records

    def take(self, limit: int, room: Callable[[Partition], int]) -> TakenRecords:
        """Up to `limit` records, and from each partition no more than its `room`."""
        slices, total = [], 0
        for partition in list(self._ring):
            if total == limit:
                break
            queue = self._ring.pop(partition)
            records = queue[: min(limit - total, room(partition))]
            del queue[: len(records)]
            if queue:
                self._ring[partition] = queue
            if records:
                slices.append(BufferSlice(partition, records, records[-1].offset))
                total += len(records)
        return TakenRecords(slices, total)

    def block(self, partition: Partition) -> None:
        """Takes the partition out of the ring, keeping its records."""
        self._blocked.setdefault(partition, self._ring.pop(partition, []))

    def unblock(self, partition: Partition) -> None:
        self.put(partition, self._blocked.pop(partition, ()))

    def drop(self, partition: Partition) -> None:
        self._ring.pop(partition, None)
        self._blocked.pop(partition, None)

    def _queue(self, partition: Partition) -> list[Record]:
        if partition in self._blocked:
            return self._blocked[partition]
        return self._ring.setdefault(partition, [])
