import json
import uuid
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.forms import model_to_dict

from eventbus import GiveUp, Record
from eventbus.core.records import Partition
from eventbus.core.work import Delivery
from eventbus.models import DeadLetter, Ownership
from eventbus.operations.actions import dead_letters as actions
from eventbus.operations.health import dead_letters
from eventbus.store import identity
from tests.consumer.conftest import Tick
from tests.waiting import wait_until


def command(*arguments):
    output = StringIO()
    call_command("eventbus", "dead-letters", *arguments, stdout=output)
    return output.getvalue()


@pytest.fixture
def broken(rig):
    """A handler that fails for the clocks in `broken.clocks`, and notes the rest."""

    @rig.handler(name="h")
    def work(event: Tick):
        if event.clock in work.clocks:
            raise GiveUp("[bold]\x1b[31mno")
        work.done.append((event.clock, event.number))

    work.clocks, work.done = {"a"}, []
    return work


def test_a_hundred_replays_do_not_grow_the_row(rig, broken, monkeypatch):
    """F20"""
    monkeypatch.setattr("eventbus.consumer.store_thread._POLL_EVERY", 0.001)
    rig.send("a")
    rig.settle()
    before = DeadLetter.objects.get()

    for _ in range(100):
        wait_until(lambda: actions.replay(dead_letters.stored()), interval=0.002)
    rig.settle()

    after = DeadLetter.objects.get()
    assert after.failed_at > before.failed_at
    assert (after.pk, after.error, after.traceback) == (before.pk, before.error, before.traceback)
    assert model_to_dict(after, exclude=["failed_at"]) == model_to_dict(
        before, exclude=["failed_at"]
    )


def test_a_rewound_group_stores_nothing_twice_and_replays_in_order(rig, broken):
    for number in range(3):
        rig.send("a", number)
    rig.settle()
    rig.stop()
    rig.broker.admin().set_offsets("t.s", {Partition("clock", 0): 0}, 5)
    broken.clocks = set()
    command("replay", "--all")

    rig.settle()

    assert broken.done == [("a", 0), ("a", 1), ("a", 2)]


def test_an_owner_whose_claim_was_overwritten_claims_again(rig, broken):
    rig.settle()
    Ownership.objects.update(token=(usurper := uuid.uuid4()))

    rig.send("a")
    rig.send("b")
    rig.settle()

    assert (DeadLetter.objects.get().aggregate_id, rig.committed()) == ("a", 2)
    assert Ownership.objects.get().token not in (usurper, None)


def test_the_list_shows_outside_text_as_text(rig, broken):
    rig.send("a")
    rig.send("a", 1)
    rig.settle()

    assert "GiveUp: [bold]\\x1b[31mno" in command("list")
    listed = json.loads(command("list", "--json", "--subscriber", "s"))
    assert [(each["handler"], each["state"], each["offset"]) for each in listed] == [
        ("h", "failed", 0),
        ("h", "held", 1),
    ]
    assert json.loads(command("list", "--json", "--key", "b")) == []
    assert command("list", "--subscriber", "typo") == "No dead letter matches.\n"


def test_a_wrong_choice_changes_nothing(rig, broken):
    rig.send("a")
    rig.send("a", 1)
    rig.settle()
    failed, held = (str(row.pk) for row in DeadLetter.objects.order_by("offset"))

    for arguments, complaint in [
        ([], "Say what to discard"),
        ([failed, "999999"], "No dead letter has the id 999999"),
        (["9" * 30], "No dead letter has the id 999999"),
        ([held], f"{held} has not failed"),
        (["--key", "b"], "No dead letter matches"),
    ]:
        with pytest.raises(CommandError, match=complaint):
            command("discard", *arguments)

    assert sorted(DeadLetter.objects.values_list("state", flat=True)) == ["failed", "held"]


def test_stored_keys_are_made_as_they_always_were():
    partition = identity.partition_id("shop.billing", Partition("order", 3))
    record = Record("order", 3, 17, b"o-1", b"{}", [("ce_id", b"1")], 1_700_000_000_000)

    assert [
        partition.hex,
        identity.lane_id(partition, "o-1").hex,
        identity.delivery_id(partition, Delivery("open_invoice", "o-1", record)).hex,
    ] == [
        "8f59efda98b1bf0a0aa77cd21cb44d52",
        "9b1f882a0400ade3a8e6b50ad1807c39",
        "2e26237c99db0d3a5dc2dd8a702d0276",
    ]
