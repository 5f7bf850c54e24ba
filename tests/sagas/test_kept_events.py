"""Events that come before their saga wants them."""

from datetime import timedelta

import msgspec
import pytest
from django.contrib.auth.models import Permission
from django.db import connection
from django.db.models import F

from eventbus import Defer, Envelope, GiveUp, Subscriber, publish
from eventbus.models import KeptEvent
from eventbus.operations.actions import dead_letters
from eventbus.operations.actions.sagas import discard_kept, retry_kept
from eventbus.operations.health.dead_letters import stored
from eventbus.sagas import on
from eventbus.sagas.definition import definition_of
from eventbus.sagas.service import queue_ready_events
from eventbus.testing import Bus
from tests.sagas.conftest import (
    HALF_AN_HOUR,
    Asked,
    CheckoutSteps,
    Noted,
    Placed,
    SaleEvent,
    Sent,
    Settled,
    Taken,
    asked,
    history,
    kept,
    saga,
)

pytestmark = pytest.mark.usefixtures("own_sagas")
MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize("twice", [False, True])
def test_early_events_are_kept_and_offered_after_each_transition(bus, twice):
    checkout, bus.twice = saga(CheckoutSteps), twice
    bus.deliver(Sent())
    bus.deliver(Taken())
    assert (kept(), checkout.objects.count()) == (["parcel.sent", "charge.taken"], 0)

    bus.deliver(Placed())

    assert [step for step, _, _ in history()] == ["placed", "paid", "sent"]
    assert (kept(), asked(bus), bus.scheduled) == ([], ["pay", "ship"], [])


def test_kept_events_run_in_order_of_arrival_and_block_nothing_meanwhile(bus):
    @saga
    class Checkout(CheckoutSteps):
        @on(Noted, state="shipping")
        def noted(self, event: Noted) -> None:
            self.log.append(event.note)
            self.total = F("total") + 1

    bus.deliver(Noted(note="1"), Noted(note="2"), Placed(total=0), Noted(note="3"))
    assert Checkout.objects.get().state == "paying"
    bus.deliver(Taken())

    assert Checkout.objects.values_list("log", "total").get() == (["1", "2", "3"], 3)


class Delayed(SaleEvent, name="sale.delayed"):
    by: timedelta


def test_a_kept_event_is_still_read_by_its_producers_conventions(bus):
    @saga
    class Checkout(CheckoutSteps):
        @on(Delayed, state="paying")
        def delayed(self, event: Delayed) -> None:
            self.total = event.by.seconds

    bus.deliver_record("sale", '{"by": 90.0}', key="s-1", headers={"__TypeId__": "sale.delayed"})
    bus.deliver(Placed())

    assert (Checkout.objects.get().total, kept()) == (90, [])


def test_if_missing_ignore_keeps_an_event_only_for_a_saga_that_exists(bus):
    @saga
    class Checkout(CheckoutSteps):
        @on(Settled, state="shipping", key="sale", if_missing="ignore")
        def settled(self, event: Settled) -> None: ...

    bus.deliver(Settled())
    assert kept() == []
    bus.deliver(Placed())
    bus.deliver(Settled())
    assert kept() == ["charge.settled"]


def test_what_is_still_kept_when_the_saga_finishes_goes_to_its_history(bus):
    saga(CheckoutSteps)
    bus.deliver(Placed(), Sent())
    bus.advance(HALF_AN_HOUR)

    assert (kept(), history()[-1]) == ([], ("ignored", "cancelled", "cancelled"))


def failing_checkout(faults):
    @saga
    class Checkout(CheckoutSteps):
        @on(Taken, state="paying", key="sale")
        def paid(self, event: Taken) -> None:
            self.log.append("taken")
            publish(Asked(sale=self.key, what="ship"))
            self.goto("shipping")
            if faults:
                faults.pop()()

        @on(Settled, key="sale")
        def settled(self, event: Settled) -> None:
            self.log.append(f"settled {event.charge}")

    return Checkout


def divide():
    return 1 / 0


def give_up():
    raise GiveUp("No such account.")


def swallow_a_failed_query():
    with pytest.raises(Exception, match="nowhere"), connection.cursor() as cursor:
        cursor.execute("SELECT * FROM nowhere")


def break_a_foreign_key():
    Permission.objects.create(codename="x", content_type_id=123456)


@pytest.mark.parametrize(
    "fault",
    [
        divide,
        pytest.param(swallow_a_failed_query, marks=pytest.mark.postgres),
        pytest.param(break_a_foreign_key, marks=pytest.mark.row_locks),
    ],
)
def test_a_kept_event_whose_step_raises_is_retried_and_undoes_nothing_else(bus, fault):
    """F27"""
    checkout, bus.production = failing_checkout([divide, divide, fault]), True
    bus.deliver(Taken())

    bus.deliver(Placed())
    assert checkout.objects.values_list("state", "log").get() == ("paying", [])
    assert (asked(bus), len(bus.scheduled)) == (["pay"], 1)
    assert "Error" in KeptEvent.objects.get().error
    bus.advance(MINUTE)

    assert checkout.objects.values_list("state", "log").get() == ("shipping", ["taken"])
    assert (asked(bus), kept(), bus.scheduled, bus.dead_letters) == (["pay", "ship"], [], [], [])


def test_a_kept_event_may_ask_to_wait_which_is_no_failure(bus):
    def wait():
        raise Defer(30)

    checkout, bus.production = failing_checkout([wait] * 20), True
    bus.deliver(Taken())
    bus.deliver(Placed())
    assert KeptEvent.objects.values_list("failed_in", "error").get() == ("paying", "")

    bus.advance(15 * MINUTE)

    assert (checkout.objects.get().state, bus.dead_letters) == ("shipping", [])


def test_a_test_sees_the_error_of_a_kept_events_step(bus):
    failing_checkout([divide] * 2)
    bus.deliver(Taken())
    with pytest.raises(ZeroDivisionError):
        bus.deliver(Placed())


@pytest.fixture
def failed(bus):
    """A kept payment is a dead letter, with two later events of its aggregate behind it."""
    checkout, bus.production = failing_checkout([give_up] * 2), True
    bus.deliver(Taken(), Settled())
    bus.deliver(Placed())
    bus.deliver(Settled(), Settled(charge="c-2"))
    return checkout


def test_a_kept_event_that_fails_for_good_holds_only_its_aggregate_until_a_replay(bus, failed):
    (letter,) = bus.dead_letters
    assert letter.error == "GiveUp: No such account."
    assert "This was the kept event 'charge.taken'" in letter.traceback
    assert failed.objects.get().log == ["settled c-2"]
    assert kept() == ["charge.taken", "charge.settled", "charge.settled"]
    queue_ready_events(definition_of(failed))
    bus.drain()
    assert len(bus.dead_letters) == 1

    bus.replay()

    assert failed.objects.get().log == ["settled c-2", "taken", "settled c-1", "settled c-1"]
    assert (kept(), bus.dead_letters) == ([], [])


def test_discarding_a_failed_kept_event_releases_those_behind_it(bus, failed):
    first = KeptEvent.objects.earliest("pk").pk

    assert discard_kept(definition_of(failed), "s-1", first).event_type == "charge.taken"
    assert discard_kept(definition_of(failed), "s-1", first) is None
    bus.drain()
    bus.replay()

    assert failed.objects.get().log == ["settled c-2", "settled c-1", "settled c-1"]
    assert ("discarded", "paying", "paying") in history()
    assert (kept(), bus.dead_letters) == ([], [])


def test_a_kept_event_outlives_the_dead_letter_of_its_retry(bus, failed):
    dead_letters.discard(stored("default"))
    bus.drain()

    retry_kept(definition_of(failed), "s-1", KeptEvent.objects.earliest("pk").pk)
    bus.drain()

    assert (failed.objects.get().state, kept()) == ("shipping", [])


def test_a_failed_kept_event_holds_no_timeout_and_is_offered_in_the_next_state(bus, failed):
    bus.advance(HALF_AN_HOUR)

    assert (asked(bus), kept()) == (["pay", "cancel", "refund"], [])


def test_what_a_kept_event_or_a_timeout_publishes_follows_from_its_own_cause(bus, settings):
    settings.EVENTBUS = {"default": {**settings.EVENTBUS["default"], "TENANT_HEADER": "tenant"}}
    own, seen = {}, {}

    @saga
    class Checkout(CheckoutSteps):
        @on(Noted)
        def noted(self, envelope: Envelope[Noted]) -> None:
            own["noted"] = envelope
            publish(Asked(sale=self.key, what="note"))

    audit = Subscriber("audit")

    @audit.handler("sale")
    def sales(envelope: Envelope[Placed | Noted]) -> None:
        seen[envelope.type] = envelope

    @audit.handler("request")
    def requests(envelope: Envelope[Asked]) -> None:
        seen[envelope.event.what] = envelope

    bus.deliver(Noted(), headers={"tenant": "early"})
    bus.deliver(Placed(), headers={"tenant": "acme"})
    bus.advance(HALF_AN_HOUR)

    noted, placed = seen["sale.noted"], seen["sale.placed"]
    assert (seen["note"].causation_id, seen["note"].correlation_id) == (noted.id, noted.id)
    assert (seen["pay"].causation_id, seen["cancel"].correlation_id) == (placed.id, placed.id)
    assert [seen[what].tenant for what in ("note", "pay", "cancel")] == ["early", "acme", "acme"]
    names = {"subscriber": "audit", "handler": noted.handler}
    assert msgspec.structs.replace(own["noted"], **names) == noted


def test_an_event_with_no_id_keeps_the_one_that_its_position_gave_it(bus, settings):
    settings.EVENTBUS = {
        "default": {
            **settings.EVENTBUS["default"],
            "AGGREGATES": {"charge": {"FORMAT": "json", "TYPE": "charge.taken"}},
        }
    }
    ids = []

    @Subscriber("audit").handler("charge")
    def audit(envelope: Envelope[Taken]) -> None:
        ids.append(envelope.id)

    @saga
    class Checkout(CheckoutSteps):
        def paid(self, envelope: Envelope[Taken]) -> None:
            ids.append(envelope.id)

    bus.deliver_record("charge", '{"sale": "s-1"}')
    bus.deliver(Placed())

    assert len(ids) == 2
    assert ids[0] == ids[1]


class _TakesSettled(CheckoutSteps):
    @on(Settled, state="shipping", key="sale")
    def settled(self, event: Settled) -> None:
        self.log.append(event.charge)


class _TakesSettledSooner(_TakesSettled):
    @on(Settled, state=("paying", "shipping"), key="sale")
    def settled(self, event: Settled) -> None:
        self.log.append(event.charge)


def test_a_release_that_adds_a_step_runs_the_events_that_the_last_one_kept(db):
    old = definition_of(saga(_TakesSettled))
    with Bus() as bus:
        bus.deliver(Placed(), Placed(sale="s-2"))
        bus.deliver(Settled(charge="old"), Settled(charge="old", sale="s-2"), Sent())
        queue_ready_events(old)
        assert not KeptEvent.objects.filter(is_queued=True).exists()

    new = saga(_TakesSettledSooner)
    with Bus() as bus:
        bus.deliver(Settled(charge="new"))
        assert dict(new.objects.values_list("key", "log")) == {"s-1": ["old", "new"], "s-2": []}
        queue_ready_events(definition_of(new))
        bus.drain()

    assert (new.objects.get(key="s-2").log, kept()) == (["old"], ["parcel.sent"])


def test_a_release_leaves_alone_the_kept_events_that_only_the_next_one_knows(db):
    saga(_TakesSettled)
    with Bus() as bus:
        bus.deliver(Settled())

    old = definition_of(saga(CheckoutSteps))
    with Bus() as bus:
        bus.deliver(Placed(), Taken(), Sent())
        assert retry_kept(old, "s-1", KeptEvent.objects.get().pk) is None

    assert (history()[-1], kept()) == (("sent", "shipping", "done"), ["charge.settled"])


def test_version_1_of_a_kept_event_stays_readable(bus):
    checkout = saga(CheckoutSteps)
    document = {
        "id": "e-1",
        "type": "charge.taken",
        "source": "bank",
        "time": None,
        "aggregate_id": "c-1",
        "attributes": None,
        "data": b'{"charge":"c-1","sale":"s-1"}',
        "topic": "charge",
        "partition": 0,
        "offset": 5,
        "timestamp": -1,
        "key": b"c-1",
        "headers": [["tenant", b"acme"], ["empty", None]],
    }
    KeptEvent.objects.create(
        saga="till.checkout",
        key="s-1",
        instance=-5946943931184730465,
        event_type="charge.taken",
        aggregate_type="charge",
        event_id="e-1",
        at="2030-01-01T00:00Z",
        lane=1,
        version=1,
        document=msgspec.msgpack.encode(document),
    )

    bus.deliver(Placed())

    assert checkout.objects.get().state == "shipping"
