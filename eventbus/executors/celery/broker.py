"""Connections to Celery's broker, with a bound on every wait. kombu's defaults have none."""

import contextlib
import time
from typing import Any

from amqp.exceptions import AMQPError, MessageNacked, PreconditionFailed
from kombu.exceptions import ChannelError, OperationalError
from redis import RedisError
from redis.exceptions import NoPermissionError

from eventbus.executors.celery.internals import PublisherConfirms, redis_client
from eventbus.executors.celery.redis_connection import SENTINEL_TIMEOUT, TIMEOUT, timeouts

_DEFAULTS: dict[str, dict[str, Any]] = {
    "redis": {
        **timeouts(TIMEOUT),
        # How soon a worker notices that its wait for a task gets no answer.
        "health_check_interval": TIMEOUT,
    },
    "py-amqp": {
        "read_timeout": TIMEOUT,
        "write_timeout": TIMEOUT,
        # Without confirms, a publish into a dead connection succeeds.
        "confirm_publish": True,
    },
}
"""Transport options, by kombu's name for the driver."""

_CONFIRMED_AT_ONCE = 100


def set_worker_timeouts(app: Any) -> None:
    """Gives a worker the default transport options that the project has not set.

    Otherwise a silent connection keeps it from taking tasks, or keeps a task in `self.retry()`.
    """
    options = app.conf.broker_transport_options
    driver = app.connection_for_write().get_transport_cls().driver_name
    options.update(_with_defaults(options, driver))
    if driver in _DEFAULTS:
        # Otherwise the worker exits when a former primary answers READONLY, or when RabbitMQ
        # still holds its control queue for the connection that went silent.
        app.conf.broker_channel_error_retry = True


def _with_defaults(options: dict[str, Any], driver: str) -> dict[str, Any]:
    options = _DEFAULTS.get(driver, {}) | options
    if "master_name" in options:
        given = options.get("sentinel_kwargs") or {}
        options["sentinel_kwargs"] = {**timeouts(SENTINEL_TIMEOUT), "retry": None, **given}
    return options


def is_outage(error: object) -> bool:
    """Whether a publish failed because of the broker, and not because of that task."""
    if isinstance(error, PreconditionFailed):
        # The message is too large, or its queue exists with other arguments.
        return False
    return isinstance(error, OperationalError | RedisError | OSError | AMQPError | MessageNacked)


class BrokerConnection:
    """The consumer's connection to one Celery app's broker. Only the sender's thread uses it."""

    def __init__(self, app: Any) -> None:
        self._app = app
        urls = app.conf.broker_write_url or ""
        self._urls: list[str] = urls.split(";") if isinstance(urls, str) else list(urls)
        self._producer: Any = None
        self._confirms: PublisherConfirms | None = None
        self._opened_at = 0.0

    @property
    def batch_size(self) -> int:
        """How many tasks to publish before each `confirm`."""
        return _CONFIRMED_AT_ONCE if self._confirms else 1

    def producer(self) -> Any:
        """Connects if need be, and raises any failure to do so as `OperationalError`."""
        if self._producer is None:
            try:
                self._producer = self._connect()
            except Exception as error:
                self._urls.append(self._urls.pop(0))
                raise OperationalError(str(error) or type(error).__name__) from error
            self._opened_at = time.monotonic()
        return self._producer

    def confirm(self) -> None:
        """Raises unless the broker has what was published. On Redis, each publish says so."""
        if self._confirms:
            self._confirms.wait()

    def check(self) -> None:
        """Raises unless the broker answers, and could take a task."""
        producer = self.producer()
        driver = producer.connection.transport.driver_name
        if driver == "redis":
            # A write that changes nothing: a replica would answer PING.
            with contextlib.suppress(NoPermissionError), redis_client(producer.channel) as db:
                db.delete("eventbus:check")
        elif driver == "py-amqp":
            producer.channel.basic_qos(0, 0, False)

    def queue_is_empty(self, queue: str, sent_ago: float) -> bool:
        """False also if the broker cannot say. The task in doubt was sent `sent_ago` s ago."""
        if time.monotonic() - self._opened_at >= sent_ago:
            # That connection may lead to a former primary, which no worker reads.
            self.close()
        try:
            declared = self.producer().channel.queue_declare(queue, passive=True)
        except Exception as error:
            # On Redis, an empty queue does not exist. On AMQP, the next connection declares it.
            self.drop()
            return isinstance(error, ChannelError) and "NOT_FOUND" in str(error)
        return bool(declared.message_count == 0)

    def close(self) -> None:
        """Closes the connection cleanly, which may block for a timeout."""
        if self._producer is not None:
            with contextlib.suppress(Exception):
                self._producer.connection.release()
        self.drop()

    def drop(self) -> None:
        """Closes the connection without waiting, after an error."""
        producer, self._producer = self._producer, None
        self._confirms = None
        if producer is not None:
            _drop(producer.connection)

    def _connect(self) -> Any:
        timeout = self._app.conf.broker_connection_timeout or TIMEOUT
        connection = self._app.connection_for_write(";".join(self._urls), connect_timeout=timeout)
        driver = connection.get_transport_cls().driver_name
        connection.transport_options = _with_defaults(connection.transport_options, driver)
        if driver == "py-amqp":
            connection.transport_options["confirm_publish"] = False
        try:
            connection.ensure_connection(max_retries=0)
            if driver == "py-amqp":
                # read_timeout does not hold inside a frame, or under TLS.
                seconds = connection.transport_options["read_timeout"] or TIMEOUT
                connection.connection.sock.settimeout(seconds)
                self._confirms = PublisherConfirms(connection.default_channel)
            return self._app.amqp.Producer(connection.default_channel, auto_declare=False)
        except BaseException:
            _drop(connection)
            raise


def _drop(connection: Any) -> None:
    with contextlib.suppress(Exception):
        if connection.transport.driver_name == "py-amqp":
            connection.collect()
        else:
            connection.release()
