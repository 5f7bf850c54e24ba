"""The relay's reads and writes of one channel's rows.

There is no cursor: every read starts at the lowest id, so a row that commits late is still found.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
from django.db import DatabaseError, OperationalError, connections
from django.db.models import Q, QuerySet

from eventbus import clock
from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.core.retry import backoff
from eventbus.database.plans import read_in_index_order
from eventbus.database.waits import is_lock_timeout, short_read
from eventbus.models import OutboxRow
from eventbus.outbox.channels import case_sensitive, rows_of
from eventbus.outbox.lease import RelayLeaseHolder
from eventbus.outbox.turns import TurnTaker, listed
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
# Below SQLite's limit on parameters, and the length at which MariaDB turns a list into a join.
_VALUES_A_STATEMENT = 900


class UnsentRow(msgspec.Struct, gc=False):
    """What the relay needs of an `OutboxRow`. It is much cheaper to make than the model."""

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
    """Only the lease's holder fails, holds or releases rows, so held rows have a row to wait for.

    While another transaction has a row locked, that row's lane is neither read nor changed.
    """

    def __init__(self, channel: str, database: str, lease: RelayLeaseHolder) -> None:
        self._channel = channel
        self._database = database
        self._lease = lease
        self._rows = rows_of(channel, database)
        self._locked_lanes: set[int] = set()
        self._turn_taker = TurnTaker(channel, database)
        self._taken_in_turn = 0
        """How many rows the last pass took out of age order. The next leaves room for as many."""
        self._troubles = Troubles(logger, repeat_after=REMINDER)

    def check_readable(self) -> None:
        """Raises within a second if the table is locked, which a plain read would wait out."""
        with short_read(self._database):
            self._rows.exists()

    def is_empty(self) -> bool:
        return not self._rows.exists()

    def has_stuck_rows(self) -> bool:
        return self._rows.filter(state__gt=State.READY).exists()

    def is_all_refused(self, attempts: int) -> bool:
        """Whether every row has been refused after so many attempts, or is held behind one."""
        refused = Q(state=State.FAILED, refused=True, attempts__gte=attempts)
        return not self._rows.exclude(refused | Q(state=State.HELD)).exists()

    def ready(self, skip_topics: Collection[str]) -> list[UnsentRow]:
        """The rows to send now: for each lane, an unbroken run from its first.

        They are the oldest and, if more are waiting, the first of other topics and tenants.
        """
        oldest, has_more = self._oldest(skip_topics, WINDOW - self._taken_in_turn)
        in_turn = self._in_turn(skip_topics, {row.lane for row in oldest}) if has_more else []
        self._taken_in_turn = min(len(in_turn), WINDOW // 2)
        return in_turn + oldest

    def due(self, skip_refused_of: Collection[str]) -> list[UnsentRow]:
        """The failed rows to retry now, except the refused ones of the given topics."""
        now = connections[self._database].ops.adapt_datetimefield_value(clock.for_database())
        condition = f"o.state = {State.FAILED:d} AND o.retry_at <= %s"
        topic = case_sensitive("o.topic", self._database)
        condition += f" AND NOT (o.refused AND {topic} = %s)" * len(skip_refused_of)
        return self._read(condition, [now, *skip_refused_of], "retry_at", _RETRIES_AT_ONCE)[0]

    def remove(self, delivered: Sequence[UnsentRow]) -> list[UnsentRow]:
        """Deletes the rows. Returns those of locked lanes, for the caller to pass again."""

        def delete(lanes: set[int]) -> None:
            # All of a lane's or none: a row that stayed would be sent again after later ones.
            ids = [row.id for row in delivered if row.lane in lanes]
            # This is right even without the lease: no row waits for one that is ready.
            if self._delete(ids, [State.READY]) < len(ids):
                self._lease.lock()
                self._delete_and_release(_ids(self._rows, "id", ids), lanes)

        self._change({row.lane for row in delivered}, delete, fenced=False)
        return [row for row in delivered if row.lane in self._locked_lanes]

    def still_stored(self, rows: Sequence[UnsentRow]) -> list[UnsentRow]:
        """The rows that still exist. After a failover or a restore, an id may have been reused."""
        stored: set[tuple[int, str]] = set()
        for ids in _chunks([row.id for row in rows]):
            with short_read(self._database):
                stored.update(self._rows.filter(id__in=ids).values_list("id", "event_id"))
        return [row for row in rows if (row.id, row.event_id) in stored]

    def fail(self, failures: Sequence[tuple[UnsentRow, BrokerError]]) -> None:
        """Marks the rows as failed, and sets when each is retried."""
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
        """Marks rows that are still in flight as failed, so that reads get past them."""
        self._mark_failed(rows, error=error, refused=False, retry_at=None)

    def retry_all(self) -> None:
        self._retry_now(self._rows.filter(state=State.FAILED), in_flight=())

    def retry_stranded(self, in_flight: Collection[int]) -> None:
        """Retries overdue rows that are not in flight, and rows delayed by a change of clock."""
        latest = clock.for_database() + timedelta(seconds=_LONGEST_WAIT + 1)
        is_stranded = Q(retry_at=None) | Q(retry_at__gt=latest)
        self._retry_now(self._rows.filter(is_stranded, state=State.FAILED), in_flight)

    def drop_discarded(self, in_flight: Collection[int]) -> None:
        discarded = self._rows.filter(state=State.DISCARDED)

        def drop(lanes: set[int]) -> None:
            self._delete_and_release(_ids(discarded, "lane", lanes), lanes)

        self._change(set(discarded.values_list("lane", flat=True)).difference(in_flight), drop)

    def release_orphans(self) -> None:
        """Frees the rows that wait for one that somebody has deleted by hand."""
        # Two queries, since a join planned for an empty table may scan it once for each row.
        lanes = self._rows.values_list("lane", flat=True).distinct()
        if orphans := set(lanes.filter(state=State.HELD)):
            orphans.difference_update(lanes.filter(state__in=[State.FAILED, State.DISCARDED]))
        self._change(orphans, partial(self._set_state, State.HELD, State.READY))

    def recheck_locks(self) -> bool:
        """Resumes the lanes that are no longer locked. Returns whether there were any."""
        before, self._locked_lanes = self._locked_lanes, self._find_locked(self._locked_lanes)
        return before != self._locked_lanes

    def _change(
        self, lanes: set[int], change: Callable[[set[int]], None], *, fenced: bool = True
    ) -> None:
        """Calls `change` in one transaction, with those of the lanes that are not locked."""
        transaction = self._lease.fenced if fenced else self._lease.transaction
        while free := lanes - self._locked_lanes:
            try:
                with transaction():
                    change(free)
                return
            except OperationalError as error:
                locked = self._find_locked(free) if is_lock_timeout(error) else None
                if not locked:
                    raise
                self._locked_lanes |= locked

    def _find_locked(self, lanes: set[int]) -> set[int]:
        locked: dict[int, int] = {}
        if lanes and connections[self._database].features.has_select_for_update_skip_locked:
            for chunk in _chunks(lanes):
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

    def _in_turn(self, skip_topics: Collection[str], skip_lanes: set[int]) -> list[UnsentRow]:
        ids = self._turn_taker.choose(WINDOW // 2, skip_topics, skip_lanes | self._locked_lanes)
        if not ids:
            return []
        # SUBSTR and "+ 0" keep the planner on the primary key.
        channel = case_sensitive("SUBSTR(o.channel, 1)", self._database)
        condition = f"o.id IN ({listed(ids)}) AND o.state + 0 = {State.READY:d} AND {channel} = %s"
        by_id = {row.id: row for row in self._select(condition, [self._channel], "id", len(ids))}
        rows = self._with_large_values([by_id[id] for id in ids if id in by_id])
        return self._without_stuck(rows)

    def _oldest(self, skip_topics: Collection[str], limit: int) -> tuple[list[UnsentRow], bool]:
        """The oldest rows that may be sent, and whether there may be more."""
        rows: list[UnsentRow] = []
        skip_lanes: set[int] = set()
        for _ in range(_MAX_READS_PAST_LONG_LANES):
            window, full = self._read_unheld(skip_topics, skip_lanes, limit)
            # A lane sends one row at a time, so a few long ones must not fill the window.
            sizes = Counter(row.lane for row in window) if full else Counter()
            long = min(_LONG_LANE, len(window))
            long_lanes = {lane for lane, size in sizes.items() if size >= long}
            if sum(sizes[lane] for lane in long_lanes) * 2 <= len(window):
                return rows + window, full
            rows += [row for row in window if row.lane in long_lanes]
            skip_lanes |= long_lanes
        return rows, True

    def _read_unheld(
        self, topics: Collection[str], lanes: Collection[int], limit: int
    ) -> tuple[list[UnsentRow], bool]:
        """Reads a window of rows, and holds those behind a failed one. Says if it was full."""
        condition = f"o.state = {State.READY:d}" + _except_lanes(lanes)
        condition += f" AND {case_sensitive('o.topic', self._database)} <> %s" * len(topics)
        while True:
            rows, full = self._read(condition, list(topics), "id", limit)
            if (free := self._without_stuck(rows)) or not rows:
                return free, full

    def _without_stuck(self, rows: list[UnsentRow]) -> list[UnsentRow]:
        """Holds the rows that are behind a failed one, and returns the others."""
        if not (blocked := {row.lane for row in rows if row.stuck}):
            return rows
        self._change(blocked, partial(self._set_state, State.READY, State.HELD))
        return [row for row in rows if not row.stuck]

    def _read(
        self, condition: str, parameters: list[Any], order: str, limit: int
    ) -> tuple[list[UnsentRow], bool]:
        exact = case_sensitive("o.channel", self._database)
        condition = f"o.channel = %s AND {condition} AND {exact} = %s"
        found = self._select(condition, [self._channel, *parameters, self._channel], order, limit)
        rows = self._with_large_values(found)
        return rows, len(rows) < len(found) or len(rows) == limit

    def _select(
        self, condition: str, parameters: list[Any], order: str, limit: int
    ) -> list[UnsentRow]:
        """Large values are left out."""
        # Raw SQL, because an idle relay runs it many times a second.
        connection, table = connections[self._database], OutboxRow._meta.db_table
        columns = ", ".join(f"o.{connection.ops.quote_name(name)}" for name in _COLUMNS)
        # The first test is made once, and usually saves a lookup for each row.
        is_stuck = f"{_has_stuck('channel = %s', connection.vendor)} AND "
        is_stuck += _has_stuck("lane = o.lane", connection.vendor)
        found = read_in_index_order(
            self._database,
            f"SELECT {columns}, CASE WHEN LENGTH(o.value) <= {_SMALL_VALUE} THEN o.value END, "
            f"LENGTH(o.value), {is_stuck} FROM {table} o WHERE {condition}"
            f"{_except_lanes(self._locked_lanes)} ORDER BY o.{order} LIMIT {limit}",
            [self._channel] * is_stuck.count("%s") + parameters,
        )
        if found and memoryview in map(type, found[0]):  # psycopg2
            found = [[bytes(c) if type(c) is memoryview else c for c in row] for row in found]
        return [UnsentRow(*columns) for columns in found]

    def _with_large_values(self, rows: list[UnsentRow]) -> list[UnsentRow]:
        """Reads the values that the first query left out. Drops the rows beyond the budget."""
        large, budget = {}, _LARGE_VALUES_BUDGET
        for index, row in enumerate(rows):
            if row.size and row.value is None:
                large[row.id] = row
                budget -= row.size
                if budget < 0:
                    rows = rows[: index + 1]
                    break
        for ids in _chunks(large):
            for id, value in self._rows.filter(id__in=ids).values_list("id", "value"):
                large.pop(id).value = bytes(value or b"")
        return [row for row in rows if row.id not in large] if large else rows

    def _mark_failed(self, rows: Sequence[UnsentRow], **fields: Any) -> None:
        def mark(lanes: set[int]) -> None:
            stored = self._rows.exclude(state=State.DISCARDED)
            ids = _ids(stored, "id", [row.id for row in rows if row.lane in lanes])
            self._update(ids, _NOT_DISCARDED, state=State.FAILED, **fields)

        self._change({row.lane for row in rows}, mark)
        for row in rows:
            if row.lane not in self._locked_lanes:
                row.stuck = True

    def _retry_now(self, failed: QuerySet[OutboxRow], in_flight: Collection[int]) -> None:
        def retry(lanes: set[int]) -> None:
            self._update(_ids(failed, "lane", lanes), [State.FAILED], retry_at=clock.for_database())

        with short_read(self._database):
            lanes = set(failed.values_list("lane", flat=True))
        self._change(lanes.difference(in_flight), retry)

    def _set_state(self, old: State, new: State, lanes: set[int]) -> None:
        self._update(_ids(self._rows.filter(state=old), "lane", lanes), [old], state=new)

    def _delete_and_release(self, ids: list[int], lanes: set[int]) -> None:
        """Deletes rows in any state, and releases the held rows of their lanes."""
        _require_all("deleted", self._delete(ids, list(State)), ids)
        self._set_state(State.HELD, State.READY, lanes)

    def _delete(self, ids: list[int], states: list[State]) -> int:
        """Deletes those of the rows that are in one of `states`, and returns how many."""
        verb = "DELETE o" if connections[self._database].vendor == "mysql" else "DELETE"
        return self._write(verb + " FROM {table}", [], ids, states)

    def _update(self, ids: list[int], states: list[State], **fields: Any) -> None:
        """Raises `DatabaseError` unless every row was in one of `states`, and is changed."""
        connection = connections[self._database]
        assignments = ", ".join(f"{connection.ops.quote_name(name)} = %s" for name in fields)
        values = []
        for name, value in fields.items():
            field: Any = OutboxRow._meta.get_field(name)
            values.append(field.get_db_prep_save(value, connection))
        changed = self._write("UPDATE {table} SET " + assignments, values, ids, states)
        _require_all("updated", changed, ids)

    def _write(self, template: str, values: list[Any], ids: list[int], states: list[State]) -> int:
        # Rows are named by id. Given the choice, MySQL scans instead, and then waits for every row
        # that a publisher has written but not yet committed, whatever its aggregate.
        connection, table = connections[self._database], OutboxRow._meta.db_table
        if connection.vendor == "mysql":
            table += " o FORCE INDEX (PRIMARY)"
        statement = template.format(table=table)
        changed, allowed = 0, ",".join(f"{state:d}" for state in states)
        with connection.cursor() as cursor:
            for chunk in _chunks(ids):
                # "+ 0" keeps the planner from choosing an index on the state.
                condition = f"id IN ({listed(chunk)}) AND state + 0 IN ({allowed})"
                cursor.execute(f"{statement} WHERE {condition}", values or None)
                changed += cursor.rowcount
        return changed


def _require_all(verb: str, changed: int, ids: list[int]) -> None:
    if changed != len(ids):
        raise DatabaseError(
            f"Only {changed:,} of {len(ids):,} outbox rows were {verb}. If this lasts, look for a "
            f"trigger or a row security policy on {OutboxRow._meta.db_table}."
        )


def _has_stuck(condition: str, vendor: str) -> str:
    """SQL for whether a channel or a lane has a row that is not ready."""
    select = f"SELECT 1 FROM {OutboxRow._meta.db_table} s WHERE s.{condition} AND s.state"
    if vendor == "mysql":
        # It can look a lane up by one state, but would read all of its rows for a range.
        lookups = [f"EXISTS({select} = {state:d})" for state in State if state != State.READY]
        return f"({' OR '.join(lookups)})"
    # Only the right index has this order. EXISTS would drop the ORDER BY.
    return f"({select} > {State.READY:d} ORDER BY s.state LIMIT 1) IS NOT NULL"


def _except_lanes(lanes: Collection[int]) -> str:
    return f" AND o.lane NOT IN ({listed(lanes)})" if lanes else ""


def _ids(rows: QuerySet[OutboxRow], column: str, values: Iterable[int]) -> list[int]:
    """The ids of the rows that have one of the values in that column."""
    ids: list[int] = []
    for chunk in _chunks(values):
        ids += rows.filter(**{f"{column}__in": chunk}).values_list("id", flat=True)
    return ids


def _chunks(values: Iterable[int]) -> list[list[int]]:
    listed, size = list(values), _VALUES_A_STATEMENT
    return [listed[first : first + size] for first in range(0, len(listed), size)]
