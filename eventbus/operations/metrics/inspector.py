"""Answers for the subscribers of this process."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Protocol, TypeVar

from eventbus.conf import aliases, get_connection
from eventbus.consumer.loop import EngineLoop
from eventbus.consumer.service import SubscriberService
from eventbus.operations.metrics import catalogue as metrics
from eventbus.operations.metrics.catalogue import Metric, MetricSample
from eventbus.operations.metrics.engine import samples_of, unreadiness
from eventbus.operations.metrics.outside import SharedRead, from_broker, from_database

K = TypeVar("K")
T = TypeVar("T")

ANSWER_TIMEOUT = 2.0
"""Seconds that a loop, the broker or the database has to answer."""


class Inspectable(Protocol):
    """Any thread may ask. Each question is answered in bounded time, whatever is down."""

    def why_not_live(self) -> list[str]: ...
    def why_not_ready(self) -> list[str]: ...
    def samples(self) -> list[MetricSample]: ...


def answers(asked: Iterable[tuple[K, Future[T]]], patience: float = ANSWER_TIMEOUT) -> dict[K, T]:
    """Without those that failed or came too late."""
    futures = dict(asked)
    done, _ = wait(futures.values(), patience)
    return {
        key: future.result()
        for key, future in futures.items()
        if future in done and future.exception() is None
    }


class ProcessInspector:
    def __init__(self, services: Sequence[SubscriberService]) -> None:
        self._services = services
        self._errands: dict[tuple[Metric, str], SharedRead] = {}
        for alias in aliases():
            connection = get_connection(alias)
            configs = [each.config for each in services if each.config.connection.alias == alias]
            read_database = partial(from_database, connection, configs)
            self._errands[metrics.DATABASE_UP, alias] = SharedRead(read_database)
            if configs:
                read_broker = partial(from_broker, connection, configs, ANSWER_TIMEOUT)
                self._errands[metrics.BROKER_UP, alias] = SharedRead(read_broker)

    def why_not_live(self) -> list[str]:
        """An outage elsewhere is never a reason, since a restart would not end it."""
        turning = self._ask(lambda loop: None)
        return [
            f"The loop of {service.name} is not turning."
            for service in self._services
            if service not in turning and not service.loop.stopping
        ]

    def why_not_ready(self) -> list[str]:
        if any(service.loop.stopping for service in self._services):
            return ["It is stopping."]
        brokers = {
            alias: errand.start()
            for (metric, alias), errand in self._errands.items()
            if metric is metrics.BROKER_UP
        }
        found = self._ask(unreadiness)
        reasons = [
            f"{service.name} {reason}."
            for service in self._services
            if (reason := found.get(service, "does not answer"))
        ]
        silent = brokers.keys() - answers(brokers.items())
        return reasons + [f'The broker of "{alias}" does not answer.' for alias in sorted(silent)]

    def samples(self) -> list[MetricSample]:
        return self.own_samples() + self.shared_samples()

    def own_samples(self) -> list[MetricSample]:
        found = self._ask(samples_of)
        up = [metrics.LOOP_UP.sample(each in found, each.name) for each in self._services]
        return up + [sample for samples in found.values() for sample in samples]

    def shared_samples(self) -> list[MetricSample]:
        """Those that every member of the groups would report alike."""
        found = answers((key, errand.start()) for key, errand in self._errands.items())
        up = [metric.sample((metric, alias) in found, alias) for metric, alias in self._errands]
        return up + [sample for samples in found.values() for sample in samples]

    def _ask(self, question: Callable[[EngineLoop], T]) -> dict[SubscriberService, T]:
        return answers((service, service.ask(question)) for service in self._services)
