"""Stand-ins for the payment provider and the warehouse, which answer after a while."""

from datetime import timedelta

from eventbus import handler, schedule
from project.partners.events import (
    PaymentRefunded,
    RefundRequested,
    ShipmentFailed,
    ShipmentRequested,
    ShipmentSent,
)

TIME_TO_SHIP = timedelta(seconds=5)
TIME_TO_REFUND = timedelta(seconds=20)


@handler("shipment", dedupe=True)
def ship(event: ShipmentRequested) -> None:
    if (event.product, event.quantity) == ("kettle", 3):
        failed = ShipmentFailed(order_id=event.order_id, reason="It is out of stock.")
        schedule(failed, delay=TIME_TO_SHIP)
    else:
        schedule(ShipmentSent(order_id=event.order_id), delay=TIME_TO_SHIP)


@handler("payment", dedupe=True)
def refund(event: RefundRequested) -> None:
    refunded = PaymentRefunded(payment_id=event.payment_id, order_id=event.order_id)
    schedule(refunded, delay=TIME_TO_REFUND)
