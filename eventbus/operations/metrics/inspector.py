"""Answers probes and scrapes for this process, from the snapshots of its subscribers."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Protocol, TypeVar

from eventbus.conf import aliases, get_connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.service import SubscriberService
from eventbus.consumer.snapshot import ConsumerSnapshot, SubscriberState
from eventbus.core.snapshot import Pause, Phase
from eventbus.operations.metrics import catalogue as metrics
from eventbus.operations.metrics.catalogue import Metric, MetricSample
from eventbus.operations.metrics.outside import (
    SharedRead,
    from_broker,
    from_database,
    from_schedulers,
)
from eventbus.operations.reporting.builder import wait_cause
from eventbus.operations.reporting.event_times import oldest_published_at
from eventbus.operations.reporting.reports import WaitCause

K = TypeVar("K")
T = TypeVar("T")

ANSWER_TIMEOUT = 2.0
"""Seconds that a loop, the broker or the database has to answer."""


class Inspectable(Protocol):
    """Any thread may ask. Each question is answered in bounded time, whatever is down."""

    def why_not_live(self) -> list[str]: ...
    def why_not_ready(self) -> list[str]: ...
    def samples(self) -> list[MetricSample]: ...


def answers(asked: Iterable[tuple[K, Future[T]]], timeout: float = ANSWER_TIMEOUT) -> dict[K, T]:
    """Waits for the futures, and leaves out those that fail or come too late."""
    futures = dict(asked)
    done, _ = wait(futures.values(), timeout)
    return {
        key: future.result()
        for key, future in futures.items()
        if future in done and future.exception() is None
    }


class ProcessInspector:
    """Beside `services`, it asks the broker for the lag of the subscribers in `watched`."""

    def __init__(
        self, services: Sequence[SubscriberService], watched: Sequence[SubscriberConfig] = ()
    ) -> None:
        self._services = services
        self._reads: dict[tuple[Metric, str], SharedRead] = {}
        self._schedulers: list[SharedRead] = []
        everyone = [*(each.config for each in services), *watched]
        for alias in aliases():
            connection = get_connection(alias)
            configs = [each for each in everyone if each.connection.alias == alias]
            read_database = partial(from_database, connection, with_subscribers=bool(configs))
            self._reads[metrics.DATABASE_UP, alias] = SharedRead(read_database)
            if configs:
                read_broker = partial(from_broker, connection, configs, ANSWER_TIMEOUT)
                self._reads[metrics.BROKER_UP, alias] = SharedRead(read_broker)
            if configs or not services:
                read_schedulers = partial(from_schedulers, connection, ANSWER_TIMEOUT / 2)
                self._schedulers.append(SharedRead(read_schedulers))

    def why_not_live(self) -> list[str]:
        """An outage elsewhere is never a reason, since a restart would not end it."""
        turning = self._snapshots()
        return [
            f"The loop of {service.name} is not turning."
            for service in self._services
            if service not in turning and not service.is_stopping
        ]

    def why_not_ready(self) -> list[str]:
        if any(service.is_stopping for service in self._services):
            return ["It is stopping."]
        brokers = {
            alias: read.start()
            for (metric, alias), read in self._reads.items()
            if metric is metrics.BROKER_UP
        }
        snapshots = self._snapshots()
        reasons = [
            f"{service.name} {reason}."
            for service in self._services
            if (reason := _why_not_ready(snapshots.get(service)))
        ]
        silent = brokers.keys() - answers(brokers.items())
        return reasons + [f'The broker of "{alias}" does not answer.' for alias in sorted(silent)]

    def samples(self) -> list[MetricSample]:
        return self.own_samples() + self.shared_samples()

    def own_samples(self) -> list[MetricSample]:
        found = self._snapshots()
        up = [metrics.LOOP_UP.sample(each in found, each.name) for each in self._services]
        return up + [sample for snapshot in found.values() for sample in _samples(snapshot)]

    def shared_samples(self) -> list[MetricSample]:
        """Those that every member of the groups would report alike."""
        reads = [*self._reads.items(), *enumerate(self._schedulers)]
        found = answers((key, read.start()) for key, read in reads)
        up = [metric.sample((metric, alias) in found, alias) for metric, alias in self._reads]
        return up + [sample for samples in found.values() for sample in samples]

    def _snapshots(self) -> dict[SubscriberService, ConsumerSnapshot]:
        return answers((service, service.snapshot()) for service in self._services)


def _why_not_ready(snapshot: ConsumerSnapshot | None) -> str | None:
    if snapshot is None:
        return "does not answer"
    if snapshot.state is SubscriberState.JOINING:
        return "has not joined its group, or none of its topics exists"
    if any(each.phase is Phase.CLAIMING for each in snapshot.engine.partitions):
        return "is waiting for the database"
    return snapshot.troubles[0].rstrip(".") if snapshot.troubles else None


def _samples(snapshot: ConsumerSnapshot) -> Iterator[MetricSample]:
    engine, acks, name = snapshot.engine, snapshot.engine.acks, snapshot.name
    yield metrics.OWNED.sample(len(engine.partitions), name)
    yield metrics.WAITS.sample(len(snapshot.troubles), name)
    yield metrics.PASSED_OVER.sample(snapshot.passed_over, name)
    yield metrics.STALE.sample(engine.stale_outcomes, name)
    yield metrics.DUPLICATES.sample(acks.duplicates, name)
    yield metrics.SKIPPED.sample(acks.skipped, name)
    yield metrics.NACKS.sample(acks.nacks, name)
    yield metrics.BAD_ACKS.sample(acks.bad_acks, name)
    yield metrics.RESETS.sample(acks.resets, name)
    for label, handler in engine.handlers.items():
        yield metrics.SUCCEEDED.sample(handler.succeeded, name, label)
        yield metrics.FAILED.sample(handler.failed, name, label)
        yield metrics.DEAD_LETTERED.sample(handler.dead_lettered, name, label)
        yield metrics.SECONDS.sample(handler.seconds, name, label)
        yield metrics.OPEN_RUNS.sample(handler.active_runs, name, label)
        yield metrics.WAITING.sample(handler.ready_lanes, name, label)
        yield metrics.OUTAGE.sample(handler.in_outage, name, label)
        yield metrics.TENANT_OUTAGES.sample(handler.tenants_in_outage, name, label)
        yield metrics.DEFERRED.sample(handler.deferred_lanes, name, label)
    for state in engine.partitions:
        labels, published_at = (name, *state.partition), oldest_published_at(state)
        age = 0 if published_at is None else time.time() - published_at
        yield metrics.PENDING.sample(state.pending, *labels)
        yield metrics.PENDING_BYTES.sample(state.pending_bytes, *labels)
        yield metrics.OLDEST_PENDING.sample(max(age, 0), *labels)
        yield metrics.STUCK.sample(state.stuck_lanes, *labels)
        yield metrics.FULL.sample(Pause.FULL in state.pauses, *labels)
        yield metrics.SUSPENDED.sample(Pause.OPERATOR in state.pauses, *labels)
        is_by_choice = wait_cause(state.oldest_lane) not in (
            None,
            WaitCause.RETRY,
            WaitCause.OUTAGE,
        )
        yield metrics.HELD_BACK.sample(is_by_choice, *labels)
