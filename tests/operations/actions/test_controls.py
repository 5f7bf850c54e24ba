import threading
from datetime import UTC, datetime

import pytest
from django.core.management import CommandError
from django.db import OperationalError

from eventbus import subscribe
from eventbus.brokers.base import BrokerUnavailable
from eventbus.brokers.memory import MemoryAdmin
from eventbus.core.records import Partition
from eventbus.models import Control
from eventbus.operations.actions import controls
from eventbus.operations.health.subscribers import known_subscribers, subscriber_named
from eventbus.operations.reporting import controls as stored_controls
from tests.operations.conftest import CONSOLE, confirm, text_of
from tests.waiting import wait_until


@pytest.fixture(params=["kafka", "nats"])
def on_each_broker(request, shop):
    shop.connect(request.getfixturevalue(request.param).url)
    return shop


def test_a_pause_holds_from_the_first_record_and_only_its_partition(shop):
    shop.declare(partitions=2)
    shop.send("o-1", 0, 1)
    shop.send("o-2", 0, partition=1)
    shop.command("pause", "shop", "--partition", 0)

    shop.start()
    shop.settle()
    assert shop.seen == [("o-2", 0)]

    assert shop.command("resume", "shop") == "shop is resumed."
    wait_until(lambda: shop.seen == [("o-2", 0), ("o-1", 0), ("o-1", 1)])


def test_nothing_runs_until_the_pauses_have_been_read(shop, monkeypatch):
    def load(*arguments, real=stored_controls.load):
        if threading.current_thread().name.startswith("monitor") and next(failures, None):
            raise OperationalError("connection refused")
        return real(*arguments)

    failures = iter([True] * 4)
    monkeypatch.setattr(stored_controls, "load", load)
    shop.declare()
    shop.send("o-1", 0)
    shop.command("pause", "shop")

    shop.start()
    shop.settle()

    assert (shop.seen, list(failures)) == ([], [])


def test_a_running_subscriber_is_paused_moved_and_resumed(on_each_broker):
    shop = on_each_broker
    shop.declare()
    shop.send("o-1", 0, 1, 2)
    shop.start()
    shop.settle()
    second = shop.snapshot.partitions[0].start + 1

    shop.command("pause", "shop")
    shop.wait_until_paused(0)
    output = shop.command("seek", "shop", "--offset", second, "--yes")
    assert "2 events will be handled again.\nshop will move within seconds" in output
    shop.wait(lambda snapshot: snapshot.lag == 2 and not snapshot.controls.seeks)
    assert len(shop.seen) == 3

    shop.slow.add("o-1")
    shop.command("resume", "shop")
    shop.wait_until_paused()
    assert "2 events left to handle again" in shop.wait_for_status("rewound").reason
    shop.slow.clear()
    shop.settle()
    assert [step for _, step in shop.seen] == [0, 1, 2, 1, 2]


def test_a_stopped_subscriber_is_moved_at_once_to_a_time(on_each_broker):
    shop = on_each_broker
    shop.declare()
    shop.send("o-1", 0, 1)
    written = datetime.now(UTC).timestamp()
    wait_until(lambda: datetime.now(UTC).timestamp() > written + 0.005)
    between = datetime.now(UTC)
    wait_until(lambda: datetime.now(UTC).timestamp() > between.timestamp() + 0.005)
    shop.send("o-1", 2)

    output = shop.command("seek", "shop", "--time", between.isoformat(), "--yes")

    assert output.endswith("2 events will be skipped, and never handled.\nshop has been moved.")
    assert shop.lag("lag") == [(1,)]


def test_a_waiting_seek_comes_before_the_next_owners_first_record(shop):
    shop.declare()
    shop.send("o-1", 0, 1, 2)
    config, partition = subscriber_named("shop"), Partition(shop.topic, 0)
    for offset in (1, 2):
        controls._row(config, Control.Kind.SEEK, partition, "someone", offset).save()

    shop.start()
    shop.settle()

    assert (shop.seen, Control.objects.count()) == ([("o-1", 2)], 0)


def test_a_waiting_seek_is_shown_and_can_be_dropped(shop, operator):
    def wait_to_seek():
        controls._row(
            subscriber_named("shop"), Control.Kind.SEEK, Partition(shop.topic, 0), "", 1
        ).save()

    shop.declare()
    shop.command("pause", "shop")
    wait_to_seek()
    assert shop.command("seek", "shop", "--cancel") == "Cancelled 1 waiting seek."
    wait_to_seek()
    page = f"{CONSOLE}subscribers/shop/"
    assert "A seek of 1 partition is waiting" in text_of(operator.get(page))
    assert "The seek is dropped." in confirm(operator, f"{page}seek/cancel/")
    assert [row.kind for row in Control.objects.all()] == ["pause"]


def test_the_admin_seeks_by_time_without_time_zones(on_each_broker, operator, settings):
    shop, settings.USE_TZ = on_each_broker, False
    shop.declare()
    shop.send("o-1", 0, 1)
    preview = operator.get(f"{CONSOLE}subscribers/shop/seek/?to=time&time=2099-01-01T00:00")
    assert "2 events will be skipped" in text_of(preview)


@pytest.mark.parametrize("number", [-1, 2**31])
def test_an_impossible_partition_is_refused_with_the_broker_down(shop, monkeypatch, number):
    def fail(*arguments):
        raise BrokerUnavailable("The broker does not answer.")

    shop.declare()
    monkeypatch.setattr(MemoryAdmin, "positions", fail)
    with pytest.raises(CommandError, match=f"cannot have a partition {number}."):
        shop.command("pause", "shop", "--partition", number)
    assert Control.objects.count() == 0


def test_the_preview_counts_what_is_finished_above_a_pinned_commit(shop):
    shop.declare()
    shop.slow.add("o-1")
    shop.send("o-1", 0)
    shop.send("o-2", 0, 1, 2)
    shop.start()
    shop.wait(lambda snapshot: snapshot.partitions[0].finished == 3)

    def effect(*target):
        return shop.command("seek", "shop", *target, "--dry-run").splitlines()[-1]

    assert effect("--earliest") == "3 events will be handled again."
    assert effect("--latest") == "1 event will be skipped, and never handled."
    assert effect("--offset", 2) == (
        "Up to 2 events will be handled again; up to 1 event will be skipped, and never handled."
    )


def test_a_subscription_can_be_seen_and_paused(shop):
    shop.declare()
    records = []
    with subscribe("audit", "order", records.append):
        wait_until(lambda: [config.name for config in known_subscribers()] == ["audit", "shop"])
        assert shop.command("pause", "audit") == "audit is paused."
    shop.send("o-1", 0)

    with subscribe("audit", "order", records.append):
        wait_until(lambda: shop.lag("owner")[0] != (None,))
        assert (shop.lag("lag", "status")[0], records) == ((1, "paused"), [])
        shop.command("resume", "audit")
        wait_until(lambda: len(records) == 1)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("pause shp", 'No subscriber is named "shp". Did you mean "shop"?'),
        ("pause shop --partition 2", "has no partition 2. Give one from 0 to 1."),
        ("pause shop --topic order", "--topic needs --partition."),
        ("resume shop --partition 0 --topic x", 'shop does not read "x".'),
        ("seek shop --offset 0 --yes", "An offset belongs to one partition."),
        ("seek shop --offset 9 --partition 0 --yes", "has no offset 9. Give one from 0 to 1."),
        ("seek shop --time noon", "'noon' is not a time"),
        ("seek shop --latest", "Nothing was moved. Add --yes to go ahead."),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(shop, arguments, error):
    shop.declare(partitions=2)
    shop.send("o-1", 0)
    with pytest.raises(CommandError) as raised:
        shop.command(*arguments.split())
    assert error in str(raised.value)
    assert (Control.objects.count(), shop.lag("committed")) == (0, [(None,), (None,)])
