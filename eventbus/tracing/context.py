"""Which deliveries the running code is handling, for causation ids, logs and traces."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from eventbus.core.work import Delivery, Run

Unit = Delivery | list[Delivery]
"""What one call of a handler takes: a list for a batch handler."""

Call = Callable[[Unit], Any]

handling: ContextVar[Unit | None] = ContextVar("handling", default=None)

current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)
"""Set by the executors that run in the consumer's process, before a run's first call."""

step_database: ContextVar[str | None] = ContextVar("step_database", default=None)
"""The database of the saga step that is running, whose transaction `publish` joins."""


def members(unit: Unit) -> list[Delivery]:
    return unit if isinstance(unit, list) else [unit]
