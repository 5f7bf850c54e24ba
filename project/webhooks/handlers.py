"""Tells each tenant's server of its orders, no faster than that server can take."""

from eventbus import Defer, Envelope, Rate, handler
from project.orders.events import OrderCancelled, OrderPaid, OrderPlaced
from project.webhooks import endpoints


@handler("order", rate=Rate("20/s", per="tenant", shared=True))
def call_webhook(envelope: Envelope[OrderPlaced | OrderPaid | OrderCancelled]) -> None:
    if seconds := endpoints.closed_for(envelope.tenant):
        raise Defer(seconds)
    endpoints.post(
        envelope.tenant,
        envelope.type,
        envelope.event.order_id,
        idempotency_key=envelope.idempotency_key,
    )
