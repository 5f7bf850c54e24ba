"""Runs handlers: functions on `threads`, `coroutines` on an event loop, and tasks in `celery`.

Start with the interface in `base`, then `calls`, which every kind of handler is called through:

    Run -> executor -> calls.prepare -> Outcome
                         ^ your middleware and handler
"""

from collections.abc import Iterable

from eventbus.declare.handlers import Handler
from eventbus.executors.base import Executor
from eventbus.executors.celery import CeleryExecutor
from eventbus.executors.coroutines import CoroutineExecutor
from eventbus.executors.threads import ThreadExecutor

EXECUTORS: dict[str, type[Executor]] = {
    "thread": ThreadExecutor,
    "async": CoroutineExecutor,
    "celery": CeleryExecutor,
}
"""By `HandlerPolicy.pool`."""


def by_executor(handlers: Iterable[Handler]) -> dict[type[Executor], list[Handler]]:
    grouped: dict[type[Executor], list[Handler]] = {}
    for handler in handlers:
        grouped.setdefault(EXECUTORS[handler.policy.pool], []).append(handler)
    return grouped
