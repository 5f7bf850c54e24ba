"""RabbitMQ's publisher confirms, awaited once for many messages."""

from functools import partial
from typing import Any

from amqp.exceptions import MessageNacked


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
