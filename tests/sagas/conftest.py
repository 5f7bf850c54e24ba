"""Sagas that a test declares. They share one table, as the releases of one saga would."""

from datetime import timedelta

import pytest
from django.apps.registry import Apps
from django.db import connections, models

from eventbus import Event, publish
from eventbus.declare import registry
from eventbus.declare.events import named_events
from eventbus.declare.subscribers import declared
from eventbus.models import KeptEvent, SagaHistoryEntry
from eventbus.sagas import Saga, on, on_timeout
from tests.isolating import isolated_declarations

HALF_AN_HOUR = timedelta(minutes=30)
NAME = "till.checkout"


class SaleEvent(Event, aggregate="sale", key="sale"):
    sale: str | None = "s-1"


class Placed(SaleEvent, name="sale.placed"):
    total: int = 42


class Noted(SaleEvent, name="sale.noted"):
    note: str = ""


class ChargeEvent(Event, aggregate="charge", key="charge"):
    charge: str | None = "c-1"
    sale: str | None = "s-1"


class Taken(ChargeEvent, name="charge.taken"):
    pass


class Settled(ChargeEvent, name="charge.settled"):
    pass


class Sent(Event, aggregate="parcel", key="parcel", name="parcel.sent"):
    parcel: str = "p-1"
    sale: str = "s-1"


class Asked(Event, aggregate="request", key="sale", name="request.made"):
    sale: str
    what: str


class Fields(Saga):
    states = ("paying", "shipping", "done", "cancelled")
    total = models.IntegerField(default=0)
    log = models.JSONField(default=list)
    price = models.DecimalField(max_digits=6, decimal_places=2, db_default=1, db_column="Cost")
    touched_at = models.DateTimeField(auto_now=True)

    class Meta:
        abstract = True


class CheckoutSteps:
    @on(Placed, starts=True)
    def placed(self, event: Placed) -> None:
        self.total = event.total
        publish(Asked(sale=self.key, what="pay"))
        self.goto("paying", timeout=HALF_AN_HOUR)

    @on(Taken, state="paying", key="sale")
    def paid(self, event: Taken) -> None:
        publish(Asked(sale=self.key, what="ship"))
        self.goto("shipping")

    @on(Sent, state="shipping", key="sale")
    def sent(self, event: Sent) -> None:
        self.finish("done")

    @on_timeout("paying")
    def unpaid(self) -> None:
        publish(Asked(sale=self.key, what="cancel"))
        self.finish("cancelled")

    @on(Taken, state="cancelled", key="sale")
    def paid_too_late(self, event: Taken) -> None:
        publish(Asked(sale=self.key, what="refund"))


def saga(steps, name="Checkout"):
    """Makes a class of steps the saga's present release, in place of any earlier one."""
    declared.handlers[:] = [
        each for each in declared.handlers if not (each.saga and each.saga.__name__ == name)
    ]
    options = {"app_label": "till", "db_table": "till_checkout", "apps": Apps()}
    meta = type("Meta", (Saga.Meta,), options)
    return type(name, (steps, Fields), {"__module__": __name__, "Meta": meta})


def asked(bus):
    return [event.what for event in bus.published if isinstance(event, Asked)]


def history(using="default"):
    rows = SagaHistoryEntry.objects.using(using).order_by("pk")
    return [(row.step or row.outcome, row.from_state, row.to_state) for row in rows]


def kept(using="default"):
    rows = KeptEvent.objects.using(using).order_by("pk")
    return list(rows.values_list("event_type", flat=True))


@pytest.fixture(scope="session")
def saga_table(django_db_setup, django_db_blocker):
    """The model of the table, which is in every database that the tests have."""
    with isolated_declarations(), django_db_blocker.unblock():
        model = saga(CheckoutSteps)
        for connection in connections.all():
            if connection.settings_dict["NAME"] == connection.settings_dict["TEST"]["NAME"]:
                with connection.schema_editor() as editor:
                    editor.create_model(model)
    return model


@pytest.fixture
def own_sagas(saga_table, only_own_declarations, monkeypatch, request):
    own = [cls for cls in named_events() if cls.__module__ in (__name__, request.module.__name__)]
    monkeypatch.setattr(registry, "named_events", lambda: iter(own))


@pytest.fixture
def committed_sagas(own_sagas, saga_table, transactional_db):
    """For a test that commits: Django empties only the tables of installed apps."""
    yield
    saga_table.objects.all().delete()
