"""The outbox and the scheduler, on real Kafka and PostgreSQL.

    python -m benchmarks.publishing [drain] [turns] [checking] [latency] [schedules] [--scale 0.1]

It starts its own servers, unless EVENTBUS_TEST_KAFKA and EVENTBUS_TEST_POSTGRES name running ones.
It prints a Markdown table, and exits 1 if a target is missed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import django
import msgspec
from confluent_kafka import Producer
from django.conf import settings as django_settings
from django.core.management import call_command
from django.db import transaction
from django.test import override_settings

import eventbus
from benchmarks.standalone import django_project, run
from eventbus import Event, Subscriber
from eventbus.text import counted
from tests.services import Kafka, Postgres
from tests.spawning import Process
from tests.waiting import wait_until

SETTINGS = """\
import dj_database_url
SECRET_KEY = "for benchmarks only"
INSTALLED_APPS = ["eventbus"]
DATABASES = {{"default": dj_database_url.parse({database!r})}}
EVENTBUS = {{"default": {{"URL": {kafka!r}, "SERVICE": "bench", "NAMESPACE": {namespace!r}}}}}
"""
BACKLOG, AGGREGATES = 200_000, 1000
IMPORTED, TENANTS = 30_000, 100_000
COMMITS = 500
HEAD = "| Publishing | Result | Target |"
FUTURE_SCHEDULES, DUE_SCHEDULES = 1_000_000, 1000


class Placed(Event, aggregate="order", key="order_id", name="order.placed"):
    order_id: str
    note: str = "x" * 100


class Pinged(Event, aggregate="ping", key="number", name="ping.sent"):
    number: int


class Reminded(Event, aggregate="reminder", key="number", name="reminder.due"):
    number: int
    due: float = 0


class Line(msgspec.Struct):
    product: str
    quantity: int
    price: Decimal


class Invoiced(Event, aggregate="order", key="order_id", name="order.invoiced"):
    order_id: str
    at: datetime
    lines: list[Line]
    note: str = ""


class Imported(Event, aggregate="import", key="number", name="import.read"):
    number: int


class Receipted(Event, aggregate="receipt", key="number", name="receipt.made"):
    number: int


class Figure(NamedTuple):
    name: str
    value: str
    target: str = ""
    met: bool = True

    def __str__(self) -> str:
        value = self.value if self.met else f"**{self.value}, missed**"
        return f"| {self.name[0].upper()}{self.name[1:]} | {value} | {self.target} |"


class Bench(NamedTuple):
    kafka: Any
    namespace: str
    folder: Path
    scale: float

    def topic(self, name: str) -> str:
        return str(self.kafka.create_topic(f"{self.namespace}.{name}", partitions=6))

    def producer(self) -> Producer:
        return Producer(
            {
                "bootstrap.servers": self.kafka.bootstrap,
                "enable.idempotence": True,
                "partitioner": "murmur2_random",
                "queue.buffering.max.messages": 0,
                "log_level": 3,
            }
        )

    def start(self, *arguments: str) -> Any:
        return Process([sys.executable, *arguments], self.folder / f"{uuid.uuid4().hex}.log")


def drain(bench: Bench) -> Iterator[Figure]:
    """A backlog through the relay, beside the same records through a bare idempotent producer."""
    from eventbus.conf import get_connection
    from eventbus.outbox.records import prepare_record

    def relay_rate(events: list[Placed]) -> float:
        eventbus.publish_many(events)
        return _drain_rate(len(events))

    topic, count = bench.topic("order"), int(BACKLOG * bench.scale)
    events = [Placed(order_id=f"o-{n % AGGREGATES}") for n in range(count)]
    records = [prepare_record(e, get_connection(), None, datetime.now(UTC)).record for e in events]
    producer = bench.producer()
    # The first round warms the broker up.
    for _ in range(2):
        began = time.perf_counter()
        for record in records:
            producer.produce(topic, record.value, record.key, headers=list(record.headers))
        assert producer.flush(120) == 0
        bare = count / (time.perf_counter() - began)
    rate = relay_rate(events)
    assert sum(bench.kafka.end_offsets(topic).values()) == 3 * count
    yield Figure("bare producer loop", f"{bare:,.0f} records/s")
    yield Figure(f"relay, {count:,} rows of {AGGREGATES:,} aggregates", f"{rate:,.0f} records/s")
    yield Figure("relay / bare loop", f"{rate / bare:.2f}", ">= 0.1", rate / bare >= 0.1)
    alone = relay_rate([Placed(order_id="o-1")] * (count // 40))
    yield Figure("relay, one aggregate alone", f"{alone:,.0f} records/s")


def turns(bench: Bench) -> Iterator[Figure]:
    """How long an event that is published during another's import stays in the outbox."""
    from eventbus.models import OutboxRow

    def behind_an_import(event: Event, tenant: str) -> float:
        with transaction.atomic():
            imported = (Imported(number=n) for n in range(int(IMPORTED * bench.scale)))
            eventbus.publish_many(imported, headers={"tenant": "big"})
        eventbus.publish(event, headers={"tenant": tenant})
        began, last = time.perf_counter(), OutboxRow.objects.latest("id").id
        wait_until(lambda: not OutboxRow.objects.filter(id=last).exists(), 120)
        waited = time.perf_counter() - began
        wait_until(lambda: not OutboxRow.objects.exists(), 120, interval=0.2)
        return waited

    bench.topic("import")
    bench.topic("receipt")
    cases = {"topic": (Receipted(number=1), "big"), "tenant": (Imported(number=-1), "small")}
    with_tenants = {"default": {**django_settings.EVENTBUS["default"], "TENANT_HEADER": "tenant"}}
    with override_settings(EVENTBUS=with_tenants):
        with bench.start("-m", "django", "eventbus", "relay") as relay:
            # The relay starts, and meets both topics.
            behind_an_import(Receipted(number=0), "big")
            for other, (event, tenant) in cases.items():
                wait = statistics.median(behind_an_import(event, tenant) for _ in range(3))
                name = f"another {other}'s event, behind {int(IMPORTED * bench.scale):,} rows"
                yield Figure(name, f"{wait:.2f} s", "< 1 s", wait < 1)
            relay.stop()
        count = int(TENANTS * bench.scale)
        with transaction.atomic():
            for number in range(count):
                eventbus.publish(Imported(number=number), headers={"tenant": f"t-{number}"})
        rate = _drain_rate(count)
        yield Figure(f"relay, {count:,} rows of as many tenants", f"{rate:,.0f} records/s")


def _drain_rate(count: int) -> float:
    from eventbus.conf import get_connection
    from eventbus.outbox.relay import Relay

    began = time.perf_counter()
    sent = Relay(get_connection()).drain()
    assert sent == count, f"only {sent} of {count} were sent"
    return sent / (time.perf_counter() - began)


def checking(bench: Bench) -> Iterator[Figure]:
    """What reading an event back adds to `publish`, inside a transaction, where it is cheapest."""
    from eventbus.outbox import records

    def seconds(event: Event) -> float:
        with transaction.atomic():
            began = time.perf_counter()
            for _ in range(20):
                eventbus.publish(event)
            took = time.perf_counter() - began
            transaction.set_rollback(True)
        return took

    for count in (1, 50):
        lines = [Line(f"product-{n}", n, Decimal("19.99")) for n in range(count)]
        event, ratios = Invoiced(order_id="o-1", at=datetime.now(UTC), lines=lines), []
        for _ in range(max(5, int(300 * bench.scale))):
            with mock.patch.object(records, "require_readable", lambda *arguments: None):
                unchecked = seconds(event)
            ratios.append(seconds(event) / unchecked)
        cost = statistics.median(ratios) - 1
        name = f"the check's cost to publish, {counted(count, 'line')} in an invoice"
        yield Figure(name, f"{cost:+.1%}", "<= 10%", cost <= 0.1)


def latency(bench: Bench) -> Iterator[Figure]:
    """From just before the COMMIT in this process to the handler's first line in `consume`."""
    bench.topic("ping")
    waits = []
    with bench.start("-c", "import benchmarks.publishing as b; b.consume_pings()") as consumer:
        for number in range(-20, max(20, int(COMMITS * bench.scale))):
            with transaction.atomic():
                eventbus.publish(Pinged(number=number))
                committing = time.monotonic()
            # Not polled for at once, which would take a core from what is measured.
            time.sleep(0.05)
            started = float(consumer.wait_for_line(f"ping {number} ").split()[-1])
            if number >= 0:
                waits.append((started - committing) * 1000)
        consumer.stop()
    median, tail = statistics.median(waits), statistics.quantiles(waits, n=100)[98]
    yield Figure("commit to handler, median", f"{median:.1f} ms", "< 25 ms", median < 25)
    yield Figure("commit to handler, 99th percentile", f"{tail:.1f} ms")


def consume_pings() -> None:
    django.setup()

    @Subscriber("pings").handler("ping")
    def note(event: Pinged) -> None:
        os.write(1, f"ping {event.number} {time.monotonic()}\n".encode())

    call_command("consume")


def schedules(bench: Bench) -> Iterator[Figure]:
    """The scheduler's peak memory with a year of schedules, and how late it fires new ones."""
    from eventbus.brokers import broker_for
    from eventbus.conf import get_connection
    from eventbus.outbox.relay import Relay
    from eventbus.scheduler.states import scheduler_states, schedules_by_day

    settings, count = get_connection(), int(FUTURE_SCHEDULES * bench.scale)
    reminders, admin = bench.topic("reminder"), broker_for(settings).admin()
    eventbus.schedule(Reminded(number=0), delay=timedelta(days=400))
    Relay(settings).drain()
    _write_future_schedules(bench, count - 1)

    def pending() -> int:
        return sum(schedules_by_day(scheduler_states(settings, 30)).values())

    def fired() -> int:
        return sum(span.end for span in admin.offset_ranges([reminders], 30).values())

    began = time.monotonic()
    with bench.start("-m", "django", "eventbus", "scheduler") as scheduler:
        wait_until(lambda: pending() == count, 900, scheduler.describe, interval=0.5)
        replay, first = time.monotonic() - began, time.time() + 5
        with transaction.atomic():
            for number in range(DUE_SCHEDULES):
                due = round(first + 5 * number / DUE_SCHEDULES, 3)
                event = Reminded(number=number, due=due)
                eventbus.schedule(event, at=datetime.fromtimestamp(due, UTC))
        Relay(settings).drain()
        wait_until(lambda: fired() >= DUE_SCHEDULES, 120, scheduler.describe, interval=0.5)
        peak = _peak_megabytes(scheduler.pid)
        scheduler.stop()
    records = admin.read(admin.offset_ranges([reminders], 30), 30)
    late = [r.timestamp - round(json.loads(r.value or b"")["due"] * 1000) for r in records]
    yield Figure(f"start and replay of {count:,} schedules", f"{replay:.1f} s")
    yield Figure("scheduler's peak memory", f"{peak:.0f} MB", "< 200 MB", peak < 200)
    yield Figure("firing, least delay", f"{min(late)} ms", ">= 0 ms", min(late) >= 0)
    yield Figure("firing, greatest delay", f"{max(late)} ms", "< 1000 ms", max(late) < 1000)


def _write_future_schedules(bench: Bench, count: int) -> None:
    """The records that `schedule` makes, written straight to the topic to save minutes."""
    from eventbus.brokers.base import partition_for
    from eventbus.conf import get_connection
    from eventbus.outbox.records import prepare_record
    from eventbus.outbox.topics import SCHEDULE_PARTITIONS, schedule_topic
    from eventbus.scheduler.records import write_key, write_schedule

    settings, producer = get_connection(), bench.producer()
    topic, tomorrow = schedule_topic(settings, None).name, datetime.now(UTC) + timedelta(days=1)
    for number in range(count):
        at, id = tomorrow + timedelta(minutes=number * 7919 % 525_600), str(uuid.uuid4()).encode()
        parcel = prepare_record(Reminded(number=number), settings, None, at)
        key, value = write_key(id, parcel.event_id.encode()), write_schedule(at, parcel.record)
        producer.produce(topic, value, key, partition_for(id, SCHEDULE_PARTITIONS))
    assert producer.flush(300) == 0


def _peak_megabytes(pid: int) -> float:
    """Where there is no /proc, the present size stands in for the peak."""
    if (status := Path(f"/proc/{pid}/status")).exists():
        kibibytes = status.read_text().partition("VmHWM:")[2].split()[0]
    else:
        kibibytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)], text=True)
    return int(kibibytes) * 1024 / 1e6


@contextmanager
def _bench(scale: float) -> Iterator[Bench]:
    with ExitStack() as stack:

        def server(kind: Any, **options: Any) -> Any:
            url = os.environ.get(kind.variable())
            return kind.running_at(url) if url else stack.enter_context(kind(**options))

        kafka = server(Kafka, heap="1g", jvm_options=())
        postgres = server(Postgres, settings={"fsync": "on", "full_page_writes": "on"})
        database, namespace = postgres.create_database(), f"bench{uuid.uuid4().hex[:8]}"
        stack.callback(postgres.drop_database, database)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        text = SETTINGS.format(database=database, kafka=kafka.url, namespace=namespace)
        stack.enter_context(django_project(folder, text))
        yield Bench(kafka, namespace, folder, scale)


if __name__ == "__main__":
    sys.exit(
        run(
            __doc__,
            HEAD,
            _bench,
            {m.__name__: m for m in (drain, turns, checking, latency, schedules)},
        )
    )
