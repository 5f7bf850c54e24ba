"""How each handler's task is sent."""

from typing import Any

from celery.local import Proxy

from eventbus.declare.handlers import Handler


def task_of(handler: Handler) -> Any:
    """The task itself: a shared task's proxy looks its app up again at every use."""
    target = handler.target
    return target._get_current_object() if isinstance(target, Proxy) else target


def time_limits(task: Any, timeout: float | None) -> dict[str, float]:
    """`timeout` as a soft limit with a hard one behind it. The task's own hold if shorter."""
    if timeout is None:
        return {}
    conf = task.app.conf
    hard = timeout + min(max(timeout, 1), 10)
    hard = min(hard, task.time_limit or conf.task_time_limit or hard)
    soft = min(timeout, task.soft_time_limit or conf.task_soft_time_limit or timeout, hard)
    return {"soft_time_limit": soft, "time_limit": hard}


class TaskRoute:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.task = task_of(handler)
        self.options = {
            **time_limits(self.task, handler.timeout),
            # Else the sender would subscribe to every task's result, and never read one.
            "ignore_result": True,
            "retry": False,
            "kwargsrepr": "{}",
        }

    def queue(self, argument: dict[str, Any]) -> str | None:
        """Where Celery's routing sends the task. None if it names only an exchange, or fails."""
        task = self.task
        try:
            options = dict(task._get_exec_options())
            route = task.app.amqp.router.route(options, task.name, [argument], {}, task)
            return str(route["queue"].name)
        except Exception:
            return None
