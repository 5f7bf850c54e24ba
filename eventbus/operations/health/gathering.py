"""Builds snapshots of subscribers, in a number of queries that does not grow with partitions."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from django.db import DatabaseError

from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.conf import Connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.database.waits import short_transaction
from eventbus.models import DeadLetter
from eventbus.operations.health import dead_letters
from eventbus.operations.health.outbox import OutboxSummary, outbox_summaries
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.reporting import controls, history, lag_samples, reports
from eventbus.operations.reporting.event_times import published_at
from eventbus.operations.reporting.lag_samples import LagSample
from eventbus.operations.reporting.sampling import take_samples
from eventbus.text import first_line

T = TypeVar("T")

_GRACE = 0.6
_STORED_SAMPLE_LASTS = 45.0


class BrokerQuery(Generic[T]):
    """Calls `ask(timeout)` on a new thread, so that several brokers can be waited for at once."""

    def __init__(self, connection: Connection, ask: Callable[[float], T], timeout: float) -> None:
        self._connection = connection
        self._deadline = time.monotonic() + timeout + _GRACE
        pool = ThreadPoolExecutor(1, "eventbus-query")
        self._answer: Future[T] = pool.submit(ask, timeout)
        pool.shutdown(wait=False)

    def answer(self) -> T:
        """Blocks until just after the timeout at most. Raises `BrokerError`."""
        try:
            return self._answer.result(max(0.0, self._deadline - time.monotonic()))
        except TimeoutError:
            address = self._connection.address
            raise BrokerUnavailable(f"The broker at {address} did not answer in time.") from None


def subscriber_snapshots(
    configs: Sequence[SubscriberConfig],
    timeout: float,
    outboxes: Sequence[OutboxSummary] | None = None,
) -> list[SubscriberSnapshot]:
    """Blocks for about `timeout` at most. An outage is noted in the snapshots, and not raised.

    It reads the outboxes, unless the caller gives them.
    """
    by_connection: dict[Connection, list[SubscriberConfig]] = {}
    for config in configs:
        by_connection.setdefault(config.connection, []).append(config)
    pending = []
    for connection, own in by_connection.items():
        snapshots = _from_database(connection, own)
        before = {each.config.group: each.sample for each in snapshots if each.sample}
        live = {each.config.group: each.reports for each in snapshots}
        query = BrokerQuery(connection, partial(take_samples, own, before, live), timeout)
        # Counting a big table is slow, so it is done while the broker is being asked.
        pending.append((connection, _with_row_counts(connection, snapshots), query))
    if outboxes is None:
        outboxes = outbox_summaries()
    found: dict[str, SubscriberSnapshot] = {}
    for connection, snapshots, query in pending:
        found |= {each.config.name: each for each in _with_samples(connection, snapshots, query)}
    return [_with_outboxes(found[config.name], outboxes) for config in configs]


def stored_snapshots(
    configs: Sequence[SubscriberConfig], outbox: OutboxSummary
) -> list[SubscriberSnapshot]:
    """Snapshots of one connection's subscribers from the last samples. It asks no broker."""
    if not configs:
        return []
    connection, found = outbox.connection, []
    for snapshot in _with_row_counts(connection, _from_database(connection, configs)):
        if (snapshot.age or 0) > _STORED_SAMPLE_LASTS:
            snapshot = replace(snapshot, broker_error="The lag has not been sampled lately.")
        found.append(_with_outboxes(snapshot, [outbox]))
    return found


def _with_outboxes(
    snapshot: SubscriberSnapshot, outboxes: Sequence[OutboxSummary]
) -> SubscriberSnapshot:
    config = snapshot.config
    own = [each.only(config.topics) for each in outboxes if each.feeds(config.connection)]
    return replace(snapshot, outboxes=own)


def _from_database(
    connection: Connection, configs: Sequence[SubscriberConfig]
) -> list[SubscriberSnapshot]:
    groups, database, now = [config.group for config in configs], connection.database, time.time()
    try:
        samples = lag_samples.load(groups, database)
        live = reports.live(groups, database)
        requested = controls.load(groups, database)
    except DatabaseError as error:
        cause = first_line(error)
        return [SubscriberSnapshot(config=each, now=now, database_error=cause) for each in configs]
    return [
        SubscriberSnapshot(
            config=config,
            now=now,
            sample=samples.get(config.group),
            reports=live[config.group],
            controls=requested[config.group],
        )
        for config in configs
    ]


def _with_row_counts(
    connection: Connection, snapshots: list[SubscriberSnapshot]
) -> list[SubscriberSnapshot]:
    if snapshots[0].database_error:
        return snapshots
    try:
        counts = dead_letters.counts_by_subscriber(connection.alias)
        draining = [name for name in counts if counts[name].draining]
        oldest = {name: _oldest_stored_at(connection, name) for name in draining}
    except DatabaseError as error:
        return [replace(each, database_error=first_line(error)) for each in snapshots]
    return [
        replace(
            each,
            stored=counts.get(each.config.name, each.stored),
            oldest_stored_at=oldest.get(each.config.name),
        )
        for each in snapshots
    ]


def _oldest_stored_at(connection: Connection, subscriber: str) -> float | None:
    """Of the waiting row that was stored first, which is quick to find among millions."""
    rows = dead_letters.stored(connection.alias, subscriber=subscriber)
    first = rows.exclude(state=DeadLetter.State.FAILED).order_by("pk").first()
    return None if first is None else published_at(first.record, None)


def _with_samples(
    connection: Connection,
    snapshots: list[SubscriberSnapshot],
    query: BrokerQuery[dict[str, LagSample]],
) -> list[SubscriberSnapshot]:
    try:
        samples = query.answer()
    except BrokerError as error:
        return [replace(each, now=time.time(), broker_error=str(error)) for each in snapshots]
    for each in snapshots:
        if not each.database_error:
            stored = each.stored.held + each.stored.draining
            lag_samples.count_stored(samples[each.config.group], each.sample, stored)
    # With every consumer dead, saving here is all that keeps the trend and the charts going.
    # A subscribe() call has no handlers here. Only it saves its samples, so they end when it does.
    declared = {s.config.group: samples[s.config.group] for s in snapshots if s.config.handlers}
    before = {each.config.group: each.sample for each in snapshots if each.sample}
    if declared:
        database = connection.database
        with contextlib.suppress(DatabaseError), short_transaction(database):
            saved = lag_samples.save_unless_overtaken(
                declared, before, database, subscription=False
            )
            history.record(saved, database)
    return [replace(each, now=time.time(), sample=samples[each.config.group]) for each in snapshots]
