"""All that is known of one subscriber at one moment, and the figures that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition
from eventbus.operations.health.dead_letters import DeadLetterCounts
from eventbus.operations.reporting.controls import SubscriberControls
from eventbus.operations.reporting.lag_samples import LagPoint, LagSample, PartitionLag
from eventbus.operations.reporting.reports import Blocker, PartitionReport, ProcessReport
from eventbus.operations.reporting.sampling import partition_reports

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
                if self.owners[partition] is report and not (is_brief or is_finished):
                    found.append(each.aged_by(since))
        return sorted(found, key=lambda each: -each.age)

    @cached_property
    def lag_seconds(self) -> float | None:
        return max(map(self.waited, self.partitions), default=None)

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
        return self._change.handled / self._change.at if self._change else None

    @property
    def arrival_rate(self) -> float | None:
        return self._change.arrived / self._change.at if self._change else None

    @property
    def catch_up(self) -> float | None:
        """Seconds until the lag is gone. None if it is not shrinking."""
        change, lag = self._change, self.lag or 0
        if not (change and self.reports) or lag <= self.jitter or -change.lag <= self.jitter:
            return None
        return lag * change.at / -change.lag

    @property
    def jitter(self) -> float:
        """The lag that comes only from commits being periodic."""
        return 2 * (self.arrival_rate or 0) * self.config.connection.commit_interval

    @cached_property
    def _change(self) -> LagPoint | None:
        """How each field has changed over about the last half minute."""
        if self.sample is None:
            return None
        last = self.sample.latest
        usable = [each for each in self.sample.past if last.at - each.at >= _SHORTEST_TREND]
        if not usable:
            return None
        first = next((each for each in usable if last.at - each.at <= _RATES_OVER), usable[-1])
        return LagPoint(
            last.at - first.at,
            last.lag - first.lag,
            last.arrived - first.arrived,
            last.handled - first.handled,
        )
