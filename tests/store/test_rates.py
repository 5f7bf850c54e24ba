"""Bookings of a shared rate. `make test-all` runs these on each database."""

from datetime import timedelta

import pytest
from django.db.models import F

from eventbus import Rate
from eventbus.core.commands import BookRate
from eventbus.models import SharedRate
from eventbus.store.rates import book_rate, prune_rates
from tests.consumer.conftest import Tick


def book(events, rate=0.25, handler="h", group="g"):
    bookings = book_rate(group, BookRate(handler, rate, events), "default")
    return {tenant: (each.wait, each.events) for tenant, each in bookings.items()}


def about(seconds):
    """The database's clock runs on between two bookings."""
    return pytest.approx(seconds - 1.5, abs=1.5)


def test_each_booking_begins_where_the_last_one_ends(transactional_db):
    assert book({None: 2}) == {None: (0, 2)}
    assert book({None: 2}) == {None: (about(8), 2)}
    assert book({None: 1}) == {None: (about(6), 0)}


def test_tenants_handlers_and_groups_have_rates_of_their_own(transactional_db):
    book({"a": 2})
    tenants = ["A", "a\0", "é" * 5000, None]
    assert book(dict.fromkeys(tenants, 1)) == dict.fromkeys(tenants, (0, 1))
    assert book({"a": 1}, handler="other") == book({"a": 1}, group="other") == {"a": (0, 1)}
    assert book({"a": 1}) == {"a": (about(8), 1)}


def test_only_rows_that_are_long_past_are_pruned(transactional_db):
    book({"idle": 1})
    SharedRate.objects.update(booked_until=F("booked_until") - timedelta(minutes=2))
    book({"busy": 2})
    prune_rates("default")
    assert (SharedRate.objects.count(), book({"busy": 1})) == (1, {"busy": (about(8), 1)})


def test_a_consumer_books_for_many_tenants(rig):
    rig.configure(TENANT_HEADER="ce_tenant")
    seen = []

    @rig.handler(rate=Rate("50/s", per="tenant", shared=True))
    def work(event: Tick):
        seen.append(event.number)

    for number in range(1200):
        rig.send(f"c{number}", number, tenant=f"t{number % 600}")
    rig.settle()
    assert (sorted(seen), SharedRate.objects.count()) == (list(range(1200)), 600)
