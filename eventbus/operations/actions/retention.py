"""The database broker's retention: the service that enforces it, and who holds it back."""

import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError
from eventbus.brokers.database import DatabaseBroker
from eventbus.brokers.database.cleaner import Cleaner, Hold, Readers, holds
from eventbus.conf import Connection, aliases, get_connection
from eventbus.consumer.config import SubscriberConfig, subscriber_configs
from eventbus.operations.health.gathering import BrokerQuery
from eventbus.troubles import Troubles

logger = logging.getLogger("eventbus.database")

_CLEAN_EVERY = 30.0
_TIMEOUT = 10.0


class LogCleaner:
    """The service that deletes one log's expired and superseded records."""

    def __init__(self, broker: DatabaseBroker, readers: Readers) -> None:
        self.name = f'The cleaner of the log in "{broker.database}"'
        self._stopping = threading.Event()
        self._cleaner = Cleaner(broker.pool, readers, self._stopping)
        self._troubles = Troubles(logger, end_level=logging.INFO)
        self._has_run = False

    def run(self) -> None:
        while not self._stopping.is_set():
            self.run_once()
            self._stopping.wait(_CLEAN_EVERY)

    def run_once(self) -> None:
        try:
            self._cleaner.clean()
        except BrokerError as error:
            self._troubles.begin("clean", f"{self.name} will try again. {error}")
        else:
            self._troubles.end("clean", f"{self.name} works again.")
        self._has_run = True

    def stop(self) -> None:
        self._stopping.set()

    def is_idle(self) -> bool:
        """After one pass, so that `consume --until-idle` enforces retention too."""
        return self._has_run


def cleaners() -> list[LogCleaner]:
    """A cleaner for each database that holds a connection's log."""
    return [LogCleaner(broker, _readers(broker)) for _, broker in _distinct_logs()]


@dataclass(frozen=True)
class Holder:
    hold: Hold
    name: str
    """What `forget` takes: the subscriber's name, or else the group's."""
    is_declared: bool
    """Whether today's code has this subscriber read this topic."""


class HoldersQuery:
    """Asks every log in the background who holds it back."""

    def __init__(self, timeout: float) -> None:
        self._queries = []
        for connection, broker in _distinct_logs():
            ask = partial(broker.pool.read, partial(holds, readers=_readers(broker)))
            self._queries.append((connection, broker, BrokerQuery(connection, ask, timeout)))

    def answer(self) -> list[Holder]:
        """Without the logs that do not answer, of which the console has its own notice."""
        found = []
        for connection, broker, query in self._queries:
            configs = _configs_on(broker)
            try:
                found += [_holder(hold, connection, configs) for hold in query.answer()]
            except BrokerError as error:
                logger.debug("Nobody is shown as holding the log back: %s", error)
        return found


def forget_offsets(subscriber: str) -> list[str]:
    """Deletes the commits that neither today's code nor a running consumer has a use for.

    `subscriber` may be a group's full name. Returns the topics. Raises `BrokerError`.
    """
    topics: list[str] = []
    for connection, broker in _logs():
        configs = _configs_on(broker)
        groups = {connection.prefixed(f"{connection.service}.{subscriber}"), subscriber}
        groups |= {config.group for config in configs if config.name == subscriber}
        for group in groups:
            keep = [topic for config in configs if config.group == group for topic in config.topics]
            topics += broker.admin().forget(group, keep, _TIMEOUT)
    return sorted(set(topics))


def _holder(hold: Hold, connection: Connection, configs: Sequence[SubscriberConfig]) -> Holder:
    for config in configs:
        if config.group == hold.group:
            return Holder(hold, config.name, hold.topic in config.topics)
    name = hold.group.removeprefix(connection.prefixed(f"{connection.service}."))
    return Holder(hold, name, is_declared=False)


def _logs() -> Iterator[tuple[Connection, DatabaseBroker]]:
    for connection in map(get_connection, aliases()):
        if isinstance(broker := broker_for(connection), DatabaseBroker):
            yield connection, broker


def _distinct_logs() -> list[tuple[Connection, DatabaseBroker]]:
    return list({broker.database: (each, broker) for each, broker in _logs()}.values())


def _configs_on(broker: DatabaseBroker) -> list[SubscriberConfig]:
    same_log = [each for each, other in _logs() if other.database == broker.database]
    return [config for config in subscriber_configs() if config.connection in same_log]


def _readers(broker: DatabaseBroker) -> Readers:
    readers: dict[str, list[str]] = {}
    for config in _configs_on(broker):
        if config.subscriber.start != "latest":
            for topic in config.topics:
                readers.setdefault(topic, []).append(config.group)
    return readers
