"""Threads and a Celery task. For one order they run in turn, so each can rely on the last."""

import time

from celery import shared_task

from eventbus import GiveUp, handler
from project.billing.models import Invoice, TaxRate
from project.orders.events import OrderCancelled, OrderPaid, OrderPlaced

SECONDS_TO_RENDER_AN_ITEM = 0.05


# An event can arrive twice. With dedupe, what this writes to the database happens once.
@handler("order", dedupe=True)
def open_invoice(event: OrderPlaced) -> None:
    rate = TaxRate.objects.filter(country=event.country).first()
    if rate is None:
        # Any other exception is retried. This one needs a person, so it is a dead letter at
        # once, and the order's later events are held until it is replayed.
        raise GiveUp(f"There is no tax rate for {event.country}. Add one, then replay.")
    Invoice.objects.create(
        order_id=event.order_id,
        quantity=event.quantity,
        net=event.total,
        tax=round(event.total * rate.percent / 100, 2),
    )


# Doing this twice is harmless, so it needs no dedupe.
@handler("order")
def close_invoice(event: OrderPaid | OrderCancelled) -> None:
    status = Invoice.Status.PAID if isinstance(event, OrderPaid) else Invoice.Status.VOID
    Invoice.objects.filter(order_id=event.order_id).update(status=status)


# It runs on a Celery worker, and its offset is committed only once it has succeeded there.
@handler("order")
@shared_task(time_limit=300)
def render_invoice(event: OrderPaid) -> None:
    invoice = Invoice.objects.get(order_id=event.order_id)
    time.sleep(invoice.quantity * SECONDS_TO_RENDER_AN_ITEM)  # Stands in for making a PDF.
    invoice.document = f"{invoice}: {invoice.net} and {invoice.tax} tax, paid with thanks."
    invoice.save(update_fields=["document"])
