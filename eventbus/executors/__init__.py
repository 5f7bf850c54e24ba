"""Runs handlers: functions on `threads`, `coroutines` on an event loop, and tasks in `celery`.

Start with the interface in `base`, then `calls`, which every kind of handler is called through:

    Run -> executor -> calls.prepare -> Outcome
                         ^ your middleware and handler
"""

from collections.abc import Iterable

from django.utils.module_loading import import_string

from eventbus.declare.handlers import Handler
from eventbus.executors.base import Executor

# Imported on first use, so that a project with no Celery handler does not pay for Redis's client.
_EXECUTORS = {
    "thread": "eventbus.executors.threads.ThreadExecutor",
    "async": "eventbus.executors.coroutines.CoroutineExecutor",
    "celery": "eventbus.executors.celery.executor.CeleryExecutor",
}


def executor_for(handler: Handler) -> type[Executor]:
    executor: type[Executor] = import_string(_EXECUTORS[handler.policy.pool])
    return executor


def by_executor(handlers: Iterable[Handler]) -> dict[type[Executor], list[Handler]]:
    grouped: dict[type[Executor], list[Handler]] = {}
    for handler in handlers:
        grouped.setdefault(executor_for(handler), []).append(handler)
    return grouped
