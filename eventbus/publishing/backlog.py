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

from eventbus.models import OutboxRow
from eventbus.ports.broker import BrokerError, BrokerUnavailable
from eventbus.publishing import clock
from eventbus.publishing.lease import Lease

State = OutboxRow.State

WINDOW = 5000
"""The most rows in one read."""
_WINDOW_BYTES = 32 * 2**20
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
    value: bytes | None
    headers: bytes
    schedule_id: bytes | None
    event_id: str
    attempts: int
    refused: bool
    stuck: bool
    """Its lane has a failed row: this one, or one that it must wait for."""


_COLUMNS = Row.__struct_fields__[:-1]


class Backlog:
    """Only the lease's holder changes a row's state, so held rows always have a row to wait for."""

    def __init__(self, channel: str, database: str, lease: Lease) -> None:
        self._channel = channel
        self._database = database
        self._lease = lease
        self._rows = OutboxRow.objects.using(database).filter(channel=channel)
        self._window = _CROWDED

    def is_empty(self) -> bool:
        return not self._rows.exists()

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
        rows = self._rows.filter(state=State.FAILED, retry_at__lte=clock.for_database(clock.now()))
        if skip_refused_of:
            rows = rows.exclude(refused=True, topic__in=skip_refused_of)
        limit = min(self._window, _RETRIES_AT_ONCE)
        found = rows.order_by("retry_at").values_list(*_COLUMNS)[:limit]
        return self._build([(*columns, True) for columns in found])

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
            text = str(error)[:2000].encode(errors="replace").decode().replace("\0", "")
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
            Q(state=State.FAILED) | Q(state=State.DISCARDED),
            lane=OuterRef("lane"),
            channel=self._channel,
        )
        orphans = self._rows.filter(~Exists(heads), state=State.HELD)
        for lanes in _slices(list(orphans.values_list("lane", flat=True).distinct())):
            with self._lease.fenced():
                self._rows.filter(lane__in=lanes, state=State.HELD).update(state=State.READY)

    def _read_unheld(
        self, topics: Collection[str], lanes: Collection[int]
    ) -> tuple[list[Row], bool]:
        """Also says whether the window was full."""
        while True:
            limit = self._window
            rows = self._read(topics, lanes, limit)
            if not (blocked := {row.lane for row in rows if row.stuck}):
                return rows, len(rows) == limit
            for some in _slices(list(blocked)):
                with self._lease.fenced():
                    self._rows.filter(lane__in=some, state=State.READY).update(state=State.HELD)
            if free := [row for row in rows if not row.stuck]:
                return free, len(rows) == limit

    def _read(self, topics: Collection[str], lanes: Collection[int], limit: int) -> list[Row]:
        # Written out, because an idle relay runs it many times a second.
        connection, table = connections[self._database], OutboxRow._meta.db_table
        columns = ", ".join(f"o.{connection.ops.quote_name(name)}" for name in _COLUMNS)
        stuck = (
            f"SELECT 1 FROM {table} s WHERE s.lane = o.lane AND s.state > {State.READY:d} "
            "AND s.channel = o.channel"
        )
        conditions = [f"o.channel = %s AND o.state = {State.READY:d}"]
        conditions += ["o.topic <> %s"] * len(topics)
        if lanes:
            conditions.append(f"o.lane NOT IN ({','.join(map(str, lanes))})")
        with connection.cursor() as cursor:
            cursor.execute(
                f"SELECT {columns}, EXISTS({stuck}) FROM {table} o "
                f"WHERE {' AND '.join(conditions)} ORDER BY o.id LIMIT {limit}",
                [self._channel, *topics],
            )
            return self._build(cursor.fetchall())

    def _build(self, found: Sequence[Sequence[Any]]) -> list[Row]:
        rows = [Row(*columns) for columns in found]
        if not rows:
            return rows
        if isinstance(rows[0].headers, memoryview):  # psycopg2
            rows = [Row(*(bytes(c) if isinstance(c, memoryview) else c for c in r)) for r in found]
        # The next read is sized by this one, to bound its memory where events are large.
        average = 1 + sum([len(row.value or b"") for row in rows]) // len(rows)
        self._window = max(10, min(WINDOW, _WINDOW_BYTES // average, max(_CROWDED, len(rows) * 8)))
        return rows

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
