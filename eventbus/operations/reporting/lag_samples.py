"""A group's lag at one moment. Each sample builds on the last, and so carries the trend."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from eventbus.brokers.base import GroupPosition
from eventbus.brokers.offsets import resume_at
from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition
from eventbus.database.inserts import upsert
from eventbus.models import LastReading
from eventbus.models.console import decode, group_id
from eventbus.operations.reporting.reports import PartitionReport

_TREND_SECONDS = 65.0
_TREND_GAP = 4.0
_LONGEST_GAP = 15.0
_GROWTH_SHOWN_FOR = 24 * 3600


class PartitionLag(msgspec.Struct, array_like=True):
    """A group's position in one partition. It is stored as an array, so keep the fields' order."""

    topic: str
    number: int
    start: int
    end: int
    committed: int | None
    level: int
    """Where a consumer would resume: the commit, if there is one and the log still has it."""
    lag: int
    unmoved_since: float
    """Since when events have been waiting at this same commit, as a Unix time."""
    finished: int
    """`level`, plus the number of records that are finished above it."""
    oldest_written_at: float | None = None
    """When the event at `level` was published. It is fetched only if no owner reports it."""
    rewound_from: int | None = None
    """The commit before it moved backwards. None again once it has caught up."""
    attended_for: float = 0.0
    """Seconds for which one owner after another has been free to move this commit, and has not."""

    @property
    def partition(self) -> Partition:
        return Partition(self.topic, self.number)


class LagPoint(msgspec.Struct, frozen=True, array_like=True):
    """A group's total lag at a time. `arrived` and `handled` are running totals of records."""

    at: float
    lag: int
    arrived: int
    handled: int
    stored: int | None = None
    """Deliveries that wait in the database, which the lag leaves out. None if not counted."""


class PartitionGrowth(msgspec.Struct, frozen=True):
    """Partitions were added to a topic that the group was reading."""

    topic: str
    before: int
    after: int
    at: float


class LagSample(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    subscriber: str
    connection: str
    group: str
    topics: list[str]
    partitions: list[PartitionLag] = msgspec.field(name="places")
    latest: LagPoint = msgspec.field(name="now")
    past: list[LagPoint] = []
    """The last minute's points, oldest first."""
    peaks: dict[int, int] = {}
    """For each chart's step in seconds, the highest lag in the step that `latest` falls in."""
    growths: list[PartitionGrowth] = []
    unknown: list[str] = []
    """Partitions that are not in `partitions`, because the broker could not answer for them."""
    skips: list[tuple[str, int, int]] = []
    """The topic, partition and offset of each forward seek that no sample has seen done yet."""

    @property
    def trend(self) -> list[LagPoint]:
        return [*self.past, self.latest]


def next_sample(
    before: LagSample | None,
    config: SubscriberConfig,
    positions: Sequence[GroupPosition],
    owned: Mapping[Partition, PartitionReport],
    now: float,
    steps: Iterable[int] = (),
) -> LagSample:
    earlier = {entry.partition: entry for entry in before.partitions} if before else {}
    arrived, handled = (before.latest.arrived, before.latest.handled) if before else (0, 0)
    skips = _skips(before) if before else {}
    partitions = []
    for position in positions:
        was = earlier.get(position.partition)
        entry = _partition_lag(was, position, owned.get(position.partition), now)
        partitions.append(entry)
        if was is not None:
            # Records that a seek has skipped, or retention has deleted, were not handled.
            handled_from = was.finished
            if entry.level >= skips.get(entry.partition, math.inf):
                handled_from = max(handled_from, skips.pop(entry.partition))
            if entry.level != entry.committed:
                handled_from = max(handled_from, entry.start)
            if before is not None and entry.unmoved_since == was.unmoved_since:
                elapsed = min(now - before.latest.at, _LONGEST_GAP)
                entry.attended_for = _attended_for(was, owned.get(entry.partition), elapsed)
            arrived += max(0, entry.end - was.end)
            handled += max(0, entry.finished - handled_from)
    lag = sum(entry.lag for entry in partitions)
    peaks = dict.fromkeys(steps, lag)
    for step in peaks:
        if before and before.latest.at // step == now // step:
            peaks[step] = max(lag, before.peaks.get(step, 0))
    return LagSample(
        subscriber=config.name,
        connection=config.connection.alias,
        group=config.group,
        topics=list(config.topics),
        partitions=partitions,
        latest=LagPoint(now, lag, arrived, handled),
        past=_recent_points(before, now) if before else [],
        peaks=peaks,
        growths=_growths(before, partitions, now) if before else [],
        skips=[(*partition, offset) for partition, offset in skips.items()],
    )


def _attended_for(was: PartitionLag, reported: PartitionReport | None, elapsed: float) -> float:
    if reported is None:
        return was.attended_for
    return 0.0 if reported.paused or reported.waits_for else round(was.attended_for + elapsed, 1)


def count_stored(sample: LagSample, before: LagSample | None, stored: int) -> None:
    """Adds the deliveries that wait in the database to a new sample.

    The commit passes an event when it is stored, but it counts as handled once its row is gone.
    """
    point, handled = sample.latest, sample.latest.handled
    if before is not None and before.latest.stored is not None:
        handled = max(before.latest.handled, handled - (stored - before.latest.stored))
    sample.latest = msgspec.structs.replace(point, handled=handled, stored=stored)
    sample.peaks = {step: max(peak, point.lag + stored) for step, peak in sample.peaks.items()}


def _skips(sample: LagSample) -> dict[Partition, int]:
    return {Partition(topic, number): offset for topic, number, offset in sample.skips}


def _recent_points(before: LagSample, now: float) -> list[LagPoint]:
    points = [point for point in before.past if now - point.at <= _TREND_SECONDS]
    is_too_close = points and before.latest.at - points[-1].at < _TREND_GAP
    if 0 < now - before.latest.at <= _TREND_SECONDS and not is_too_close:
        points.append(before.latest)
    return points


def _growths(before: LagSample, latest: list[PartitionLag], now: float) -> list[PartitionGrowth]:
    def counts(among: Iterable[PartitionLag]) -> dict[str, int]:
        return {each.topic: each.number + 1 for each in sorted(among, key=lambda p: p.number)}

    earlier = counts(before.partitions)
    begun = {entry.topic for entry in before.partitions if entry.committed}
    growths = [each for each in before.growths if now - each.at < _GROWTH_SHOWN_FOR]
    for topic, count in counts(latest).items():
        if topic in begun and count > earlier[topic] and not before.unknown:
            growths.append(PartitionGrowth(topic, earlier[topic], count, now))
    return growths


def _partition_lag(
    was: PartitionLag | None, position: GroupPosition, reported: PartitionReport | None, now: float
) -> PartitionLag:
    log, committed, lag = position.offset_range, position.committed, position.lag
    # A broker that acks each record leaves out of the lag what is finished above the commit.
    finished = log.end - lag
    level = finished if committed is None else resume_at(committed, log)
    # A report from before a seek describes another offset.
    if reported is not None and reported.level == level:
        finished = max(finished, min(reported.finished, log.end))
    unmoved_since, written_at, rewound_from = now, None, None
    if was is not None and lag:
        rewound_from = was.rewound_from
        if committed == was.committed:
            finished = max(finished, was.finished)
            if was.lag:
                unmoved_since = was.unmoved_since
                written_at = was.oldest_written_at if was.level == level else None
        # On NATS there is no commit for a moment, while a seek makes the durable anew.
        elif (committed or 0) < (was.committed or 0):
            rewound_from, finished = max(rewound_from or 0, was.committed or 0), level
        if level >= (rewound_from or 0):
            rewound_from = None
    return PartitionLag(
        *position.partition,
        start=log.start,
        end=log.end,
        committed=committed,
        level=level,
        lag=lag,
        unmoved_since=unmoved_since,
        finished=finished,
        oldest_written_at=written_at,
        rewound_from=rewound_from,
    )


def load(groups: Iterable[str], database: str) -> dict[str, LagSample]:
    return _load_where(database, group_id__in=[group_id(group) for group in groups])


def of_subscriptions(database: str, since: float) -> list[LagSample]:
    return list(_load_where(database, subscription=True, taken_at__gt=since).values())


def save(samples: Iterable[LagSample], database: str, *, subscription: bool) -> None:
    rows = [
        LastReading(
            group_id=group_id(sample.group),
            taken_at=sample.latest.at,
            subscription=subscription,
            document=msgspec.json.encode(sample),
        )
        for sample in samples
    ]
    upsert(LastReading, rows, database)


def save_unless_overtaken(
    samples: Mapping[str, LagSample],
    before: Mapping[str, LagSample],
    database: str,
    *,
    subscription: bool,
) -> list[LagSample]:
    """Each sample builds on the last, so one that was stored after `before` was loaded stays.

    Call it in a transaction. It returns the samples that it saved.
    """
    stored = load(samples, database)
    saved = [each for group, each in samples.items() if stored.get(group) == before.get(group)]
    save(saved, database, subscription=subscription)
    return saved


def note_seek(group: str, offsets: Mapping[Partition, int], database: str) -> None:
    """Call it before a seek, so that the next sample does not take what it skips for handled."""
    if (sample := load([group], database).get(group)) is None:
        return
    levels = {entry.partition: entry.level for entry in sample.partitions}
    skips = _skips(sample) | dict(offsets)
    sample.skips = [(*each, to) for each, to in skips.items() if to > levels.get(each, to)]
    row = LastReading.objects.using(database).filter(group_id=group_id(group))
    row.update(document=msgspec.json.encode(sample))


def prune(database: str, before: float) -> None:
    LastReading.objects.using(database).filter(taken_at__lt=before).delete()


def _load_where(database: str, **conditions: object) -> dict[str, LagSample]:
    rows = LastReading.objects.using(database).filter(**conditions)
    samples = (decode(document, LagSample) for document in rows.values_list("document", flat=True))
    return {sample.group: sample for sample in samples if sample}
