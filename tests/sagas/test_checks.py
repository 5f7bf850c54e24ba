"""System checks for sagas."""

from datetime import timedelta

import pytest
from django.apps.registry import Apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import models

from eventbus import Envelope, Event, Subscriber
from eventbus.conf import get_connection
from eventbus.operations.actions.topics import apply_plan, plan_topics
from eventbus.sagas import Saga, on, on_timeout
from tests.sagas.conftest import CheckoutSteps, Noted, Placed, SaleEvent, Taken, saga

pytestmark = pytest.mark.usefixtures("only_own_declarations")


def found():
    return [
        f"{each.id[9:]} {each.msg} {each.hint}" for each in checks.run_checks(tags=["eventbus"])
    ]


def test_a_sound_saga_passes_eventbuss_checks_and_djangos():
    @saga
    class Checkout(CheckoutSteps):
        @on(Taken, key="sale")
        def otherwise(self, envelope: Envelope[Taken | Placed]) -> None:
            self.goto("shipping", timeout=None)

    assert (found(), Checkout.check()) == ([], [])


def test_a_saga_with_no_start():
    @saga
    class Checkout:
        @on(Placed)
        def placed(self, event: Placed) -> None: ...

    assert found() == [
        "E301 No event starts Checkout. Add starts=True to the @on(...) of the event that "
        "begins it."
    ]


def test_undeclared_states_and_a_timeout_with_no_step():
    @saga
    class Checkout(CheckoutSteps):
        @on(Noted, state=["paying", "shiping"])
        def noted(self, event: Noted) -> None:
            self.finish("canceled")

        @on_timeout("payng")
        def late(self) -> None:
            self.goto(state="shipping", timeout=timedelta(days=1))

    text = 'E302 Checkout.{} names the state "{}", which is not in `states`. Did you mean "{}"?'
    assert sorted(found()) == [
        text.format("late", "payng", "paying"),
        text.format("noted", "canceled", "cancelled"),
        text.format("noted", "shiping", "shipping"),
        'E306 Checkout.late sets a timeout for "shipping", but has no step for it. Add a method '
        'with @on_timeout("shipping").',
    ]


def takes_any(self, event): ...
def takes_nothing(self): ...
def takes_taken(self, event: Taken): ...
def takes_unknown(self, event: "Missing"): ...  # noqa: F821
async def is_coroutine(self, event): ...


@pytest.mark.parametrize(
    ("decorator", "method", "expected"),
    [
        (on(Noted, key="sael"), takes_any, 'E303 Checkout.more has key="sael", which is not a'),
        (on(Taken, state="done"), takes_any, "E303 Checkout.paid and .more find the saga of Taken"),
        (on(Taken, state="paying", key="sale"), takes_any, "E304 Checkout.paid and .more are both"),
        (on(SaleEvent), takes_any, "E304 Checkout.placed and .more are both the step for Placed"),
        (on(Placed, starts=True, state="done"), takes_any, "E304 Checkout.placed and .more"),
        (on_timeout("paying"), takes_nothing, "E304 Checkout.unpaid and .more are both"),
        (on(Noted), takes_nothing, "E305 Checkout.more cannot be called as a step."),
        (on_timeout("done"), takes_any, "E305 Checkout.more cannot be called as a step."),
        (on(Noted), takes_taken, "E305 Checkout.more is a step for Noted, but its argument"),
        (on(Noted), is_coroutine, "E305 Checkout.more is a coroutine"),
        (on(Noted), takes_unknown, "E112 The annotation of"),
    ],
)
def test_a_wrong_step(decorator, method, expected):
    copy = type(method)(method.__code__, method.__globals__)
    copy.__annotations__ = method.__annotations__
    saga(type("Steps", (CheckoutSteps,), {"more": decorator(copy)}))

    assert found()[0].startswith(expected)


def test_an_event_of_no_aggregate():
    class Loose(Event):
        pass

    @saga
    class Checkout(CheckoutSteps):
        @on(Loose)
        def loose(self, event): ...

    assert found()[0].startswith("E305 Checkout.loose is a step for Loose, which belongs to no")


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"states": "paying"}, "has states = 'paying'"),
        ({"states": ()}, "has states = ()"),
        ({"states": ("x" * 101,)}, "has states = ('xxx"),
        ({"saga_subscriber": "till"}, "has saga_subscriber = 'till'"),
        ({"unmatched_after": 60}, "has unmatched_after = 60"),
        ({"key": models.IntegerField()}, 'replaces the field "key" of Saga'),
    ],
)
def test_a_wrong_class(members, expected):
    meta = type("Meta", (), {"app_label": "till", "apps": Apps()})
    given = {"__module__": __name__, "Meta": meta, "states": ("paying",), **members}
    type("Checkout", (CheckoutSteps, Saga), given)

    (only,) = found()
    assert only.startswith(f"E300 Checkout {expected}")


def test_two_sagas_cannot_share_a_subscriber():
    shared = type("Steps", (CheckoutSteps,), {"saga_subscriber": Subscriber("till")})
    saga(shared), saga(shared, "Other")

    assert any('E300 Other shares the subscriber "till" with Checkout' in each for each in found())


class _OnlySagasElsewhere:
    def db_for_write(self, model, **hints):
        return "other" if model._meta.app_label == "till" else None

    def allow_migrate(self, db, app_label, **hints):
        return (db == "other") == (app_label == "till")


def test_a_sagas_database_needs_the_tables_of_eventbus(settings):
    settings.DATABASE_ROUTERS = [_OnlySagasElsewhere()]
    saga(CheckoutSteps)

    assert found()[0].startswith('E308 Checkout is in the database "other"')


@pytest.mark.parametrize(
    "declare",
    [
        lambda: on("sale.placed"),
        lambda: on(Placed | Taken),
        lambda: on(Placed, state=1),
        lambda: on(Placed, state=[]),
        lambda: on(Placed, key=len),
        lambda: on(Placed, starts="yes"),
        lambda: on(Placed, if_missing="drop"),
        lambda: on(Placed, starts=True, if_missing="ignore"),
        lambda: on_timeout(takes_nothing),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_written(declare):
    with pytest.raises(ImproperlyConfigured, match=r"@on.* was given .*\. Give it"):
        declare()


def test_topics_apply_creates_a_sagas_topic(settings):
    settings.EVENTBUS = {"default": {"URL": "memory://saga-topics", "SERVICE": "shop"}}
    saga(CheckoutSteps)

    (plan,) = plan_topics(get_connection())
    assert (plan.wanted.name, plan.wanted.partitions) == ("saga.till.checkout", 5)
    apply_plan(get_connection(), plan, add_partitions=False)
    assert not plan_topics(get_connection())[0].differs
