"""What the shop exchanges with its payment provider and its warehouse."""

from eventbus import Event


class PaymentEvent(Event, aggregate="payment", key="payment_id"):
    payment_id: str
    order_id: str


class PaymentTaken(PaymentEvent, name="payment.taken"):
    pass


class RefundRequested(PaymentEvent, name="payment.refund_requested"):
    pass


class PaymentRefunded(PaymentEvent, name="payment.refunded"):
    pass


class ShipmentEvent(Event, aggregate="shipment", key="order_id"):
    order_id: str


class ShipmentRequested(ShipmentEvent, name="shipment.requested"):
    product: str
    quantity: int


class ShipmentSent(ShipmentEvent, name="shipment.sent"):
    pass


class ShipmentFailed(ShipmentEvent, name="shipment.failed"):
    reason: str
