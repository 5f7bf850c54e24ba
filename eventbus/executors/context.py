"""Which deliveries the running code is handling, for causation ids, logs and traces."""

from contextvars import ContextVar

from eventbus.core.work import Delivery

Unit = Delivery | list[Delivery]
"""What one call of a handler takes: a list for a batch handler."""

handling: ContextVar[Unit | None] = ContextVar("handling", default=None)


def members(unit: Unit) -> list[Delivery]:
    return unit if isinstance(unit, list) else [unit]
