"""Which of a topic's records each Kafka partition gets, and where each group then stands.

A log that no longer changes always gives the same records in the same order, and they go to an
empty topic. So a record's new offset is known beforehand, and the end of a Kafka partition says
how far an earlier run came.
"""

import contextlib
import heapq
import itertools
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from eventbus.brokers.base import Admin, OffsetRange, TopicSpec, partition_for
from eventbus.brokers.offsets import resume_at
from eventbus.core import metadata
from eventbus.core.records import Checkpoint, Partition, Record, fingerprint
from eventbus.scheduler.index import ScheduleIndex
from eventbus.scheduler.records import read_key

TIMEOUT = 30.0
LOG_PAGE = 500
KAFKA_PAGE = 10_000
"""Larger, since each read of Kafka makes a client."""
_NO_LIMIT = 1 << 30
_LONGEST_ANCHOR = 0xFFFFFFFF


@dataclass(frozen=True)
class Reader:
    """Reads a broker a page at a time."""

    admin: Admin
    page: int
    on_page: Callable[[], None]

    def pages(self, partition: Partition, span: OffsetRange) -> Iterator[list[Record]]:
        for start in range(span.start, span.end, self.page):
            self.on_page()
            part = OffsetRange(start, min(start + self.page, span.end))
            yield self.admin.read({partition: part}, TIMEOUT)

    def records(self, partition: Partition, span: OffsetRange) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.pages(partition, span))

    def fingerprint_at(self, partition: Partition, offset: int) -> int | None:
        found = self.records(partition, OffsetRange(offset, offset + 1))
        return next(map(fingerprint, found), None)


@dataclass
class HandledOffsets:
    """What one group has handled of one partition."""

    level: int = 0
    above: list[range] = field(default_factory=list)

    def __contains__(self, offset: int) -> bool:
        if offset < self.level:
            return True
        place = bisect_right(self.above, offset, key=lambda run: run.start)
        return place > 0 and offset in self.above[place - 1]

    def add(self, offset: int) -> None:
        """Offsets must be added in rising order."""
        if offset == self.level:
            self.level += 1
        elif self.above and self.above[-1].stop == offset:
            self.above[-1] = range(self.above[-1].start, offset + 1)
        else:
            self.above.append(range(offset, offset + 1))

    def checkpoint(self, anchor: int | None) -> Checkpoint:
        finished = metadata.FinishedOffsets(self.above, anchor)
        return Checkpoint(self.level, metadata.encode(self.level, finished, _NO_LIMIT))

    def fits(self, metadata_limit: int) -> bool:
        return len(self.checkpoint(_LONGEST_ANCHOR).metadata) <= metadata_limit


def handled_by(
    commit: Checkpoint, partition: Partition, span: OffsetRange, log: Reader
) -> HandledOffsets:
    """It trusts the commit's metadata exactly when the partition's next owner would."""
    level = resume_at(commit.level, span)
    ranges, anchor = metadata.decode(level, commit.metadata)
    if anchor is not None and anchor != log.fingerprint_at(partition, level):
        return HandledOffsets(level)
    return HandledOffsets(level, list(ranges))


class TopicCopy:
    """Making one reads all that it would copy. `spec` is the topic as Kafka has or will have it."""

    def __init__(
        self,
        spec: TopicSpec,
        log: Reader,
        spans: Mapping[Partition, OffsetRange],
        handled: Mapping[str, Mapping[Partition, HandledOffsets]],
        *,
        holds_schedules: bool = False,
        holds_states: bool = False,
    ) -> None:
        self.spec = spec
        self.holds_schedules = holds_schedules
        self.holds_states = holds_states
        self._log = log
        self._spans = spans
        self._handled = handled
        # A compacted topic is a table of state, which later subscribers will need whole.
        self._keeps_handled = not handled or "compact" in spec.config.get("cleanup.policy", "")
        self._merges_by_time = holds_schedules
        if not self._survey():
            self._merges_by_time = True
            self._survey()

    @property
    def size(self) -> int:
        return sum(map(len, self._hashes.values()))

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each record to copy, in order, with its partition on Kafka."""
        sources = [self._wanted(partition) for partition in self._spans]
        # One partition after another keeps a group's handled records in few runs, which must fit
        # in a commit's metadata. But if keys have moved, only their times tell their order.
        ordered: Iterator[Record] = itertools.chain(*sources)
        if self._merges_by_time:
            ordered = heapq.merge(*sources, key=lambda r: (r.timestamp, not self._has_moved(r)))
        for record in ordered:
            yield self._partition_of(record), record

    def differs_from(self, kafka: Reader, ranges: Mapping[Partition, OffsetRange]) -> bool:
        """Whether Kafka holds anything but the first records of this copy, at their offsets."""
        for partition, span in ranges.items():
            hashes = self._hashes[partition.number]
            if span.start or span.end > len(hashes):
                return True
            if any(_hash(each) != hashes[each.offset] for each in kafka.records(partition, span)):
                return True
        return False

    def _survey(self) -> bool:
        """Works out the new offsets. False if the records have to be merged by time."""
        self._hashes: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self.unhandled = dict.fromkeys(self._handled, 0)
        """How many of the records each group has yet to handle."""
        self.positions = {
            group: [HandledOffsets() for _ in range(self.spec.partitions)]
            for group in self._handled
        }
        """What each group has handled of each Kafka partition."""
        for number, record in self.records():
            if not self._merges_by_time and self._has_moved(record):
                return False
            source, hashes = Partition(record.topic, record.partition), self._hashes[number]
            for group, handled in self._handled.items():
                if record.offset in handled[source]:
                    self.positions[group][number].add(len(hashes))
                else:
                    self.unhandled[group] += 1
            hashes.append(_hash(record))
        return True

    def _wanted(self, partition: Partition) -> Iterator[Record]:
        span = self._spans[partition]
        if self.holds_schedules:
            pending = self._pending_schedules(partition)
            return (each for each in self._log.records(partition, span) if each.offset in pending)
        if self._keeps_handled:
            return self._log.records(partition, span)
        groups = [handled[partition] for handled in self._handled.values()]
        rest = self._log.records(partition, OffsetRange(min(g.level for g in groups), span.end))
        return (each for each in rest if not all(each.offset in group for group in groups))

    def _pending_schedules(self, partition: Partition) -> set[int]:
        span = self._spans[partition]
        with contextlib.closing(ScheduleIndex(span.start, span.end)) as index:
            for page in self._log.pages(partition, span):
                index.read(page)
            return index.pending_offsets()

    def _partition_of(self, record: Record) -> int:
        """Where the relay will put later records of the same aggregate or schedule."""
        if record.key is None:
            return record.partition % self.spec.partitions
        return partition_for(self._routing_key(record.key), self.spec.partitions)

    def _has_moved(self, record: Record) -> bool:
        """Whether its key has another partition now, because the log's topic has gained some."""
        if record.key is None:
            return False
        return partition_for(self._routing_key(record.key), len(self._spans)) != record.partition

    def _routing_key(self, key: bytes) -> bytes:
        return read_key(key)[0] if self.holds_schedules else key


def _hash(record: Record) -> int:
    """Only for comparing within this process."""
    headers: Sequence[object] = tuple((name, value or b"") for name, value in record.headers)
    return hash((record.key or b"", record.value or b"", headers))
