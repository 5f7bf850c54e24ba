"""The units of work that the engine hands to executors, and what they report back."""

import math
from typing import Any, Literal

import msgspec

from eventbus.core.records import Record
from eventbus.core.retry import RetryPolicy

LaneKey = str | int
"""Names a lane within its partition: an aggregate id, or a number where there is none."""

OnFailure = Literal["hold", "skip", "stop"]
Ordering = Literal["key", "partition", "none"]


class HandlerPolicy(msgspec.Struct, frozen=True, kw_only=True):
    """All that the engine knows of a handler."""

    name: str
    pool: str
    batch: int | None = None
    retry: RetryPolicy = RetryPolicy()
    on_failure: OnFailure = "hold"
    rate: float | None = None
    """Events a second."""


class Delivery(msgspec.Struct, gc=False, eq=False):
    """One event given to one handler. Only the engine changes it."""

    handler: str
    lane: LaneKey
    record: Record
    message: Any = None
    """The format's reading of the event; the core never looks inside."""
    index: int = 0
    """The event's place in a record that holds several."""
    step: int = 0
    """The handler's place among those that want the event."""
    attempt: int = 1
    failures: int = 0
    """Counts the failures during an outage too, which `attempt` does not."""
    deferrals: int = 0
    first_failure: int = 0
    """The number of the newest run at the time this first failed."""
    cap: int = 0
    """After a failed batch: the largest batch that this may be part of."""
    stored: bool = False
    """It has a row in the database, which answers for it in place of its offset."""


class Run(msgspec.Struct, eq=False):
    """Deliveries of one handler, for one worker to do in order, stopping at the first failure.

    For a batch handler they are one call, and succeed or fail together. They may come from
    several lanes and partitions.
    """

    number: int
    handler: str
    deliveries: list[Delivery]
    suspect: bool = False
    """It may be what killed the previous process, so it must run alone."""
    one_lane: bool = False
    begin_by: float = math.inf
    """From this time on no call of it may begin, since its partitions may have another owner.

    The engine moves it as ownership is confirmed. A worker reads it just before each call.
    """


class Failure(msgspec.Struct, frozen=True):
    """Why an attempt failed."""

    kind: str
    """The exception's class name."""
    text: str
    traceback: str = ""
    retry: bool = True
    retry_after: float | None = None
    exception: BaseException | None = None
    """None if it was raised in another process."""
    deferred: bool = False
    """It had to wait for a lock or a connection. That is no fault of its own, and no attempt."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}" if self.text else self.kind


class Outcome(msgspec.Struct, frozen=True):
    """The last word on a run: none of its code is running, or ever will.

    The first `done` deliveries succeeded. With a `failure`, the next one failed (in a batch, all
    of them). The rest never started, and go back to their lanes.
    """

    run: Run
    done: int
    failure: Failure | None = None
    seconds: float = 0.0


class Progress(msgspec.Struct, frozen=True):
    """News of a run that is still going; its `Outcome` follows.

    The first `done` deliveries succeeded, the next one is running (in a batch, all of them), and
    the rest will not be started.
    """

    run: Run
    done: int = 0
    hung: bool = False
    """It has been running for so long that its lane counts as stuck."""
    frees_slot: bool = False
    """It no longer occupies one of its pool's workers."""
