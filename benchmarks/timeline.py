"""How long a story takes with 10 million rows in the journal, and how fast those are pruned.

    python -m benchmarks.timeline [--scale 0.01]

It starts its own Kafka and PostgreSQL, and needs about 5 GB of disk. It prints a Markdown table,
and exits 1 if a target is missed. `make bench ARGS=journal` measures what recording costs.
"""

import sys
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from django.db import connection

from benchmarks.console import HEAD, Bench, Figure, started
from benchmarks.standalone import run
from tests.waiting import wait_until

ROWS, SCHEDULES = 10_000_000, 100_000
DAY = 86_400
PARTS = 80
"""The rows span eight days, so a tenth of these parts is a day, and the first day is too old."""
LEAST_PRUNED_A_SECOND = 10_000
# An event has four entries and an aggregate five events, of which four have a cause. Every 50th
# row is of one busy aggregate and correlation. No search ever reads these rows' documents.
FILL = """
INSERT INTO eventbus_journalrow
    (journal, at, aggregate_key, event_key, correlation_key, causation_key, document)
SELECT %(journal)s, %(at)s + (n - %(first)s) * %(span)s / %(count)s,
    CASE WHEN mod(n, 50) = 0 THEN %(busy)s ELSE hashint8extended(n / 20, 1) END,
    hashint8extended(n / 4, 2),
    CASE WHEN mod(n, 50) = 0 THEN %(busy)s WHEN mod(n, 20) > 3 THEN hashint8extended(n / 20, 3) END,
    CASE WHEN mod(n, 20) > 3 THEN hashint8extended(n / 4 - 1, 2) END,
    %(document)s
FROM generate_series(%(first)s::bigint, %(first)s + %(count)s - 1) AS n
"""
SEARCHES = [
    ("An order of 71 events", "q=o-1&aggregate=order", "o-1-79"),
    ("An event", "q=o-1-40", "o-1-40"),
    ("An id that 2% of the rows have", "q=busy", "Older ones follow"),
    ("An unknown id", "q=nothing", "Nothing is known"),
]


def entries(id: str, order: str, at: float, correlation: str | None = None) -> list[object]:
    from eventbus.store.journal.entries import EventFacts, JournalEntry

    facts = EventFacts(
        id, "shop", "order.placed", "order", order, correlation, correlation, "order"
    )
    facts.partition, facts.offset, facts.timestamp = 0, int(at), int(at * 1000)
    done = partial(JournalEntry, "done", at, facts, attempt=1, seconds=0.004)
    return [done(subscriber=name, handler=f"{name}.handlers.work") for name in "abcd"]


def fill(rows: int) -> None:
    from eventbus.conf import get_connection
    from eventbus.store.journal.entries import write_entry
    from eventbus.store.journal.table import JournalTable

    table, now = JournalTable(get_connection()), time.time()
    sample = entries(str(uuid.uuid4()), "o-123456", now, str(uuid.uuid4()))[0]
    shared = {"journal": table.id, "busy": table._key("busy"), "document": write_entry(sample)}
    shared |= {"count": rows // PARTS, "span": 8000 * DAY // PARTS}
    with connection.cursor() as cursor:
        # Indexes are built last only because that fills the table several times sooner.
        cursor.execute(
            "SELECT indexname, indexdef FROM pg_indexes WHERE indexname ~ '^eventbus_journal_'"
        )
        indexes = dict(cursor.fetchall())
        cursor.execute(f"DROP INDEX {', '.join(indexes)}")
        for part in range(PARTS):
            at = now - 8 * DAY * (1 - part / PARTS)
            cursor.execute(FILL, shared | {"first": part * (rows // PARTS), "at": int(at * 1000)})
            if part >= PARTS - 71:
                table.insert(map(table.row_of, entries(f"o-1-{part}", "o-1", at)))
        for number in range(1000):
            busy = entries(f"busy-{number}", "busy", now - 1000 + number, "busy")
            table.insert(map(table.row_of, busy))
        for statement in (*indexes.values(), "VACUUM ANALYZE eventbus_journalrow"):
            cursor.execute(statement)


def stories(bench: Bench) -> Iterator[Figure]:
    """One measurement, since pruning needs the same rows."""
    from eventbus.conf import get_connection
    from eventbus.store.journal.table import JournalTable
    from eventbus.store.journal.writer import Journal

    rows = max(PARTS, int(ROWS * bench.scale))
    fill(rows)
    for page, query, shows in SEARCHES:
        yield bench.load(f"{rows:,} journal rows", page, f"timeline/?{query}", shows, 1)
    table, horizon, began = JournalTable(get_connection()), time.time() - 7 * DAY, time.monotonic()
    journal = Journal(get_connection(), "the benchmark")
    wait_until(lambda: table.begins_at() >= horizon, 3600, "old rows are left", interval=0.2)
    took = time.monotonic() - began
    journal.close()
    case, limit = f"The same, pruning {rows // 8:,}", 1 + rows / 8 / LEAST_PRUNED_A_SECOND
    yield Figure(case, "An idle journal's thread", [took], 0, limit)
    page, query, shows = SEARCHES[0]
    yield bench.load("The same, before a vacuum", page, f"timeline/?{query}", shows, 1)


def schedules(bench: Bench) -> Iterator[Figure]:
    from confluent_kafka import Producer

    from eventbus.brokers.base import OutgoingRecord
    from eventbus.scheduler.records import write_schedule

    count = max(2, int(SCHEDULES * bench.scale))
    topic = bench.kafka.create_topic("bench.schedules", partitions=5)
    producer = Producer({"bootstrap.servers": bench.kafka.bootstrap, "linger.ms": 20})
    for number in range(count):
        event = OutgoingRecord("order", b"o-%d" % number, b'{"note": "%s"}' % (b"x" * 300))
        value = write_schedule(datetime(2200, 1, 1, tzinfo=UTC), event)
        producer.produce(topic, value, f"s-{number}/1", partition=number % 5)
        if number % 10_000 == 0:
            producer.flush(120)
    assert producer.flush(120) == 0
    for page, query, shows in [("The list", "", f"of {count:,}"), ("A search", "q=s-0", "1 of 1")]:
        path = f"schedules/pending/?longer=1&{query}"
        yield bench.load(f"{count:,} pending schedules", page, path, shows, None)
    yield bench.load("The same", "A story", "timeline/?q=o-0", "What happened", 1)


if __name__ == "__main__":
    start = partial(started, JOURNAL_DAYS=7)
    sys.exit(run(__doc__, HEAD, start, {"stories": stories, "schedules": schedules}))
