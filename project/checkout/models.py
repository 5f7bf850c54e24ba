"""A saga: one row for each order, which follows it across three topics."""

from datetime import timedelta

from django.db import models

from eventbus import publish
from eventbus.sagas import Saga, on, on_timeout
from project.orders.events import OrderCancelled, OrderPaid, OrderPlaced
from project.partners.events import (
    PaymentRefunded,
    PaymentTaken,
    RefundRequested,
    ShipmentFailed,
    ShipmentRequested,
    ShipmentSent,
)

TIME_TO_PAY = timedelta(seconds=10)


class Checkout(Saga):
    states = ("paying", "shipping", "done", "cancelled", "refunding", "refunded")
    # An hour by default. This is short, so that the demo soon shows its stray payment.
    unmatched_after = timedelta(seconds=30)

    email = models.EmailField()
    product = models.CharField(max_length=100)
    quantity = models.PositiveIntegerField(default=0)
    payment_id = models.CharField(max_length=50, blank=True)

    @on(OrderPlaced, starts=True)
    def placed(self, event: OrderPlaced) -> None:
        self.email, self.product, self.quantity = event.email, event.product, event.quantity
        self.goto("paying", timeout=TIME_TO_PAY)

    # A payment can overtake its order, which is on another topic. It is then kept until now.
    @on(PaymentTaken, state="paying", key="order_id")
    def paid(self, event: PaymentTaken) -> None:
        self.payment_id = event.payment_id
        publish(OrderPaid(order_id=self.key, email=self.email))
        publish(ShipmentRequested(order_id=self.key, product=self.product, quantity=self.quantity))
        self.goto("shipping")

    @on(ShipmentSent, state="shipping")
    def sent(self, event: ShipmentSent) -> None:
        self.finish("done")

    @on_timeout("paying")
    def unpaid(self) -> None:
        publish(OrderCancelled(order_id=self.key, reason="It was not paid in time."))
        self.finish("cancelled")

    # The compensations: money that was taken for nothing goes back.

    @on(ShipmentFailed, state="shipping")
    def not_sent(self, event: ShipmentFailed) -> None:
        publish(OrderCancelled(order_id=self.key, reason=event.reason))
        self._refund()

    @on(PaymentTaken, state="cancelled", key="order_id")
    def paid_too_late(self, event: PaymentTaken) -> None:
        self.payment_id = event.payment_id
        self._refund()

    @on(PaymentRefunded, state="refunding", key="order_id")
    def refunded(self, event: PaymentRefunded) -> None:
        self.finish("refunded")

    def _refund(self) -> None:
        publish(RefundRequested(payment_id=self.payment_id, order_id=self.key))
        self.goto("refunding")
