"""F26, on Apache Kafka."""

import io
import threading
import time

import pytest
from confluent_kafka import Producer, TopicPartition
from django.core.management import CommandError, call_command
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext

from eventbus.brokers.base import BrokerUnavailable
from eventbus.brokers.memory import MemoryAdmin
from eventbus.core.records import Partition
from eventbus.operations.reporting import lag_samples
from tests.operations.conftest import CONSOLE, text_of


def test_an_idle_group_is_ok_and_a_paused_partition_shows_its_lag(on_kafka):
    shop = on_kafka
    shop.declare(partitions=2)
    shop.send("o-1", 0, 1)
    shop.start()
    shop.settle()
    assert shop.lag() == [(2, 2, 0, "ok"), (0, 0, 0, "ok")]

    shop.command("pause", "shop", "--partition", 1)
    shop.wait_until_paused(1)
    shop.send("o-2", 0, 1, 2, partition=1)
    assert shop.lag() == [(2, 2, 0, "ok"), (0, 3, 3, "paused")]


def test_with_no_commit_the_lag_is_what_the_log_holds(on_kafka):
    on_kafka.declare()
    on_kafka.send("o-1", 0, 1, 2)
    assert on_kafka.lag() == [(None, 3, 3, "stopped")]


def test_a_subscriber_that_will_start_at_the_end_owes_nothing(on_kafka):
    on_kafka.declare(start="latest")
    on_kafka.send("o-1", 0, 1, 2)
    assert on_kafka.lag() == [(None, 3, 0, "ok")]


def test_deleted_records_are_not_lag(on_kafka, kafka):
    shop, admin = on_kafka, kafka.admin()
    shop.declare()
    shop.send("o-1", *range(5))
    shop.admin.set_offsets(shop.group, {Partition(shop.topic, 0): 1}, 60)
    for deletion in admin.delete_records([TopicPartition(shop.topic, 0, 3)]).values():
        deletion.result(60)
    assert shop.lag() == [(1, 5, 2, "stopped")]


def test_with_every_consumer_dead_the_lag_is_known_in_events_and_in_seconds(on_kafka, kafka):
    shop = on_kafka
    shop.declare()
    shop.send("o-1", 0)
    shop.start()
    shop.settle()
    shop.stop()
    producer = Producer({"bootstrap.servers": kafka.bootstrap})
    for hours in (2, 1):
        producer.produce(shop.topic, b"{}", timestamp=int(time.time() - hours * 3600) * 1000)
    producer.flush(60)

    assert shop.lag() == [(1, 3, 2, "stopped")]
    assert shop.lag("lag_seconds") == [(pytest.approx(7200, abs=300),)]
    assert "shop: Stopped. No consumer is running, with 2 events waiting." in shop.command("lag")


def test_a_dead_broker_leaves_the_last_figures_and_no_credentials(shop, private_kafka, operator):
    shop.connect(private_kafka.url, OPTIONS={"sasl.password": "hunter2"})
    shop.declare()
    shop.send("o-1", *range(7))
    assert shop.lag("lag") == [(7,)]

    private_kafka.kill()

    pages = [operator.get(CONSOLE + path) for path in ("", "subscribers/shop/", "events/")]
    overview, subscriber, events = map(text_of, pages)
    assert "The broker does not answer. These are the last known figures, from" in overview
    assert "Lag 7 Oldest" in subscriber
    assert private_kafka.address in events
    assert not any(b"hunter2" in page.content for page in pages)
    assert shop.command("pause", "shop") == "shop is paused."


def test_a_call_that_never_returns_does_not_hold_the_page(shop, operator, monkeypatch):
    shop.declare()
    over = threading.Event()
    monkeypatch.setattr(MemoryAdmin, "positions", lambda *arguments: over.wait(300))
    monkeypatch.setattr("eventbus.management.subcommands.lag._TIMEOUT", 0.01)
    try:
        assert "no figures are stored" in text_of(operator.get(CONSOLE))
        with pytest.raises(CommandError, match="did not answer in time"):
            shop.command("lag", "--json")
    finally:
        over.set()


def test_a_missing_topic_is_not_passed_over_in_json(shop):
    shop.declare(partitions=0)
    out, errors = io.StringIO(), io.StringIO()
    call_command("eventbus", "lag", "--json", stdout=out, stderr=errors)
    assert out.getvalue() == "[]\n"
    assert errors.getvalue() == f'shop reads "{shop.topic}", which does not exist.\n'


def test_the_command_needs_no_database(shop, monkeypatch):
    def fail(*arguments):
        raise OperationalError("connection refused")

    shop.declare()
    shop.send("o-1", 0)
    monkeypatch.setattr(lag_samples, "load", fail)
    assert shop.lag() == [(None, 1, 1, "unknown")]


@pytest.mark.parametrize("path", ["", "subscribers/shop/"])
@pytest.mark.parametrize("partitions", [2, 1000])
def test_queries_and_broker_calls_do_not_grow_with_partitions(
    shop, operator, monkeypatch, path, partitions
):
    shop.declare(partitions=partitions)
    for number in range(partitions):
        shop.send("o-1", 0, partition=number)
    # A page that has run out of time leaves out the second call.
    for view in ("overview", "subscriber"):
        monkeypatch.setattr(f"eventbus.admin.{view}.BROKER_TIMEOUT", 60)
    calls = []
    for name in ("positions", "read"):
        real = getattr(MemoryAdmin, name)
        monkeypatch.setattr(MemoryAdmin, name, lambda *a, f=real: calls.append(f.__name__) or f(*a))

    with CaptureQueriesContext(connection) as queries:
        page = operator.get(CONSOLE + path)

    assert f"with {partitions:,} events waiting" in text_of(page)
    assert calls == ["positions", "read"]
    assert len(queries) <= (21 if connection.vendor == "mysql" else 20)
    assert len(page.content) < 100_000


def test_a_paused_partition_is_shown_beside_a_stalled_one(on_kafka, operator, monkeypatch):
    monkeypatch.setattr("eventbus.operations.health.stalls._STALLED_AFTER", 0.5)
    shop = on_kafka
    shop.declare(partitions=2)
    shop.slow.add("o-1")
    shop.send("o-1", 0)
    shop.command("pause", "shop", "--partition", 1)
    shop.start()

    shop.wait_for_status("stalled")

    paused = f"{shop.topic}[1] is paused, with 0 events waiting."
    for path in ("", "subscribers/shop/"):
        assert f"Paused {paused}" in text_of(operator.get(CONSOLE + path))
    assert f"Also: Paused. {paused}" in shop.command("lag")
    assert shop.lag("status", "also")[1] == ("paused", [{"status": "paused", "reason": paused}])


@pytest.mark.parametrize(
    ("arguments", "shown"), [([], "Paused by "), (["--partition", 0], "order[0] is paused.")]
)
def test_a_pause_is_shown_with_the_broker_down(shop, operator, monkeypatch, arguments, shown):
    def fail(*arguments):
        raise BrokerUnavailable("The broker does not answer.")

    shop.declare()
    monkeypatch.setattr(MemoryAdmin, "positions", fail)
    shop.command("pause", "shop", *arguments)

    for path in ("", "subscribers/shop/"):
        text = text_of(operator.get(CONSOLE + path))
        assert [each in text for each in ("Unknown", shown, "Resume")] == [True, True, True]
    with pytest.raises(CommandError, match="does not answer"):
        call_command("eventbus", "lag", stdout=(out := io.StringIO()))
    assert shown in out.getvalue()


def test_a_resume_starts_the_trend_again(on_kafka):
    shop = on_kafka
    shop.declare()
    shop.command("pause", "shop")
    shop.start()
    shop.wait_until_paused(0)
    paused = shop.snapshot
    assert (paused.rate, paused.catch_up) == (0, None)

    shop.slow.add("o-1")
    shop.send("o-1", 0)
    resumed_at = time.time()
    shop.command("resume", "shop")
    shop.wait_until_paused()

    snapshot = shop.snapshot
    assert snapshot.sample.trend[0].at < resumed_at < snapshot.trend[0].at
