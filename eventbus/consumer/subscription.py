"""`subscribe()`: records for a function, in the background, without `consume`."""

import atexit
import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

from eventbus.conf import get_connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.service import SubscriberService
from eventbus.core.records import Record
from eventbus.declare.annotations import HandlerSignature
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.handlers import resolve
from eventbus.declare.options import NAME
from eventbus.declare.subscribers import HandlerDeclaration, SubscriberOptions
from eventbus.processes.supervisor import Service, stop_timeout_for

logger = logging.getLogger("eventbus")


class Subscription:
    """What `subscribe` returns. It consumes until it is closed, or the process exits.

    Use it in a `with` block, or call `close`.

    Attributes:
        id (str): The subscriber's name.
    """

    def __init__(
        self, config: SubscriberConfig, monitor: Callable[[SubscriberService], Service]
    ) -> None:
        self.id = config.name
        self._service = SubscriberService(config)
        self._monitor = monitor(self._service)
        self._thread = threading.Thread(target=self._run, name=self.id, daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def close(self) -> None:
        """Waits a bounded time for what is running, commits, and leaves the group."""
        atexit.unregister(self.close)
        self._service.stop()
        self._thread.join(stop_timeout_for([self._service.config.connection]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        monitor = threading.Thread(target=self._monitor.run, name=self._monitor.name, daemon=True)
        monitor.start()
        try:
            self._service.run()
        except Exception:
            logger.exception("The subscription %s has ended.", self.id)
        finally:
            self._monitor.stop()
            monitor.join()


def subscription_config(
    subscriber_id: str,
    topics: str | Iterable[str],
    handler: Callable[[Record], Any],
    connection: str,
) -> SubscriberConfig:
    subscriber = SubscriberOptions(subscriber_id, connection=connection)
    settings = get_connection(connection)
    names = [topics] if isinstance(topics, str) else list(dict.fromkeys(topics))
    if not (names and all(isinstance(name, str) and NAME.fullmatch(name) for name in names)):
        raise ConfigurationError(
            "E120", f"subscribe() was given the topics {names!r}.", 'Name them, as in ["order"].'
        )
    if not callable(handler):
        raise ConfigurationError(
            "E120", f"subscribe() was given the handler {handler!r}.", "Give it a function."
        )
    handlers = {
        settings.prefixed(name): resolve(
            HandlerDeclaration(None, name, handler, {"name": name}),
            subscriber,
            {name: HandlerSignature("record")},
        )
        for name in names
    }
    return SubscriberConfig(subscriber, settings, handlers)
