"""The events of a saga's own topic. They are stored there, so their fields must stay readable."""

import types
from typing import TypeVar
from uuid import UUID

from eventbus.declare.events import Event

VERSION = 1
TIMEOUT = "eventbus.saga.timeout"
RETRY = "eventbus.saga.retry"

E = TypeVar("E", bound=Event)


class SagaTimeout(Event, key="key", internal=True):
    """Scheduled by `goto`. It counts only while the saga's row still has its `timeout_id`."""

    key: str
    state: str
    timeout_id: UUID
    version: int = VERSION


class SagaRetry(Event, key="lane", internal=True):
    """Offers a saga its kept events again, so that a failing one is retried like any delivery."""

    key: str
    kept_id: int
    lane: str
    """One for each kept event, so that its dead letter holds no timeout and no other retry."""
    version: int = VERSION


def on_aggregate(base: type[E], aggregate: str, name: str) -> type[E]:
    """The class that publishes `base` to one saga's topic."""
    options = {"aggregate": aggregate, "name": name}
    return types.new_class(
        base.__name__, (base,), options, lambda namespace: namespace.update(__module__=__name__)
    )


def schedule_id(timeout_id: UUID) -> str:
    return f"saga-timeout-{timeout_id}"
