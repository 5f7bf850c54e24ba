"""Calls a handler of any kind, and waits for its end."""

from concurrent.futures import Future
from typing import Any

from asgiref.sync import async_to_sync
from celery import states, uuid

from eventbus.conf import Connection
from eventbus.declare.handlers import Handler
from eventbus.executors.calls import isolated, prepare
from eventbus.executors.celery.eager import run_eagerly
from eventbus.executors.celery.routes import task_of
from eventbus.testing.transactions import as_if_autocommit
from eventbus.tracing.context import Unit


class InlineHandler:
    def __init__(self, handler: Handler, connection: Connection) -> None:
        self._handler = handler
        self._retries = 0
        kind = handler.policy.pool
        call = prepare(handler, connection, self._apply if kind == "celery" else handler.target)
        self._call = isolated(async_to_sync(call), handler) if kind == "async" else call

    def __call__(self, unit: Unit, retries: int) -> None:
        """`retries` is Celery's own count. A task that wants another raises `Retry`."""
        __tracebackhide__ = True
        self._retries = retries

        def attempt() -> None:
            __tracebackhide__ = True
            if isinstance(result := self._call(unit), Future):
                result.result()

        as_if_autocommit(attempt)

    def _apply(self, argument: Any) -> Any:
        __tracebackhide__ = True
        task, task_id = task_of(self._handler), uuid()

        def apply() -> Any:
            __tracebackhide__ = True
            ended = task.apply((argument,), task_id=task_id, retries=self._retries, throw=True)
            if ended.state == states.REJECTED:
                raise ended.result
            return ended.get()

        return run_eagerly(task, task_id, apply)
