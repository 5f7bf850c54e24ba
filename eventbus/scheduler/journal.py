"""What the scheduler records in the journal: schedules, their cancellations and their firing."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from eventbus.brokers.base import OutgoingRecord
from eventbus.conf import Connection
from eventbus.core.records import Record
from eventbus.outbox.journal import outgoing_facts
from eventbus.scheduler.records import MalformedScheduleError, read_due, read_key, read_record
from eventbus.store.journal.entries import EntryKind, EventFacts, JournalEntry, schedule_name
from eventbus.store.journal.writer import Journal


class ScheduleRecorder:
    """The scheduler's thread calls it. It never waits, except to close."""

    def __init__(self, connection: Connection, topic: str) -> None:
        self._connection = connection
        self._topic = topic
        self._journal = Journal(connection, "the scheduler")

    def read(self, records: Sequence[Record], committed: int) -> None:
        """Each assignment replays the whole partition. What is below the commit is not news."""
        fresh = [each for each in records if each.offset >= committed and each.value is not None]
        now = time.time()

        def describe() -> Iterator[JournalEntry]:
            for record in fresh:
                with contextlib.suppress(MalformedScheduleError):
                    yield from self._entries(record, now)

        if fresh:
            self._journal.note(describe, len(fresh), sum(each.size for each in fresh))

    def fired(self, key: bytes, record: OutgoingRecord) -> None:
        now = time.time()

        def describe() -> Iterator[JournalEntry]:
            name = schedule_name(self._topic, read_key(key)[0])
            facts = outgoing_facts(self._connection, record)
            yield JournalEntry(EntryKind.PUBLISHED, now, facts, schedule=name)

        self._journal.note(describe, 1, len(record.value or b""))

    def close(self) -> None:
        self._journal.close()

    def _entries(self, record: Record, now: float) -> Iterator[JournalEntry]:
        name, value = schedule_name(self._topic, read_key(record.key)[0]), record.value or b""
        at = min(record.timestamp / 1000, now) if record.timestamp > 0 else now
        revision = EventFacts(name, partition=record.partition, offset=record.offset)
        if (due := read_due(value)) is not None:
            facts = outgoing_facts(self._connection, read_record(value))
            revision.cited_as = facts.id
            yield JournalEntry(EntryKind.SCHEDULED, at, facts, due=due / 1e6, schedule=name)
        yield JournalEntry(EntryKind.REVISED, at, revision)
