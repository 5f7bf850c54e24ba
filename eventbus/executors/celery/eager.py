"""Makes a task that runs through `Task.apply()` end as it would in a worker.

That is how the `bus` fixture and `task_always_eager` run tasks. Left to itself, Celery then
forgets a `retry(throw=False)`, and returns from `replace()`.
"""

from collections.abc import Callable
from typing import Any

from celery import states, uuid
from celery.exceptions import Ignore, Retry
from celery.result import allow_join_result

from eventbus.conf import Connection
from eventbus.core.retry import Defer
from eventbus.declare.handlers import Handler
from eventbus.executors.base import RetryScheduled
from eventbus.executors.calls import prepare
from eventbus.executors.celery import messages
from eventbus.executors.celery.internals import task_of
from eventbus.tracing.context import Unit

_retries: dict[str, list[Retry]] = {}
"""The retries that each running task has asked for, by task id."""


class RetryNotSent(Exception):
    """Takes the place of a `Retry` that no `self.retry()` of the handler's task has made."""

    def __str__(self) -> str:
        return f"{self.args[0]} raised Retry, which sends nothing. Call self.retry() instead."


class InlineTask:
    """A task as the `bus` fixture calls it: an `InlineCall`."""

    def __init__(self, handler: Handler, connection: Connection) -> None:
        self._handler = handler
        self._call = prepare(handler, connection, self._apply, shares_thread=True)
        self._retries = 0
        let_defer_through(task_of(handler))

    def __call__(self, unit: Unit, retries: int) -> object:
        __tracebackhide__ = True
        self._retries = retries
        try:
            return self._call(unit)
        except Retry as retry:
            error = retry.exc if isinstance(retry.exc, BaseException) else retry
            when: Any = retry.when or 0
            raise RetryScheduled(when, error) from None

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


def run_eagerly(task: Any, task_id: str, run: Callable[[], Any]) -> Any:
    """Calls `run`, which runs the task. Raises `Retry` if and only if the task asked for one."""
    __tracebackhide__ = True
    if not vars(task).get("eventbus_watched"):
        _watch(task)
    asked = _retries[task_id] = []
    try:
        result = run()
    except (Ignore, Retry) as error:
        if asked:
            raise asked[-1] from None
        if isinstance(error, Retry):
            raise RetryNotSent(task.name) from error
        raise
    finally:
        del _retries[task_id]
    if asked:
        raise asked[-1]
    return result


def let_defer_through(task: Any) -> None:
    """Keeps `autoretry_for=(Exception,)` from spending one of Celery's retries on a `Defer`."""
    if vars(task).get("eventbus_defers"):
        return
    own_retry = task.retry

    def retry(*args: Any, **kwargs: Any) -> Any:
        if isinstance(error := kwargs.get("exc"), Defer):
            raise error
        return own_retry(*args, **kwargs)

    task.retry, task.eventbus_defers = retry, True


def _watch(task: Any) -> None:
    """Wraps `retry` and `on_replace`. Only calls that `run_eagerly` makes are affected."""
    own_retry, own_on_replace = task.retry, task.on_replace

    def retry(*args: Any, **kwargs: Any) -> Any:
        asked = _retries.get(task.request.id)
        if asked is None:
            return own_retry(*args, **kwargs)
        try:
            asked.append(own_retry(*args, **kwargs))
        except Retry as error:
            asked.append(error)
            raise
        # Without a signature, which `apply()` would run at once if the task returned it.
        return Retry(exc=asked[-1].exc, when=asked[-1].when, is_eager=True)

    def on_replace(signature: Any) -> Any:
        if task.request.id not in _retries:
            return own_on_replace(signature)
        if messages.is_from_consumer(task.request.id, signature.args):
            retry(countdown=0)
        with allow_join_result():
            own_on_replace(signature)
        raise Ignore("Replaced by new task")

    task.retry, task.on_replace, task.eventbus_watched = retry, on_replace, True
