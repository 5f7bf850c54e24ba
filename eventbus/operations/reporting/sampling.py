"""Asks the broker for new lag samples. It makes no database query, so any thread may call it."""

import contextlib
import dataclasses
import heapq
import time
from collections.abc import Mapping, Sequence
from datetime import datetime

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, GroupPosition, OffsetRange, PartialAnswer
from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition, Record
from eventbus.formats import format_for
from eventbus.formats.base import Message
from eventbus.operations.reporting.event_times import published_at
from eventbus.operations.reporting.history import STEPS
from eventbus.operations.reporting.lag_samples import LagSample, PartitionLag, next_sample
from eventbus.operations.reporting.reports import PartitionReport, ProcessReport

_MOST_RECORD_TIMES = 8
_LOOK_AHEAD = 8
"""Offsets fetched to find one record, since some hold none."""


def take_samples(
    configs: Sequence[SubscriberConfig],
    before: Mapping[str, LagSample],
    reports: Mapping[str, Sequence[ProcessReport]],
    timeout: float,
) -> dict[str, LagSample]:
    """Samples one connection's groups. Blocks for up to `timeout`, then raises `BrokerError`."""
    deadline = time.monotonic() + timeout
    admin = broker_for(configs[0].connection).admin()
    missing: list[Partition] = []
    try:
        found = admin.positions({config.group: list(config.topics) for config in configs}, timeout)
    except PartialAnswer as partial:
        if not partial.positions:
            raise
        found, missing = partial.positions, partial.missing
    now = time.time()
    samples = {}
    for config in configs:
        previous = before.get(config.group)
        owned = partition_reports(reports.get(config.group, ()))
        positions = [position for position in found if position.group == config.group]
        positions = _apply_start(config, positions, previous, deadline)
        sample = next_sample(previous, config, positions, owned, now, STEPS)
        sample.unknown = [str(each) for each in missing if each.topic in config.topics]
        with contextlib.suppress(BrokerError):
            _add_record_times(config, sample, owned, deadline)
        samples[config.group] = sample
    return samples


def partition_reports(reports: Sequence[ProcessReport]) -> dict[Partition, PartitionReport]:
    return {each.partition: each for report in reports for each in report.partitions}


def _apply_start(
    config: SubscriberConfig,
    positions: list[GroupPosition],
    before: LagSample | None,
    deadline: float,
) -> list[GroupPosition]:
    """In a topic that the subscriber has never joined, records before its `start` are not lag."""
    broker, start = broker_for(config.connection), config.subscriber.start
    begun = {each.partition.topic for each in positions if each.committed is not None}
    if before is not None:
        # Kafka forgets an idle group's commits, but what has arrived since is still lag.
        begun |= {p.topic for p in before.partitions if p.committed is not None or p.lag}
    new = {p.partition: p.offset_range.end for p in positions if p.partition.topic not in begun}
    if start == "earliest" or not new:
        return positions
    if isinstance(start, datetime):
        if not broker.capabilities.seek_by_time:
            return positions
        new = broker.admin().offsets_at(list(new), start, max(deadline - time.monotonic(), 0.1))
    return [
        dataclasses.replace(each, lag=max(0, each.offset_range.end - new[each.partition]))
        if each.partition in new
        else each
        for each in positions
    ]


def _add_record_times(
    config: SubscriberConfig,
    sample: LagSample,
    owned: Mapping[Partition, PartitionReport],
    deadline: float,
) -> None:
    """Fetches the oldest waiting record of the worst partitions that nobody is working on."""

    def is_unattended(entry: PartitionLag) -> bool:
        reported = owned.get(entry.partition)
        return bool(entry.lag) and (reported is None or (reported.paused and not reported.pending))

    unattended = filter(is_unattended, sample.partitions)
    worst = heapq.nlargest(_MOST_RECORD_TIMES, unattended, key=lambda entry: entry.lag)
    undated = [entry for entry in worst if entry.oldest_written_at is None]
    timeout = deadline - time.monotonic()
    if not undated or timeout <= 0:
        return
    ranges = {each.partition: OffsetRange(each.level, each.level + _LOOK_AHEAD) for each in undated}
    written = {
        Partition(record.topic, record.partition): published_at(record, _message(config, record))
        for record in reversed(broker_for(config.connection).admin().read(ranges, timeout))
    }
    for entry in undated:
        # Without a record or its time, the best that is known is how long it has been seen waiting.
        known = written.get(entry.partition)
        entry.oldest_written_at = entry.unmoved_since if known is None else known


def _message(config: SubscriberConfig, record: Record) -> Message | None:
    """The record's first event, if it can be read at once."""
    handlers = config.topics[record.topic]
    aggregate = handlers[0].aggregate if handlers else record.topic
    # A project's own format may raise anything.
    with contextlib.suppress(Exception):
        return format_for(config.connection, aggregate).read(record)[0]
    return None
