"""What a customer does. `project/checkout/models.py` takes it from there."""

from django.db import transaction

from eventbus import event_context, publish
from project.orders.events import OrderPlaced
from project.orders.models import Order
from project.partners.events import PaymentTaken


# The order and its event share a transaction, so there is never one without the other.
@transaction.atomic
def place(order: Order) -> None:
    order.save(force_insert=True)
    # Whatever handlers go on to publish because of this event inherits both of these.
    with event_context(headers={"tenant": order.tenant}, correlation_id=order.id):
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


def pay(order: Order) -> None:
    """Stands in for the payment provider, which takes the money even if it is too late."""
    with event_context(headers={"tenant": order.tenant}, correlation_id=order.id):
        publish(PaymentTaken(payment_id=f"pay-{order.id}", order_id=order.id))
