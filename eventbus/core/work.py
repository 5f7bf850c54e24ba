"""The units of work that the engine hands to executors, and what they report back."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from eventbus.core.records import Record
from eventbus.core.retry import RetryPolicy

LaneKey = str | int
"""Names a lane within its partition: an aggregate id, or a number where there is none."""

Tenant = str | None
"""The events that name no tenant count as one more tenant, None."""

OnFailure = Literal["hold", "skip", "stop"]
Ordering = Literal["key", "partition", "none"]
RateScope = Literal["tenant", "aggregate"]

WHOLE_PARTITION = -1
"""The one lane of a partition with ordering="partition"."""

WHOLE_DEFERRALS = 2
"""How often a deferred batch comes back whole, before it is halved each time."""


def lane_key(ordering: Ordering, aggregate_id: str | None, offset: int) -> LaneKey:
    if ordering == "key" and aggregate_id is not None:
        return aggregate_id
    return WHOLE_PARTITION if ordering == "partition" else offset


class PoolSize(msgspec.Struct, frozen=True):
    """Of one executor."""

    slots: int
    """How many runs it may have at once."""
    chunks: bool = True
    """Whether a run may hold several calls."""
    stretches: bool = False
    """Whether a run may have `events`. At most one of a subscriber's executors says so."""


class HandlerPolicy(msgspec.Struct, frozen=True, kw_only=True):
    """All that the engine knows of a handler."""

    name: str
    pool: str
    """The kind of executor that runs it."""
    batch: int | None = None
    retry: RetryPolicy = RetryPolicy()
    on_failure: OnFailure = "hold"
    rate: float | None = None
    """Events a second."""
    rate_per: RateScope | None = None
    rate_is_shared: bool = False
    wait: float | None = None
    """Seconds for which a batch waits to fill."""
    debounce: float | None = None
    """Seconds for which an aggregate must be quiet. Only its newest event then runs."""
    names_superseded: bool = False
    """Whether a debounced run sets `Delivery.supersedes`."""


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
    first_failure_run: int = 0
    """The number of the newest run at the time this first failed."""
    max_batch: int = 0
    """After a failed batch: the largest batch that this may be part of. Otherwise 0."""
    stored: bool = False
    """It has a row, or a `Park` is under way that acks it. Finishing it deletes the row."""
    tenant: Tenant = None
    arrived_at: float = -math.inf
    """Noted only where a handler needs it. One that was loaded from a row has waited enough."""
    deferred_since: float | None = None
    supersedes: Sequence["Delivery"] = ()
    """In a run of a debounced handler with `dedupe`: the older ones that finish with it."""
    seconds: float | None = None
    """Its executor sets this for the journal: how long its last call took."""
    is_duplicate: bool = False
    """Its executor sets this too: `dedupe` skipped it in that call."""


Route = Callable[[Record], Sequence[Delivery]]
"""Gives a record's deliveries, in order. It may raise `RoutingDeferred`."""


class RoutingDeferred(Exception):
    """The record cannot be routed for now, so its partition waits for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class DirectRoute(msgspec.Struct, frozen=True, eq=False):
    """For records of one type, each of which gives exactly one delivery, to this handler."""

    handler: str
    type: str
    ordering: Ordering
    route: Route


class RawEvent(msgspec.Struct, gc=False, eq=False):
    """A record with a `DirectRoute`, as its broker's client gave it. `value` is the event's data.

    In a stretch it stands for its delivery, which any thread can make if it turns out to need it.
    """

    route: DirectRoute
    offset: int
    key: bytes
    value: bytes
    size: int
    source: Any
    """What a broker's subclass makes the `record` from."""
    _delivery: Delivery | None = None

    @property
    def record(self) -> Record:
        raise NotImplementedError

    @property
    def handler(self) -> str:
        return self.route.handler

    @property
    def lane(self) -> LaneKey:
        return lane_key(self.route.ordering, self.key.decode(), self.offset)

    @property
    def delivery(self) -> Delivery:
        if self._delivery is None:
            (self._delivery,) = self.route.route(self.record)
        return self._delivery


class Run(msgspec.Struct, eq=False):
    """Deliveries for one worker to do in order, stopping at the first failure.

    For a batch handler they are one call, and succeed or fail together. They may come from
    several lanes and partitions, but are all of one tenant.
    """

    number: int
    handler: str
    """Of all its calls, unless it `is_mixed`. Then it is the first one's."""
    deliveries: list[Delivery]
    """If it has `events`, this is empty until the engine splits their stretch."""
    suspect: bool = False
    """It may be what killed the previous process, so it must run alone."""
    one_lane: bool = False
    """All of its deliveries are of one lane, so a long run keeps no other aggregate waiting."""
    begin_by: float = math.inf
    """From this time on no call of it may begin, since its partitions may have another owner.

    The engine moves it as ownership is confirmed. A worker reads it just before each call.
    """
    events: Sequence[RawEvent] = ()
    """In a run of a stretch, the worker is given these in place of the deliveries."""
    is_mixed: bool = False
    """Its `events` may be for several handlers, none of which takes batches."""

    @property
    def items(self) -> Sequence[Delivery] | Sequence[RawEvent]:
        return self.events or self.deliveries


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
    requested: bool = False
    """It is deferred because the handler raised `Defer`."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}" if self.text else self.kind


class Outcome(msgspec.Struct, frozen=True):
    """The end of a run: none of its code is running, or ever will.

    The first `done` deliveries succeeded. With a `failure`, the next one failed (in a batch, all
    of them). The rest never started, and go back to their lanes.
    """

    run: Run
    done: int
    failure: Failure | None = None
    seconds: float = 0.0


class Progress(msgspec.Struct, frozen=True):
    """An interim report on a run, whose `Outcome` follows.

    The first `done` deliveries succeeded, the next one is running (in a batch, all of them), and
    the rest will not be started.
    """

    run: Run
    done: int = 0
    hung: bool = False
    """It has been running for so long that its lane counts as stuck."""
    frees_slot: bool = False
    """It no longer occupies one of its pool's workers."""
    retried: Failure | None = None
    """The running call has failed, and its executor retries it by itself, as Celery can."""
