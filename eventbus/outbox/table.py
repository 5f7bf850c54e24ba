"""The relay's view of one outbox table.

There is no cursor: every read starts at the lowest id, so a row that commits late is still found.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import msgspec
from django.db import DatabaseError, OperationalError, connections
from django.db.models import Exists, OuterRef, Q, QuerySet

from eventbus import clock
from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.core.retry import backoff
from eventbus.database.waits import is_lock_timeout, short_read
from eventbus.models import OutboxRow
from eventbus.outbox.channels import case_sensitive, rows_of
from eventbus.outbox.lease import RelayLeaseHolder
from eventbus.text import printable
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.relay")

State = OutboxRow.State

WINDOW = 5000
"""The most rows in one read."""
# Larger values are read in a second query, which stops at the budget.
_SMALL_VALUE = 4096
_LARGE_VALUES_BUDGET = 16 * 2**20
_LONG_LANE = 100
_MAX_READS_PAST_LONG_LANES = 4
_RETRIES_AT_ONCE = 1000
_LONGEST_WAIT = 30
_NOT_DISCARDED = [State.READY, State.FAILED, State.HELD]


class UnsentRow(msgspec.Struct, gc=False):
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


_COLUMNS = UnsentRow.__struct_fields__[: UnsentRow.__struct_fields__.index("value")]


class OutboxTable:
    """Only the lease's holder changes a row's state, so held rows always have a row to wait for.

    A lane in which another transaction has locked a row is neither read nor changed meanwhile.
    """

    def __init__(self, channel: str, database: str, lease: RelayLeaseHolder) -> None:
        self._channel = channel
        self._database = database
        self._lease = lease
        self._rows = rows_of(channel, database)
        self._locked: set[int] = set()
        self._troubles = Troubles(logger, repeat_after=REMINDER)

    def check_readable(self) -> None:
        """Raises within a second if the table is locked, which a plain read would wait out."""
        with short_read(self._database):
            self._rows.exists()

    def is_empty(self) -> bool:
        return not self._rows.exists()

    def is_all_refused(self, attempts: int) -> bool:
        """Whether every row has been refused after so many attempts, or is held behind one."""
        refused = Q(state=State.FAILED, refused=True, attempts__gte=attempts)
        return not self._rows.exclude(refused | Q(state=State.HELD)).exists()

    def ready(self, skip_topics: Collection[str]) -> list[UnsentRow]:
        """The oldest rows that may be sent: for each lane, an unbroken run from its first."""
        rows: list[UnsentRow] = []
        skip_lanes: set[int] = set()
        for _ in range(_MAX_READS_PAST_LONG_LANES):
            window, full = self._read_unheld(skip_topics, skip_lanes)
            # A lane sends one row at a time, so a few long ones must not fill the window.
            sizes = Counter(row.lane for row in window) if full else Counter()
            long_lanes = {
                lane for lane, size in sizes.items() if size >= min(_LONG_LANE, len(window))
            }
            if sum(sizes[lane] for lane in long_lanes) * 2 <= len(window):
                return rows + window
            rows += [row for row in window if row.lane in long_lanes]
            skip_lanes |= long_lanes
        return rows

    def due(self, skip_refused_of: Collection[str]) -> list[UnsentRow]:
        """Failed rows whose wait is over."""
        now = connections[self._database].ops.adapt_datetimefield_value(
            clock.for_database(clock.now())
        )
        condition = f"o.state = {State.FAILED:d} AND o.retry_at <= %s"
        topic = case_sensitive("o.topic", self._database)
        condition += f" AND NOT (o.refused AND {topic} = %s)" * len(skip_refused_of)
        return self._read(condition, [now, *skip_refused_of], "retry_at", _RETRIES_AT_ONCE)[0]

    def remove(self, delivered: Sequence[UnsentRow]) -> list[UnsentRow]:
        """Returns those of locked lanes, which must be removed before anything more is read."""
        self._change(_lanes(delivered), partial(self._delete_delivered, delivered))
        return [row for row in delivered if row.lane in self._locked]

    def still_stored(self, rows: Sequence[UnsentRow]) -> list[UnsentRow]:
        """After a failover or a restore, an id that the relay remembers may be another event's."""
        stored: set[tuple[int, str]] = set()
        for ids in _chunks([row.id for row in rows]):
            with short_read(self._database):
                stored.update(self._rows.filter(id__in=ids).values_list("id", "event_id"))
        return [row for row in rows if (row.id, row.event_id) in stored]

    def fail(self, failures: Sequence[tuple[UnsentRow, BrokerError]]) -> None:
        alike: defaultdict[tuple[str, bool, int], list[UnsentRow]] = defaultdict(list)
        for row, error in failures:
            text = printable(str(error), 2000)
            alike[text, not isinstance(error, BrokerUnavailable), row.attempts].append(row)
        for (text, refused, attempts), rows in alike.items():
            # At once the first time: a broker refuses a whole batch for one bad record.
            wait = backoff(attempts + 1, 1, _LONGEST_WAIT + 1) - 1
            retry_at = clock.for_database(clock.now() + timedelta(seconds=wait))
            self._mark_failed(
                rows, error=text, refused=refused, attempts=attempts + 1, retry_at=retry_at
            )

    def set_overdue(self, rows: Sequence[UnsentRow], error: str) -> None:
        """Shows rows as failed, and so frees the window, while their reports are still awaited."""
        self._mark_failed(rows, error=error, refused=False, retry_at=None)

    def retry_all(self) -> None:
        self._retry_now(self._rows.filter(state=State.FAILED), in_flight=())

    def retry_stranded(self, in_flight: Collection[int]) -> None:
        """Failed rows whose report is no longer awaited, or whose clock has been set back."""
        latest = clock.for_database(clock.now()) + timedelta(seconds=_LONGEST_WAIT + 1)
        is_stranded = Q(retry_at=None) | Q(retry_at__gt=latest)
        self._retry_now(self._rows.filter(is_stranded, state=State.FAILED), in_flight)

    def drop_discarded(self, in_flight: Collection[int]) -> None:
        discarded = self._rows.filter(state=State.DISCARDED)

        def drop(lanes: list[int]) -> None:
            with self._lease.fenced():
                self._delete_and_release(_ids(discarded, "lane", lanes), lanes)

        self._change(set(discarded.values_list("lane", flat=True)).difference(in_flight), drop)

    def release_orphans(self) -> None:
        """Frees the rows that wait for one that somebody has deleted by hand."""
        heads = OutboxRow.objects.filter(
            Q(state=State.FAILED) | Q(state=State.DISCARDED), lane=OuterRef("lane")
        )
        orphans = self._rows.filter(~Exists(heads), state=State.HELD)
        self._move(set(orphans.values_list("lane", flat=True).distinct()), State.HELD, State.READY)

    def recheck_locks(self) -> bool:
        """Lets the lanes go on whose rows are not locked any more. Returns whether any does."""
        before, self._locked = self._locked, self._find_locked(self._locked)
        return before != self._locked

    def _change(self, lanes: set[int], change: Callable[[list[int]], None]) -> None:
        """Calls `change`, which is one transaction, for those of the lanes that are not locked."""
        while free := lanes - self._locked:
            try:
                change(list(free))
                return
            except OperationalError as error:
                if not (is_lock_timeout(error) and (locked := self._find_locked(free))):
                    raise
                self._locked |= locked

    def _find_locked(self, lanes: set[int]) -> set[int]:
        locked: dict[int, int] = {}
        if lanes and connections[self._database].features.has_select_for_update_skip_locked:
            for chunk in _chunks(list(lanes)):
                rows = self._rows.filter(lane__in=chunk).values_list("id", "lane")
                with self._lease.transaction():
                    found = dict(rows)
                    free = dict(rows.select_for_update(skip_locked=True))
                locked |= {id: lane for id, lane in found.items() if id not in free}
        if locked:
            self._troubles.begin(
                "locked",
                f'Another transaction has locked row {min(locked)} of the outbox in "'
                f'{self._database}". The events of {len(set(locked.values())):,} aggregate(s) wait '
                "until it ends, and the others go on.",
            )
        return set(locked.values())

    def _read_unheld(
        self, topics: Collection[str], lanes: Collection[int]
    ) -> tuple[list[UnsentRow], bool]:
        """Also says whether the window was full."""
        condition = f"o.state = {State.READY:d}" + _except_lanes(lanes)
        condition += f" AND {case_sensitive('o.topic', self._database)} <> %s" * len(topics)
        while True:
            rows, full = self._read(condition, list(topics), "id", WINDOW)
            if not (blocked := {row.lane for row in rows if row.stuck}):
                return rows, full
            self._move(blocked, State.READY, State.HELD)
            if free := [row for row in rows if not row.stuck]:
                return free, full

    def _read(
        self, condition: str, parameters: list[Any], order: str, limit: int
    ) -> tuple[list[UnsentRow], bool]:
        # Written out, because an idle relay runs it many times a second.
        connection, table = connections[self._database], OutboxRow._meta.db_table
        columns = ", ".join(f"o.{connection.ops.quote_name(name)}" for name in _COLUMNS)
        # MySQL can look a lane up by one state, but would read all of its rows for a range.
        states = [f"> {State.READY:d}"]
        if connection.vendor == "mysql":
            states = [f"= {state:d}" for state in State if state != State.READY]
        is_stuck = " OR ".join(
            f"EXISTS(SELECT 1 FROM {table} s WHERE s.lane = o.lane AND s.state {state})"
            for state in states
        )
        condition += _except_lanes(self._locked)
        condition += f" AND {case_sensitive('o.channel', self._database)} = %s"
        with connection.cursor() as cursor:
            cursor.execute(
                f"SELECT {columns}, CASE WHEN LENGTH(o.value) <= {_SMALL_VALUE} THEN o.value END, "
                f"LENGTH(o.value), {is_stuck} FROM {table} o "
                f"WHERE o.channel = %s AND {condition} ORDER BY o.{order} LIMIT {limit}",
                [self._channel, *parameters, self._channel],
            )
            found = cursor.fetchall()
        if found and memoryview in map(type, found[0]):  # psycopg2
            found = [[bytes(c) if type(c) is memoryview else c for c in row] for row in found]
        rows = self._with_large_values([UnsentRow(*columns) for columns in found])
        return rows, len(rows) < len(found) or len(rows) == limit

    def _with_large_values(self, rows: list[UnsentRow]) -> list[UnsentRow]:
        """As many of the first rows as fit in memory."""
        large, budget = {}, _LARGE_VALUES_BUDGET
        for index, row in enumerate(rows):
            if row.size and row.value is None:
                large[row.id] = row
                if (budget := budget - row.size) < 0:
                    rows = rows[: index + 1]
                    break
        for ids in _chunks(list(large)):
            for id, value in self._rows.filter(id__in=ids).values_list("id", "value"):
                large.pop(id).value = bytes(value or b"")
        return [row for row in rows if row.id not in large] if large else rows

    def _mark_failed(self, rows: Sequence[UnsentRow], **fields: Any) -> None:
        def mark(lanes: list[int]) -> None:
            chosen = _in_lanes(rows, lanes)
            with self._lease.fenced():
                stored = self._rows.exclude(state=State.DISCARDED)
                ids = _ids(stored, "id", [row.id for row in chosen])
                update_rows(self._database, ids, _NOT_DISCARDED, state=State.FAILED, **fields)
            for row in chosen:
                row.stuck = True

        self._change(_lanes(rows), mark)

    def _retry_now(self, failed: QuerySet[OutboxRow], in_flight: Collection[int]) -> None:
        def retry(lanes: list[int]) -> None:
            now = clock.for_database(clock.now())
            with self._lease.fenced():
                ids = _ids(failed, "lane", lanes)
                update_rows(self._database, ids, [State.FAILED], retry_at=now)

        with short_read(self._database):
            lanes = set(failed.values_list("lane", flat=True))
        self._change(lanes.difference(in_flight), retry)

    def _move(self, lanes: set[int], old: State, new: State) -> None:
        def move(lanes: list[int]) -> None:
            with self._lease.fenced():
                self._set_state(lanes, old, new)

        self._change(lanes, move)

    def _set_state(self, lanes: list[int], old: State, new: State) -> None:
        ids = _ids(self._rows.filter(state=old), "lane", lanes)
        update_rows(self._database, ids, [old], state=new)

    def _delete_delivered(self, delivered: Sequence[UnsentRow], lanes: list[int]) -> None:
        # All of a lane's or none: a row that stayed behind would be sent again after later ones.
        ids = [row.id for row in _in_lanes(delivered, lanes)]
        with self._lease.transaction():
            # Right even without the lease: no row waits for one that is ready.
            if delete_rows(self._database, ids, [State.READY]) < len(ids):
                self._lease.lock()
                self._delete_and_release(_ids(self._rows, "id", ids), lanes)

    def _delete_and_release(self, ids: list[int], lanes: list[int]) -> None:
        """Deletes rows that others may be waiting for, and lets those go."""
        if (deleted := delete_rows(self._database, ids, list(State))) < len(ids):
            raise RowsNotWritten("deleted", deleted, len(ids))
        self._set_state(lanes, State.HELD, State.READY)


def _lanes(rows: Iterable[UnsentRow]) -> set[int]:
    return {row.lane for row in rows}


def _in_lanes(rows: Iterable[UnsentRow], lanes: Iterable[int]) -> list[UnsentRow]:
    wanted = set(lanes)
    return [row for row in rows if row.lane in wanted]


def _except_lanes(lanes: Collection[int]) -> str:
    return f" AND o.lane NOT IN ({','.join(map(str, lanes))})" if lanes else ""


def _ids(rows: QuerySet[OutboxRow], column: str, values: Sequence[int]) -> list[int]:
    """Of the rows that have one of the values in that column."""
    ids: list[int] = []
    for chunk in _chunks(values):
        ids += rows.filter(**{f"{column}__in": chunk}).values_list("id", flat=True)
    return ids


T = TypeVar("T")


# Below SQLite's limit on parameters, and the length at which MariaDB turns a list into a join.
_VALUES_A_STATEMENT = 900


class RowsNotWritten(DatabaseError):
    """A statement succeeded, but did not change all of its rows."""

    def __init__(self, verb: str, changed: int, expected: int) -> None:
        super().__init__(
            f"Only {changed:,} of {expected:,} outbox rows were {verb}. If this lasts, look for a "
            f"trigger or a row security policy on {OutboxRow._meta.db_table}."
        )


def delete_rows(database: str, ids: Sequence[int], states: Sequence[State]) -> int:
    """Deletes those that are in one of `states`, and returns how many."""
    verb = "DELETE o FROM" if connections[database].vendor == "mysql" else "DELETE FROM"
    return _execute(database, f"{verb} {_table(database)}", [], ids, states)


def update_rows(database: str, ids: Sequence[int], states: Sequence[State], **fields: Any) -> None:
    """Raises `RowsNotWritten` unless every row was in one of `states`, and is changed."""
    connection = connections[database]
    assignments = ", ".join(f"{connection.ops.quote_name(name)} = %s" for name in fields)
    values = []
    for name, value in fields.items():
        field: Any = OutboxRow._meta.get_field(name)
        values.append(field.get_db_prep_save(value, connection))
    statement = f"UPDATE {_table(database)} SET {assignments}"
    if (changed := _execute(database, statement, values, ids, states)) != len(ids):
        raise RowsNotWritten("updated", changed, len(ids))


def _chunks(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """As many as one statement may name."""
    for first in range(0, len(values), _VALUES_A_STATEMENT):
        yield values[first : first + _VALUES_A_STATEMENT]


def _table(database: str) -> str:
    if connections[database].vendor == "mysql":
        return f"{OutboxRow._meta.db_table} o FORCE INDEX (PRIMARY)"
    return OutboxRow._meta.db_table


def _execute(
    database: str, statement: str, values: list[Any], ids: Sequence[int], states: Sequence[State]
) -> int:
    changed, allowed = 0, ",".join(f"{state:d}" for state in states)
    with connections[database].cursor() as cursor:
        for chunk in _chunks(ids):
            # "+ 0" keeps the planner from choosing an index on the state.
            condition = f"id IN ({','.join(map(str, chunk))}) AND state + 0 IN ({allowed})"
            cursor.execute(f"{statement} WHERE {condition}", values or None)
            changed += cursor.rowcount
    return changed
