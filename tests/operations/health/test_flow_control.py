"""Waiting that a handler has asked for is no fault, and a tenant's trouble is its own. On Kafka."""

import pytest

from eventbus import Defer, Envelope, Rate, RetryPolicy
from eventbus.operations.health import stalls
from eventbus.operations.health.rules import health_of
from eventbus.operations.health.tenants import largest_tenants
from eventbus.operations.metrics.catalogue import CATALOGUE
from tests.operations.conftest import CONSOLE, text_of

STALLED_AFTER = 2.0


@pytest.fixture
def shop(shop, kafka, monkeypatch):
    monkeypatch.setattr(stalls, "_STALLED_AFTER", STALLED_AFTER)
    shop.connect(kafka.url, TENANT_HEADER="tenant")
    return shop


def pinned_for_long(shop):
    """A snapshot in which any other cause would have made a stall."""
    return shop.wait(lambda s: any(p.pinned_for > STALLED_AFTER for p in s.owned.values()))


def test_a_deferred_event_is_shown_with_its_time_and_is_no_failure(shop, operator):
    def work(envelope: Envelope[dict]):
        if envelope.aggregate_id == "<b>o-1":
            raise Defer(600)

    shop.declare(handler=work)
    shop.send("<b>o-1", 0, 1, tenant="acme")
    shop.send("o-2", 0, tenant="acme")
    shop.start()

    snapshot = pinned_for_long(shop)

    (deferred,) = snapshot.deferred
    assert (deferred.aggregate_id, deferred.behind, deferred.error) == ("<b>o-1", 1, "")
    assert deferred.age > 1
    assert shop.lag("status", "subscriber_status", "deferred") == [("deferred", "deferred", 1)]
    assert "work has deferred <b>o-1 for " in shop.command("lag")
    page = text_of(operator.get(f"{CONSOLE}subscribers/shop/"))
    assert "Behind it <b>o-1 order.stepped, of the tenant acme work" in page
    assert "What is in the way" not in page


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"debounce": 600}, "waiting for its aggregate to be quiet"),
        ({"rate": "1/h"}, "waiting for its rate"),
        ({"rate": Rate("1/h", per="aggregate")}, "waiting for its rate"),
        ({"rate": Rate("1/h", per="tenant")}, "waiting for its rate"),
        ({"batch": 100, "wait": 600}, "waiting for its batch to fill"),
    ],
    ids=["debounce", "rate", "an aggregate's rate", "a tenant's rate", "batch"],
)
def test_a_wait_that_the_handler_has_asked_for_is_no_stall(shop, options, reason):
    def one(envelope: Envelope[dict]):
        pass

    def many(envelopes: list[Envelope[dict]]):
        pass

    shop.declare(handler=many if "batch" in options else one, handler_options=options)
    shop.send("o-1", 0, 1, 2, tenant="acme")
    shop.start()

    assert health_of(pinned_for_long(shop))[:2] == (
        "ok",
        f"o-1 is taking a while: it is {reason} in work.",
    )


@pytest.mark.slow
def test_a_deferred_event_does_not_hide_a_hung_one_behind_it(shop):
    def work(envelope: Envelope[dict]):
        if envelope.aggregate_id == "o-1":
            raise Defer(600)
        shop.hold(envelope.aggregate_id)

    shop.declare(handler=work)
    shop.slow.add("o-2")
    shop.send("o-1", 0)
    shop.send("o-2", 0)
    shop.start()

    assert shop.wait_for_status("stalled").reason.startswith("o-2 has been stuck for ")


def test_one_tenants_open_breaker_is_not_everyones(shop, operator):
    def work(envelope: Envelope[dict]):
        if envelope.tenant == "acme":
            raise OSError("acme's webhook is down")

    shop.declare(partitions=2, handler=work, handler_options={"retry": RetryPolicy(attempts=99)})
    shop.send_many([f"o-{number}" for number in range(30)], tenant="acme")
    shop.send("o-99", 0, tenant="beta", partition=1)
    shop.start()

    shop.wait(lambda snapshot: any(each.tenant_outages for each in snapshot.handlers))

    assert health_of(pinned_for_long(shop))[:2] == (
        "backing_off",
        'work keeps failing for the tenant "acme". OSError: acme\'s webhook is down',
    )
    assert shop.lag("status") == [("backing_off",), ("ok",)]
    assert "acme Backing off 30" in text_of(operator.get(f"{CONSOLE}subscribers/shop/"))


def test_a_big_tenants_backlog_in_the_database_is_still_waiting(shop, operator):
    def work(envelope: Envelope[dict]):
        pass

    shop.declare(handler=work, handler_options={"rate": Rate("1/h", per="tenant")}, max_pending=20)
    shop.send_many([f"o-{number}" for number in range(101)], tenant="acme")
    shop.send_many(["b-1", "b-2", "b-3"], tenant="beta")
    shop.start()

    def waiting(snapshot):
        return [(each.tenant, each.waiting) for each in largest_tenants(snapshot)]

    snapshot = shop.wait(lambda s: s.stored.draining and waiting(s) == [("acme", 100), ("beta", 2)])

    assert (health_of(snapshot).status, snapshot.stored.held) == ("draining", 0)
    assert snapshot.oldest > 0
    assert "Most waiting: acme 100 · beta 2" in text_of(operator.get(CONSOLE))
    assert ["shop", "acme", "100"] in [line.split()[:3] for line in shop.command("lag").split("\n")]


def test_no_metric_has_a_label_for_each_tenant():
    assert not [each.name for each in CATALOGUE.values() if "tenant" in each.labels]
