"""How long the console's pages take to load, on real Kafka and PostgreSQL.

    python -m benchmarks.console [--scale 0.01]

It starts its own servers, and kills the broker. It prints a Markdown table, and exits 1 if a target
is missed. A request goes through Django's test client, so it counts the server's time alone.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from confluent_kafka import Producer
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from benchmarks.standalone import django_project, run
from tests.services import Kafka, Postgres
from tests.spawning import Process
from tests.waiting import wait_until

PARTITIONS, ROWS, REQUESTS = 1000, 1_000_000, 5
HEAD = "| Case | Page | Median (lowest to highest) | Queries | Target |"
SETTINGS = """\
import dj_database_url
from project.settings import INSTALLED_APPS, MIDDLEWARE, TEMPLATES
SECRET_KEY = "for benchmarks only"
INSTALLED_APPS = [app for app in INSTALLED_APPS if app.startswith("django.")] + ["eventbus", "shop"]
ALLOWED_HOSTS, ROOT_URLCONF, STATIC_URL = ["testserver"], "project.urls", "/static/"
DATABASES = {{"default": dj_database_url.parse({database!r})}}
EVENTBUS = {{"default": {{"URL": {kafka!r}, "SERVICE": "bench", **{more!r}}}}}
"""
HANDLERS = """\
from eventbus import Record, handler

@handler("order")
def work(record: Record) -> None: ...
"""
# Each aggregate has a failed row, with one held behind it.
FILL = """
INSERT INTO eventbus_deadletter (
    identity, subscriber, "group", handler, peers, state, holds_lane, lane, lane_id, partition_id,
    topic, partition, "offset", index, step, timestamp, value, headers, size, aggregate_id,
    event_id, event_type, error_type, error, traceback, attempts, stored_at, failed_at
)
SELECT lpad(to_hex(n), 32, '0')::uuid, 'shop', 'bench.shop', 'shop.handlers.work', '[]',
    CASE WHEN failed THEN 'failed' ELSE 'held' END, true, to_json(aggregate), md5(aggregate)::uuid,
    md5('')::uuid, 'order', 0, n, 0, 0, -1, convert_to(repeat('x', 200), 'utf8'), '\\x90', 200,
    aggregate, n, 'order.placed', CASE WHEN failed THEN 'Error' || mod(n, 10) ELSE '' END, '', '',
    1, now(), CASE WHEN failed THEN now() END
FROM generate_series(0, %s - 1) AS n,
    LATERAL (SELECT mod(n, 2) = 0 AS failed, 'o-' || n / 2 AS aggregate) AS row
"""
STANDING = {"Overview": "", "The subscriber": "subscribers/shop/"}


class Figure(NamedTuple):
    case: str
    page: str
    seconds: list[float]
    queries: int
    limit: float | None

    @property
    def met(self) -> bool:
        return self.limit is None or statistics.median(self.seconds) < self.limit

    def __str__(self) -> str:
        spread = f"{min(self.seconds):.2f} to {max(self.seconds):.2f}"
        took = f"{statistics.median(self.seconds):.2f} s ({spread})"
        took = took if self.met else f"**{took}, missed**"
        target = "" if self.limit is None else f"< {self.limit:g} s"
        return f"| {self.case} | {self.page} | {took} | {self.queries} | {target} |"


class Bench(NamedTuple):
    kafka: Any
    client: Client
    folder: Path
    scale: float

    def get(self, path: str) -> str:
        response = self.client.get(f"/admin/eventbus/console/{path}")
        assert response.status_code == 200, f"{path} answered {response.status_code}"
        return response.content.decode()

    def load(self, case: str, page: str, path: str, shows: str, limit: float | None) -> Figure:
        """A quick page counts only if it `shows` what it should."""
        seconds, queries = [], 0
        for _ in range(REQUESTS):
            with CaptureQueriesContext(connection) as captured:
                began = time.perf_counter()
                html = self.get(path)
                seconds.append(time.perf_counter() - began)
            assert shows in html, f"{case}: {page} does not say {shows!r}"
            queries = max(queries, len(captured))
        return Figure(case, page, seconds, queries, limit)


def many_partitions(bench: Bench) -> Iterator[Figure]:
    """Every partition has an event, first waiting and then handled."""
    count = max(2, int(PARTITIONS * bench.scale))
    bench.kafka.create_topic("order", partitions=count)
    producer = Producer({"bootstrap.servers": bench.kafka.bootstrap})
    for number in range(count):
        producer.produce("order", b"{}", f"o-{number}", partition=number)
    assert producer.flush(120) == 0

    def snapshot(case: str, shows: str) -> Iterator[Figure]:
        wait_until(lambda: shows in bench.get(""), 120, f"no {shows!r}", interval=0.5)
        for page, path in STANDING.items():
            yield bench.load(f"{count:,} partitions, {case}", page, path, shows, 1)

    yield from snapshot("no consumer", f"with {count:,} events waiting")
    command = [sys.executable, "-m", "django", "consume", "--no-relay", "--no-scheduler"]
    with Process(command, bench.folder / "consume.log") as consumer:
        yield from snapshot("consumed", "Everything is handled and committed")
        consumer.stop()


def many_dead_letters(bench: Bench) -> Iterator[Figure]:
    failed = max(2, int(ROWS * bench.scale) // 2)
    with connection.cursor() as cursor:
        # Indexes are built last only because that fills the table several times sooner.
        cursor.execute(
            "SELECT indexname, indexdef FROM pg_indexes WHERE indexname LIKE 'eventbus_dl_%'"
        )
        indexes = dict(cursor.fetchall())
        cursor.execute(f"DROP INDEX {', '.join(indexes)}")
        cursor.execute(FILL, [2 * failed])
        for statement in (*indexes.values(), "VACUUM ANALYZE eventbus_deadletter"):
            cursor.execute(statement)
    for page, path, shows in [
        ("Overview", "", f"{failed:,} events failed for good"),
        ("Dead letters", "dead-letters/", f"{failed:,} dead letters"),
        ("A search", "dead-letters/?q=o-1", "1 dead letter<"),
        ("One dead letter", "dead-letters/1/", "Held behind it: 1"),
    ]:
        yield bench.load(f"{2 * failed:,} dead-letter rows", page, path, shows, None)


def broker_killed(bench: Bench) -> Iterator[Figure]:
    """With the partitions and the rows still there."""
    bench.kafka.kill()
    for page, path in STANDING.items():
        yield bench.load("The same, the broker killed", page, path, "last known figures", 3)


@contextmanager
def started(scale: float, **more: object) -> Iterator[Bench]:
    """Keywords go into EVENTBUS["default"]."""
    with ExitStack() as stack:
        kafka = stack.enter_context(Kafka(heap="1g", jvm_options=()))
        postgres = stack.enter_context(Postgres())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        text = SETTINGS.format(database=postgres.create_database(), kafka=kafka.url, more=more)
        (folder / "shop").mkdir()
        (folder / "shop" / "__init__.py").touch()
        (folder / "shop" / "handlers.py").write_text(HANDLERS)
        stack.enter_context(django_project(folder, text))

        from django.contrib.auth.models import User

        (client := Client()).force_login(User.objects.create_superuser("operator"))
        yield Bench(kafka, client, folder, scale)


def pages(bench: Bench) -> Iterator[Figure]:
    """One measurement, since each case builds on the one before."""
    for case in (many_partitions, many_dead_letters, broker_killed):
        yield from case(bench)


if __name__ == "__main__":
    sys.exit(run(__doc__, HEAD, started, {"pages": pages}))
