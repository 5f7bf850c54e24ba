"""What Celery, kombu and py-amqp have no public way to do. Only this module relies on that."""

from functools import partial
from typing import Any

from amqp.exceptions import MessageNacked
from celery.app import trace
from celery.local import Proxy
from kombu import serialization

from eventbus.declare.handlers import Handler


def task_of(handler: Handler) -> Any:
    """The task itself: a shared task's proxy looks its app up again at every use."""
    target = handler.target
    return target._get_current_object() if isinstance(target, Proxy) else target


def queue_of(task: Any, argument: object) -> str | None:
    """Where Celery's routing sends the task. None if it names only an exchange, or fails."""
    try:
        options = dict(task._get_exec_options())
        route = task.app.amqp.router.route(options, task.name, [argument], {}, task)
        return str(route["queue"].name)
    except Exception:
        return None


def has_autoretry(task: Any) -> bool:
    return hasattr(task, "_orig_run")


def has_custom_call(task: Any) -> bool:
    """Whether a worker calls the task's `__call__`, and not its `run`."""
    return bool(trace.task_has_custom(task, "__call__"))


def rebuild_tracer(task: Any, app: Any) -> None:
    """A worker calls a task through its tracer, which keeps the `run` that it was built with."""
    task.__trace__ = trace.build_tracer(task.name, task, app.loader, app=app)


def content_type(serializer: str) -> str:
    return str(serialization.registry.name_to_type.get(serializer, serializer))  # type: ignore[attr-defined]


def redis_client(channel: Any) -> Any:
    """A context manager that gives the client behind a channel of kombu's Redis transport."""
    return channel.conn_or_acquire()


class PublisherConfirms:
    """Takes the place of py-amqp's `confirm_publish`, which waits for the disk at each message."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self._published = 0
        self._unconfirmed: set[int] = set()
        self._refused = False
        channel.confirm_select()
        channel.events["basic_ack"].add(partial(self._answered, refused=False))
        channel.events["basic_nack"].add(partial(self._answered, refused=True))
        # The broker numbers every message, and Celery may publish an event beside a task.
        self._basic_publish, channel.basic_publish = channel.basic_publish, self._publish

    def wait(self) -> None:
        """Raises unless the broker has taken every message. The socket's timeout bounds it."""
        while self._unconfirmed:
            self._channel.connection.drain_events()
        if self._refused:
            raise MessageNacked("It refused a task, as it does when a queue is full")

    def _publish(self, *args: Any, **kwargs: Any) -> Any:
        self._published += 1
        self._unconfirmed.add(self._published)
        return self._basic_publish(*args, **kwargs)

    def _answered(self, number: int, and_earlier: bool, *, refused: bool) -> None:
        self._refused |= refused
        self._unconfirmed.discard(number)
        if and_earlier:
            self._unconfirmed = {each for each in self._unconfirmed if each > number}
