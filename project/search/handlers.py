"""A batch handler, on a subscriber with options of its own."""

from eventbus import Subscriber
from project.orders.events import OrderPlaced
from project.search.models import Entry

search = Subscriber("search", concurrency=2)


# It gets whatever is ready, up to 500, and never waits for a batch to fill.
@search.handler("order", batch=500)
def index_orders(events: list[OrderPlaced]) -> None:
    entries = [
        Entry(order_id=event.order_id, text=f"{event.product} {event.email} {event.country}")
        for event in events
    ]
    Entry.objects.bulk_create(entries, ignore_conflicts=True)
