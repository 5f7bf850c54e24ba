"""Consume Kafka in Django: typed handlers, ordered by aggregate, with nothing lost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eventbus.core.records import Record
from eventbus.core.retry import Defer, GiveUp, RetryAfter, RetryPolicy
from eventbus.declare.envelope import Envelope
from eventbus.declare.events import Change, Event, Tombstone
from eventbus.declare.options import Rate
from eventbus.declare.subscribers import Subscriber, handler
from eventbus.outbox import EventTooLarge, InvalidEvent, PublishFailed
from eventbus.tracing.context import event_context

if TYPE_CHECKING:
    from eventbus.consumer.subscription import Subscription
    from eventbus.executors.middleware import HandlerCall
    from eventbus.operations.reporting.monitor import subscribe
    from eventbus.outbox.api import apublish, publish, publish_many
    from eventbus.scheduler.api import cancel, schedule

__all__ = [
    "Change",
    "Defer",
    "Envelope",
    "Event",
    "EventTooLarge",
    "GiveUp",
    "HandlerCall",
    "InvalidEvent",
    "PublishFailed",
    "Rate",
    "Record",
    "RetryAfter",
    "RetryPolicy",
    "Subscriber",
    "Subscription",
    "Tombstone",
    "apublish",
    "cancel",
    "event_context",
    "handler",
    "publish",
    "publish_many",
    "schedule",
    "subscribe",
]

# These need models, which cannot be imported while Django is still loading this package.
_LAZY = {
    "HandlerCall": "eventbus.executors.middleware",
    "Subscription": "eventbus.consumer.subscription",
    "apublish": "eventbus.outbox.api",
    "cancel": "eventbus.scheduler.api",
    "publish": "eventbus.outbox.api",
    "publish_many": "eventbus.outbox.api",
    "schedule": "eventbus.scheduler.api",
    "subscribe": "eventbus.operations.reporting.monitor",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
