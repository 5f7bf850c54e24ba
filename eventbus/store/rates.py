"""Books spans of time for a shared rate, by the database's clock."""

from datetime import timedelta

from django.db import connections
from django.db.models import F
from django.db.models.functions import Now
from django.utils import timezone

from eventbus.core.commands import Booking, BookRate
from eventbus.core.rates import book
from eventbus.core.work import Tenant
from eventbus.database.inserts import insert, upsert
from eventbus.database.waits import short_transaction
from eventbus.models import SharedRate
from eventbus.store import identity

TENANTS_A_TRANSACTION = 500
_KEPT_FOR = timedelta(minutes=1)
_LONG_AGO = timedelta(days=365)


def book_rate(group: str, request: BookRate, using: str) -> dict[Tenant, Booking]:
    """Takes two statements, and two more for tenants that have no row."""
    tenants = {
        identity.storable(identity.rate_id(group, request.handler, tenant), using): tenant
        for tenant in request.events
    }
    table = SharedRate.objects.using(using)
    # In the order of their keys, so that two processes cannot deadlock.
    locked = table.filter(id__in=tenants).order_by("id").select_for_update().annotate(now=Now())
    bookings = {}
    while True:
        with short_transaction(using):
            if connections[using].vendor == "sqlite":
                # Writing first takes SQLite's lock in the one way that waits for it.
                table.filter(id__in=tenants).update(booked_until=F("booked_until"))
            rows = list(locked.all())
            if len(rows) == len(tenants):
                for row in rows:
                    tenant, booked_for = (
                        tenants[row.id],
                        (row.booked_until - row.now).total_seconds(),
                    )
                    bookings[tenant], seconds = book(
                        request.rate, request.events[tenant], booked_for
                    )
                    row.booked_until = row.now + timedelta(seconds=seconds)
                upsert(SharedRate, rows, using)
                return bookings
        missing = sorted(tenants.keys() - {row.id for row in rows})
        with short_transaction(using):
            new = [SharedRate(id=id, booked_until=timezone.now() - _LONG_AGO) for id in missing]
            insert(new, using, unless_same="id")


def prune_rates(using: str) -> None:
    """Deletes the rows of tenants that have been idle, which mean the same as no row."""
    table = SharedRate.objects.using(using)
    with short_transaction(using):
        table.filter(booked_until__lt=Now() - _KEPT_FOR).delete()
