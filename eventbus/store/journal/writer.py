"""The thread that writes a process's journal entries, in batches, and admits what it has missed."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial

from django.db import OperationalError
from django.db.models.functions import Now

from eventbus.conf import Connection
from eventbus.database.retrying import Attempts, close_connections
from eventbus.database.sqlite import serialize_sqlite_write
from eventbus.database.waits import is_lock_timeout, short_transaction, use_own_connections
from eventbus.models import JournalGap
from eventbus.models.base import this_process
from eventbus.store.journal.entries import JournalEntry
from eventbus.store.journal.table import JournalTable
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus")

Describe = Callable[[], Iterable[JournalEntry]]
"""Makes entries. The writer's thread calls it, so it must read nothing that still changes."""

MAX_ENTRIES = 50_000
MAX_BYTES = 64 * 2**20
"""Of the records that wait to be described, which stay in memory until then."""
ROWS_A_TRANSACTION = 2_000
_ROOM_FOR_FAILURES = 1.2
_WRITE_EVERY = 0.5
_REPORT_EVERY = 2.0
_SILENT_AFTER = timedelta(seconds=6)
_PRUNE_EVERY = 30.0
_LEAST_PRUNED_BATCHES = 10
_SAME_GAP_WITHIN = 60.0
_CLOSE_TIMEOUT = 2.0


class Journal:
    """One service's use of the writer, which all the connection's services in a process share."""

    def __init__(self, connection: Connection, service: str) -> None:
        self._key, self._service = (os.getpid(), connection), service
        with _opening:
            if self._key not in _writers:
                _writers[self._key] = JournalWriter(connection)
            self._writer = _writers[self._key]
            self._writer.add_service(service)
        self.note = self._writer.note

    def close(self) -> None:
        """The last service to close waits briefly for what has yet to be written."""
        with _opening:
            if self._writer.remove_service(self._service):
                return
            del _writers[self._key]
        self._writer.close()


class JournalWriter:
    """`note` never waits for the database: what does not fit in the buffer becomes a gap.

    It keeps an unfinished `JournalGap` that says how far it has written, and deletes it when it
    closes with nothing left. After a crash that row remains, and shows what may be missing.
    """

    def __init__(self, connection: Connection) -> None:
        self._name = "The journal"
        if connection.alias != "default":
            self._name += f' of "{connection.alias}"'
        self._table = JournalTable(connection)
        self._services: list[str] = []
        self._ever_served: tuple[str, ...] = ()
        self._lock = threading.Lock()
        """For the five attributes below."""
        self._noted: list[tuple[Describe, int]] = []
        self._count = 0
        """Of the entries in `_noted` and in `_rows`."""
        self._bytes = 0
        self._gap: JournalGap | None = None
        """The latest, which more dropped entries may still join."""
        self._unsaved_gaps: dict[uuid.UUID, JournalGap] = {}
        self._rows: list[str] = []
        self._id = uuid.uuid4()
        self._written_until = time.time()
        self._next_report = self._next_prune = 0.0
        self._is_failing = self._has_old_entries = False
        self._attempts = Attempts(self._name)
        self._troubles = Troubles(logger, repeat_after=REMINDER)
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="eventbus-journal", daemon=True)

    def add_service(self, service: str) -> None:
        self._services.append(service)
        self._ever_served = tuple(sorted({*self._ever_served, service}))
        self._next_report = 0.0
        if self._thread.ident is None:
            self._thread.start()

    def remove_service(self, service: str) -> int:
        """Returns how many are left."""
        self._services.remove(service)
        return len(self._services)

    def note(self, describe: Describe, count: int, size: int, *, is_failure: bool = False) -> None:
        """Queues `count` entries, about records of `size` bytes in all. Any thread may call it."""
        room = _ROOM_FOR_FAILURES if is_failure else 1
        with self._lock:
            if self._count >= MAX_ENTRIES * room or self._bytes >= MAX_BYTES * room:
                self._drop(count)
                return
            self._noted.append((describe, count))
            self._count += count
            self._bytes += size
            is_due = self._count >= ROWS_A_TRANSACTION or 4 * self._bytes >= MAX_BYTES
        if is_due and not self._wake.is_set():
            self._wake.set()

    def close(self) -> None:
        """Waits for as long as entries are being written, but not for a database that is silent."""
        self._closing.set()
        self._wake.set()
        left = None
        while self._thread.is_alive() and self._count != left:
            left = self._count
            self._thread.join(_CLOSE_TIMEOUT)

    def _drop(self, count: int) -> None:
        """Call it with the lock."""
        now, gap = time.time(), self._gap
        if gap is None or now - (gap.until or now) > _SAME_GAP_WITHIN:
            gap = JournalGap(id=uuid.uuid4(), cause=JournalGap.Cause.OVERLOAD, since=now, missed=0)
        if self._is_failing:
            gap.cause = JournalGap.Cause.OUTAGE
        gap.until, gap.missed = now, (gap.missed or 0) + count
        self._gap = self._unsaved_gaps[gap.id] = gap

    def _run(self) -> None:
        use_own_connections()
        while not self._closing.is_set():
            waiting = self._count
            if self._write_all():
                self._prune(waiting)
            # While the database fails, a full buffer must not hurry the next attempt.
            (self._closing if self._is_failing else self._wake).wait(_WRITE_EVERY)
            self._wake.clear()
        # The first attempt may only find that the server has dropped an idle connection.
        for _ in range(2):
            self._attempts.forget("write")
            if self._write_all():
                self._attempt("write", "record its clean stop", self._delete_own_gap)
                break
        close_connections()

    def _write_all(self) -> bool:
        """Returns whether all that was noted before the call is in the database."""
        began = time.time()
        self._describe_noted()
        while self._rows or self._unsaved_gaps or time.monotonic() >= self._next_report:
            rows = self._rows[:ROWS_A_TRANSACTION]
            is_last = len(rows) == len(self._rows)
            write = partial(self._write, rows, began if is_last else self._written_until)
            self._is_failing = not self._attempt("write", "write to the database", write)
            if self._is_failing:
                return False
            del self._rows[: len(rows)]
            with self._lock:
                self._count -= len(rows)
            if is_last:
                break
        return True

    def _describe_noted(self) -> None:
        with self._lock:
            noted, self._noted = self._noted, []
            size, has_dropped = self._bytes, bool(self._unsaved_gaps)
        if has_dropped:
            line = f"{self._name} is dropping entries, because its buffer is full. Events go on."
            self._troubles.begin("full", line)
        before, lost = len(self._rows), 0
        for describe, count in noted:
            try:
                self._rows += list(map(self._table.row_of, describe()))
            except Exception as error:
                lost += count
                self._troubles.begin("entry", f"{self._name} cannot make an entry: {error!r}")
        with self._lock:
            self._count += len(self._rows) - before - sum(count for _, count in noted)
            self._bytes -= size
            if lost:
                self._drop(lost)

    def _write(self, rows: list[str], written_until: float) -> None:
        with self._lock:
            gaps = [(gap, gap.missed) for gap in self._unsaved_gaps.values()]
        with short_transaction(self._table.using):
            self._table.insert(rows)
            for gap, missed in gaps:
                self._save_gap(gap.id, gap.cause, since=gap.since, until=gap.until, missed=missed)
            self._save_gap(
                self._id,
                JournalGap.Cause.UNFINISHED,
                since=written_until,
                until=None,
                expires_at=Now() + _SILENT_AFTER,
            )
        self._written_until = written_until
        self._next_report = time.monotonic() + _REPORT_EVERY
        with self._lock:
            for gap, missed in gaps:
                if gap.missed == missed:
                    del self._unsaved_gaps[gap.id]

    def _save_gap(self, id: uuid.UUID, cause: str, **fields: object) -> None:
        fields |= {"cause": cause, "services": ", ".join(self._ever_served)}
        gaps = self._table.all_gaps
        if not gaps.filter(id=id).update(**fields):
            gaps.create(id=id, journal=self._table.id, holder=this_process(), **fields)

    def _delete_own_gap(self) -> None:
        with short_transaction(self._table.using):
            self._table.all_gaps.filter(id=self._id).delete()

    def _prune(self, written: int) -> None:
        """While old entries are left, each turn deletes more of them than it has written."""
        if time.monotonic() < self._next_prune:
            return
        self._next_prune = time.monotonic() + _PRUNE_EVERY
        for _ in range(_LEAST_PRUNED_BATCHES + written // ROWS_A_TRANSACTION):
            self._has_old_entries = False
            self._attempt("prune", "delete its old entries", self._prune_batch)
            if not self._has_old_entries or self._closing.is_set():
                return
        self._next_prune = 0.0

    def _prune_batch(self) -> None:
        try:
            with short_transaction(self._table.using):
                found = self._table.prune(ROWS_A_TRANSACTION)
                if found < ROWS_A_TRANSACTION:
                    self._table.tidy_gaps()
            self._has_old_entries = found == ROWS_A_TRANSACTION
        except OperationalError as error:
            # A lock timeout means that another process is deleting the same rows.
            if not is_lock_timeout(error):
                raise

    def _attempt(self, subject: str, what: str, action: Callable[[], object]) -> bool:
        serialized = partial(serialize_sqlite_write, self._table.using, action)
        return self._attempts.make(subject, what, serialized)


_opening = threading.Lock()
_writers: dict[tuple[int, Connection], JournalWriter] = {}
"""By process id too, since a forked child has none of its parent's threads."""
