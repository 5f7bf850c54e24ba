"""Events that have not left the outbox are waiting too. On Apache Kafka."""

import re
from datetime import timedelta
from html import unescape

import pytest
from django.db import OperationalError

from eventbus import Event, clock, publish, publish_many
from eventbus.conf import get_connection
from eventbus.models import OutboxRow
from eventbus.operations.health.rules import health_of
from eventbus.operations.metrics.outside import from_database
from eventbus.outbox.relay import Relay
from tests.operations.conftest import CONSOLE, confirm, text_of
from tests.waiting import wait_until


class Placed(Event, aggregate="order", key="order_id", name="order.stepped"):
    order_id: str
    step: int = 0


class Joined(Event, aggregate="member", key="member_id", name="member.joined"):
    member_id: str


def place(count):
    publish_many([Placed(order_id=f"o-{number}") for number in range(count)])


def place_an_hour_ago(monkeypatch):
    then = clock.now() - timedelta(hours=1)
    with monkeypatch.context() as patch:
        patch.setattr(clock, "now", lambda: then)
        place(1)


def test_with_no_lag_and_no_consumer_a_full_outbox_is_stopped(on_kafka, operator):
    shop = on_kafka
    shop.declare()
    assert "No consumer is running for 1 of 1 subscriber" in text_of(operator.get(CONSOLE))

    place(15)

    overview = text_of(operator.get(CONSOLE))
    assert "1 of 1 subscriber and the outbox need a look" in overview
    assert "shop Stopped No consumer is running, with 15 events waiting." in overview
    assert shop.lag("lag", "unsent", "status", "subscriber_status") == [
        (0, 15, "stopped", "stopped")
    ]
    assert "The outbox: Stopped. No relay is running, with 15 events" in shop.command("lag")
    samples = from_database(get_connection(), with_subscribers=True)
    verdicts = [s.labels for s in samples if s.name == "eventbus_subscriber_status" and s.value]
    assert verdicts == [("shop", "stopped")]


def test_a_live_consumer_without_a_relay_is_stopped_until_one_runs(on_kafka, serve):
    shop = on_kafka
    shop.declare()
    shop.start()
    place(2)
    assert health_of(shop.snapshot)[:2] == (
        "stopped",
        "No relay is running, with 2 events waiting in the outbox.",
    )

    serve(Relay(get_connection()))

    shop.wait_for_status("ok")
    wait_until(lambda: len(shop.seen) == 2)


def test_a_row_refused_for_a_missing_topic_stalls_only_its_own_readers(on_kafka, operator, serve):
    shop = on_kafka
    shop.declare()
    shop.start()
    publish_many([Joined(member_id="m-1"), Joined(member_id="m-1")])
    serve(Relay(get_connection()))

    wait_until(lambda: OutboxRow.objects.filter(error__startswith="The topic").exists())

    overview = text_of(operator.get(CONSOLE))
    assert "The outbox needs a look" in overview
    assert re.search(r'has not taken 1 event .* The topic "\S+member" does not exist', overview)
    assert shop.lag("subscriber_status") == [("ok",)]


def test_a_subscriber_whose_events_are_refused_is_stalled(on_kafka, serve):
    shop = on_kafka
    shop.declare(partitions=0)
    shop.create_topic(**{"max.message.bytes": "100"})
    shop.start()
    place(1)
    serve(Relay(get_connection()))

    assert "The broker has not taken 1 event" in shop.wait_for_status("stalled").reason
    assert shop.lag("lag", "status") == [(0, "stalled")]


def test_an_outbox_that_cannot_be_read_is_not_ok(shop, monkeypatch):
    def fail(connection):
        raise OperationalError("archive is down")

    shop.declare()
    monkeypatch.setattr("eventbus.outbox.status._databases", fail)
    assert health_of(shop.snapshot)[:2] == ("unknown", "The outbox cannot be read: archive is down")


def test_the_oldest_counts_its_time_in_the_outbox_wherever_it_is_now(on_kafka, monkeypatch):
    shop, an_hour = on_kafka, pytest.approx(3600, abs=300)
    shop.declare()
    place_an_hour_ago(monkeypatch)
    assert shop.lag("lag", "oldest_seconds") == [(0, an_hour)]

    Relay(get_connection()).drain()
    assert shop.lag("lag", "lag_seconds", "oldest_seconds") == [(1, an_hour, an_hour)]

    shop.slow.add("o-0")
    shop.start()
    running = shop.wait(lambda snapshot: next(iter(snapshot.owned.values())).pending)
    assert running.oldest == an_hour


def test_every_stuck_row_can_be_reached_and_a_retry_is_only_queued(shop, operator):
    shop.declare()
    place(131)
    publish(Placed(order_id="o-130"))
    first_of_each = list(OutboxRow.objects.order_by("id").values_list("id", flat=True)[:131])
    OutboxRow.objects.filter(id__in=first_of_each).update(state=OutboxRow.State.FAILED)

    pages = [operator.get(f"{CONSOLE}outbox/?page={number}") for number in (1, 2, 3)]

    listed = [order for page in pages for order in re.findall(r"o-\d+", text_of(page))]
    assert listed == [f"o-{number}" for number in range(131)]
    assert "101 to 131 of 131, oldest first" in text_of(pages[2])
    retry = unescape(re.findall(r'href="([^"]*retry/[^"]*)"', pages[2].content.decode())[-1])
    after = confirm(operator, retry)
    assert "is queued for another attempt" in after
    assert "No relay is alive, so nothing is sent until one starts." in after
    assert "101 to 131 of 131" in after
    assert OutboxRow.objects.get(retry_at__isnull=False).id == first_of_each[-1]
