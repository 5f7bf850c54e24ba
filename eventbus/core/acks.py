"""Turns acks, which come in any order, into an offset that is safe to commit."""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from eventbus.core import metadata
from eventbus.core.records import Checkpoint, Record, fingerprint


class LogRewound(Exception):
    """The log went backwards: the topic was recreated or truncated."""


@dataclass
class AckCounters:
    """For metrics."""

    duplicates: int = 0
    """Records fetched again that an earlier owner had finished."""
    skipped: int = 0
    """Offsets that hold no record: compacted, or transaction markers."""
    nacks: int = 0
    """Deliveries that were stored in the database, and not handled."""
    bad_acks: int = 0
    resets: int = 0


class AckManager:
    """Which offsets of one partition are unfinished. Everything below `level` is done.

    Finished offsets above the level go into the commit's metadata, so that the next owner, who is
    given that as `inherited`, can skip them.
    """

    def __init__(
        self,
        start: int,
        inherited: str = "",
        *,
        max_records: int = 10_000,
        max_bytes: int = 1 << 62,
        lists_finished: bool = False,
        counters: AckCounters | None = None,
    ) -> None:
        self.next = start
        """The first offset that has not been seen."""
        self.bytes = 0
        self.left_out = 0
        """So many of the offsets that will be missing do hold records, which nobody wants."""
        self.counters = counters or AckCounters()
        self._max_records = max_records
        self._max_bytes = max_bytes
        self._open: dict[int, Record] = {}
        self._extra_acks: dict[int, int] = {}
        """For a record with several deliveries: how many acks it needs before its last."""
        self._spanning: set[int] = set()
        """Open records that hold several events."""
        ranges, self._anchor = metadata.decode(start, inherited)
        self._inherited = deque(ranges)
        """Trusted only if the record at `start` has the fingerprint `_anchor`."""
        self._newly_finished: list[int] | None = [] if lists_finished else None
        self._cached: tuple[tuple[int, ...], Checkpoint] | None = None

    def __len__(self) -> int:
        return len(self._open)

    @property
    def has_unfinished(self) -> bool:
        return bool(self._open)

    @property
    def has_inherited(self) -> bool:
        """Whether an earlier owner may have finished records that are still to come."""
        return bool(self._inherited) or self._anchor is not None

    @property
    def level(self) -> int:
        return next(iter(self._open), self.next)

    @property
    def oldest(self) -> Record | None:
        """The record that holds the level back."""
        return next(iter(self._open.values()), None)

    @property
    def room(self) -> int:
        """How many more records may be tracked."""
        return 0 if self.bytes >= self._max_bytes else self._max_records - len(self._open)

    @property
    def load(self) -> float:
        """The share of the tighter bound that is in use."""
        return max(len(self._open) / self._max_records, self.bytes / self._max_bytes)

    def is_open(self, offset: int) -> bool:
        return offset in self._open

    def newest_offsets(self, count: int) -> list[int]:
        """Of the unfinished records, in the log's order."""
        return list(islice(reversed(self._open), count))[::-1]

    def track(self, record: Record, acks: int = 1, spans_lanes: bool = False) -> bool:
        """Opens a record that needs `acks` acks. False if there is nothing to do for it."""
        offset = record.offset
        if (offset != self.next or self._inherited) and self._was_finished(record):
            acks = 0
        self.next = offset + 1
        if acks != 1:
            if not acks:
                if self._newly_finished is not None:
                    self._newly_finished.append(offset)
                return False
            self._extra_acks[offset] = acks - 1
            if spans_lanes:
                self._spanning.add(offset)
        self._open[offset] = record
        self.bytes += record.size
        return True

    def reach(self, end: int) -> None:
        """Notes that there are no more records below `end`."""
        if end < self.next:
            raise LogRewound
        if end > self.next and self._anchor is not None:
            self._drop_inherited()
        self.left_out -= end - self.next
        if self.left_out < 0:
            self.counters.skipped -= self.left_out
            self.left_out = 0
        self.next = end

    def finish_untracked(self, count: int, end: int) -> None:
        """The `count` records between `next` and `end` are done, without ever having been open."""
        self.next += count
        self.reach(end)

    def ack(self, offset: int) -> None:
        if offset in self._extra_acks:
            if self._extra_acks[offset]:
                self._extra_acks[offset] -= 1
                return
            del self._extra_acks[offset]
            self._spanning.discard(offset)
        try:
            self.bytes -= self._open.pop(offset).size
        except KeyError:
            self.counters.bad_acks += 1
            return
        if self._newly_finished is not None:
            self._newly_finished.append(offset)

    def ack_stored(self, offset: int) -> None:
        """Acks a delivery that was not handled. Call it only once its row is durable."""
        self.counters.nacks += 1
        self.ack(offset)

    def reset(self, start: int) -> bool:
        """Starts again from `start`, unless something is still unfinished."""
        if self._open:
            return False
        self.counters.resets += 1
        self.next = start
        self._drop_inherited()
        return True

    def checkpoint(self, limit: int) -> Checkpoint:
        """With up to `limit` characters of metadata. A finished offset is listed only once."""
        if self._newly_finished is not None:
            finished, self._newly_finished = self._newly_finished, []
            return Checkpoint(self.level, finished=finished or ())
        state = (self.next, len(self._open), self.counters.resets, limit)
        if self._cached is None or self._cached[0] != state:
            anchor = self._anchor if (oldest := self.oldest) is None else fingerprint(oldest)
            text = metadata.encode(
                self.level, metadata.FinishedOffsets(self._finished(), anchor), limit
            )
            self._cached = state, Checkpoint(self.level, text)
        return self._cached[1]

    def _was_finished(self, record: Record) -> bool:
        offset = record.offset
        self.reach(offset)
        if self._anchor is not None and self._anchor != fingerprint(record):
            self._drop_inherited()
        self._anchor = None
        while self._inherited and self._inherited[0].stop <= offset:
            self._inherited.popleft()
        finished = bool(self._inherited) and offset in self._inherited[0]
        self.counters.duplicates += finished
        return finished

    def _drop_inherited(self) -> None:
        self._inherited.clear()
        self._anchor = None

    def _finished(self) -> list[range]:
        ranges = []
        start = self.level
        for offset in self._open:
            if offset > start:
                ranges.append(range(start, offset))
            if offset in self._spanning:
                # Redoing it repeats its finished events, so what followed them must follow again.
                return ranges
            start = offset + 1
        ranges.append(range(start, self.next))
        ranges += [range(max(run.start, self.next), run.stop) for run in self._inherited]
        return [run for run in ranges if run]
