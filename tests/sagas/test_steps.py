"""Steps, keys and timeouts, through the `bus` fixture."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db.models import F
from django.db.models.signals import post_save

from eventbus import Envelope, RetryPolicy, Subscriber, publish
from eventbus.models import InboxEntry, OutboxRow, SagaHistoryEntry
from eventbus.sagas import on, on_timeout
from eventbus.sagas.instance import UnknownToThisRelease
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
def test_a_checkout_goes_through_its_states_with_each_effect_once(bus, twice):
    checkout, bus.twice = saga(CheckoutSteps), twice

    bus.deliver(Placed(total=7))
    (timeout,) = bus.scheduled
    assert (timeout.event.key, timeout.event.state) == ("s-1", "paying")
    assert checkout.objects.get().state_timeout_at == timeout.at
    bus.deliver(Taken())
    bus.deliver(Sent())

    assert list(checkout.objects.values_list("key", "state", "state_is_final", "total")) == [
        ("s-1", "done", True, 7)
    ]
    assert bus.published == [Asked(sale="s-1", what="pay"), Asked(sale="s-1", what="ship")]
    assert history() == [
        ("placed", "", "paying"),
        ("paid", "paying", "shipping"),
        ("sent", "shipping", "done"),
    ]
    assert bus.scheduled == []


@pytest.mark.parametrize("twice", [False, True])
def test_a_timeout_cancels_and_a_late_payment_is_refunded(bus, twice):
    checkout, bus.twice = saga(CheckoutSteps), twice
    bus.deliver(Placed())
    bus.advance(29 * MINUTE)
    assert checkout.objects.get().state == "paying"

    bus.advance(MINUTE)
    bus.deliver(Taken())

    assert [event.what for event in bus.published] == ["pay", "cancel", "refund"]
    assert checkout.objects.values_list("state", "state_is_final").get() == ("cancelled", True)


def test_an_event_that_a_finished_saga_has_no_step_for_is_in_its_history(bus):
    @saga
    class Checkout(CheckoutSteps):
        @on(Noted)
        def noted(self, event: Noted) -> None:
            self.log.append(event.note)

    bus.deliver(Placed(), Noted(note="in time"))
    bus.advance(HALF_AN_HOUR)
    bus.deliver(Noted(note="late"))

    assert (Checkout.objects.get().log, kept()) == (["in time"], [])
    last = SagaHistoryEntry.objects.latest("pk")
    assert (last.outcome, last.event_type, last.to_state) == ("ignored", "sale.noted", "cancelled")
    assert bytes(last.data) == b'{"sale":"s-1","note":"late"}'


def test_a_step_that_raises_leaves_nothing_and_holds_its_aggregate_until_a_replay(bus):
    faults = [ValueError("No stock.")] * 2

    @saga
    class Checkout(CheckoutSteps):
        saga_subscriber = Subscriber("till", retry=RetryPolicy(attempts=2))

        @on(Placed, starts=True)
        def placed(self, event: Placed) -> None:
            CheckoutSteps.placed(self, event)
            if faults:
                raise faults.pop()

        @on(Noted)
        def noted(self, event: Noted) -> None:
            self.log.append(event.note)

    bus.production = True
    bus.deliver(Placed(), Noted(note="held"))
    bus.advance(MINUTE)

    assert [(row.handler, row.attempts) for row in bus.dead_letters] == [("till.sale", 2)]
    assert not Checkout.objects.exists()
    assert (asked(bus), bus.scheduled, history(), kept()) == ([], [], [], [])
    bus.replay()
    assert (Checkout.objects.get().log, asked(bus)) == (["held"], ["pay"])


def test_entering_a_state_again_restarts_its_timeout(bus):
    @saga
    class Checkout(CheckoutSteps):
        @on(Noted, state="paying")
        def extended(self, event: Noted) -> None:
            self.goto("paying", timeout=HALF_AN_HOUR)

    bus.deliver(Placed())
    bus.advance(20 * MINUTE)
    bus.deliver(Noted())
    assert len(bus.scheduled) == 1

    bus.advance(29 * MINUTE)
    assert asked(bus) == ["pay"]
    bus.advance(MINUTE)
    assert asked(bus) == ["pay", "cancel"]


@pytest.mark.parametrize("route", [["shipping"], ["shipping", "paying"], ["paying"]])
def test_a_timeout_that_fires_as_it_is_cancelled_does_nothing(bus, route):
    @saga
    class Checkout(CheckoutSteps):
        @on(Noted)
        def moved(self, event: Noted) -> None:
            self.goto(event.note, timeout=HALF_AN_HOUR if event.note == "paying" else None)

    bus.deliver(Placed())
    (fired,) = bus.scheduled
    bus.deliver(*(Noted(note=state) for state in route))

    bus.deliver(fired.event)

    assert (Checkout.objects.get().state, asked(bus)) == (route[-1], ["pay"])


def test_a_timeout_runs_once_though_its_step_stays_in_the_state(bus):
    @saga
    class Checkout(CheckoutSteps):
        def unpaid(self) -> None:
            self.log.append("reminded")

    bus.deliver(Placed())
    (timeout,) = bus.scheduled
    bus.advance(HALF_AN_HOUR)
    bus.deliver(timeout.event)

    assert Checkout.objects.values_list("log", "state_timeout_at").get() == (["reminded"], None)


def test_assigning_to_state_is_a_goto(bus):
    @saga
    class Checkout(CheckoutSteps):
        @on(Noted)
        def moved(self, event: Noted) -> None:
            self.state = event.note

    bus.deliver(Placed(), Noted(note="shipping"))
    assert (Checkout.objects.get().state, bus.scheduled) == ("shipping", [])
    with pytest.raises(ImproperlyConfigured, match='Did you mean "shipping"'):
        bus.deliver(Noted(note="shiping"))


def test_either_of_two_events_starts_it_and_both_run(bus):
    @saga
    class Checkout:
        @on(Placed, starts=True)
        @on(Taken, starts=True, key="sale")
        def count(self, event: Placed | Taken) -> None:
            self.total = F("total") + 1 if self.pk else 1

    bus.deliver(Taken(), Placed(), Placed())

    assert list(Checkout.objects.values_list("state", "total")) == [("paying", 3)]


def test_a_start_with_no_state_only_starts(bus):
    @saga
    class Checkout(CheckoutSteps):
        @on(Placed, starts=True, state=())
        def placed(self, event: Placed) -> None:
            self.total = event.total

    bus.deliver(Placed(total=1), Placed(total=2))

    assert (Checkout.objects.get().total, kept()) == (1, ["sale.placed"])


def test_a_step_that_names_the_state_wins_and_a_base_class_takes_its_subclasses(bus):
    @saga
    class Checkout:
        @on(SaleEvent, starts=True)
        def anywhere(self, envelope: Envelope[SaleEvent]) -> None:
            self.log.append(envelope.type)

        @on(Noted, state="paying")
        def here(self, event):
            self.goto("shipping")

    bus.deliver(Placed(), Noted(), Noted())

    assert Checkout.objects.get().log == ["sale.placed", "sale.noted"]


def test_keys_that_differ_in_case_spaces_or_accents_are_different_sagas(bus):
    checkout = saga(CheckoutSteps)
    keys = ["a", "A", "a ", "á", "%s'\\", "😀", "😁", "x" * 255]

    bus.deliver(*(Placed(sale=key) for key in keys))
    bus.deliver(Taken(sale="A"))

    assert dict(checkout.objects.values_list("key", "state")) == {
        key: "shipping" if key == "A" else "paying" for key in keys
    }
    assert checkout.objects.get(key="a ").key == "a "


@pytest.mark.parametrize(
    ("key", "cause"),
    [(None, "is empty"), ("", "is empty"), ("x" * 256, "up to 255"), ("a\0b", "no NUL")],
)
def test_an_event_with_no_usable_key_is_a_dead_letter_unless_it_may_be_ignored(bus, key, cause):
    """F17, F18"""

    @saga
    class Checkout(CheckoutSteps):
        @on(Settled, key="sale", if_missing="ignore")
        def settled(self, event: Settled) -> None: ...

    bus.production = True
    bus.deliver(Settled(sale=key), Taken(sale=key))

    (letter,) = bus.dead_letters
    assert (letter.event_type, letter.attempts, kept()) == ("charge.taken", 1, [])
    assert cause in letter.error


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda saga: saga.delete(), "deleted its saga"),
        (lambda saga: setattr(saga, "key", "other"), "changed its key"),
        (lambda saga: saga.goto("shipping", timeout=MINUTE), r'@on_timeout\("shipping"\)'),
        (lambda saga: saga.goto("paying", timeout=30), "takes a timedelta"),
        (lambda saga: (each for each in ()), "generator"),
    ],
)
def test_a_step_that_misuses_its_saga_fails(bus, misuse, error):
    @saga
    class Checkout(CheckoutSteps):
        @on(Noted)
        def noted(self, event: Noted) -> None:
            return misuse(self)

    with pytest.raises((ImproperlyConfigured, TypeError), match=error):
        bus.deliver(Placed(), Noted())
    assert Checkout.objects.values_list("key", "state").get() == ("s-1", "paying")


def test_a_step_reads_and_writes_fields_as_the_orm_does(bus):
    @saga
    class Checkout(CheckoutSteps):
        @on(Noted)
        def noted(self, event: Noted) -> None:
            self.log.append([repr(self.price), self.state_entered_at.tzname(), event.note])
            self.price += Decimal("0.25")

    bus.deliver(Placed())
    bus.advance(MINUTE)
    bus.deliver(Noted(note="50% 'é'"))

    row = Checkout.objects.get()
    assert (row.log, row.price) == ([["Decimal('1.00')", "UTC", "50% 'é'"]], Decimal("1.25"))
    assert row.touched_at >= row.state_entered_at + MINUTE


def test_a_step_saves_as_the_project_would(bus):
    saved = []

    def note(instance, created, **kwargs):
        saved.append((instance.state, created))

    @saga
    class Overridden(CheckoutSteps):
        def save(self, **options):
            self.log.append(self.state)
            super().save(**options)

    bus.deliver(Placed(sale="a"))
    bus.deliver(Taken(sale="a"))
    assert Overridden.objects.get().log == ["paying", "shipping"]

    del Overridden.__mro__[1].save
    post_save.connect(note, sender=Overridden)
    bus.deliver(Sent(sale="a"))
    assert saved == [("done", False)]


def test_a_row_that_the_project_has_made_itself_is_a_saga_like_any_other(bus):
    checkout = saga(CheckoutSteps)
    checkout.objects.create(key="s-1", state="shipping")

    bus.deliver(Sent())

    assert checkout.objects.get().state == "done"


def test_a_state_that_this_release_lacks_fails_the_event_until_it_is_known(bus):
    checkout = saga(CheckoutSteps)
    checkout.objects.create(key="s-1", state="packing")
    bus.production = True

    bus.deliver(Sent())
    assert (kept(), history()) == ([], [])
    checkout.objects.update(state="shipping")
    bus.advance(MINUTE)

    assert checkout.objects.get().state == "done"


def test_a_timeout_whose_step_this_release_lacks_is_not_dropped(bus):
    @saga
    class Checkout(CheckoutSteps):
        @on_timeout("shipping")
        def unpaid(self) -> None: ...

        @on(Placed, starts=True)
        def placed(self, event: Placed) -> None:
            self.goto("shipping", timeout=MINUTE)

    bus.deliver(Placed())
    (timeout,) = bus.scheduled
    Checkout.objects.update(state="paying")

    with pytest.raises(UnknownToThisRelease, match=r'@on_timeout\("paying"\)'):
        bus.deliver(
            type(timeout.event)(key="s-1", state="paying", timeout_id=timeout.event.timeout_id)
        )


def test_version_1_of_a_timeout_stays_readable_and_a_later_one_is_not_dropped(bus):
    checkout, timeout_id = saga(CheckoutSteps), "0f8fad5b-d9cb-469f-a165-70867728950e"
    checkout.objects.create(key="s-1", state="paying", state_timeout_id=timeout_id)

    def deliver(version):
        value = f'{{"key":"s-1","state":"paying","timeout_id":"{timeout_id}","version":{version}}}'
        headers = {"ce_specversion": "1.0", "ce_source": "shop", "ce_id": f"e-{version}"}
        headers["ce_type"] = "eventbus.saga.timeout"
        bus.deliver_record("saga.till.checkout", value, key="s-1", headers=headers)

    deliver(1)
    assert asked(bus) == ["cancel"]
    with pytest.raises(UnknownToThisRelease, match="cannot read version 2"):
        deliver(2)


class _SagasElsewhere:
    def db_for_write(self, model, **hints):
        return "other" if model._meta.app_label == "till" else None

    db_for_read = db_for_write


@pytest.mark.django_db(databases=["default", "other"])
def test_a_saga_on_a_second_database_has_its_whole_step_there(bus, settings):
    settings.DATABASE_ROUTERS = [_SagasElsewhere()]
    outboxes, faults = [], [ValueError("Not yet.")]

    @saga
    class Checkout(CheckoutSteps):
        def paid(self, event: Taken) -> None:
            publish(Asked(sale=self.key, what="ship"))
            outboxes.append(OutboxRow.objects.using("default").count())
            if faults:
                raise faults.pop()
            self.goto("shipping")

    bus.deliver(Taken())
    assert (kept("default"), kept("other")) == ([], ["charge.taken"])
    bus.deliver(Placed())

    assert (Checkout.objects.get().state, asked(bus)) == ("shipping", ["pay", "ship"])
    assert (outboxes, history("default"), len(history("other"))) == ([0, 0], [], 2)
    assert not InboxEntry.objects.using("default").exists()
    call_command("eventbus", "prune", "--days", "0")
    assert not InboxEntry.objects.using("other").exists()


def test_prune_deletes_only_sagas_that_finished_long_ago_and_only_if_asked(bus, capsys):
    checkout = saga(CheckoutSteps)
    bus.deliver(Placed(sale="old"), Placed(sale="open"), Placed(sale="new"))
    bus.deliver(Taken(sale="open"), Taken(sale="new"))
    bus.advance(timedelta(days=31))
    bus.deliver(Sent(sale="new"))

    call_command("eventbus", "prune")
    assert checkout.objects.count() == 3
    call_command("eventbus", "prune", "--sagas")

    assert "Deleted 1 finished saga of till.checkout." in capsys.readouterr().out
    assert {*checkout.objects.values_list("key", flat=True)} == {"open", "new"}
    assert {*SagaHistoryEntry.objects.values_list("key", flat=True)} == {"open", "new"}
