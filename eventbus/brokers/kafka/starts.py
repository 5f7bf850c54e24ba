"""Where a member begins each partition that it is given."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import groupby

from eventbus.brokers.base import (
    Assignment,
    BrokerError,
    BrokerUnavailable,
    Membership,
    SavedCommit,
)
from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.commits import Commit, finished_below
from eventbus.brokers.kafka.errors import logger
from eventbus.brokers.offsets import report_jump, report_restored, restored_offset, resume_at
from eventbus.core.records import Partition

_TIMEOUT = 5.0
_UNIX_EPOCH = datetime.fromtimestamp(0, UTC)
# The metadata of a commit at 0, for a partition whose leader was away when the group began its
# topic. "earliest" or a time in milliseconds follows, and the partition's owner resolves that.
_UNRESOLVED = "eb1-start:"


@dataclass
class PartitionStart:
    assignment: Assignment
    commit: Commit
    """What the member repeats until it has something to commit."""
    report: Callable[[], None] | None = None
    """Logs why it does not begin where it left off."""


@dataclass
class LookUpResult:
    """What a look-up has settled for some partitions: each is in `starts` or in `failures`."""

    starts: dict[Partition, PartitionStart] = field(default_factory=dict)
    failures: dict[Partition, BrokerError] = field(default_factory=dict)
    moves: dict[Partition, Commit] = field(default_factory=dict)
    """To be committed first. In a new topic, it has other members' partitions too."""
    added: list[Partition] = field(default_factory=list)
    """Those of `starts` that are new in a topic that the group had begun."""
    made_at: float = field(default_factory=time.monotonic)


@dataclass
class StartOffsets:
    """What a member's look-ups share. They may run side by side."""

    admin: KafkaAdmin
    membership: Membership
    resolved: dict[Partition, tuple[Commit, str]] = field(default_factory=dict)
    """`start` and the log's id. It is kept so that retries cannot move "latest" on."""
    last_commits: dict[Partition, SavedCommit] = field(default_factory=dict)
    """What this member has committed itself. The consumer keeps it up to date."""


class LookUp:
    """Reads the group's commits and the logs' offsets once, and decides where partitions begin.

    It waits for Kafka and the database, and raises `BrokerError` rather than guess.
    """

    def __init__(self, starts: StartOffsets, partitions: Sequence[Partition]) -> None:
        self._starts = starts
        self._partitions = partitions
        self._admin = admin = starts.admin
        self._group = starts.membership.group
        self._began_at = datetime.now(UTC)
        self._topics = admin.topics(sorted({each.topic for each in partitions}), _TIMEOUT)
        self._leaders = self._topics.leaders
        self._log_ids: dict[str, str] = {}
        self._why_no_log_ids: BrokerError | None = None
        try:
            self._log_ids = admin.topic_ids(list(self._topics.found), _TIMEOUT)
        except BrokerUnavailable as error:
            # Only a saved commit needs them, and one silent controller must not stop the rest.
            self._why_no_log_ids = error
        self._saved: Mapping[Partition, SavedCommit] = {}
        self._commits = self._read_commits(self._leaders)
        if committed := [p for p in partitions if p in self._commits and self._log_id(p)]:
            self._saved = starts.membership.saved_commits(committed)
            self._commits = self._valid_commits(self._commits)
        self._begun = {each.topic for each in self._commits}
        mine = set(partitions)
        wanted = {
            each: leader
            for each, leader in self._leaders.items()
            if each in mine or each.topic not in self._begun
        }
        levels = [(each, commit.level) for each, commit in self._commits.items()]
        self._logs = admin.logs(wanted, levels, _TIMEOUT)

    def run(self) -> Iterator[LookUpResult]:
        """Yield the partitions that are quick to settle first."""
        result, to_check, uncommitted = LookUpResult(), [], []
        for partition in self._partitions:
            commit = self._commits.get(partition)
            if commit is None and partition in self._leaders:
                uncommitted.append(partition)
            elif commit is None or partition not in self._logs.ranges:
                result.failures[partition] = self._failure(partition)
            elif commit.metadata.startswith(_UNRESOLVED) or self._has_new_leader(partition):
                to_check.append(partition)
            else:
                self._resume(result, partition, commit)
        yield result
        if uncommitted:
            self._resolve_new_topics()
        if to_check:
            yield self._check(to_check)
        if uncommitted:
            yield from self._begin(uncommitted)

    # Partitions that have a commit

    def _has_new_leader(self, partition: Partition) -> bool:
        commit = self._commits[partition]
        if commit.epoch is None or commit.epoch == self._logs.epochs.get(partition):
            return False
        return finished_below(commit) > self._logs.ranges[partition].start

    def _check(self, partitions: Sequence[Partition]) -> LookUpResult:
        """Ask the leaders about unresolved starts, and logs that may have been truncated."""
        result = LookUpResult()
        read_to = {
            each: (finished_below(commit), commit.epoch)
            for each in partitions
            if (commit := self._commits[each]).epoch is not None
        }
        intact_below = self._admin.intact_below(read_to, _TIMEOUT)
        for partition in partitions:
            commit = self._commits[partition]
            if partition not in read_to:
                self._move(result, partition, self._resolve_late(partition), fresh=True)
            elif (cut := intact_below.get(partition)) is None:
                line = f"The leader of {partition} has not said whether it has the whole log."
                result.failures[partition] = BrokerUnavailable(line)
            elif cut >= (reached := read_to[partition][0]):
                self._resume(result, partition, commit)
            else:
                offset = resume_at(min(cut, commit.level), self._logs.ranges[partition])
                report = partial(_report_truncation, self._group, partition, reached, cut, offset)
                self._move(result, partition, offset, report=report)
        return result

    def _resume(self, result: LookUpResult, partition: Partition, commit: Commit) -> None:
        offset = resume_at(commit.level, self._logs.ranges[partition])
        if offset == commit.level:
            commit = commit._replace(epoch=self._logs.epochs.get(partition, commit.epoch))
            result.starts[partition] = PartitionStart(self._assignment(partition, commit), commit)
        else:
            report = partial(report_jump, logger, self._group, partition, commit.level, offset)
            self._move(result, partition, offset, report=report)

    def _resolve_late(self, partition: Partition) -> int:
        span = self._logs.ranges[partition]
        milliseconds = self._commits[partition].metadata.removeprefix(_UNRESOLVED)
        if not milliseconds.isdecimal():
            return span.start
        moment = _UNIX_EPOCH + timedelta(milliseconds=int(milliseconds))
        found = self._admin.offsets_at([partition], moment, _TIMEOUT)
        return min(found.get(partition, span.start), span.end)

    # Partitions that have none

    def _resolve_new_topics(self) -> None:
        start, resolved = self._starts.membership.start, self._starts.resolved

        def is_unresolved(each: Partition) -> bool:
            return each not in resolved or self._is_recreated(each, resolved[each][1])

        new = [p for p in self._leaders if p.topic not in self._begun and is_unresolved(p)]
        ranges = {each: self._logs.ranges[each] for each in new if each in self._logs.ranges}
        if ranges and isinstance(start, datetime):
            found = self._admin.offsets_at(list(ranges), start, _TIMEOUT)
            offsets = {each: min(offset, ranges[each].end) for each, offset in found.items()}
        else:
            offsets = {
                p: span.end if start == "latest" else span.start for p, span in ranges.items()
            }
        for partition in new:
            if partition in offsets:
                commit = Commit(offsets[partition], "", self._logs.epochs.get(partition))
            elif start == "earliest":
                commit = Commit(0, f"{_UNRESOLVED}earliest")
            else:
                moment = start if isinstance(start, datetime) else self._began_at
                commit = Commit(0, f"{_UNRESOLVED}{max(int(moment.timestamp() * 1000), 0)}")
            # Another look-up may have resolved it meanwhile, and the earlier answer holds.
            if is_unresolved(partition):
                resolved[partition] = commit, self._log_id(partition)

    def _begin(self, partitions: Sequence[Partition]) -> Iterable[LookUpResult]:
        topics = {each.topic for each in partitions}
        absent = [p for p in self._leaders if p.topic in topics and p not in self._commits]
        last = self._starts.last_commits
        saved = {each: last[each] for each in absent if each in last}
        saved |= self._starts.membership.saved_commits(absent)
        # Another member may have begun the topic, and saved that, since the commits were read.
        if self._read_commits(absent):
            return LookUp(self._starts, partitions).run()

        result = LookUpResult()
        begun = self._begun | {each.topic for each in saved}
        # Other members' partitions too, or they would take theirs for later additions.
        result.moves = {
            each: self._starts.resolved[each][0] for each in absent if each.topic not in begun
        }
        for partition in partitions:
            if (span := self._logs.ranges.get(partition)) is None:
                result.failures[partition] = self._failure(partition)
            elif partition in saved and self._why_no_log_ids:
                result.failures[partition] = self._why_no_log_ids
            elif partition in saved:
                known = saved[partition], self._log_id(partition), span
                report = partial(report_restored, logger, self._group, partition, *known)
                self._move(result, partition, restored_offset(*known), report=report)
            elif partition.topic in begun:
                self._move(result, partition, span.start, fresh=True)
                result.added.append(partition)
            elif (resolved := result.moves[partition]).metadata:
                line = f"{partition} had no leader when {self._group} began its topic."
                result.failures[partition] = BrokerUnavailable(line)
            else:
                self._move(result, partition, resume_at(resolved.level, span), fresh=True)
        return [result]

    # For both

    def _read_commits(self, partitions: Collection[Partition]) -> dict[Partition, Commit]:
        commits = self._admin.commits(self._group, list(partitions), _TIMEOUT) if partitions else {}
        return self._valid_commits(commits)

    def _valid_commits(self, commits: Mapping[Partition, Commit]) -> dict[Partition, Commit]:
        return {
            p: commit for p, commit in commits.items() if not self._is_for_deleted_topic(p, commit)
        }

    def _is_for_deleted_topic(self, partition: Partition, commit: Commit) -> bool:
        """A commit names its topic, so one for a deleted topic can land on its successor."""
        if (last := self._starts.last_commits.get(partition)) and last.offset == commit.level:
            return self._is_recreated(partition, last.log_id)
        saved = self._saved.get(partition)
        # An operator's commit has no leader epoch, and is meant for the log that is there.
        if saved is None or commit.level < saved.offset or commit.epoch is None:
            return False
        # A mirror in another cluster has another id, and may have the same offsets.
        cluster = self._log_id(partition).partition(" ")[0]
        is_same_cluster = saved.log_id.startswith(f"{cluster} ")
        return is_same_cluster and self._is_recreated(partition, saved.log_id)

    def _is_recreated(self, partition: Partition, earlier_id: str) -> bool:
        present_id = self._log_id(partition)
        return bool(earlier_id and present_id) and earlier_id != present_id

    def _move(
        self,
        result: LookUpResult,
        partition: Partition,
        offset: int,
        *,
        fresh: bool = False,
        report: Callable[[], None] | None = None,
    ) -> None:
        """Begin at `offset`, which must be committed first."""
        commit = result.moves[partition] = Commit(offset, "", self._logs.epochs.get(partition))
        assignment = self._assignment(partition, commit, fresh)
        result.starts[partition] = PartitionStart(assignment, commit, report)

    def _assignment(self, partition: Partition, commit: Commit, fresh: bool = False) -> Assignment:
        return Assignment(
            partition=partition,
            offset=commit.level,
            metadata=commit.metadata,
            end=self._logs.ranges[partition].end,
            fresh=fresh,
            log_id=self._log_id(partition),
        )

    def _failure(self, partition: Partition) -> BrokerError:
        return (
            self._logs.failures.get(partition)
            or self._topics.refused.get(partition.topic)
            or BrokerUnavailable(f"Kafka does not list {partition} yet.")
        )

    def _log_id(self, partition: Partition) -> str:
        return self._log_ids.get(partition.topic, "")


def report_added(group: str, partitions: Collection[Partition]) -> None:
    for topic, added in groupby(sorted(partitions), key=lambda each: each.topic):
        logger.warning(
            f'"{topic}" has gained partitions since {group} began it: '
            f"{', '.join(map(str, added))}. Keys have moved, so an aggregate's new events may "
            "overtake its older ones until the older partitions have caught up."
        )


def _report_truncation(group: str, partition: Partition, reached: int, cut: int, at: int) -> None:
    logger.error(
        f"{group} had read {partition} up to offset {reached}, but Kafka has since cut that log "
        f"short at {cut}, as an unclean leader election does. It goes on at {at}, so that no new "
        "record is skipped."
    )
