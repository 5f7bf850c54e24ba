"""Consume Kafka in Django: typed handlers, ordered by aggregate, with nothing lost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eventbus.core.records import Record
from eventbus.core.retry import GiveUp, RetryAfter, RetryPolicy
from eventbus.declare.changes import Change, Tombstone
from eventbus.declare.envelope import Envelope
from eventbus.declare.events import Event
from eventbus.declare.subscribers import Subscriber, handler
from eventbus.publishing.errors import EventTooLarge, PublishFailed

if TYPE_CHECKING:
    from eventbus.executors.middleware import HandlerCall
    from eventbus.monitoring.subscribe import subscribe
    from eventbus.publishing.api import apublish, publish, publish_many
    from eventbus.runtime.subscription import Subscription
    from eventbus.scheduling.api import cancel, schedule

__all__ = [
    "Change",
    "Envelope",
    "Event",
    "EventTooLarge",
    "GiveUp",
    "HandlerCall",
    "PublishFailed",
    "Record",
    "RetryAfter",
    "RetryPolicy",
    "Subscriber",
    "Subscription",
    "Tombstone",
    "apublish",
    "cancel",
    "handler",
    "publish",
    "publish_many",
    "schedule",
    "subscribe",
]

# These need models, which cannot be imported while Django is still loading this package.
_LAZY = {
    "HandlerCall": "eventbus.executors.middleware",
    "Subscription": "eventbus.runtime.subscription",
    "apublish": "eventbus.publishing.api",
    "cancel": "eventbus.scheduling.api",
    "publish": "eventbus.publishing.api",
    "publish_many": "eventbus.publishing.api",
    "schedule": "eventbus.scheduling.api",
    "subscribe": "eventbus.monitoring.subscribe",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
