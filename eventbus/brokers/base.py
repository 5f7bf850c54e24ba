"""What a broker adapter implements. tests/brokers/contract holds every adapter to it."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import msgspec

from eventbus.core.records import Checkpoint, Headers, Partition, Record

Start = Literal["earliest", "latest"] | datetime


class BrokerError(Exception):
    """The broker could not do something. The message is one line, free of credentials."""


class BrokerUnavailable(BrokerError):
    """The broker did not answer, or refused the login. Trying again later may work."""


class MetadataTooLarge(BrokerError):
    """The commit would be accepted with less metadata."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a broker can do. System checks, commands and the contract suite all follow it."""

    commit_metadata: int = 4096
    """How many characters a commit can carry; 0 if none."""
    acks_each: bool = False
    """It acks single records, so it is sent `Checkpoint.finished` as soon as records finish."""
    loses_commits: bool = True
    """A group's commits can expire or be deleted while the topic stays.

    Its consumers must then ask `Membership.saved_commits` before they apply `start`.
    """
    compaction: bool = True
    """A topic can keep just each key's last record."""
    seek_by_time: bool = True
    """It can find the first offset at a time, for `start=<datetime>` and `seek --time`."""
    manages_topics: bool = True
    """Its `Admin` can create and alter topics. Otherwise topics appear on first use."""
    creates_topics: bool = False
    """Although it manages topics, one that nobody has made appears on first use."""
    fencing: bool = False
    """It is a `FencingBroker`."""
    max_partitions: int | None = None
    """A topic that is created with more gets this many."""
    topic_settings: frozenset[str] | None = None
    """The only settings that a topic can have, if it cannot have all of Kafka's."""


def missing_topic_line(topic: str) -> str:
    """What a consumer logs while it waits for a topic."""
    return (
        f'The topic "{topic}" does not exist yet. Waiting for it. To create it, declare it in the '
        '"TOPICS" of EVENTBUS and run "manage.py eventbus topics apply".'
    )


# Consuming


class SavedCommit(NamedTuple):
    """The copy of a group's commit that eventbus keeps in Django's database."""

    offset: int
    """The offset at which the group is to go on."""
    log_id: str
    """The `Assignment.log_id` under which it was committed."""


def _no_saved_commits(partitions: Sequence[Partition]) -> Mapping[Partition, SavedCommit]:
    return {}


@dataclass(frozen=True, kw_only=True)
class Membership:
    """The group that a consumer joins, and what it subscribes to."""

    group: str
    """The group's full name, with any namespace."""
    topics: Sequence[str]
    """The topics' full names. Some may not exist yet."""
    start: Start = "earliest"
    """Where the group begins a topic that it has never consumed."""
    max_pending: int = 10_000
    """The most unfinished records that eventbus keeps for one partition."""
    saved_commits: Callable[[Sequence[Partition]], Mapping[Partition, SavedCommit]] = (
        _no_saved_commits
    )
    """Reads the database's copy of commits that the broker lacks or that are in doubt.

    The consumer may call it on any thread, for other members' partitions too. It blocks for a
    bounded time, and raises `BrokerUnavailable` if the database does not answer. The consumer must
    then leave those partitions unassigned, and ask again.
    """


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """A partition that a consumer now owns, and where it begins."""

    partition: Partition
    """The partition that is assigned."""
    offset: int
    """Where fetching begins: the commit, or the resolved start; never below the log's start."""
    metadata: str = ""
    """The `Checkpoint.metadata` of the group's commit."""
    end: int
    """The end offset at the time of the assignment."""
    fresh: bool = False
    """The group had no commit here."""
    log_id: str = ""
    """Tells this log from an earlier one of the same name: Kafka's topic id. Empty if unknown."""


class FetchResult(msgspec.Struct, frozen=True):
    """The next records of one partition. Offsets rise, unless the log was reset."""

    partition: Partition
    """Where the records are from."""
    records: list[Record]
    """The records, in the log's order."""
    end: int | None = None
    """The end offset, once the consumer has caught up with it. `records` may then be empty."""


class RebalanceListener(Protocol):
    """Called inside `Consumer.poll` and `close`, on their thread. It may call the consumer."""

    def assigned(self, assignments: Sequence[Assignment]) -> None:
        """Add `assignments` to what the consumer owns, unpaused.

        A member that joins and gets none says so.
        """

    def revoked(self, partitions: Sequence[Partition], *, lost: bool) -> None:
        """Finish and commit `partitions`, which the consumer gives up when this returns.

        If `lost`, another member may own them already.
        """


class Consumer(Protocol):
    """One member of a group. Every call comes from one thread.

    Trouble that may pass (no broker, no such topic, a refused login) is logged once, in one line,
    and retried: `poll` raises only if this consumer can never work again.
    """

    def poll(self, timeout: float) -> list[FetchResult]:
        """Wait up to `timeout` seconds for records, and return as soon as there are any.

        They are only from the present assignment.
        """

    def commit(self, checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, BrokerError]:
        """Commit `checkpoints`, wait a bounded time, and return what was not committed.

        With `acks_each` it does not wait: acks are repeated until confirmed, and `close` waits.
        """

    def confirm_ownership(self) -> Mapping[Partition, float]:
        """Return until when, by `uptime()`, no other member can be given each partition.

        No handler runs without such a time. It is called after every poll, and several times a
        second otherwise. It may wait a bounded time for the broker, and returns only the times
        that are new since the last call.
        """

    def pause(self, partition: Partition) -> None:
        """Return no more records of `partition` until it is resumed. The consumer still owns it."""

    def resume(self, partition: Partition) -> None:
        """Go on from the first record of `partition` that `poll` has not returned."""

    def seek(self, partition: Partition, offset: int) -> None:
        """Fetch `partition` from `offset` next. With `acks_each`, this moves the commit too."""

    def close(self) -> None:
        """Revoke what it owns, and leave the group."""


@runtime_checkable
class WakeableConsumer(Protocol):
    """A consumer whose `poll` may be given a long timeout. It returns for new proofs too."""

    def wake(self) -> None:
        """Make the present `poll`, or else the next, return at once. Any thread may call this."""


# Producing

DeliveryCallback = Callable[[BrokerError | None], None]
"""Told that a record was stored (None), or why it was not."""


class OutgoingRecord(msgspec.Struct, frozen=True):
    """A record for a `Producer` to send."""

    topic: str
    """The topic's full name, with any namespace."""
    key: bytes | None
    """The bytes that decide its partition, if it has any."""
    value: bytes | None
    """Its content. None for a tombstone."""
    headers: Headers = ()
    """Pairs of a name and its bytes or None, to be stored in this order."""
    id: str | None = None
    """The event's id, for a broker that drops repeats."""
    partition: int | None = None
    """By default, `partition_for` its key."""


class Producer(Protocol):
    """Idempotent and thread-safe. Accepted records keep their order within a partition."""

    def send(self, record: OutgoingRecord, report: DeliveryCallback) -> None:
        """Queue `record` without blocking.

        `report` is called exactly once: here if the record is refused outright, and otherwise in
        `poll`, `flush` or `close`.
        """

    def poll(self, timeout: float) -> None:
        """Make the reports that are due, waiting up to `timeout` for the first."""

    def flush(self, timeout: float) -> int:
        """Wait up to `timeout` for every report, and return how many are still outstanding."""

    def close(self) -> None:
        """Drop what is not sent yet, reporting it as failed."""


# Administering


@dataclass(frozen=True)
class OffsetRange:
    """The offsets from `start` up to but not including `end`."""

    start: int
    """The first offset."""
    end: int
    """The offset after the last."""


@dataclass(frozen=True, kw_only=True)
class GroupPosition:
    """How far a group is in one partition."""

    group: str
    """The group's full name."""
    partition: Partition
    """The partition that these figures are for."""
    offset_range: OffsetRange
    """What the partition holds."""
    committed: int | None
    """The offset at which the group goes on, or None before its first commit."""
    lag: int
    """Offsets from the commit to the end; from the log's start if that is later.

    With `acks_each`, only the records that are not acked.
    """


class PartialAnswer(BrokerUnavailable):
    """`offset_ranges` or `positions` could answer for some partitions only.

    It is an error so that nobody takes a part for the whole. A caller that can do with a part
    catches it. A topic that we may not see is left out, and is not in `missing` either.

    Args:
        message: One line that says why.
        missing: The partitions for which there is no answer.
        offset_ranges: What `Admin.offset_ranges` did find.
        positions: What `Admin.positions` did find.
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
    """A topic's shape, as it is wanted or as the broker has it."""

    name: str
    """The topic's full name, with any namespace."""
    partitions: int
    """How many partitions it has."""
    replication: int | None = None
    """How many copies of each there are. None leaves it to the broker."""
    config: Mapping[str, str] = field(default_factory=dict)
    """Its settings, under Kafka's names."""


class Admin(Protocol):
    """Thread-safe. A call answers or raises `BrokerError` within about `timeout` seconds.

    Topics that do not exist are left out of answers, and never created by asking.
    """

    def offset_ranges(self, topics: Sequence[str], timeout: float) -> dict[Partition, OffsetRange]:
        """Return the offsets of `topics` that a consumer can read. It may raise `PartialAnswer`."""

    def positions(self, groups: Mapping[str, Sequence[str]], timeout: float) -> list[GroupPosition]:
        """Return the positions of `groups`, each in its topics. It may raise `PartialAnswer`.

        The number of requests should not grow with the number of partitions.
        """

    def offsets_at(
        self, partitions: Sequence[Partition], time: datetime, timeout: float
    ) -> dict[Partition, int]:
        """Return for each of `partitions` the first offset at or after `time`, or its end."""

    def read(self, ranges: Mapping[Partition, OffsetRange], timeout: float) -> list[Record]:
        """Return the records in `ranges`, without joining or moving a group."""

    def set_offsets(self, group: str, offsets: Mapping[Partition, int], timeout: float) -> None:
        """Move `group` to `offsets`. It raises `BrokerError` if the group has members."""

    def describe_topics(self, topics: Sequence[str], timeout: float) -> dict[str, TopicSpec]:
        """Return the settings in effect for `topics`, defaults included, under Kafka's names."""

    def create_topic(self, spec: TopicSpec, timeout: float) -> None:
        """Create the topic that `spec` describes."""

    def alter_topic(self, spec: TopicSpec, timeout: float) -> None:
        """Set the settings that `spec` names, and add partitions up to its count."""


class Broker(Protocol):
    """What `connect(connection)` returns. Making one touches no network; its clients do."""

    @property
    def capabilities(self) -> Capabilities:
        """What this broker can do."""

    def consumer(self, membership: Membership, listener: RebalanceListener) -> Consumer:
        """Join the group that `membership` names, and tell `listener` what the consumer owns.

        In a topic new to the group, `start` is committed before anything is assigned.
        """

    def producer(self) -> Producer:
        """Return a new producer, which the caller closes."""

    def admin(self) -> Admin:
        """Return the admin client, which the whole process shares and nobody closes."""


class FencingBroker(Broker, Protocol):
    """A broker on which `RELAY_TRANSACTIONS` can shut out a relay that has been replaced."""

    def fenced_producer(self, name: str, is_current: Callable[[], bool]) -> Producer:
        """Return a producer that no earlier one of this `name` can write after, in any partition.

        It sends only while `is_current()`, which must hold for one of them at a time.
        """


_SEED = 0x9747B28C
_MULTIPLIER = 0x5BD1E995
_32_BITS = 0xFFFFFFFF


def partition_for(key: bytes, partitions: int) -> int:
    """Return which of so many `partitions` Kafka's Java producer would choose for `key`."""
    return (_murmur2(key) & 0x7FFFFFFF) % partitions


def _murmur2(data: bytes) -> int:
    whole = len(data) - len(data) % 4
    state = _SEED ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        word = word * _MULTIPLIER & _32_BITS
        word = (word ^ word >> 24) * _MULTIPLIER & _32_BITS
        state = (state * _MULTIPLIER & _32_BITS) ^ word
    if tail := data[whole:]:
        state = (state ^ int.from_bytes(tail, "little")) * _MULTIPLIER & _32_BITS
    state = (state ^ state >> 13) * _MULTIPLIER & _32_BITS
    return state ^ state >> 15
