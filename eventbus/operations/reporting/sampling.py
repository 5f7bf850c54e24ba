"""Asks the broker for new readings. It makes no query, so any thread may call it."""

import contextlib
import dataclasses
import heapq
import time
from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, GroupPosition, OffsetRange, PartialAnswer
from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition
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
    """By group, for plans of one connection. Raises `BrokerError` within about `timeout`."""
    deadline = time.monotonic() + timeout
    admin = broker_for(configs[0].connection).admin()
    positions: dict[str, list[GroupPosition]] = {config.group: [] for config in configs}
    missing: list[Partition] = []
    try:
        found = admin.positions({config.group: list(config.topics) for config in configs}, timeout)
    except PartialAnswer as partial:
        if not partial.positions:
            raise
        found, missing = partial.positions, partial.missing
    for position in found:
        positions[position.group].append(position)
    now = time.time()
    samples = {}
    for config in configs:
        owned = partition_reports(reports.get(config.group, ()))
        owed = _apply_start(config, positions[config.group], before.get(config.group), deadline)
        sample = next_sample(before.get(config.group), config, owed, owned, now, STEPS)
        unknown = [str(partition) for partition in missing if partition.topic in config.topics]
        sample = msgspec.structs.replace(sample, unknown=unknown)
        with contextlib.suppress(BrokerError):
            sample = _with_record_times(config, sample, owned, deadline)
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
    """In a topic that the subscriber has never joined, it owes nothing from before its `start`."""
    broker, start = broker_for(config.connection), config.subscriber.start
    begun = {each.partition.topic for each in positions if each.committed is not None}
    if before is not None:
        # Kafka forgets an idle group's commits, but the subscriber still owes what has come since.
        begun |= {
            each.topic for each in before.partitions if each.committed is not None or each.lag
        }
    new = {
        each.partition: each.offset_range.end
        for each in positions
        if each.partition.topic not in begun
    }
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


def _with_record_times(
    config: SubscriberConfig,
    sample: LagSample,
    owned: Mapping[Partition, PartitionReport],
    deadline: float,
) -> LagSample:
    """Fetches the oldest waiting record of the worst partitions that nobody is working on."""

    def is_unattended(entry: PartitionLag) -> bool:
        reported = owned.get(entry.partition)
        return bool(entry.lag) and (reported is None or (reported.paused and not reported.pending))

    worst = heapq.nlargest(
        _MOST_RECORD_TIMES, filter(is_unattended, sample.partitions), lambda p: p.lag
    )
    ranges = {
        entry.partition: OffsetRange(entry.level, entry.level + _LOOK_AHEAD)
        for entry in worst
        if entry.oldest_written_at is None
    }
    if not ranges or (left := deadline - time.monotonic()) <= 0:
        return sample
    written = {
        Partition(record.topic, record.partition): record.timestamp / 1000
        for record in reversed(broker_for(config.connection).admin().read(ranges, left))
        if record.timestamp >= 0
    }
    # Without a record or its time, the best that is known is how long it has been seen waiting.
    partitions = [
        msgspec.structs.replace(
            entry, oldest_written_at=written.get(entry.partition, entry.unmoved_since)
        )
        if entry.partition in ranges
        else entry
        for entry in sample.partitions
    ]
    return msgspec.structs.replace(sample, partitions=partitions)
