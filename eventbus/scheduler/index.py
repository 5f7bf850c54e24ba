"""The schedules of one partition, as a state machine with no clock, broker or thread.

Records and the time go in, and `SendCommand`s come out. Revisions wait in a temporary SQLite file,
of which only a few megabytes stay in memory.
"""

import math
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from itertools import groupby
from typing import Any

import msgspec

from eventbus.brokers.base import OutgoingRecord
from eventbus.core.records import Record
from eventbus.core.retry import backoff
from eventbus.scheduler.records import (
    MalformedScheduleError,
    read_due,
    read_key,
    read_record,
    write_key,
)

MAX_IN_FLIGHT = 2000
_BYTES_A_STEP = 4 * 2**20
_SECOND = 1_000_000
_DAY = 86_400 * _SECOND
_LONGEST_WAIT = 30
_REMEMBER_ERASED = 3600 * _SECOND

# A revision goes WAITING -> FIRING -> FINISHED -> ERASING, and its row is deleted when its
# tombstone is read back. A cancellation starts as FINISHED. A later revision of the same id makes
# it SUPERSEDED -> ERASING. The SQL below relies on the order of the numbers.
_WAITING, _FIRING, _SUPERSEDED, _FINISHED, _ERASING, _UNREADABLE = range(6)

# A revision's `seq` is its offset. `due` is when to act on it next, in microseconds.
_SCHEMA = f"""
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -4096;
CREATE TABLE revisions (
    seq INTEGER PRIMARY KEY, id BLOB, revision BLOB, state INT, due INT, day INT,
    attempts INT DEFAULT 0, value BLOB, UNIQUE (id, revision)
);
CREATE INDEX agenda ON revisions (state, due);
CREATE TABLE erased (id BLOB, revision BLOB, seq INT, PRIMARY KEY (id, revision)) WITHOUT ROWID;
CREATE TABLE days (day INTEGER PRIMARY KEY, count INT);
CREATE TRIGGER added AFTER INSERT ON revisions WHEN new.state = {_WAITING} BEGIN
    INSERT INTO days VALUES (new.day, 1) ON CONFLICT (day) DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER ended AFTER UPDATE OF state ON revisions
WHEN old.state <= {_FIRING} AND new.state > {_FIRING} BEGIN
    UPDATE days SET count = count - 1 WHERE day = old.day;
END;
CREATE TRIGGER removed AFTER DELETE ON revisions WHEN old.state <= {_FIRING} BEGIN
    UPDATE days SET count = count - 1 WHERE day = old.day;
END;
BEGIN;
"""
# A revision that follows its own tombstone is a late repeat: it replaces nothing, and is erased.
_SUPERSEDE_REPEATS = f"""
UPDATE revisions NOT INDEXED SET state = {_SUPERSEDED}, due = 0 WHERE seq >= ? AND EXISTS (
    SELECT 1 FROM erased WHERE erased.id = revisions.id AND erased.revision = revisions.revision
)"""
_SUPERSEDE = f"""
UPDATE revisions SET state = {_SUPERSEDED}, due = 0 WHERE seq IN (
    SELECT old.seq FROM (
        SELECT id, max(seq) AS seq FROM revisions NOT INDEXED
        WHERE seq >= ? AND state NOT IN ({_UNREADABLE}, {_SUPERSEDED}) GROUP BY id
    ) AS new CROSS JOIN revisions AS old ON old.id = new.id AND old.seq < new.seq
    WHERE +old.state NOT IN ({_SUPERSEDED}, {_ERASING})
)"""
_DUE = "SELECT seq, id, revision, attempts, {} FROM revisions AS r WHERE state = ? AND due <= ? {}"
_IS_OLDEST = "AND NOT EXISTS (SELECT 1 FROM revisions WHERE id = r.id AND +seq < r.seq)"


class SendCommand(msgspec.Struct, frozen=True):
    """Send `record`, or without one a tombstone for `key`; then call `succeeded` or `failed`."""

    seq: int
    key: bytes
    attempts: int
    record: OutgoingRecord | None = None


class ScheduleIndex:
    """Decides what to send. Of an id's revisions that have no tombstone, only the last counts.

    The last revision gets its tombstone only after every earlier one, so no earlier one can count
    again, with or without compaction. Times are microseconds since the epoch.
    """

    def __init__(self, start: int, end: int) -> None:
        self.position = start
        """Every record below this offset has been read."""
        self._loaded_at = self._end = end
        self._end_seen_at = math.inf
        self._unresolved_from: int | None = None
        self._in_flight = 0
        self._forget_at = self._forget_below = 0
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._db.executescript(_SCHEMA)

    @property
    def loaded(self) -> bool:
        """Whether the replay has reached what was the log's end when it began."""
        return self.position >= self._loaded_at

    @property
    def caught_up(self) -> bool:
        return self.position >= self._end

    def catch_up_to(self, end: int, seen_at: int) -> None:
        """Fires nothing until the log is read this far, and then only what was due at `seen_at`.

        So a cancellation that was in the log before its schedule came due always counts.
        """
        self._end, self._end_seen_at = end, seen_at
        self._loaded_at = min(self._loaded_at, end)

    def needs_end(self, now: int) -> bool:
        """Whether the next schedule is due, but waits for a newer `catch_up_to`."""
        if not self.caught_up:
            return False
        due = self.next_due()
        return due is not None and self._end_seen_at < due <= now

    def next_due(self) -> int | None:
        self._resolve_revisions()
        query = f"SELECT min(due) FROM revisions WHERE state = {_WAITING}"
        due: int | None = self._db.execute(query).fetchone()[0]
        return due

    def overdue(self, due_by: int, now: int) -> int:
        """How many schedules were due by `due_by` and have not fired, or have failed to."""
        self._resolve_revisions()
        # A failure moves `due` to the next attempt, which is never far off.
        query = (
            f"SELECT count(*) FROM revisions WHERE state IN ({_WAITING}, {_FIRING}) AND due <= ? "
            "AND (due <= ? OR attempts > 0)"
        )
        count: int = self._db.execute(query, (now + _LONGEST_WAIT * _SECOND, due_by)).fetchone()[0]
        return count

    def read(self, records: Sequence[Record], end: int | None = None) -> list[tuple[Record, str]]:
        """Takes the log's next records. Returns those that are malformed, with the cause."""
        malformed: list[tuple[Record, str]] = []
        for erased, run in groupby(records, key=lambda record: record.value is None):
            rows = [row for record in run if (row := _row(record, malformed))]
            if erased:
                self._db.executemany("DELETE FROM revisions WHERE id = ? AND revision = ?", rows)
                remember = f"INSERT OR REPLACE INTO erased VALUES (?, ?, {records[-1].offset:d})"
                self._db.executemany(remember, rows)
            else:
                self._db.executemany(
                    "INSERT OR IGNORE INTO revisions (id, revision, seq, state, due, day, value) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?)",
                    rows,
                )
        if records:
            if self._unresolved_from is None:
                self._unresolved_from = records[0].offset
            self.position = records[-1].offset + 1
        self.position = max(self.position, end or 0)
        return malformed

    def commands(self, now: int) -> list[SendCommand]:
        """The events and tombstones that are due. Each is returned once, unless it fails."""
        if not self.caught_up:
            return self.tombstones(now)
        self._resolve_revisions()
        commands: list[SendCommand] = []
        size, due_by = 0, int(min(now, self._end_seen_at))
        found = self._due(_WAITING, due_by, MAX_IN_FLIGHT, "value")
        for seq, id, revision, attempts, value in found:
            commands.append(SendCommand(seq, write_key(id, revision), attempts, read_record(value)))
            size += len(value)
            if size > _BYTES_A_STEP:
                break
        self._mark_in_flight(commands, _FIRING)
        return commands + self.tombstones(now)

    def tombstones(self, now: int) -> list[SendCommand]:
        """Like `commands`, but only the tombstones."""
        if not self.loaded:
            return []
        self._resolve_revisions()
        if now >= self._forget_at:
            self._db.execute("DELETE FROM erased WHERE seq < ?", (self._forget_below,))
            self._forget_at, self._forget_below = now + _REMEMBER_ERASED, self.position
        commands: list[SendCommand] = []
        for state, condition in ((_SUPERSEDED, ""), (_FINISHED, _IS_OLDEST)):
            # A higher limit, so that events which cannot be sent do not stop the tombstones.
            found = self._due(state, now, 2 * MAX_IN_FLIGHT, "NULL", condition)
            tombstones = [
                SendCommand(seq, write_key(id, rev), attempts)
                for seq, id, rev, attempts, _ in found
            ]
            self._mark_in_flight(tombstones, _ERASING)
            commands += tombstones
        return commands

    def succeeded(self, command: SendCommand) -> None:
        """An erased revision is forgotten only when its tombstone is read back."""
        self._in_flight -= 1
        if command.record is not None:
            self._move(command, _FIRING, _FINISHED, due=0, attempts=0)

    def failed(self, command: SendCommand, now: int) -> None:
        self._in_flight -= 1
        wait = int(backoff(command.attempts + 1, 1, _LONGEST_WAIT)) * _SECOND
        # Spread out, because a broker refuses a whole batch for one bad record.
        due = now + wait * (512 + zlib.crc32(command.key, command.attempts) % 512) // 1024
        was, state = (_ERASING, _FINISHED) if command.record is None else (_FIRING, _WAITING)
        self._move(command, was, state, due=due, attempts=command.attempts + 1)

    def days(self) -> dict[date, int]:
        """How many schedules have yet to fire, by their day in UTC."""
        if self.loaded:
            self._resolve_revisions()
        counts = self._db.execute("SELECT day, count FROM days WHERE count > 0 ORDER BY day")
        return {date(1970, 1, 1) + timedelta(days=day): count for day, count in counts}

    def pending(self) -> Iterator[tuple[int, bytes, bytes]]:
        """The due time, id and value of each schedule that waits, the soonest first."""
        self._resolve_revisions()
        query = f"SELECT due, id, value FROM revisions WHERE state = {_WAITING} ORDER BY due, seq"
        return self._db.execute(query)

    def pending_offsets(self) -> set[int]:
        """The offsets of the schedules that have yet to fire, and of those that cannot be read."""
        self._resolve_revisions()
        query = f"SELECT seq FROM revisions WHERE state IN ({_WAITING}, {_FIRING}, {_UNREADABLE})"
        return {seq for (seq,) in self._db.execute(query)}

    def is_done(self, now: int) -> bool:
        """Whether all that remains is schedules whose time is after `now`."""
        if not self.caught_up or self._in_flight:
            return False
        self._resolve_revisions()
        left = self._db.execute(
            f"SELECT 1 FROM revisions WHERE state BETWEEN {_FIRING} AND {_ERASING} UNION ALL "
            f"SELECT 1 FROM revisions WHERE state = {_WAITING} AND due <= ? + ? "
            "AND (due <= ? OR attempts > 0) LIMIT 1",
            (now, _LONGEST_WAIT * _SECOND, now),
        )
        return left.fetchone() is None

    def close(self) -> None:
        self._db.close()

    def _resolve_revisions(self) -> None:
        """Marks the revisions that the records read since the last call have superseded."""
        if self._unresolved_from is not None:
            self._db.execute(_SUPERSEDE_REPEATS, (self._unresolved_from,))
            self._db.execute(_SUPERSEDE, (self._unresolved_from,))
            self._unresolved_from = None

    def _due(self, state: int, now: int, most: int, column: str, condition: str = "") -> Any:
        query = _DUE.format(column, condition) + " ORDER BY due, seq LIMIT ?"
        return self._db.execute(query, (state, now, max(0, most - self._in_flight)))

    def _mark_in_flight(self, commands: list[SendCommand], state: int) -> None:
        self._in_flight += len(commands)
        moves = [(state, command.seq) for command in commands]
        self._db.executemany("UPDATE revisions SET state = ? WHERE seq = ?", moves)

    def _move(self, command: SendCommand, was: int, state: int, *, due: int, attempts: int) -> None:
        self._db.execute(
            "UPDATE revisions SET state = ?, due = ?, attempts = ? WHERE seq = ? AND state = ?",
            (state, due, attempts, command.seq, was),
        )


def _row(record: Record, malformed: list[tuple[Record, str]]) -> tuple[Any, ...] | None:
    """The record as SQL parameters, or None to skip it. Adds to `malformed`."""
    key = None
    try:
        key = read_key(record.key)
        if record.value is None:
            return key
        due = read_due(record.value)
    except MalformedScheduleError as error:
        if record.value is None:
            # A tombstone for a malformed key.
            return None
        malformed.append((record, str(error)))
        # It stays in the log, for a newer scheduler, until a later revision supersedes it.
        return (*key, record.offset, _UNREADABLE, 0, None, None) if key else None
    if due is None:
        return (*key, record.offset, _FINISHED, 0, None, None)
    return (*key, record.offset, _WAITING, due, due // _DAY, record.value)
