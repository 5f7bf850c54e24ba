from datetime import timedelta
from decimal import Decimal

from project.orders.events import OrderPlaced
from project.webhooks import endpoints


def placed(order_id):
    return OrderPlaced(
        order_id=order_id,
        email="customer@example.com",
        country="DE",
        product="Teapot",
        quantity=1,
        total=Decimal(50),
    )


def test_a_closed_endpoint_is_called_later_and_holds_up_no_other_tenant(bus, monkeypatch):
    told, closed = [], {"bijou": 20}
    monkeypatch.setattr(endpoints, "closed_for", lambda tenant: closed.pop(tenant, 0))
    monkeypatch.setattr(endpoints, "post", lambda tenant, *event, **key: told.append(tenant))

    bus.deliver(placed("o-1"), headers={"tenant": "bijou"})
    bus.deliver(placed("o-2"), headers={"tenant": "acme"})
    assert told == ["acme"]

    bus.advance(timedelta(seconds=20))
    assert "bijou" in told
