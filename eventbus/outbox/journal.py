"""What the relay records in the journal: that the broker has confirmed an event."""

import time
from collections.abc import Iterator, Sequence

from eventbus.brokers.base import OutgoingRecord
from eventbus.conf import Connection
from eventbus.core.records import Record
from eventbus.outbox.sender import decode_headers
from eventbus.outbox.table import UnsentRow
from eventbus.store.journal.entries import (
    NOT_STORED,
    EntryKind,
    EventFacts,
    JournalEntry,
    decoded_facts,
)
from eventbus.store.journal.writer import Journal


def unplaced(record: OutgoingRecord) -> Record:
    """As a consumer would get it, but for its place in the broker, which producers are not told."""
    return Record(record.topic, NOT_STORED, NOT_STORED, record.key, record.value, record.headers)


def outgoing_facts(connection: Connection, record: OutgoingRecord) -> EventFacts:
    facts = decoded_facts(connection, unplaced(record))
    if record.id and not facts.type:
        # The format cannot read it back, perhaps for want of a schema.
        facts.id = record.id
    return facts


class RelayRecorder:
    """The relay's thread calls it. It never waits, except to close."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._journal = Journal(connection, "the relay")

    def sent(self, rows: Sequence[UnsentRow]) -> None:
        # The scheduler records schedules. A row without a topic was sent by an earlier relay.
        events = [row for row in rows if row.schedule_id is None and row.topic]
        now = time.time()

        def describe() -> Iterator[JournalEntry]:
            # A microsecond apart, so that a story can tell which was published first.
            for place, row in enumerate(sorted(events, key=lambda row: row.id)):
                headers = decode_headers(row.headers)
                record = OutgoingRecord(row.topic, row.key, row.value, headers, row.event_id)
                facts = outgoing_facts(self._connection, record)
                yield JournalEntry(EntryKind.PUBLISHED, now + place / 1e6, facts)

        if events:
            self._journal.note(describe, len(events), sum(row.size or 0 for row in events))

    def close(self) -> None:
        self._journal.close()
