"""`subscribe()`, with a monitor beside it, so that the console can see it and pause it."""

from collections.abc import Callable, Iterable
from typing import Any

from eventbus.consumer.subscription import Subscription, subscription_plan
from eventbus.core.records import Record
from eventbus.operations.reporting.monitor import Monitor


def subscribe(
    subscriber_id: str,
    topics: str | Iterable[str],
    handler: Callable[[Record], Any],
    *,
    connection: str = "default",
) -> Subscription:
    """Gives `handler` each `Record` of `topics`, with a subscriber's order and guarantees."""
    plan = subscription_plan(subscriber_id, topics, handler, connection)
    return Subscription(plan, lambda service: Monitor([service], subscription=True))
