"""Handlers for the `shop` fixture that fail on demand, and shortcuts for the repair commands."""

import json

from eventbus import Event, GiveUp
from eventbus.models import DeadLetter
from tests.waiting import wait_until


class Step(Event, aggregate="order", key="order_id", name="order.stepped"):
    order_id: str
    step: int
    country: str = "SE"


def declare_taxes(shop, **options):
    """A handler that gives up on a country not in `shop.rates`, and notes the other events."""

    def work(event: Step):
        if event.country not in shop.rates:
            raise GiveUp(f"no tax rate for {event.country}")
        shop.seen.append((event.order_id, event.step))

    shop.rates = {"SE"}
    shop.declare(handler=work, **options)


def steps(shop, order):
    return [step for each, step in list(shop.seen) if each == order]


def failed(order):
    """Waits for the order's dead letter."""
    return wait_until(DeadLetter.objects.filter(aggregate_id=order, state="failed").first)


def logged(shop):
    """(summary, the aggregate ids) of each entry, oldest first."""
    entries = json.loads(shop.command("log", "--json"))[::-1]
    return [(e["summary"], [event["aggregate_id"] for event in e["events"]]) for e in entries]
