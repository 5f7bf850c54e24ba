"""The engine's state: the partitions it owns, and their lanes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from eventbus.core.acks import AckManager
from eventbus.core.records import Partition, Record
from eventbus.core.work import Delivery, Failure, LaneKey, Ordering

Route = Callable[[Record], Sequence[Delivery]]
"""A record's deliveries, in order. It may raise `RoutingDeferred`."""


class RoutingDeferred(Exception):
    """The record cannot be routed for now; its partition waits `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def lane_key(ordering: Ordering, aggregate_id: str | None, offset: int) -> LaneKey:
    if ordering == "key" and aggregate_id is not None:
        return aggregate_id
    return -1 if ordering == "partition" else offset


@dataclass(frozen=True, kw_only=True)
class EngineLimits:
    max_pending: int = 10_000
    max_pending_bytes: int = 32 * 1024 * 1024
    max_pinned: float = 3600
    """Seconds for which a stuck lane may hold the commit back."""
    probation: float = 30
    """Seconds for which suspects are run singly."""


@dataclass(frozen=True, kw_only=True)
class RecoveredState:
    """What earlier owners of a partition have left."""

    held: Collection[LaneKey] = ()
    """Lanes with stored deliveries behind a dead letter."""
    released: Collection[LaneKey] = ()
    """Lanes with stored deliveries that may run."""
    stored_below: int = 0
    """No stored delivery has this offset or a higher one, as far as the log reaches."""
    busy: Collection[LaneKey] = ()
    """Lanes whose code is still running elsewhere."""
    suspects_below: int = 0
    """Deliveries below this offset may be what killed the previous owner."""


class Lane:
    """One aggregate's unfinished deliveries: `queue`, then rows in the database, then `behind`.

    A lane is in one place at a time: in a line, in a run, asleep, loading, or set aside. Nothing
    but that place removes the head of its queue, or moves it on.
    """

    __slots__ = ("alarm", "behind", "failure", "key", "owner", "queue", "running", "stuck_since")

    def __init__(self, key: LaneKey, owner: "PartitionState", queue: list[Delivery]) -> None:
        self.key = key
        self.owner = owner
        self.queue = queue
        self.behind: list[Delivery] | None = None
        """None unless the lane may have rows."""
        self.running = 0
        """How many from the head of the queue are in a run."""
        self.stuck_since: float | None = None
        self.alarm: float | None = None
        """While it is asleep, the time of its next attempt."""
        self.failure: Failure | None = None

    def unstored(self) -> list[Delivery]:
        """The deliveries that keep their offsets open."""
        return [delivery for delivery in self.queue if not delivery.stored] + (self.behind or [])

    def stick(self, now: float) -> None:
        if self.stuck_since is None:
            self.stuck_since = now
            self.owner.stuck[self.key] = self

    def unstick(self) -> None:
        self.stuck_since = None
        self.owner.stuck.pop(self.key, None)

    def weigh(self, size: int | None) -> None:
        """Notes the size of a head that has a row, which acks no longer count. None ends that."""
        owner = self.owner
        owner.stored_bytes += (size or 0) - owner.weights.pop(self.key, 0)
        if size is not None:
            owner.weights[self.key] = size


@dataclass(eq=False, slots=True)
class PartitionState:
    """One assignment of one partition. A key is in `lanes` or in `parked`, never in both."""

    partition: Partition
    epoch: int
    acks: AckManager
    lanes: dict[LaneKey, Lane] = field(default_factory=dict)
    stuck: dict[LaneKey, Lane] = field(default_factory=dict)
    """Lanes that are failing, hung, or working off rows."""
    foreign: set[LaneKey] = field(default_factory=set)
    """Lanes that an earlier owner is still running."""

    parked: set[LaneKey] = field(default_factory=set)
    """Lanes that exist only in the database, where their new deliveries go too."""
    released: dict[LaneKey, None] = field(default_factory=dict)
    """The parked lanes that wait for their turn to be loaded."""
    loading: dict[LaneKey, bool] = field(default_factory=dict)
    """For each load under way, whether rows may have been added since it was asked for."""
    weights: dict[LaneKey, int] = field(default_factory=dict)
    """The lanes with rows that have been given a place in memory."""
    stored_bytes: int = 0
    """The sum of `weights`: the bytes that lanes with rows cannot do without."""
    stored_below: int = 0
    parks_under_way: int = 0

    claimed: bool = False
    full: bool = False
    rewound: bool = False
    unroutable: bool = False
    paused: bool = False
    end: int | None = None
    """The broker's end, to be reached once the buffer is empty."""

    owned_until: float | None = None
    """Until then no other member can be given the partition. None while there is no such proof."""
    lapsed: bool = False
    """The lack of a proof has been reported."""
    suspended: bool = False
    draining: bool = False
    closed: bool = False
    halted: bool = True
    """It begins no new event: it lacks a proof, or is one of the three above."""
    shelved: list[Lane] = field(default_factory=list)
    suspects_below: int = 0
