"""The engine's state: the partitions that it owns, and their lanes."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from eventbus.core.acks import AckManager
from eventbus.core.lifecycle import Lifecycle, followed_by
from eventbus.core.records import Partition
from eventbus.core.rows import StoredRows, Usage
from eventbus.core.timers import Timer
from eventbus.core.work import Delivery, Failure, LaneKey, RawEvent, Run, Tenant


class Phase(Lifecycle):
    """Of one assignment of a partition."""

    # Records are buffered until the database has said what earlier owners left.
    CLAIMING = followed_by("ACTIVE", "DRAINING")
    ACTIVE = followed_by("DRAINING")
    # A revoke or a stop is under way. No new event begins, but a begun one gets all its handlers.
    DRAINING = followed_by("CLOSED")
    # Outcomes that still come are dropped.
    CLOSED = followed_by()


class Pause(StrEnum):
    """Why no more of a partition's records enter lanes. The first two also stop its lanes."""

    # Until the operator resumes it.
    OPERATOR = auto()
    # Until the broker confirms that the partition is still ours.
    NO_PROOF = auto()
    # At `max_pending`, until a quarter of that has finished.
    FULL = auto()
    # The log went backwards. Until the old log's records have finished.
    LOG_REWOUND = auto()
    # A format waits for a schema. Until a timer ends.
    ROUTING_DEFERRED = auto()


class LaneState(Lifecycle):
    """What a lane waits for. It is derived, since storing it would cost time for every event.

    Only the end of that wait moves a lane on, which the simulation checks, or an operator's change
    to its rows. A lane that has nothing left in memory is deleted.
    """

    # For a worker, in its handler's queue; or for its partition to go on.
    READY = followed_by("RUNNING", "WAITING", "LOADING")
    # For its aggregate to be quiet, or for that aggregate's rate.
    WAITING = followed_by("READY", "LOADING")
    # For the `Outcome` of its run.
    RUNNING = followed_by("READY", "RETRYING", "LOADING", "STOPPED")
    # For the time of its next attempt, after a failure or a `Defer`.
    RETRYING = followed_by("READY", "LOADING")
    # For its next rows from the database.
    LOADING = followed_by("READY")
    # For an earlier owner to finish its handler.
    RUNNING_ELSEWHERE = followed_by("READY", "LOADING")
    # For the process to exit, after a failure with on_failure="stop".
    STOPPED = followed_by()


@dataclass(frozen=True, kw_only=True)
class EngineLimits:
    max_pending: int = 10_000
    max_pending_bytes: int = 32 * 1024 * 1024
    max_stuck_seconds: float = 3600
    """How long a stuck lane may hold the commit back before it is spilled."""
    isolation_seconds: float = 30
    """For how long suspects are run singly."""
    least_stretch: int = 100
    """A handler runs in stretches while so many of its calls fit in one chunk: 20 µs each."""
    stretch_retry_seconds: float = 0.5
    """For how long a partition keeps to lanes once a stretch of it has been split."""

    @property
    def max_moved(self) -> Usage:
        """Of a partition's backlogs in the database. Past it, the partition pauses instead."""
        return Usage(100 * self.max_pending, 100 * self.max_pending_bytes)


@dataclass(frozen=True, kw_only=True)
class RecoveredState:
    """What earlier owners of a partition have left in the database."""

    held: Collection[LaneKey] = ()
    """Lanes whose rows wait behind a dead letter."""
    released: Mapping[LaneKey, Tenant] = field(default_factory=dict)
    """Lanes whose rows may run."""
    rows: int = 0
    size: int = 0
    """Of the released lanes' rows."""
    largest: int = 0
    """The size of the largest row of all."""
    stored_below: int = 0
    """Every row has a lower offset than this."""
    running_elsewhere: Collection[LaneKey] = ()
    suspects_below: int = 0
    """Deliveries below this offset may be what killed the previous owner."""


class Lane:
    """One aggregate's unfinished deliveries: `queue`, then rows in the database, then `after_rows`.

    It is *stuck* while it is failing, deferred, hung, or working off rows.
    """

    __slots__ = (
        "after_rows",
        "failure",
        "is_hung",
        "key",
        "owner",
        "queue",
        "retry_at",
        "running",
        "stuck_since",
    )

    def __init__(self, key: LaneKey, owner: "PartitionState", queue: list[Delivery]) -> None:
        self.key = key
        self.owner = owner
        self.queue = queue
        self.after_rows: list[Delivery] | None = None
        """None unless the lane may have rows."""
        self.running = 0
        """How many from the head of the queue are in a run."""
        self.stuck_since: float | None = None
        self.retry_at: float | None = None
        """Infinite if there will be no other attempt."""
        self.failure: Failure | None = None
        self.is_hung = False

    @property
    def state(self) -> LaneState:
        if self.running:
            return LaneState.RUNNING
        if self in self.owner.waiting:
            return LaneState.WAITING
        if self.retry_at is not None:
            return LaneState.STOPPED if self.retry_at == math.inf else LaneState.RETRYING
        if self.key in self.owner.running_elsewhere:
            return LaneState.RUNNING_ELSEWHERE
        return LaneState.LOADING if self.key in self.owner.rows.loading else LaneState.READY

    @property
    def is_in_trouble(self) -> bool:
        """Whether it is failing, deferred or hung, here or at an earlier owner."""
        return self.failure is not None or self.is_hung or self.key in self.owner.running_elsewhere

    def unstored(self) -> list[Delivery]:
        """The deliveries that have no rows, and so keep their offsets uncommitted."""
        return [each for each in self.queue if not each.stored] + (self.after_rows or [])

    def count_records(self) -> int:
        """Of `queue`, in which a record has a delivery for each of its handlers."""
        return len({each.record.offset for each in self.queue})

    def mark_stuck(self, now: float) -> None:
        if self.stuck_since is None:
            self.stuck_since = now
            self.owner.stuck[self.key] = self

    def clear_stuck(self) -> None:
        self.stuck_since = None
        self.owner.stuck.pop(self.key, None)


@dataclass(eq=False, slots=True)
class Stretch:
    """A partition's next events, which `eventbus.core.stretches` runs without lanes."""

    events: list[RawEvent] = field(default_factory=list)
    handlers: set[str] = field(default_factory=set)
    """Of all the events that it has held."""
    run: Run | None = None
    """Of its first events."""
    timer: Timer | None = None

    @property
    def has_waiting(self) -> bool:
        return self.run is None or len(self.run.events) < len(self.events)


@dataclass(eq=False, slots=True)
class PartitionState:
    """One assignment of one partition, which the core's variables call `owner`.

    A key is in `lanes` or in `rows.parked`, never in both.
    """

    partition: Partition
    epoch: int
    acks: AckManager
    phase: Phase = Phase.CLAIMING
    pauses: set[Pause] = field(default_factory=lambda: {Pause.NO_PROOF})
    owned_until: float = -math.inf
    """Until then the broker gives the partition to no other member."""
    lanes: dict[LaneKey, Lane] = field(default_factory=dict)
    stuck: dict[LaneKey, Lane] = field(default_factory=dict)
    halted_lanes: list[Lane] = field(default_factory=list)
    """Ready lanes whose turn came while the partition could begin nothing."""
    timers: dict[Lane, Timer] = field(default_factory=dict)
    """Of the lanes that wait for a time."""
    waiting: dict[Lane, None] = field(default_factory=dict)
    """Those of them that are `WAITING`."""
    backlog: dict[Tenant, int] = field(default_factory=dict)
    """With tenants: how many of each one's deliveries are unfinished, and have no row."""
    running_elsewhere: set[LaneKey] = field(default_factory=set)
    rows: StoredRows = field(default_factory=StoredRows)
    stretch: Stretch | None = None
    no_stretch_until: float = -math.inf
    suspects_below: int = 0
    log_end: int | None = None
    """An offset below which the broker has no more records to give, if the last fetch said so."""
    is_fetch_paused: bool = False
    """What the broker was last told."""
    may_begin: bool = False
    """Whether a new event may begin. The engine derives it from `phase` and `pauses`."""

    def leave_backlog(self, deliveries: Iterable[Delivery]) -> None:
        """They have finished, or are being parked."""
        backlog = self.backlog
        for delivery in deliveries if backlog else ():
            backlog[delivery.tenant] -= 1
            if not backlog[delivery.tenant]:
                del backlog[delivery.tenant]

    def set_pause(self, reason: Pause, applies: bool) -> None:
        if applies:
            self.pauses.add(reason)
        else:
            self.pauses.discard(reason)
