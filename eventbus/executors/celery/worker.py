"""The worker's side: wraps handlers' tasks, so that each takes a lease and reports its end."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import Any

from billiard.process import current_process
from celery import current_task, signals
from celery.exceptions import Ignore, Reject, Retry

from eventbus.conf import Connection, get_connection
from eventbus.core.retry import Defer, RetryPolicy
from eventbus.core.work import Delivery, Failure
from eventbus.declare.handlers import Handler
from eventbus.declare.registry import resolve_all
from eventbus.executors.calls import prepare
from eventbus.executors.celery import messages
from eventbus.executors.celery.attempts import WORKER_ID, Stale, TaskAttempt, renewer
from eventbus.executors.celery.broker import is_outage, set_worker_timeouts
from eventbus.executors.celery.eager import RetryNotSent, let_defer_through, run_eagerly
from eventbus.executors.celery.internals import has_custom_call, rebuild_tracer, task_of
from eventbus.executors.celery.messages import TaskMessage
from eventbus.executors.celery.redis_connection import RedisConnection, logger
from eventbus.executors.celery.redis_state import RedisState, ReportDetail
from eventbus.executors.celery.settings import redis_location
from eventbus.executors.failures import failure_of
from eventbus.tracing.context import Call

_ANY_RETRY = 2**31

_handlers: dict[tuple[str, str, str], Handler] = {}
_wrapped_tasks: set[Any] = set()


def set_up_worker(app: Any, *, retrace: bool) -> None:
    """Readies a worker for every Celery handler. `retrace` if its tracers are already built."""
    if retrace and _wrapped_tasks:
        return
    found = resolve_all()
    for error in found.errors:
        logger.error("%s", error)
    handlers = [h for each in found.handlers.values() for h in each if h.policy.pool == "celery"]
    if handlers:
        set_worker_timeouts(app)
    for task in register_handlers(handlers, app):
        if retrace:
            rebuild_tracer(task, app)


def register_handlers(handlers: Sequence[Handler], app: Any = None) -> list[Any]:
    """Wraps the handlers' tasks, and returns those that were not wrapped before."""
    signals.task_prerun.connect(_before_task)
    signals.task_postrun.connect(_after_task)
    signals.before_task_publish.connect(_before_publish)
    signals.task_failure.connect(_failed)
    signals.task_revoked.connect(_revoked)
    signals.task_unknown.connect(_unknown)
    fresh = []
    for handler in handlers:
        task = task_of(handler)
        task = app.tasks.get(task.name, task) if app else task
        _handlers[task.name, handler.subscriber.name, handler.name] = handler
        if task not in _wrapped_tasks:
            _wrapped_tasks.add(task)
            _intercept(task)
            let_defer_through(task)
            fresh.append(task)
    return fresh


def _intercept(task: Any) -> None:
    """Puts a `_TaskWrapper` around all the user's code, a base class's `__call__` included."""
    if has_custom_call(task):
        method = type(task).__call__

        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return entry(*args, **kwargs) if self is task else method(self, *args, **kwargs)

        entry = _TaskWrapper(task, functools.partial(method, task))
        type(task).__call__ = call
    else:
        task.run = functools.update_wrapper(_TaskWrapper(task, task.run), task.run, updated=())


class _TaskWrapper:
    """Runs a consumer's task as a `TaskAttempt`. Any other call goes straight to the body."""

    def __init__(self, task: Any, body: Callable[..., Any]) -> None:
        self._task, self._body = task, body
        self._calls: dict[Handler, Call] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        request = self._task.request
        if not messages.is_from_consumer(request.id, args):
            return self._body(*args, **kwargs)
        message = messages.read_task_message(args[0])
        handler = _handlers.get((self._task.name, message.subscriber, message.handler))
        if handler is None:
            raise LookupError(_not_a_handler(message))
        deliveries = messages.unpack(message)
        request.args = [messages.Unprintable(args[0])]
        attempt = TaskAttempt(_state(self._task.app, message), message, deliveries, request)
        request.eventbus_attempt = attempt
        if not attempt.start():
            raise Stale("eventbus: this copy of the task is stale")
        try:
            result = self._call(handler, message, deliveries, attempt)
        except BaseException as error:
            _conclude(attempt, error, handler)
            if isinstance(error, Defer):
                # Celery would log anything else as an error, and call `on_failure`.
                raise Ignore("eventbus: the handler has deferred its event") from None
            raise
        _conclude(attempt, None, handler)
        if attempt.ignore is not None:
            raise attempt.ignore
        return result

    def _call(
        self,
        handler: Handler,
        message: TaskMessage,
        deliveries: list[Delivery],
        attempt: TaskAttempt,
    ) -> Any:
        """Middleware, the inbox and the task's body. It returns once they have committed."""
        if handler not in self._calls:
            connection = get_connection(message.connection)
            self._calls[handler] = prepare(handler, connection, self._run_body, shares_thread=True)
        attempt.require_lease()
        result = self._calls[handler](deliveries if handler.policy.batch else deliveries[0])
        return result.result() if isinstance(result, Future) else result

    def _run_body(self, argument: Any) -> Any:
        """Runs inside the transaction of `dedupe`, which commits unless this raises."""
        request = self._task.request
        attempt: TaskAttempt = request.eventbus_attempt
        body = functools.partial(self._body, argument, **request.kwargs)
        attempt.require_lease()
        try:
            result = run_eagerly(self._task, request.id, body) if request.is_eager else body()
        except Ignore as ignore:
            # Also how `self.replace()` ends a task. It is a success, so it must not roll back.
            attempt.ignore, result = ignore, None
        except Reject as reject:
            # How `self.retry()` says that the broker is down. The consumer sends the retry then.
            broker_is_down = any(map(is_outage, reject.args))
            if attempt.countdown is None or not broker_is_down:
                raise
        except Retry as retry:
            if request.is_eager:
                attempt.countdown = 0.0
            elif attempt.countdown is None:
                raise RetryNotSent(self._task.name) from retry
            raise
        if attempt.countdown is not None:
            # After retry(throw=False) the inbox row must go, or the retry would be skipped.
            raise Retry("The task has sent a retry of itself")
        return result


def _conclude(attempt: TaskAttempt, error: BaseException | None, handler: Handler) -> None:
    """Decides the report. Middleware may have swallowed the error that said what happened."""
    if attempt.lapsed:
        attempt.conclude("refused")
    elif attempt.countdown is not None and isinstance(error, Retry | Ignore | None):
        cause = getattr(error, "exc", None)
        failure = failure_of(cause, RetryPolicy()) if isinstance(cause, BaseException) else None
        attempt.conclude("retry", failure)
    elif error is None or isinstance(error, Ignore):
        attempt.conclude("done")
    elif isinstance(error, SystemExit) and current_process().name != "MainProcess":
        # A hard limit or a termination looks like this. The parent reports which it was.
        return
    else:
        attempt.conclude("failed", failure_of(error, handler.policy.retry))


def _not_a_handler(message: TaskMessage) -> str:
    return (
        f'This worker has no handler {message.handler} in the subscriber "{message.subscriber}". '
        "Restart it with the code that the consumer runs."
    )


def _state(app: Any, message: TaskMessage) -> RedisState:
    connection = get_connection(message.connection)
    return RedisState(_redis(app, connection, message.lease), connection, message.group)


@functools.cache
def _redis(app: Any, connection: Connection, lease: float) -> RedisConnection:
    if (location := redis_location(app, connection)) is None:
        raise LookupError(f'This worker lacks EVENTBUS["{connection.alias}"]["REDIS_URL"].')
    url, options = location
    return RedisConnection(url, lease, **options)


def _before_task(task: Any, task_id: str, args: Any, **_: Any) -> None:
    if task not in _wrapped_tasks and messages.is_from_consumer(task_id, args):
        # A receiver cannot stop a task, but one without its argument cannot start.
        taken = [args.pop()]
        failure = Failure("LookupError", _not_a_handler(messages.read_task_message(taken[0])))
        _report_failure(task.app, task_id, taken, task.request.retries, failure)


def _after_task(task: Any, **_: Any) -> None:
    """Only now have the task's `on_success`, `on_failure` and `after_return` run."""
    if attempt := task.request.get("eventbus_attempt"):
        attempt.end()


def _before_publish(sender: str, headers: dict[str, Any], body: Any, **_: Any) -> None:
    """Notices a running task that sends a retry of itself, with `self.retry()` or otherwise."""
    task: Any = current_task
    attempt = task.request.get("eventbus_attempt") if task else None
    if attempt is None:
        return
    same_id = headers.get("id") == attempt.task_id
    is_retry = same_id and (headers.get("retries") or 0) > attempt.retries
    if not is_retry:
        # Its own message again would be ignored as a stale copy, or run without the fence.
        same_message = isinstance(body, tuple) and messages.is_from_consumer(
            attempt.task_id, body[0]
        )
        if not (same_message and (same_id or sender == task.name)):
            return
        headers["id"], headers["retries"] = attempt.task_id, attempt.retries + 1
    headers["argsrepr"] = attempt.argsrepr
    attempt.countdown = 0.0
    if eta := headers.get("eta"):
        wait = datetime.fromisoformat(eta).astimezone(UTC) - datetime.now(UTC)
        attempt.countdown = max(wait.total_seconds(), 0.0)


def _failed(sender: Any, task_id: str, exception: BaseException, args: Any, **_: Any) -> None:
    request = sender.request
    if not request.get("eventbus_attempt") and messages.is_from_consumer(task_id, args):
        error = getattr(exception, "exc", exception)
        # Before Celery 5.7 the main process has no request, and so no count of retries.
        retries = request.retries if request.id == task_id else _ANY_RETRY
        _report_failure(sender.app, task_id, args, retries, failure_of(error, RetryPolicy()))


def _revoked(sender: Any, request: Any, expired: bool, **_: Any) -> None:
    if messages.is_from_consumer(request.id, request.args):
        text = "The task expired before it started." if expired else "The task was revoked."
        failure = Failure("TaskRevokedError", text)
        _report_failure(sender.app, request.id, request.args, request.retries, failure)


def _unknown(sender: Any, message: Any, name: str, id: str, **_: Any) -> None:
    if str(id).startswith(messages.TASK_ID_PREFIX) and messages.is_from_consumer(
        id, message.decode()[0]
    ):
        text = f"The worker {sender.hostname} does not know the task {name}."
        retries = message.headers.get("retries")
        _report_failure(
            sender.app, id, message.decode()[0], retries, Failure("NotRegistered", text)
        )


def _report_failure(
    app: Any, task_id: str, args: Any, retries: int | None, failure: Failure
) -> None:
    """Fails a task that cannot report for itself, once none of its code can be running.

    Celery announces a hard limit or a termination before the child is dead, and announces the
    end of a duplicate while the first copy runs elsewhere.
    """
    message = messages.read_task_message(args[0])
    state, detail = _state(app, message), ReportDetail(message.sent, failure=failure)
    deadline = time.monotonic() + message.lease

    def report() -> bool:
        lease = state.end_unstarted(task_id, retries or 0, "failed", detail)
        if lease is None or not lease.holder.startswith(WORKER_ID):
            return True
        if _has_exited(lease.pid):
            state.fail_lost(task_id, lease, failure)
            return True
        return time.monotonic() >= deadline

    renewer.report_later(report)


def _has_exited(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
