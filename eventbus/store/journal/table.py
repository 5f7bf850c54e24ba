"""The SQL of the journal: writing entries and gaps, finding them, and pruning."""

import hashlib
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from django.db import connections
from django.db.models import Q, QuerySet
from django.db.models.functions import Now

from eventbus.conf import Connection
from eventbus.models import JournalGap, JournalRow
from eventbus.store.journal.entries import JournalEntry, read_entry, write_entry

KeyName = Literal["aggregate", "event", "correlation", "causation"]

_COLUMNS = "journal, at, aggregate_key, event_key, correlation_key, causation_key, document"
_BYTES_A_STATEMENT = 1 << 19
# Below SQLite's limit on a statement's parameters.
_KEYS_A_QUERY = 500
_DAY = 86_400


class NumberedEntry(NamedTuple):
    number: int
    """The row's id. Later entries have higher ones, as a rule."""
    entry: JournalEntry


class JournalTable:
    """One connection's part of the journal's tables."""

    def __init__(self, connection: Connection) -> None:
        self.using = connection.database
        self._days = connection.journal_days or 0.0
        name = f"{connection.prefixed(connection.alias)}\0"
        self._hash = hashlib.blake2b(name.encode(), digest_size=8)
        self.id = self._key("")
        is_postgresql = connections[self.using].vendor == "postgresql"
        self._bytes = "decode('%s', 'hex')" if is_postgresql else "X'%s'"

    # Writing

    def row_of(self, entry: JournalEntry) -> str:
        """The entry as SQL. It has only digits and hex, which cost far less than parameters."""
        event, key = entry.event, self._key_or_null
        return (
            f"({self.id},{int(entry.at * 1000)},{key(event.aggregate_id)},{self._key(event.id)},"
            f"{key(event.correlation_id)},{key(event.causation_id)},"
            f"{self._bytes % write_entry(entry).hex()})"
        )

    def insert(self, rows: Iterable[str]) -> None:
        """`rows` come from `row_of`."""
        with connections[self.using].cursor() as cursor:
            for values in _statements(rows):
                cursor.execute(f"INSERT INTO eventbus_journalrow ({_COLUMNS}) VALUES {values}")

    def prune(self, most: int) -> int:
        """Deletes up to `most` entries that are past `JOURNAL_DAYS`. Returns how many it found."""
        old = self._rows.filter(journal=self.id, at__lt=int(self._horizon * 1000)).order_by("at")
        ids = list(old.values_list("pk", flat=True)[:most])
        if ids:
            listed = ",".join(map(str, ids))
            with connections[self.using].cursor() as cursor:
                cursor.execute(f"DELETE FROM eventbus_journalrow WHERE id IN ({listed})")
        return len(ids)

    def tidy_gaps(self) -> None:
        """Gives an end to the gaps of writers that have fallen silent, and deletes old gaps."""
        self.all_gaps.filter(until=None, expires_at__lt=Now()).update(until=time.time())
        self.all_gaps.filter(until__lt=self._horizon).delete()

    # Reading

    def newest(
        self, by: KeyName, id: str, most: int, below: int | None = None
    ) -> list[NumberedEntry]:
        """The last entries that have this id, newest first. `below` is a `number`."""
        rows = self._rows.filter(**{f"{by}_key": self._key(id)})
        if below is not None:
            rows = rows.filter(pk__lt=below)
        return _entries(rows.order_by("-pk")[:most])

    def having(self, by: KeyName, ids: Collection[str], most: int) -> list[NumberedEntry]:
        """Up to `most` entries that have any of the ids, in no order."""
        keys = list(map(self._key, ids))
        found: list[NumberedEntry] = []
        for first in range(0, len(keys), _KEYS_A_QUERY):
            rows = self._rows.filter(**{f"{by}_key__in": keys[first : first + _KEYS_A_QUERY]})
            found += _entries(rows[: most - len(found)])
        return found

    def begins_at(self) -> float | None:
        """The time of the oldest entry."""
        times = self._rows.filter(journal=self.id).order_by("at").values_list("at", flat=True)
        oldest = times.first()
        return None if oldest is None else oldest / 1000

    def gaps(self) -> QuerySet[JournalGap]:
        """The latest first. A writer that is still at work has none."""
        return self.all_gaps.filter(Q(expires_at=None) | Q(expires_at__lt=Now())).order_by("-since")

    @property
    def all_gaps(self) -> QuerySet[JournalGap]:
        return JournalGap.objects.using(self.using).filter(journal=self.id)

    @property
    def _rows(self) -> QuerySet[JournalRow]:
        return JournalRow.objects.using(self.using)

    @property
    def _horizon(self) -> float:
        return time.time() - self._days * _DAY

    def _key(self, id: str) -> int:
        digest = self._hash.copy()
        digest.update(id.encode())
        return int.from_bytes(digest.digest(), signed=True)

    def _key_or_null(self, id: str | None) -> int | str:
        return "NULL" if id is None else self._key(id)


def _statements(rows: Iterable[str]) -> Iterator[str]:
    batch: list[str] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += len(row)
        if size >= _BYTES_A_STATEMENT:
            yield ",".join(batch)
            batch, size = [], 0
    if batch:
        yield ",".join(batch)


def _entries(rows: QuerySet[JournalRow]) -> list[NumberedEntry]:
    found = ((pk, read_entry(document)) for pk, document in rows.values_list("pk", "document"))
    return [NumberedEntry(pk, entry) for pk, entry in found if entry is not None]
