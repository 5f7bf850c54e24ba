"""Each change and its event share a transaction, so there is never one without the other."""

from datetime import timedelta

from django.db import transaction

from eventbus import cancel, event_context, publish, schedule
from project.orders.events import OrderCancelled, OrderPaid, OrderPlaced, PaymentOverdue
from project.orders.models import Order

TIME_TO_PAY = timedelta(seconds=10)


@transaction.atomic
def place(order: Order) -> None:
    order.save(force_insert=True)
    # Whatever handlers go on to publish because of these events inherits the tenant.
    with event_context(headers={"tenant": order.tenant}):
        publish(
            OrderPlaced(
                order_id=order.id,
                email=order.email,
                country=order.country,
                product=order.product,
                quantity=order.quantity,
                total=order.total,
            )
        )
        schedule(PaymentOverdue(order_id=order.id), delay=TIME_TO_PAY, id=f"overdue-{order.id}")


@transaction.atomic
def pay(order: Order) -> bool:
    """False if the order is already paid or cancelled."""
    if not _close(order.id, Order.Status.PAID):
        return False
    publish(OrderPaid(order_id=order.id, email=order.email), headers={"tenant": order.tenant})
    cancel(f"overdue-{order.id}")
    return True


@transaction.atomic
def cancel_if_unpaid(order_id: str, reason: str) -> None:
    if _close(order_id, Order.Status.CANCELLED):
        publish(OrderCancelled(order_id=order_id, reason=reason))


def _close(order_id: str, status: Order.Status) -> bool:
    """One conditional update, so that of a payment and a cancellation only one can win."""
    return bool(Order.objects.filter(id=order_id, status=Order.Status.PLACED).update(status=status))
