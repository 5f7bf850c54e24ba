"""Retention and compaction. Neither touches a record that a group has yet to handle.

Any number of processes may clean at once, and each may stop anywhere: every step can be repeated.
"""

import threading
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.expressions import RawSQL

from eventbus.brokers.base import OffsetRange
from eventbus.brokers.database import catalog, records
from eventbus.brokers.database.log import LockedLog, change_log, refusal
from eventbus.brokers.database.pool import ConnectionPool, LogConnection, listed
from eventbus.brokers.offsets import resume_at
from eventbus.core.records import Partition
from eventbus.models import Log, LogCommit, LogPartition, LogRecord, LogTopic

Readers = Mapping[str, Collection[str]]
"""For each topic, the groups that will read it from its start, even if they have not begun."""

_ROWS_A_STATEMENT = 1000
_KEYS_A_COMPACTION = 200_000
_COMPACTION_SHARE = 0.02
"""Compaction reads every key of a partition, so it gets at most this share of the time."""


@dataclass(frozen=True, kw_only=True)
class Hold:
    """A group has yet to handle records that retention would otherwise have deleted."""

    group: str
    topic: str
    lag: int
    age: float
    """Of the oldest of them, in seconds."""


@dataclass(frozen=True, kw_only=True)
class _Surveyed:
    """A partition, and all that decides what may be deleted from it."""

    partition: Partition
    row: LogPartition
    config: Mapping[str, str]
    positions: Mapping[str, int]
    """Where each group would resume."""
    first_offset: int | None
    first_written_at: int | None
    """These two are of the first stored record, which may be below the partition's start."""
    now: int

    @property
    def span(self) -> OffsetRange:
        return OffsetRange(self.row.start_offset, self.row.end_offset)

    @property
    def handled_below(self) -> int:
        return min(self.positions.values(), default=self.row.end_offset)

    @property
    def expired_before(self) -> int:
        return self.now - int(self.config["retention.ms"])

    @property
    def has_expired_records(self) -> bool:
        if "delete" not in self.config["cleanup.policy"] or self.config["retention.ms"] == "-1":
            return False
        return self.first_written_at is not None and self.first_written_at < self.expired_before


def _survey(db: LogConnection, readers: Readers, only: int | None = None) -> list[_Surveyed]:
    partitions = LogPartition.objects.using(db.alias)
    commits = LogCommit.objects.using(db.alias)
    if only is not None:
        partitions, commits = partitions.filter(id=only), commits.filter(partition_id=only)
    # The commits first, so that none is past the end that is read after it.
    offsets: dict[int, dict[str, int]] = {}
    for id, group, offset in commits.values_list("partition_id", "group_name", "log_offset"):
        offsets.setdefault(id, {})[group] = offset
    # In the order of the whole key, or MySQL would sort the partition.
    first = LogRecord.objects.filter(partition_id=OuterRef("id")).order_by("pk")
    topic = LogTopic.objects.filter(id=OuterRef("topic_id"))
    rows = partitions.annotate(
        topic=Subquery(topic.values("name")),
        config=Subquery(topic.values("config")),
        first_offset=Subquery(first.values("log_offset")[:1]),
        first_written_at=Subquery(first.values("written_at")[:1]),
        now=RawSQL(db.now, []),
    )
    found = []
    for row in rows:
        span = OffsetRange(row.start_offset, row.end_offset)
        positions = dict.fromkeys(readers.get(row.topic, ()), span.start)
        positions |= {group: resume_at(at, span) for group, at in offsets.get(row.id, {}).items()}
        surveyed = _Surveyed(
            partition=Partition(row.topic, row.number),
            row=row,
            config=catalog.DEFAULTS | row.config,
            positions=positions,
            first_offset=row.first_offset,
            first_written_at=row.first_written_at,
            now=row.now,
        )
        found.append(surveyed)
    return found


def holds(db: LogConnection, readers: Readers) -> list[Hold]:
    """The groups that hold the log back, the furthest behind first."""
    lags: dict[tuple[str, str], int] = {}
    ages: dict[tuple[str, str], float] = {}
    for each in _survey(db, readers):
        for group, offset in each.positions.items():
            key = (group, each.partition.topic)
            lags[key] = lags.get(key, 0) + each.span.end - offset
            if each.has_expired_records and offset < each.span.end:
                written_at = records.time_at(db, each.partition, offset)
                if written_at is not None and written_at < each.expired_before:
                    ages[key] = max(ages.get(key, 0), (each.now - written_at) / 1000)
    found = [Hold(group=g, topic=t, lag=lags[g, t], age=age) for (g, t), age in ages.items()]
    return sorted(found, key=lambda hold: -hold.age)


class Cleaner:
    """One thread calls `clean` now and then. It returns early once `stopping` is set."""

    def __init__(self, pool: ConnectionPool, readers: Readers, stopping: threading.Event) -> None:
        self._pool = pool
        self._readers = readers
        self._stopping = stopping
        self._compact_from: dict[Partition, float] = {}

    def clean(self) -> None:
        """Raises `BrokerError`."""
        with self._pool.kept_open():
            for each in self._pool.read(self._survey_if_usable):
                self._expire(each)
                if "compact" in each.config["cleanup.policy"]:
                    self._compact_if_due(each)

    def _survey_if_usable(self, db: LogConnection) -> list[_Surveyed]:
        log = Log.objects.using(db.alias).first()
        if log is None or refusal(db.alias, log.version, log.moved_to):
            return []
        return _survey(db, self._readers)

    def _expire(self, each: _Surveyed) -> None:
        """Moves the start under the lock, and deletes what is below it without."""
        start = each.span.start
        if each.has_expired_records and each.handled_below > start:
            start = change_log(self._pool, partial(self._move_start, each.row.id))
        if each.first_offset is None:
            return
        offset = each.first_offset
        while offset < start and not self._stopping.is_set():
            below = min(offset + _ROWS_A_STATEMENT, start)
            self._delete(each, f"log_offset >= {offset:d} AND log_offset < {below:d}")
            _, offset = self._pool.read(
                partial(records.locate, partition=each.partition, offset=below)
            )

    def _move_start(self, partition_id: int, log: LockedLog) -> int:
        # Again, since a group may have begun the topic meanwhile.
        (each,) = _survey(log.db, self._readers, partition_id)
        if not each.has_expired_records:
            return each.span.start
        handled = OffsetRange(each.span.start, each.handled_below)
        start = records.offset_at(log.db, each.partition, handled, each.expired_before)
        _row_of(log.db, each).update(start_offset=start)
        return start

    def _compact_if_due(self, each: _Surveyed) -> None:
        began = time.monotonic()
        if began >= self._compact_from.get(each.partition, 0):
            self._drop_superseded(each)
            self._drop_tombstones(each)
            took = time.monotonic() - began
            self._compact_from[each.partition] = began + took / _COMPACTION_SHARE

    def _drop_superseded(self, each: _Surveyed) -> None:
        """Reads the keys of the new records, and deletes all but the last record of each."""
        latest: dict[bytes | None, int] = {}
        below = each.row.compacted_below
        for chunk in self._scan(each, OffsetRange(below, each.handled_below)):
            latest.update((key, offset) for offset, key, _ in chunk)
            below = chunk[-1][0] + 1
            if len(latest) >= _KEYS_A_COMPACTION:
                break
        if not latest:
            return
        latest.pop(None, None)
        for chunk in self._scan(each, OffsetRange(each.span.start, below)):
            if old := [offset for offset, key, _ in chunk if offset < latest.get(key, -1)]:
                self._delete(each, f"log_offset IN {listed(old)}")
        self._note(each, compacted_below=below)

    def _drop_tombstones(self, each: _Surveyed) -> None:
        """A tombstone outlives its key's other records by `delete.retention.ms`.

        A reader that has seen one of those has that long to reach it.
        """
        row = each.row
        if each.now < row.tombstones_since + int(each.config["delete.retention.ms"]):
            return
        below = min(row.tombstones_below, each.handled_below)
        for chunk in self._scan(each, OffsetRange(each.span.start, below)):
            if old := [offset for offset, key, is_null in chunk if is_null and key is not None]:
                self._delete(each, f"log_offset IN {listed(old)}")
        if row.tombstones_below or row.compacted_below:
            # Both as of the survey, by when those records were gone.
            self._note(each, tombstones_below=row.compacted_below, tombstones_since=each.now)

    def _scan(
        self, each: _Surveyed, span: OffsetRange
    ) -> Iterator[list[tuple[int, bytes | None, bool]]]:
        """Yields lists of (offset, key, whether the value is null), in order."""
        offset = span.start
        while offset < span.end and not self._stopping.is_set():
            query = (
                "SELECT log_offset, record_key, value IS NULL FROM eventbus_logrecord "
                f"WHERE partition_id = {each.row.id:d} AND log_offset >= {offset:d} "
                f"AND log_offset < {span.end:d} ORDER BY log_offset LIMIT {_ROWS_A_STATEMENT}"
            )
            chunk = list(self._pool.read(partial(LogConnection.rows, sql=query)))
            if not chunk:
                return
            yield chunk
            offset = chunk[-1][0] + 1

    def _delete(self, each: _Surveyed, condition: str) -> None:
        rows = f"eventbus_logrecord WHERE partition_id = {each.row.id:d} AND {condition}"
        self._pool.write(lambda db: db.change(f"DELETE FROM {rows}"))

    def _note(self, each: _Surveyed, **fields: int) -> None:
        """Stores how far the work has come, unless it was cut short."""
        if not self._stopping.is_set():
            self._pool.write(lambda db: _row_of(db, each).update(**fields))


def _row_of(db: LogConnection, each: _Surveyed) -> QuerySet[LogPartition]:
    return LogPartition.objects.using(db.alias).filter(id=each.row.id)
