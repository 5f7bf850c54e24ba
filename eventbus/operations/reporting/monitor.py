"""The background service that connects a process's subscribers to the console."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from functools import partial
from itertools import chain
from typing import Any

from django.db import Error

from eventbus.brokers.base import BrokerError
from eventbus.conf import Connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.service import SubscriberService
from eventbus.consumer.subscription import Subscription, subscription_config
from eventbus.core.records import Record
from eventbus.database.retrying import Abandoned, close_connections, retry_forever
from eventbus.database.waits import short_transaction, use_own_connections
from eventbus.models import DeadLetter
from eventbus.operations import action_log
from eventbus.operations.reporting import controls, history, lag_samples, reports
from eventbus.operations.reporting.applier import ControlApplier
from eventbus.operations.reporting.builder import ReportBuilder
from eventbus.operations.reporting.sampling import take_samples

logger = logging.getLogger("eventbus")

SAMPLE_EVERY = history.PERIODS["hour"].step
_POLL_EVERY = 1.0
_PRUNE_EVERY = 3600.0
_BROKER_TIMEOUT = 8.0
_STOP_TIMEOUT = 3.0


class _MonitoredSubscriber:
    def __init__(self, service: SubscriberService, changed: Callable[[], None]) -> None:
        self.service = service
        self.group = service.config.group
        self.key = uuid.uuid4()
        self.builder = ReportBuilder()
        self.applier = ControlApplier(service, changed)


class Monitor:
    """Saves reports on `services`, and applies their pauses and seeks. Make it before they run.

    It also samples the lag of the subscribers in `elsewhere`, so that a dead one is still charted.
    With no `services`, that is all it does.
    Each connection has one thread for each of the two jobs, so a silent broker never delays a
    pause.
    """

    name = "The monitor"

    def __init__(
        self,
        services: Sequence[SubscriberService],
        elsewhere: Iterable[SubscriberConfig] = (),
        *,
        subscription: bool = False,
    ) -> None:
        self._stopping = threading.Event()
        self._subscription = subscription
        self._report_at: dict[Connection, float] = {}
        self._subscribers: dict[Connection, list[_MonitoredSubscriber]] = {}
        for service in services:
            connection = service.config.connection
            monitored = _MonitoredSubscriber(service, partial(self._report_soon, connection))
            self._subscribers.setdefault(connection, []).append(monitored)
        names = {service.name for service in services}
        self._elsewhere = [config for config in elsewhere if config.name not in names]

    def run(self) -> None:
        pollers = [self._start(self._poll, each) for each in self._subscribers]
        for connection in self._subscribers or {each.connection for each in self._elsewhere}:
            self._start(self._keep_history, connection)
        self._stopping.wait()
        # Reports expire by themselves, so a silent database need not hold up the exit.
        deadline = time.monotonic() + _STOP_TIMEOUT
        for thread in pollers:
            thread.join(max(0.0, deadline - time.monotonic()))

    def stop(self) -> None:
        self._stopping.set()

    def is_idle(self) -> bool:
        return all(each.applier.is_settled for each in chain(*self._subscribers.values()))

    def _report_soon(self, connection: Connection) -> None:
        self._report_at[connection] = 0.0

    def _start(self, work: Callable[[Connection], None], on: Connection) -> threading.Thread:
        def run() -> None:
            use_own_connections()
            with contextlib.suppress(Abandoned):
                work(on)
            close_connections()

        thread = threading.Thread(target=run, name=f"monitor{work.__name__}", daemon=True)
        thread.start()
        return thread

    def _poll(self, connection: Connection) -> None:
        subscribers, database = self._subscribers[connection], connection.database

        def poll_once() -> None:
            found = controls.load([each.group for each in subscribers], database)
            for each in subscribers:
                each.applier.obey(found[each.group])
            if (now := time.monotonic()) >= self._report_at.get(connection, 0.0):
                self._report_at[connection] = now + reports.REPORT_EVERY - _POLL_EVERY / 2
                self._report(subscribers, database)

        while not self._stopping.is_set():
            retry_forever(self.name, "read pauses and write reports", poll_once, self._stopping)
            self._stopping.wait(_POLL_EVERY)
        with contextlib.suppress(Error):
            reports.delete([each.key for each in subscribers], database)

    def _report(self, subscribers: Sequence[_MonitoredSubscriber], database: str) -> None:
        """If a loop does not answer, its last report expires and it is shown as stopped."""
        asked = {each: each.service.snapshot() for each in subscribers}
        wait(asked.values(), _POLL_EVERY)
        answers = {
            each.key: each.builder.report(answer.result())
            for each, answer in asked.items()
            if answer.done()
        }
        reports.save(answers, database)

    def _keep_history(self, connection: Connection) -> None:
        database, prune_at = connection.database, 0.0
        own = [each.service.config for each in self._subscribers.get(connection, ())]
        others = [config for config in self._elsewhere if config.connection is connection]
        delay = reports.REPORT_EVERY
        while not self._stopping.wait(delay):
            # Sampled separately, since this process may not be allowed to see the others' groups.
            for configs in filter(None, (own, others)):
                try:
                    self._sample(configs, database)
                    if (now := time.time()) >= prune_at:
                        prune_at = now + _PRUNE_EVERY
                        _prune(database, now)
                except (BrokerError, Error) as error:
                    logger.debug("The lag could not be sampled: %s", error)
                except Exception:
                    logger.exception("The lag could not be sampled.")
            close_connections()
            delay = SAMPLE_EVERY

    def _sample(self, configs: Sequence[SubscriberConfig], database: str) -> None:
        """Samples the groups that no process has sampled lately."""
        before = lag_samples.load([config.group for config in configs], database)
        now = time.time()
        fresh = {g for g, each in before.items() if 0 <= now - each.latest.at < 0.8 * SAMPLE_EVERY}
        if due := [config for config in configs if config.group not in fresh]:
            live = reports.live([config.group for config in due], database)
            found = take_samples(due, before, live, _BROKER_TIMEOUT)
            for config in due:
                stored = _waiting_rows(config)
                lag_samples.count_stored(found[config.group], before.get(config.group), stored)
            with short_transaction(database):
                saved = lag_samples.save_unless_overtaken(
                    found, before, database, subscription=self._subscription
                )
                history.record(saved, database)


def _waiting_rows(config: SubscriberConfig) -> int:
    rows = DeadLetter.objects.using(config.connection.database)
    waiting = (DeadLetter.State.HELD, DeadLetter.State.REPLAYED)
    return rows.filter(state__in=waiting, subscriber=config.name, group=config.group).count()


def _prune(database: str, now: float) -> None:
    before = now - history.PERIODS["week"].seconds
    reports.prune(database)
    action_log.prune(database)
    lag_samples.prune(database, before)
    history.prune(database, before)


def subscribe(
    subscriber_id: str,
    topics: str | Iterable[str],
    handler: Callable[[Record], Any],
    *,
    connection: str = "default",
) -> Subscription:
    """Consumes topics in the background of this process, without `manage.py consume`.

    It has a subscriber's default options, and all of its guarantees.

    ```python
    with subscribe("audit", ["order"], lambda record: print(record.key)):
        time.sleep(60)
    ```

    Args:
        subscriber_id: The subscriber's name, which also names its consumer group.
        topics: One topic, or several.
        handler: Called with each undecoded `Record`.
        connection: An alias in the `EVENTBUS` setting.

    Returns:
        The running subscription.
    """
    config = subscription_config(subscriber_id, topics, handler, connection)
    return Subscription(config, lambda service: Monitor([service], subscription=True))
