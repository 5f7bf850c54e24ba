"""What the engine asks its caller to do. Besides these, a `Run` asks for a handler to be called."""

from collections.abc import Mapping, Sequence

import msgspec

from eventbus.core.records import Partition
from eventbus.core.work import Delivery, Failure, LaneKey, Run, Tenant


class CancelRun(msgspec.Struct, frozen=True):
    """Skip the run's unstarted calls. Its `Outcome` must still come."""

    run: Run


class PartitionCommand(msgspec.Struct, frozen=True):
    """It is void once the assignment numbered `epoch` has ended."""

    partition: Partition
    epoch: int


class SetPaused(PartitionCommand, frozen=True):
    """Pause or resume fetching."""

    paused: bool


class ReportProof(PartitionCommand, frozen=True):
    """The proof of ownership has run out, so that nothing begins; or there is a new one."""

    lapsed: bool


class FinalFailure(msgspec.Struct, frozen=True):
    """A delivery that is to become a dead letter."""

    delivery: Delivery
    failure: Failure
    attempts: int
    holds_lane: bool


class Park(PartitionCommand, frozen=True):
    """Write rows for these, all or none, then call `Engine.parked`. An existing row is kept."""

    waiting: Sequence[Delivery]
    failed: FinalFailure | None
    offsets: Sequence[int]
    """What to ack once the rows are durable: one entry for each delivery that had no row."""


class DeleteRows(PartitionCommand, frozen=True):
    """Delete the rows of these finished deliveries."""

    deliveries: Sequence[Delivery]


class LoadRows(PartitionCommand, frozen=True):
    """Read a lane's first rows, at least one if it has any, then call `Engine.loaded`."""

    lane: LaneKey
    count: int
    size: int


class RecordFailure(PartitionCommand, frozen=True):
    """Write a failed attempt into the delivery's row, for an operator to see and discard."""

    delivery: Delivery
    failure: Failure
    failures: int


class BookRate(msgspec.Struct, frozen=True):
    """Book turns of a shared rate in the database, then call `Engine.rate_booked`."""

    handler: str
    rate: float
    events: Mapping[Tenant, int]
    """How many each tenant wants. A rate for the whole handler has the one key None."""


class Booking(msgspec.Struct, frozen=True):
    """So many events may run, at the rate, from `wait` seconds on. If none, ask again then."""

    wait: float
    events: int


class ReportSuperseded(msgspec.Struct, frozen=True):
    """These have finished without a call, since a newer event of a debounced handler succeeded."""

    deliveries: Sequence[Delivery]


class ReportFailure(msgspec.Struct, frozen=True):
    """Log and signal a failed attempt."""

    deliveries: Sequence[Delivery]
    """Several if it was a batch, which will be split."""
    failure: Failure
    attempt: int
    wait: float | None
    """Seconds until the next attempt; None if there will be none."""
    during_outage: bool = False
    """If so, it has used up no attempt."""


class ReportOutage(msgspec.Struct, frozen=True):
    """Log that a handler's circuit breaker has opened, or with no `failure`, closed."""

    handler: str
    failure: Failure | None
    tenant: Tenant = None
    """If it is only this tenant's."""


class Stop(msgspec.Struct, frozen=True):
    """A handler with on_failure="stop" has failed: commit what is done, and exit with an error."""

    delivery: Delivery
    failure: Failure


StoreCommand = Park | DeleteRows | LoadRows | RecordFailure
"""A partition's are carried out in the order given."""

Command = (
    Run
    | CancelRun
    | SetPaused
    | StoreCommand
    | BookRate
    | ReportSuperseded
    | ReportProof
    | ReportFailure
    | ReportOutage
    | Stop
)
