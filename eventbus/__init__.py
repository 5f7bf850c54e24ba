"""Consume Kafka in Django: typed handlers, ordered by aggregate, with nothing lost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eventbus.core.records import Record
from eventbus.core.retry import GiveUp, RetryAfter, RetryPolicy
from eventbus.declare.envelope import Envelope
from eventbus.declare.events import Event
from eventbus.declare.subscribers import Subscriber, handler

if TYPE_CHECKING:
    from eventbus.executors.middleware import HandlerCall
    from eventbus.runtime.subscription import Subscription, subscribe

__all__ = [
    "Envelope",
    "Event",
    "GiveUp",
    "HandlerCall",
    "Record",
    "RetryAfter",
    "RetryPolicy",
    "Subscriber",
    "Subscription",
    "handler",
    "subscribe",
]

# These need models, which cannot be imported while Django is still loading this package.
_LAZY = {
    "HandlerCall": "eventbus.executors.middleware",
    "Subscription": "eventbus.runtime.subscription",
    "subscribe": "eventbus.runtime.subscription",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
