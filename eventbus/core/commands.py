"""What the engine asks of the world, besides a `Run`. Whoever does them keeps their order."""

from collections.abc import Sequence

import msgspec

from eventbus.core.records import Partition
from eventbus.core.work import Delivery, Failure, LaneKey, Run


class CancelRun(msgspec.Struct, frozen=True):
    """Start no more of this run."""

    run: Run


class PartitionCommand(msgspec.Struct, frozen=True):
    """Void once the assignment numbered `epoch` has ended."""

    partition: Partition
    epoch: int


class SetPaused(PartitionCommand, frozen=True):
    """Pause or resume fetching."""

    paused: bool


class ReportProof(PartitionCommand, frozen=True):
    """The proof of ownership has run out, so that nothing begins; or there is a new one."""

    lapsed: bool


class FinalFailure(msgspec.Struct, frozen=True):
    """A delivery has failed for good."""

    delivery: Delivery
    failure: Failure
    attempts: int
    holds_lane: bool


class Park(PartitionCommand, frozen=True):
    """Store these, all or none, then call `Engine.parked`. One already stored is left as it is."""

    waiting: Sequence[Delivery]
    verdict: FinalFailure | None
    offsets: Sequence[int]
    """One for each ack that is owed once they are durable."""


class DeleteRows(PartitionCommand, frozen=True):
    """Delete the rows of these finished deliveries."""

    deliveries: Sequence[Delivery]


class LoadRows(PartitionCommand, frozen=True):
    """Read a lane's first stored deliveries, at least one if any, then call `Engine.loaded`."""

    lane: LaneKey
    count: int
    size: int


class ReportFailure(msgspec.Struct, frozen=True):
    """Tell of a failed attempt."""

    deliveries: Sequence[Delivery]
    """Several if it was a batch, which will be split."""
    failure: Failure
    attempt: int
    wait: float | None
    """Seconds until the next attempt; None if there will be none."""
    excused: bool = False
    """It is put down to an outage, and used up no attempt."""


class ReportOutage(msgspec.Struct, frozen=True):
    """Tell that a handler has begun, or ended, backing off."""

    handler: str
    failure: Failure | None


class Stop(msgspec.Struct, frozen=True):
    """Commit what is done, and exit with an error."""

    delivery: Delivery
    failure: Failure


Command = (
    Run
    | CancelRun
    | SetPaused
    | ReportProof
    | Park
    | DeleteRows
    | LoadRows
    | ReportFailure
    | ReportOutage
    | Stop
)
