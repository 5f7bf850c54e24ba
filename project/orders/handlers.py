"""The checkout decides what becomes of an order. This only records it."""

from eventbus import handler
from project.orders.events import OrderCancelled, OrderPaid
from project.orders.models import Order


@handler("order")
def update_status(event: OrderPaid | OrderCancelled) -> None:
    status = Order.Status.PAID if isinstance(event, OrderPaid) else Order.Status.CANCELLED
    Order.objects.filter(id=event.order_id).update(status=status)
