"""All that is known of one subscriber at one moment, and the figures that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition
from eventbus.operations.health.dead_letters import DeadLetterCounts
from eventbus.operations.health.outbox import OutboxSummary
from eventbus.operations.reporting.controls import SubscriberControls
from eventbus.operations.reporting.lag_samples import LagPoint, LagSample, PartitionLag
from eventbus.operations.reporting.reports import (
    Blocker,
    HandlerStats,
    PartitionReport,
    ProcessReport,
    WaitCause,
)
from eventbus.operations.reporting.sampling import partition_reports
from eventbus.outbox.status import UnsentGroup

_SHORTEST_TREND = 4.0
_RATES_OVER = 35.0
_LEAST_BLOCKER_AGE = 2.0


@dataclass(frozen=True, kw_only=True)
class SubscriberSnapshot:
    config: SubscriberConfig
    now: float
    sample: LagSample | None = None
    """The last stored one, if the broker did not answer."""
    reports: Sequence[ProcessReport] = ()
    controls: SubscriberControls = field(default_factory=SubscriberControls)
    stored: DeadLetterCounts = field(default_factory=DeadLetterCounts)
    oldest_stored_at: float | None = None
    """When the first of the events that are draining from the database was published."""
    outboxes: Sequence[OutboxSummary] = ()
    """Only the rows of its own topics."""
    broker_error: str | None = None
    database_error: str | None = None

    @property
    def partitions(self) -> Sequence[PartitionLag]:
        return self.sample.partitions if self.sample else ()

    @property
    def missing_topics(self) -> list[str]:
        existing = {entry.topic for entry in self.partitions}
        return [topic for topic in self.config.topics if topic not in existing]

    @property
    def lag(self) -> int | None:
        return self.sample.latest.lag if self.sample else None

    def unsent(self, topic: str | None = None) -> int:
        """How many events of `topic`, or of all its topics, are still in an outbox."""
        return sum(group.size for group in self._unsent if topic in (None, group.topic))

    @cached_property
    def _unsent(self) -> list[UnsentGroup]:
        return [group for outbox in self.outboxes for group in outbox.groups]

    @property
    def waiting(self) -> int:
        """All that it has yet to handle without an operator's help, wherever that waits."""
        return (self.lag or 0) + self.stored.draining + self.unsent()

    @property
    def is_paused(self) -> bool:
        """Whether every partition is."""
        pauses = self.controls.pauses
        each_is = bool(self.partitions) and all(p.partition in pauses for p in self.partitions)
        return None in pauses or each_is

    @property
    def age(self) -> float | None:
        """Seconds since the sample was taken."""
        return max(0.0, self.now - self.sample.latest.at) if self.sample else None

    @cached_property
    def owned(self) -> Mapping[Partition, PartitionReport]:
        return partition_reports(self.reports)

    @cached_property
    def owners(self) -> Mapping[Partition, ProcessReport]:
        return {each.partition: report for report in self.reports for each in report.partitions}

    @cached_property
    def blockers(self) -> Sequence[Blocker]:
        """Those that have failed or lasted a while and are still unfinished, oldest first."""
        commits = {entry.partition: entry.committed or 0 for entry in self.partitions}
        found = []
        for report in self.reports:
            since = max(0.0, self.now - report.at)
            for each in report.blockers:
                partition = Partition(each.topic, each.partition)
                is_brief = not each.error and each.age < _LEAST_BLOCKER_AGE
                is_finished = each.pins_commit and each.offset < commits.get(partition, 0)
                if is_brief or is_finished or each.waits_for == WaitCause.DEFER:
                    continue
                if self.owners[partition] is report:
                    found.append(each.aged_by(since))
        return sorted(found, key=lambda each: -each.age)

    @cached_property
    def deferred(self) -> Sequence[Blocker]:
        """Some of the deferred events, those that have been so for longest first."""
        found = [
            each.aged_by(max(0.0, self.now - report.at))
            for report in self.reports
            for each in report.deferred
            if self.owners.get(Partition(each.topic, each.partition)) is report
        ]
        return sorted(found, key=lambda each: -each.age)

    @property
    def deferred_count(self) -> int:
        return sum(handler.deferred for handler in self.handlers)

    @property
    def handlers(self) -> list[HandlerStats]:
        """Each handler appears once for each live process."""
        return [handler for report in self.reports for handler in report.handlers]

    @cached_property
    def oldest(self) -> float | None:
        """The age in seconds of the oldest event that is `waiting`."""
        ages = [self.waited(entry) for entry in self.partitions if entry.lag]
        ages += [group.oldest_age.total_seconds() for group in self._unsent]
        if self.oldest_stored_at is not None:
            ages.append(max(0.0, self.now - self.oldest_stored_at))
        return max(ages, default=None)

    def waited(self, entry: PartitionLag) -> float:
        """The age in seconds of the partition's oldest uncommitted event, or a lower bound."""
        if not entry.lag or self.sample is None:
            return 0.0
        at, written_at = self.sample.latest.at, entry.oldest_written_at
        reported = self.owned.get(entry.partition)
        if reported is not None and reported.oldest_written_at is not None:
            written_at = reported.oldest_written_at
            if reported.level < (entry.committed or 0):
                at = self.owners[entry.partition].at
        return max(0.0, at - (entry.unmoved_since if written_at is None else written_at))

    @property
    def rate(self) -> float | None:
        """Records finished per second."""
        if self.database_error is None and (self.is_paused or not self.reports):
            return 0.0
        return self._change.handled / self._change.at if self._change else None

    @property
    def arrival_rate(self) -> float | None:
        change = _recent_change(self.sample.trend if self.sample else [])
        return change.arrived / change.at if change else None

    @property
    def catch_up(self) -> float | None:
        """Seconds until the backlog is gone. None if it is not shrinking, or is partly paused."""
        if not (self._change and self.reports) or self.is_paused:
            return None
        if any(p.lag and p.partition in self.controls.pauses for p in self.partitions):
            return None
        backlog = self.trend[-1].lag
        # A seek shrinks the backlog too, but only handling goes on doing so.
        gained = min(-self._change.lag, self._change.handled - self._change.arrived)
        if min(backlog, gained) <= self.jitter:
            return None
        return backlog * self._change.at / gained

    @property
    def jitter(self) -> float:
        """The lag that comes only from commits being periodic."""
        return 2 * (self.arrival_rate or 0) * self.config.connection.commit_interval

    @cached_property
    def trend(self) -> Sequence[LagPoint]:
        """The last minute's points since it was started, paused or resumed.

        Their `lag` includes what waits in the database, unless dead letters hold some of that.
        """
        running = [
            report.at - each.active_for
            for report in self.reports
            for each in report.partitions
            if not each.paused
        ]
        changes = [report.pauses_changed_at or 0.0 for report in self.reports]
        since = max([min(running, default=0.0), *changes])
        points = [each for each in self.sample.trend if each.at >= since] if self.sample else []
        if self.stored.failed or any(each.stored is None for each in points):
            return points
        return [msgspec.structs.replace(p, lag=p.lag + (p.stored or 0)) for p in points]

    @cached_property
    def _change(self) -> LagPoint | None:
        return _recent_change(self.trend)


def _recent_change(points: Sequence[LagPoint]) -> LagPoint | None:
    """How each field has changed over about the last half minute of `points`."""
    usable = [each for each in points if points[-1].at - each.at >= _SHORTEST_TREND]
    if not usable:
        return None
    last = points[-1]
    first = next((each for each in usable if last.at - each.at <= _RATES_OVER), usable[-1])
    return LagPoint(
        last.at - first.at,
        last.lag - first.lag,
        last.arrived - first.arrived,
        last.handled - first.handled,
    )
