"""What a broker adapter implements. `tests/contract` holds every adapter to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple, Protocol

import msgspec

from eventbus.core.records import Checkpoint, Headers, Partition, Record

Start = Literal["earliest", "latest"] | datetime


class BrokerError(Exception):
    """One line, free of credentials, that says what the broker could not do."""


class BrokerUnavailable(BrokerError):
    """It did not answer, or did not let us in. Trying again later may work."""


class MetadataTooLarge(BrokerError):
    """The commit would be accepted with less metadata."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    commit_metadata: int = 4096
    """How many characters a commit can carry; 0 if none."""
    acks_each: bool = False
    """Its consumers need `Checkpoint.finished`, as soon as records finish."""
    compaction: bool = True
    seek_by_time: bool = True
    manages_topics: bool = True
    fencing: bool = False
    """It is a `FencingBroker`."""
    max_partitions: int | None = None
    """A topic that is created with more gets this many."""
    topic_settings: frozenset[str] | None = None
    """The only settings that a topic can have, if it cannot have all of Kafka's."""


# Consuming


class SavedCommit(NamedTuple):
    """Our own record of a group's commit, for when the broker has forgotten it."""

    offset: int
    log_id: str
    """The `Assignment.log_id` under which it was committed."""


def _no_saved_commits(partitions: Sequence[Partition]) -> Mapping[Partition, SavedCommit]:
    return {}


@dataclass(frozen=True, kw_only=True)
class Membership:
    group: str
    topics: Sequence[str]
    start: Start = "earliest"
    max_pending: int = 10_000
    saved_commits: Callable[[Sequence[Partition]], Mapping[Partition, SavedCommit]] = (
        _no_saved_commits
    )
    """Asked about partitions whose commit is missing or in doubt, including other members'.

    The consumer may call it on any thread. It may wait a bounded time, and raises
    `BrokerUnavailable` if it cannot tell. Those partitions then wait, and it is asked again.
    """


@dataclass(frozen=True, kw_only=True)
class Assignment:
    partition: Partition
    offset: int
    """Where fetching begins: the commit, or the resolved start; never below the log's start."""
    metadata: str = ""
    end: int
    """The end offset at the time of the assignment."""
    fresh: bool = False
    """The group had no commit here."""
    log_id: str = ""
    """Tells this log from an earlier one of the same name: Kafka's topic id. Empty if unknown."""


class FetchResult(msgspec.Struct, frozen=True):
    """The next records of one partition. Offsets rise, unless the log was reset."""

    partition: Partition
    records: list[Record]
    end: int | None = None
    """Given when the consumer has caught up: no more records exist below this offset."""


class RebalanceListener(Protocol):
    """Called inside `Consumer.poll` and `close`, on their thread. It may call the consumer."""

    def assigned(self, assignments: Sequence[Assignment]) -> None:
        """Adds to what the consumer owns, unpaused. Also called with none, on joining."""

    def revoked(self, partitions: Sequence[Partition], *, lost: bool) -> None:
        """They are let go when this returns. If `lost`, another member may own them already."""


class Consumer(Protocol):
    """One member of a group. Every call comes from one thread.

    Trouble that may pass (no broker, no such topic, a refused login) is logged once, in one line,
    and retried: `poll` raises only if this consumer can never work again.
    """

    def poll(self, timeout: float) -> list[FetchResult]:
        """Returns as soon as there is anything, and only from the present assignment."""

    def commit(self, checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, BrokerError]:
        """Waits, for a bounded time, for the broker's answer. Returns what was not committed.

        With `acks_each` it does not wait: acks are repeated until confirmed, and `close` waits.
        """

    def confirm_ownership(self) -> Mapping[Partition, float]:
        """Until when, by `ports.clock.uptime`, no other member can be given each partition.

        Call it after every poll, and several times a second otherwise. It asks the broker when
        that is due, waiting a bounded time, and returns only what is new since the last call.
        """

    def pause(self, partition: Partition) -> None: ...

    def resume(self, partition: Partition) -> None:
        """Goes on from the first record that `poll` has not returned."""

    def seek(self, partition: Partition, offset: int) -> None:
        """With `acks_each`, this moves the commit too."""

    def close(self) -> None:
        """Revokes what it owns, and leaves the group."""


# Producing


class OutgoingRecord(msgspec.Struct, frozen=True):
    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    id: str | None = None
    """The event's id, for a broker that drops repeats."""
    partition: int | None = None
    """By default, the one that Java's partitioner picks for the key."""


class Producer(Protocol):
    """Idempotent and thread-safe. Accepted records keep their order within a partition."""

    def send(self, record: OutgoingRecord, report: Callable[[BrokerError | None], None]) -> None:
        """`report` is called once: here for a refusal at sight, else in `poll` or `flush`."""

    def poll(self, timeout: float) -> None:
        """Makes the reports that are due, waiting up to `timeout` for the first."""

    def flush(self, timeout: float) -> int:
        """Waits for every report. Returns how many are still owed."""

    def close(self) -> None:
        """Drops what is not sent yet, reporting it as failed."""


# Looking and administering


@dataclass(frozen=True)
class OffsetRange:
    """The offsets that a consumer can read: from `start`, up to but not including `end`."""

    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class GroupPosition:
    group: str
    partition: Partition
    offset_range: OffsetRange
    committed: int | None
    lag: int
    """Offsets from the commit to the end; from the log's start if that is later.

    With `acks_each`, only the records that are not acked.
    """


class PartialAnswer(BrokerUnavailable):
    """`spans` or `positions` could answer for some partitions only, as when one has no leader.

    It is an error so that nobody takes a part for the whole. A caller that can do with a part
    catches it. A topic that we may not see is left out, and is not in `missing` either.
    """

    def __init__(
        self,
        message: str,
        *,
        missing: Iterable[Partition] = (),
        offset_ranges: Mapping[Partition, OffsetRange] | None = None,
        positions: Iterable[GroupPosition] = (),
    ) -> None:
        super().__init__(message)
        self.missing = sorted(missing)
        self.offset_ranges = dict(offset_ranges or {})
        self.positions = list(positions)


@dataclass(frozen=True, kw_only=True)
class TopicSpec:
    name: str
    partitions: int
    replication: int | None = None
    config: Mapping[str, str] = field(default_factory=dict)


class Admin(Protocol):
    """Thread-safe. A call raises `BrokerError` within about `timeout` seconds, or answers.

    Topics that do not exist are left out of answers, and never created by asking. `spans` and
    `positions` raise `PartialAnswer` if they have an answer for only some of the others.
    """

    def offset_ranges(
        self, topics: Sequence[str], timeout: float
    ) -> dict[Partition, OffsetRange]: ...

    def positions(self, groups: Mapping[str, Sequence[str]], timeout: float) -> list[GroupPosition]:
        """Each group's place in its topics, in a number of calls that ignores partition counts."""

    def offsets_at(
        self, partitions: Sequence[Partition], time: datetime, timeout: float
    ) -> dict[Partition, int]:
        """The first offset written at or after `time`, or the end."""

    def read(self, ranges: Mapping[Partition, OffsetRange], timeout: float) -> list[Record]:
        """The records in `ranges`, without joining or moving a group."""

    def set_offsets(self, group: str, offsets: Mapping[Partition, int], timeout: float) -> None:
        """Moves a group that has no members."""

    def describe_topics(self, topics: Sequence[str], timeout: float) -> dict[str, TopicSpec]:
        """With the settings in effect, defaults included, under Kafka's names."""

    def create_topic(self, spec: TopicSpec, timeout: float) -> None: ...

    def alter_topic(self, spec: TopicSpec, timeout: float) -> None:
        """Sets the settings that `spec` names, and adds partitions up to its count."""


class Broker(Protocol):
    """Making one touches no network; its clients do."""

    @property
    def capabilities(self) -> Capabilities: ...

    def consumer(self, membership: Membership, listener: RebalanceListener) -> Consumer:
        """A topic new to the group has `start` resolved and committed before it is assigned."""

    def producer(self) -> Producer:
        """A new one, which the caller closes."""

    def admin(self) -> Admin:
        """Shared by the process."""


class FencingBroker(Broker, Protocol):
    def fenced_producer(self, name: str, is_current: Callable[[], bool]) -> Producer:
        """Nothing of an earlier producer of this name can follow its records in a partition.

        It sends only while `is_current()`, which must hold for one of them at a time.
        """
