from decimal import Decimal

import pytest

from project.billing import handlers as billing
from project.billing.models import TaxRate
from project.emails import provider
from project.orders.models import Order


@pytest.fixture(autouse=True)
def _shop(db, monkeypatch):
    TaxRate.objects.create(country="DE", percent=19)
    monkeypatch.setattr(billing, "SECONDS_TO_RENDER_AN_ITEM", 0)


@pytest.fixture(autouse=True)
def emails(monkeypatch):
    """The subject of each email, by its idempotency key: a provider drops repeats."""
    sent = {}

    async def send(to, subject, *, idempotency_key):
        sent[idempotency_key] = subject

    monkeypatch.setattr(provider, "send", send)
    return sent


@pytest.fixture
def order():
    return Order(
        id="o-1",
        email="customer@example.com",
        country="DE",
        product="Teapot",
        quantity=2,
        total=Decimal("100.00"),
    )
