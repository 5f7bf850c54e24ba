"""Stored rows meet code in which handlers have been added, removed, renamed or moved."""

from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from eventbus import Envelope, GiveUp, Subscriber
from eventbus.consumer.config import subscriber_configs
from eventbus.consumer.service import SubscriberService
from eventbus.declare.registry import resolve_all
from eventbus.declare.subscribers import declared
from eventbus.models import DeadLetter
from eventbus.processes.supervisor import ServiceGaveUp
from tests.consumer.conftest import Tick
from tests.store.test_dead_letters import command


class Releases:
    """Each release declares handlers by name, which note (name, number) unless they are broken."""

    def __init__(self, rig):
        self.rig, self.done, self.keys, self.broken = rig, [], {}, set()

    def deploy(self, *names, subscriber="s", group=None, **options):
        self.rig.stop()
        declared.handlers.clear()
        declared.subscribers.clear()
        declare = Subscriber(subscriber, group=group).handler
        for name in names:
            declare("clock", name=name, **options)(self._work)

    def _work(self, envelope: Envelope[Tick]):
        self.keys[envelope.handler, envelope.id] = envelope.idempotency_key
        if envelope.handler in self.broken:
            raise GiveUp("broken")
        self.done.append((envelope.handler, envelope.event.number))

    def send(self, *numbers):
        for number in numbers:
            self.rig.send("a", number, id=f"e{number}")
        self.rig.settle()


@pytest.fixture
def shop(rig):
    return Releases(rig)


def states():
    rows = DeadLetter.objects.order_by("offset", "step")
    return list(rows.values_list("handler", "state", "error_type"))


def test_a_new_handler_never_gets_a_deleted_ones_dead_letters(shop, caplog):
    """F47"""
    shop.deploy("send_mail")
    shop.broken = {"send_mail"}
    shop.send(0, 1)
    shop.deploy("refund")

    call_command("eventbus", "dead-letters", "replay", "--all", stderr=(warned := StringIO()))
    shop.send()

    assert (shop.done, states()) == ([], [("send_mail", "failed", "NoHandler")] * 2)
    assert 'give the new handler renamed_from="send_mail"' in warned.getvalue()
    assert 'If that is a rename, add renamed_from="send_mail"' in caplog.text


def test_a_declared_rename_brings_the_dead_letters_the_inbox_and_the_idempotency_key(shop):
    """F47"""
    shop.deploy("charge", dedupe=True)
    shop.send(0)
    shop.broken = {"charge"}
    shop.send(1, 2)
    shop.deploy("charge_card", dedupe=True, renamed_from="charge")

    command("replay", "--all")
    shop.send(0, 3)

    assert shop.done == [("charge", 0), ("charge_card", 1), ("charge_card", 2), ("charge_card", 3)]
    assert shop.keys["charge_card", "e1"] == shop.keys["charge", "e1"]
    assert states() == []


def test_rows_of_a_handler_that_this_version_lacks_keep_holding_until_it_is_back(shop, caplog):
    """F48"""
    shop.deploy("old", "new")
    shop.broken = {"new"}
    shop.send(0, 1)
    shop.deploy("old")
    command("replay", "--all")
    shop.send(2)
    assert shop.done == [("old", 0)]
    assert "cannot run dead letter" in caplog.text

    shop.broken = set()
    shop.deploy("old", "new")
    shop.send(3)

    assert shop.done[1:] == [("new", 0), ("old", 1), ("new", 1), ("old", 2), ("old", 3), ("new", 3)]


def test_one_discard_drops_all_of_a_removed_handlers_rows(shop):
    """F48"""
    shop.deploy("gone", "kept")
    shop.broken = {"gone"}
    shop.send(0, 1, 2)
    shop.deploy("kept")
    command("replay", "--all")
    shop.send()

    command("discard", "--all")
    shop.send()

    assert (shop.done, states()) == ([("kept", 0), ("kept", 1), ("kept", 2)], [])


@pytest.mark.parametrize(
    ("before", "after"), [("open", "open"), ("billing.handlers.open", "invoices.handlers.open")]
)
def test_a_handler_that_has_moved_to_another_subscriber_is_refused_with_the_fix(
    shop, before, after
):
    """F49"""
    shop.deploy(before, dedupe=True)
    shop.send(0)
    shop.deploy(after, subscriber="invoices", dedupe=True)

    with pytest.raises(
        ServiceGaveUp, match=rf'@Subscriber\("s"\).handler\("clock", name="{before}"\)'
    ):
        SubscriberService(subscriber_configs()[0]).run()
    assert len(shop.done) == 1

    call_command("eventbus", "forget", "s", "--handler", before, stdout=StringIO())
    shop.send()
    assert shop.done == [(before, 0), (after, 0)]
    shop.deploy(before, dedupe=True)
    shop.send(1)
    assert shop.done[2:] == [(before, 1)], "old code may still start during the deploy"


def test_a_subscriber_that_keeps_its_group_may_be_renamed(shop):
    shop.deploy("open")
    shop.send(0)
    shop.deploy("open", subscriber="invoices", group="t.s")
    shop.send(1)

    assert shop.done == [("open", 0), ("open", 1)]


def test_forgetting_what_never_ran_is_refused(db):
    with pytest.raises(CommandError, match='No subscriber named "typo" has run any handler'):
        call_command("eventbus", "forget", "typo")


def test_two_handlers_cannot_claim_one_name(shop):
    shop.deploy("charge")
    declared.subscribers[0].handler("clock", name="b", renamed_from=["a", "charge"])(shop._work)

    assert [each.code for each in resolve_all().errors] == ["E123"]


def test_a_row_edited_by_hand_is_run_once_and_deleted(shop):
    shop.deploy("h")
    shop.broken = {"h"}
    shop.send(0)
    shop.broken = set()
    DeadLetter.objects.update(value=b'{"clock": "a", "number": 7}')

    command("replay", "--all")
    shop.send()

    assert (shop.done, states()) == ([("h", 7)], [])
