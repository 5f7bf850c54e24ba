"""The relay's view of one outbox table.

There is no cursor: every read starts at the lowest id, so a row that commits late is still found.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta
from typing import Any

import msgspec
from django.db import connections
from django.db.models import Exists, OuterRef, Q

from eventbus.formats.printable import printable
from eventbus.models import OutboxRow
from eventbus.ports.broker import BrokerError, BrokerUnavailable
from eventbus.publishing import clock
from eventbus.publishing.lease import Lease

State = OutboxRow.State

WINDOW = 5000
"""The most rows in one read."""
# Larger values are read in a second query, which stops at the budget.
_SMALL_VALUE = 4096
_LARGE_VALUES_BUDGET = 16 * 2**20
_CROWDED = 100
_READS_PAST_CROWDS = 4
_RETRIES_AT_ONCE = 1000
_LONGEST_WAIT = 30
# Below SQLite's limit on a statement's parameters.
_VALUES_A_STATEMENT = 900


class Row(msgspec.Struct, gc=False):
    id: int
    lane: int
    topic: str
    key: bytes | None
    headers: bytes
    schedule_id: bytes | None
    event_id: str
    attempts: int
    refused: bool
    version: int
    value: bytes | None
    size: int | None
    stuck: bool
    """Its lane has a failed row: this one, or one that it must wait for."""


_COLUMNS = Row.__struct_fields__[: Row.__struct_fields__.index("value")]


class Backlog:
    """Only the lease's holder changes a row's state, so held rows always have a row to wait for."""

    def __init__(self, channel: str, database: str, lease: Lease) -> None:
        self._channel = channel
        self._database = database
        self._lease = lease
        self._rows = OutboxRow.objects.using(database).filter(channel=channel)

    def is_empty(self) -> bool:
        return not self._rows.exists()

    def is_all_refused(self, attempts: int) -> bool:
        """Whether every row has been refused after so many attempts, or is held behind one."""
        refused = Q(state=State.FAILED, refused=True, attempts__gte=attempts)
        return not self._rows.exclude(refused | Q(state=State.HELD)).exists()

    def ready(self, skip_topics: Collection[str]) -> list[Row]:
        """The oldest rows that may be sent: for each lane, an unbroken run from its first."""
        rows: list[Row] = []
        crowds: set[int] = set()
        for _ in range(_READS_PAST_CROWDS):
            window, full = self._read_unheld(skip_topics, crowds)
            # A lane sends one row at a time, so a few long ones must not fill the window.
            sizes = Counter(row.lane for row in window) if full else Counter()
            crowded = {lane for lane, size in sizes.items() if size >= min(_CROWDED, len(window))}
            if sum(sizes[lane] for lane in crowded) * 2 <= len(window):
                return rows + window
            rows += [row for row in window if row.lane in crowded]
            crowds |= crowded
        return rows

    def due(self, skip_refused_of: Collection[str]) -> list[Row]:
        """Failed rows whose wait is over."""
        now = connections[self._database].ops.adapt_datetimefield_value(
            clock.for_database(clock.now())
        )
        condition = f"o.state = {State.FAILED:d} AND o.retry_at <= %s"
        condition += " AND NOT (o.refused AND o.topic = %s)" * len(skip_refused_of)
        return self._read(condition, [now, *skip_refused_of], "retry_at", _RETRIES_AT_ONCE)[0]

    def remove(self, delivered: Sequence[Row]) -> None:
        if ids := ",".join([str(row.id) for row in delivered if not row.stuck]):
            # Right even without the lease, unless its new holder has made rows wait for these.
            with connections[self._database].cursor() as cursor:
                cursor.execute(
                    f"DELETE FROM {OutboxRow._meta.db_table} "
                    f"WHERE id IN ({ids}) AND state + 0 = {State.READY:d}"
                )
        self._remove_heads([(row.id, row.lane) for row in delivered if row.stuck])

    def fail(self, failures: Sequence[tuple[Row, BrokerError]]) -> None:
        alike: defaultdict[tuple[str, bool, int], list[Row]] = defaultdict(list)
        for row, error in failures:
            text = printable(str(error), 2000)
            alike[text, not isinstance(error, BrokerUnavailable), row.attempts].append(row)
        for (text, refused, attempts), rows in alike.items():
            # At once the first time: a broker refuses a whole batch for one bad record.
            wait = min(2 ** min(attempts, 10) - 1, _LONGEST_WAIT)
            retry_at = clock.for_database(clock.now() + timedelta(seconds=wait))
            self._mark(rows, error=text, refused=refused, attempts=attempts + 1, retry_at=retry_at)

    def set_overdue(self, rows: Sequence[Row], error: str) -> None:
        """Shows rows as failed, and so frees the window, while their reports are still awaited."""
        self._mark(rows, error=error, refused=False, retry_at=None)

    def retry_all(self) -> None:
        if (failed := self._rows.filter(state=State.FAILED)).exists():
            with self._lease.fenced():
                failed.update(retry_at=clock.for_database(clock.now()))

    def drop_discarded(self, sending: Collection[int]) -> None:
        discarded = self._rows.filter(state=State.DISCARDED).values_list("id", "lane")
        self._remove_heads([(id, lane) for id, lane in discarded if lane not in sending])

    def release_orphans(self) -> None:
        """Frees the rows that wait for one that somebody has deleted by hand."""
        heads = OutboxRow.objects.filter(
            Q(state=State.FAILED) | Q(state=State.DISCARDED), lane=OuterRef("lane")
        )
        orphans = self._rows.filter(~Exists(heads), state=State.HELD)
        for lanes in _slices(list(orphans.values_list("lane", flat=True).distinct())):
            with self._lease.fenced():
                self._rows.filter(lane__in=lanes, state=State.HELD).update(state=State.READY)

    def _read_unheld(
        self, topics: Collection[str], lanes: Collection[int]
    ) -> tuple[list[Row], bool]:
        """Also says whether the window was full."""
        condition = f"o.state = {State.READY:d}" + " AND o.topic <> %s" * len(topics)
        if lanes:
            condition += f" AND o.lane NOT IN ({','.join(map(str, lanes))})"
        while True:
            rows, full = self._read(condition, list(topics), "id", WINDOW)
            if not (blocked := {row.lane for row in rows if row.stuck}):
                return rows, full
            for some in _slices(list(blocked)):
                with self._lease.fenced():
                    self._rows.filter(lane__in=some, state=State.READY).update(state=State.HELD)
            if free := [row for row in rows if not row.stuck]:
                return free, full

    def _read(
        self, condition: str, parameters: list[Any], order: str, limit: int
    ) -> tuple[list[Row], bool]:
        # Written out, because an idle relay runs it many times a second.
        connection, table = connections[self._database], OutboxRow._meta.db_table
        columns = ", ".join(f"o.{connection.ops.quote_name(name)}" for name in _COLUMNS)
        with connection.cursor() as cursor:
            cursor.execute(
                f"SELECT {columns}, CASE WHEN LENGTH(o.value) <= {_SMALL_VALUE} THEN o.value END, "
                f"LENGTH(o.value), EXISTS(SELECT 1 FROM {table} s WHERE s.lane = o.lane "
                f"AND s.state > {State.READY:d}) FROM {table} o "
                f"WHERE o.channel = %s AND {condition} ORDER BY o.{order} LIMIT {limit}",
                [self._channel, *parameters],
            )
            found = cursor.fetchall()
        if found and memoryview in map(type, found[0]):  # psycopg2
            found = [[bytes(c) if type(c) is memoryview else c for c in row] for row in found]
        rows = self._with_large_values([Row(*columns) for columns in found])
        return rows, len(rows) < len(found) or len(rows) == limit

    def _with_large_values(self, rows: list[Row]) -> list[Row]:
        """As many of the first rows as fit in memory."""
        large, budget = {}, _LARGE_VALUES_BUDGET
        for index, row in enumerate(rows):
            if row.size and row.value is None:
                large[row.id] = row
                if (budget := budget - row.size) < 0:
                    rows = rows[: index + 1]
                    break
        for ids in _slices(list(large)):
            for id, value in self._rows.filter(id__in=ids).values_list("id", "value"):
                large.pop(id).value = bytes(value or b"")
        return [row for row in rows if row.id not in large] if large else rows

    def _mark(self, rows: Sequence[Row], **fields: Any) -> None:
        for some in _slices(rows):
            with self._lease.fenced():
                chosen = self._rows.filter(id__in=[row.id for row in some])
                chosen.exclude(state=State.DISCARDED).update(state=State.FAILED, **fields)
            for row in some:
                row.stuck = True

    def _remove_heads(self, heads: Sequence[tuple[int, int]]) -> None:
        for some in _slices(heads):
            ids, lanes = zip(*some, strict=True)
            with self._lease.fenced():
                self._rows.filter(id__in=ids).delete()
                self._rows.filter(lane__in=lanes, state=State.HELD).update(state=State.READY)


def _slices(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    for first in range(0, len(values), _VALUES_A_STATEMENT):
        yield values[first : first + _VALUES_A_STATEMENT]
