"""A scheduled event is handled like any other."""

from eventbus import handler
from project.orders import checkout
from project.orders.events import PaymentOverdue


@handler("order")
def cancel_unpaid_order(event: PaymentOverdue) -> None:
    # Paying cancels the schedule, but it may have fired just before: look at the order again.
    checkout.cancel_if_unpaid(event.order_id, reason="It was not paid in time.")
