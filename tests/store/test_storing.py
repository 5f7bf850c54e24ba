"""What is stored is all there, on every database. `make test-all` runs these on each."""

from uuid import UUID

import pytest
from django.db import connection
from django.db.models.signals import post_delete, post_save, pre_delete, pre_save

from eventbus import GiveUp
from eventbus.brokers.base import OutgoingRecord, TopicSpec
from eventbus.models import DeadLetter, Ownership
from tests.consumer.conftest import Tick
from tests.store.test_dead_letters import broken, command  # noqa: F401

# ruff: noqa: F811


def test_every_event_behind_a_dead_letter_is_stored_and_replayed(rig, broken):
    """F33: MariaDB's uuid type refuses a quarter of all hashes."""
    rig.broker.admin().alter_topic(TopicSpec(name="clock", partitions=20), 5)
    broken.clocks = set("abcdefghijklmnop")
    for clock in broken.clocks:
        for number in range(20):
            rig.send(clock, number)
    rig.settle()
    assert (DeadLetter.objects.count(), Ownership.objects.count()) == (320, 20)

    broken.clocks = set()
    command("replay", "--all")
    rig.settle()

    assert sorted(broken.done, key=lambda each: each[0]) == [
        (clock, number) for clock in "abcdefghijklmnop" for number in range(20)
    ]
    assert not DeadLetter.objects.exists()


def test_rows_whose_keys_an_earlier_version_stored_as_zeros_are_worked_off(rig, broken):
    """F33"""
    for number in range(3):
        rig.send("a", number)
    rig.settle()
    rig.stop()
    DeadLetter.objects.filter(offset=1).update(identity=UUID(int=0))
    DeadLetter.objects.filter(offset=2).update(lane_id=UUID(int=0))

    broken.clocks = set()
    command("replay", "--all")
    rig.settle()

    assert (broken.done, DeadLetter.objects.count()) == ([("a", 0), ("a", 1), ("a", 2)], 0)


def test_large_events_are_stored_in_statements_that_the_server_takes(rig):
    """F56"""

    @rig.handler()
    def work(event: Tick):
        raise GiveUp("no")

    value = b'{"clock": "a", "padding": "%b"}' % (b"x" * 400_000)
    headers = [("ce_specversion", b"1.0"), ("ce_type", b"clock.ticked"), ("ce_source", b"/")]
    for number in range(60):
        record = OutgoingRecord("clock", b"a", value, [*headers, ("ce_id", b"%d" % number)])
        rig.broker.producer().send(record, lambda error: None)
    rig.settle()

    assert DeadLetter.objects.count() == 60
    assert DeadLetter.objects.last().record.value == value


def test_discarding_one_key_leaves_those_that_differ_only_in_case_or_spaces(rig, broken):
    broken.clocks = {"a", "A", "a "}
    for clock in broken.clocks:
        rig.send(clock)
    rig.settle()

    command("discard", "--key", "a")
    rig.settle()

    assert sorted(DeadLetter.objects.values_list("aggregate_id", flat=True)) == ["A", "a "]


@pytest.mark.parametrize("dedupe", [False, True])
def test_no_row_of_ours_reaches_a_projects_receivers(rig, dedupe):
    """F57"""
    senders, mended = [], []

    def receiver(sender, **kwargs):
        senders.append(sender)

    @rig.handler(dedupe=dedupe)
    def work(event: Tick):
        if not mended:
            raise GiveUp("no")

    for signal in (signals := [pre_save, post_save, pre_delete, post_delete]):
        signal.connect(receiver)
    try:
        rig.send("a")
        rig.send("a")
        rig.settle()
        mended.append(True)
        command("replay", "--all")
        rig.settle()
        rig.stop()
    finally:
        for signal in signals:
            signal.disconnect(receiver)

    assert (senders, DeadLetter.objects.count()) == ([], 0), connection.vendor
