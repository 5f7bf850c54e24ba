from decimal import Decimal

from eventbus import Event


class OrderEvent(Event, aggregate="order", key="order_id"):
    """Each subscriber handles one order's events in the order they were published."""

    order_id: str


class OrderPlaced(OrderEvent, name="order.placed"):
    email: str
    country: str
    product: str
    quantity: int
    total: Decimal


class OrderPaid(OrderEvent, name="order.paid"):
    email: str


class OrderCancelled(OrderEvent, name="order.cancelled"):
    reason: str
