"""The metrics that are read from the broker and the database."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from django.db.models import Count

from eventbus.brokers import broker_for
from eventbus.brokers.base import PartialAnswer
from eventbus.conf import Connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.database.retrying import close_connections
from eventbus.database.waits import use_own_connections
from eventbus.models import DeadLetter
from eventbus.operations.metrics import catalogue as metrics
from eventbus.operations.metrics.catalogue import MetricSample
from eventbus.outbox.status import outbox_statuses

logger = logging.getLogger("eventbus")

State = DeadLetter.State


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


def from_database(
    connection: Connection, configs: Sequence[SubscriberConfig]
) -> Iterator[MetricSample]:
    # One query for all, since it reads the whole table.
    groups = [config.group for config in configs]
    rows = DeadLetter.objects.using(connection.database).filter(group__in=groups)
    grouped = rows.values_list("group", "state").annotate(count=Count("*"))
    counts = Counter({(group, state): count for group, state, count in grouped})
    for config in configs:
        waiting = counts[config.group, State.HELD] + counts[config.group, State.REPLAYED]
        yield metrics.DEAD_LETTERS.sample(counts[config.group, State.FAILED], config.name)
        yield metrics.HELD.sample(waiting, config.name)
    for outbox in outbox_statuses(connection):
        labels = connection.alias, outbox.database
        age = outbox.oldest_age.total_seconds() if outbox.oldest_age else 0
        yield metrics.OUTBOX_ROWS.sample(outbox.depth, *labels)
        yield metrics.OUTBOX_FAILED.sample(outbox.failed, *labels)
        yield metrics.OUTBOX_AGE.sample(age, *labels)
        yield metrics.RELAY_UP.sample(outbox.relay is not None, *labels)
