"""What the console and its commands say of changes in the code and in the topics."""

import json

import pytest

from eventbus import Envelope, Event, GiveUp, Subscriber
from eventbus.brokers.base import PartialAnswer, TopicSpec
from eventbus.declare.subscribers import declared
from eventbus.models import DeadLetter, Ownership
from tests.database.test_waits import frozen_peer
from tests.operations.conftest import CONSOLE, text_of
from tests.waiting import wait_until


class Placed(Event, aggregate="order", name="order.placed"):
    pass


def gives_up(envelope: Envelope[dict]):
    raise GiveUp("no")


def store_two(shop):
    shop.declare(handler=gives_up)
    shop.send("o-1", 0, 1)
    shop.start()
    shop.settle()
    shop.stop()


def test_discarding_all_of_one_connection_leaves_the_others(shop, settings, operator):
    """F34"""
    store_two(shop)
    default = settings.EVENTBUS["default"]
    settings.EVENTBUS = {"default": default, "analytics": default | {"URL": "memory://other"}}
    Subscriber("stats", connection="analytics").handler("order")(gives_up)

    told = shop.command("dead-letters", "discard", "--all", "--connection", "analytics")
    page = text_of(operator.get(f"{CONSOLE}dead-letters/?connection=analytics"))
    operator.post(f"{CONSOLE}dead-letters/discard/?all=1&connection=analytics", {"shown_at": 2**32})

    assert told == "0 dead letters will be discarded."
    assert "No dead letters" in page
    assert sorted(DeadLetter.objects.values_list("state", flat=True)) == ["failed", "held"]


def test_rows_of_no_current_subscriber_are_listed_apart_and_can_be_discarded(shop, operator):
    """F34"""
    store_two(shop)
    declared.handlers.clear()
    declared.subscribers.clear()

    assert "which no current subscriber has, has 2 events" in shop.command("dead-letters", "list")
    page = text_of(operator.get(f"{CONSOLE}dead-letters/"))
    assert "Of no current subscriber" in page and f"shop {shop.group} 2" in page
    shop.command("dead-letters", "discard", "--all")
    assert (
        len(json.loads(shop.command("dead-letters", "list", "--json", "--subscriber", "shop"))) == 2
    )

    shop.command("dead-letters", "discard", "--subscriber", "shop")

    assert not DeadLetter.objects.exists()


def test_an_unknown_event_type_is_logged_once_and_shown(shop, operator, caplog):
    """F50"""

    def work(event: Placed): ...

    shop.declare(handler=work)
    shop.send("o-1", 0, 1, 2)
    shop.start()
    shop.wait(lambda snapshot: any(report.unknown_types for report in snapshot.reports))

    assert caplog.text.count("passes over events of the type 'order.stepped'") == 1
    page = text_of(operator.get(f"{CONSOLE}subscribers/shop/"))
    assert 'It has passed over 3 events of the type "order.stepped"' in page


def test_added_partitions_are_shown(shop, operator):
    """F50"""
    shop.declare()
    shop.send("o-1", 0)
    shop.start()
    shop.wait(lambda snapshot: snapshot.partitions[0].committed == 1)

    shop.admin.alter_topic(TopicSpec(name=shop.topic, partitions=3), 60)

    for _ in range(2):
        page = text_of(operator.get(f"{CONSOLE}subscribers/shop/"))
        assert page.count("went from 1 to 3 partitions") == 1


@pytest.mark.row_locks
def test_a_wait_for_a_lock_is_a_stall_with_its_cause(shop):
    """F43"""
    shop.declare(handler=gives_up)
    shop.start()
    wait_until(lambda: Ownership.objects.exclude(token=None))

    with frozen_peer(lambda: Ownership.objects.update(deaths=0)):
        shop.send("o-1", 0)
        health = shop.wait_for_status("stalled")

    assert f"cannot store dead letters of {shop.topic}[0]" in health.reason
    shop.wait_for_status("dead_letters")


def test_a_partition_without_a_leader_hides_only_its_own_lag(shop, monkeypatch):
    """F45"""
    shop.declare(partitions=2)
    shop.send("o-1", 0, 1)
    first, second = shop.admin.positions({shop.group: [shop.topic]}, 5)

    def positions(*arguments):
        raise PartialAnswer("No leader.", missing=[second.partition], positions=[first])

    monkeypatch.setattr(type(shop.admin), "positions", positions)
    assert shop.snapshot.lag == 2
    shop.start()

    health = shop.wait_for_status("stalled")
    assert f"cannot answer for {shop.topic}[1]" in health.reason
