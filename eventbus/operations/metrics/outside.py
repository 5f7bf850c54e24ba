"""The metrics that are read from the broker and the database."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from django.db import DatabaseError

from eventbus.brokers import broker_for
from eventbus.brokers.base import PartialAnswer
from eventbus.conf import Connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.database.retrying import close_connections
from eventbus.database.waits import use_own_connections
from eventbus.operations.health.gathering import stored_snapshots
from eventbus.operations.health.outbox import OutboxSummary
from eventbus.operations.health.rules import health_of
from eventbus.operations.health.schedules import ScheduleSummaryQuery
from eventbus.operations.health.status import HealthStatus
from eventbus.operations.health.subscribers import known_subscribers
from eventbus.operations.metrics import catalogue as metrics
from eventbus.operations.metrics.catalogue import Metric, MetricSample
from eventbus.outbox.status import outbox_statuses

logger = logging.getLogger("eventbus")


class SharedRead:
    """Runs `read` on a thread. Callers share a read in progress, so a hang costs one thread."""

    def __init__(self, read: Callable[[], Iterator[MetricSample]]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._future: Future[list[MetricSample]] | None = None

    def start(self) -> Future[list[MetricSample]]:
        with self._lock:
            if self._future is None or self._future.done():
                self._future = Future()
                threading.Thread(target=self._run, args=[self._future], daemon=True).start()
            return self._future

    def _run(self, future: Future[list[MetricSample]]) -> None:
        try:
            use_own_connections()
            future.set_result(list(self._read()))
        except Exception as error:
            logger.debug("Some metrics could not be read.", exc_info=True)
            future.set_exception(error)
        finally:
            close_connections()


def from_broker(
    connection: Connection, configs: Sequence[SubscriberConfig], timeout: float
) -> Iterator[MetricSample]:
    names = {config.group: config.name for config in configs}
    groups = {config.group: list(config.topics) for config in configs}
    try:
        positions = broker_for(connection).admin().positions(groups, timeout)
    except PartialAnswer as partial:
        positions = partial.positions
    for position in positions:
        labels = names[position.group], *position.partition
        yield metrics.LAG.sample(position.lag, *labels)
        yield metrics.END.sample(position.offset_range.end, *labels)
        if position.committed is not None:
            yield metrics.COMMITTED.sample(position.committed, *labels)


def from_database(connection: Connection, *, with_subscribers: bool) -> Iterator[MetricSample]:
    """It covers all of the connection's subscribers, since a stopped one cannot report itself."""
    outbox = OutboxSummary(connection, outbox_statuses(connection))
    configs = known_subscribers() if with_subscribers else []
    configs = [each for each in configs if each.connection.alias == connection.alias]
    for snapshot in stored_snapshots(configs, outbox):
        if snapshot.database_error:
            raise DatabaseError(snapshot.database_error)
        name, stored = snapshot.config.name, snapshot.stored
        yield metrics.DEAD_LETTERS.sample(stored.failed, name)
        yield metrics.HELD.sample(stored.held + stored.draining, name)
        yield metrics.OLDEST.sample(snapshot.oldest or 0, name)
        yield from _one_of(metrics.STATUS, name, health_of(snapshot).status)
    for status in outbox.statuses:
        labels = connection.alias, status.database
        age = status.oldest_age.total_seconds() if status.oldest_age else 0
        yield metrics.OUTBOX_ROWS.sample(status.depth, *labels)
        yield metrics.OUTBOX_FAILED.sample(status.failed, *labels)
        yield metrics.OUTBOX_AGE.sample(age, *labels)
        yield metrics.RELAY_UP.sample(status.relay is not None, *labels)


def from_schedulers(connection: Connection, timeout: float) -> Iterator[MetricSample]:
    summary = ScheduleSummaryQuery(connection, timeout).answer()
    yield metrics.OVERDUE.sample(summary.overdue, connection.alias)
    yield from _one_of(metrics.SCHEDULER_STATUS, connection.alias, summary.health.status)


def _one_of(metric: Metric, name: str, status: HealthStatus) -> Iterator[MetricSample]:
    return (metric.sample(each is status, name, each) for each in HealthStatus)
