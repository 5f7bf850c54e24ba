"""A coroutine and a returned future.

No transaction can take an email back, so these pass on a key that is the same on every retry and
replay, by which the provider can drop a repeat.
"""

from concurrent.futures import Future

from eventbus import Envelope, handler
from project.emails import provider
from project.orders.events import OrderPaid, OrderPlaced


@handler("order", timeout=10)
async def confirm_order(envelope: Envelope[OrderPlaced]) -> None:
    event = envelope.event
    await provider.send(
        event.email, f"We have order {event.order_id}", idempotency_key=envelope.idempotency_key
    )


# The thread is free as soon as this returns. The event is done when the future is.
@handler("order")
def send_receipt(envelope: Envelope[OrderPaid]) -> Future[None]:
    event = envelope.event
    return provider.send_in_background(
        event.email, f"Receipt for {event.order_id}", idempotency_key=envelope.idempotency_key
    )
