"""Gathers each subscriber's standing, in a number of queries and calls that ignores partitions."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

from django.db import DatabaseError

from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.conf import Connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.database.waits import short_transaction
from eventbus.operations.health import dead_letters
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.reporting import controls, history, lag_samples, reports
from eventbus.operations.reporting.lag_samples import LagSample
from eventbus.operations.reporting.sampling import take_samples
from eventbus.text import first_line

T = TypeVar("T")

_GRACE = 0.6


class BrokerQuery(Generic[T]):
    """A question for a broker, asked in the background, so that several share one wait."""

    def __init__(self, connection: Connection, ask: Callable[[float], T], timeout: float) -> None:
        self._connection = connection
        self._deadline = time.monotonic() + timeout + _GRACE
        pool = ThreadPoolExecutor(1, "eventbus-inquiry")
        self._answer: Future[T] = pool.submit(ask, timeout)
        pool.shutdown(wait=False)

    def answer(self) -> T:
        """Raises `BrokerError`."""
        try:
            return self._answer.result(max(0.0, self._deadline - time.monotonic()))
        except TimeoutError:
            address = self._connection.address
            raise BrokerUnavailable(f"The broker at {address} did not answer in time.") from None


def subscriber_snapshots(
    configs: Sequence[SubscriberConfig], timeout: float
) -> list[SubscriberSnapshot]:
    """An outage of the broker or of the database is noted in them, and not raised."""
    by_connection: dict[Connection, list[SubscriberConfig]] = {}
    for config in configs:
        by_connection.setdefault(config.connection, []).append(config)
    asked = []
    for connection, some in by_connection.items():
        stored = _stored(connection, some)
        before = {each.config.group: each.sample for each in stored if each.sample}
        live = {each.config.group: each.reports for each in stored}
        ask = partial(take_samples, some, before, live)
        query = BrokerQuery(connection, ask, timeout)
        asked.append((connection, _with_dead_letters(connection, stored), query))
    found = {each.config.name: each for arguments in asked for each in _refreshed(*arguments)}
    return [found[config.name] for config in configs]


def _stored(
    connection: Connection, configs: Sequence[SubscriberConfig]
) -> list[SubscriberSnapshot]:
    groups, database, now = [config.group for config in configs], connection.database, time.time()
    try:
        last, live = lag_samples.load(groups, database), reports.live(groups, database)
        asked = controls.load(groups, database)
    except DatabaseError as error:
        cause = first_line(error)
        return [
            SubscriberSnapshot(config=config, now=now, sample=None, database_error=cause)
            for config in configs
        ]
    return [
        SubscriberSnapshot(
            config=config,
            now=now,
            sample=last.get(config.group),
            reports=live[config.group],
            controls=asked[config.group],
        )
        for config in configs
    ]


def _with_dead_letters(
    connection: Connection, stored: list[SubscriberSnapshot]
) -> list[SubscriberSnapshot]:
    """Counting a big table is slow, so it is done while the broker is being asked."""
    if stored[0].database_error:
        return stored
    try:
        tallies = dead_letters.counts_by_subscriber(connection.alias)
    except DatabaseError as error:
        return [dataclasses.replace(each, database_error=first_line(error)) for each in stored]
    return [dataclasses.replace(s, stored=tallies.get(s.config.name, s.stored)) for s in stored]


def _refreshed(
    connection: Connection,
    stored: Sequence[SubscriberSnapshot],
    query: BrokerQuery[dict[str, LagSample]],
) -> list[SubscriberSnapshot]:
    try:
        taken = query.answer()
    except BrokerError as error:
        return [dataclasses.replace(s, now=time.time(), broker_error=str(error)) for s in stored]
    # With every consumer dead, this is all that keeps the trend and the charts going.
    # A subscription's own process stores its readings, so that they end when it does.
    if due := [taken[each.config.group] for each in stored if each.config.handlers]:
        with contextlib.suppress(DatabaseError), short_transaction(connection.database):
            lag_samples.save(due, connection.database, subscription=False)
            history.record(due, connection.database)
    return [dataclasses.replace(s, now=time.time(), sample=taken[s.config.group]) for s in stored]
