"""Counts the database connections that a `consume` process can open.

A thread has at most one connection to each database, so this counts threads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from eventbus import signals
from eventbus.conf import Connection, aliases, get_connection, shared_threads
from eventbus.consumer.config import SubscriberConfig
from eventbus.database.shared import SHARED_CONNECTIONS
from eventbus.declare.subscribers import shares_threads
from eventbus.executors.sync_threads import MOST_DEFAULT_THREADS
from eventbus.executors.thread_pool import most_threads
from eventbus.outbox.channels import outbox_databases
from eventbus.outbox.topics import schedule_topics
from eventbus.sagas.definition import declared_sagas

_FOR_A_SUBSCRIBER = 3
"""A stuck query of its store thread, the leases of a handover, and a suspect event's record."""
_FOR_THE_MONITOR = 2
_FOR_A_RELAY = 2
"""One of them only listens."""
_FOR_METRICS = 2
"""One reads the database, and one the state of the schedulers."""
_FOR_THE_LOG = 7
"""The database broker's pool of four, its poller, its listener and its cleaner."""
_FOR_THE_COMMAND = 3
"""The main thread, and the two with which `--until-idle` asks."""


@dataclass(frozen=True)
class DatabaseLoad:
    """Connections to any one database."""

    handlers: int
    """While no handler hangs."""
    spare: int
    """Of the threads that are added when handlers hang or pass their timeouts."""
    own: int
    """If all of eventbus's own work needs the database at the same moment."""

    @property
    def most(self) -> int:
        return self.handlers + self.spare + self.own

    def __str__(self) -> str:
        parts = [f"{self.handlers} for handlers"]
        if self.spare:
            parts.append(f"{self.spare} more if handlers hang")
        return (
            f"Each consume process opens at most {self.most} database connections: "
            f"{', '.join(parts)}, and up to {self.own} for eventbus's own work."
        )


def database_load(configs: Sequence[SubscriberConfig]) -> DatabaseLoad:
    """It leaves out operators' reruns and rebuilds, and threads that handlers start themselves."""
    handlers = most = sharing = sharing_with_timeouts = 0
    for config in configs:
        subscriber = config.subscriber
        functions = [each for each in config.handlers if each.policy.pool == "thread"]
        has_timeouts = any(each.timeout is not None for each in functions)
        queues = bool(functions) + _has_coroutines(config)
        if shares_threads(subscriber):
            sharing += queues
            sharing_with_timeouts += has_timeouts
        else:
            handlers += queues * subscriber.concurrency
            most += most_threads(subscriber.concurrency, bool(functions), has_timeouts)
            most += most_threads(subscriber.concurrency, _has_coroutines(config))
    if sharing:
        handlers += shared_threads()
        most += most_threads(shared_threads(), sharing, sharing_with_timeouts)
    spare = most - handlers
    if any(map(_has_coroutines, configs)):
        handlers += MOST_DEFAULT_THREADS
    return DatabaseLoad(handlers, spare, _own_connections(configs))


def _has_coroutines(config: SubscriberConfig) -> bool:
    return any(each.policy.pool == "async" for each in config.handlers)


def _own_connections(configs: Sequence[SubscriberConfig]) -> int:
    names = {config.name for config in configs}
    sagas = sum(saga.name in names for saga in declared_sagas())
    # A subscriber sends these from a thread of its own, and a receiver may query.
    has_receivers = bool(signals.delivery_failed.receivers or signals.dead_lettered.receivers)
    subscribers = len(configs) * (_FOR_A_SUBSCRIBER + has_receivers)
    services = sum(_for_services_of(get_connection(alias)) for alias in aliases())
    return subscribers + sagas + services + SHARED_CONNECTIONS + _FOR_THE_COMMAND


def _for_services_of(connection: Connection) -> int:
    count = _FOR_THE_MONITOR + _FOR_METRICS + len(schedule_topics(connection))
    count += _FOR_A_RELAY * len(outbox_databases(connection))
    if connection.journal_days:
        count += 1
    if connection.scheme == "database":
        count += _FOR_THE_LOG
    return count
