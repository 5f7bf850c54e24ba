"""A partition's dead letters and the deliveries stored behind them, as its owner sees them."""

import logging
import threading
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, Protocol
from uuid import UUID

import msgspec
from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet, Sum
from django.utils import timezone

from eventbus.core.breaker import FAILED_BEFORE
from eventbus.core.commands import FinalFailure, LoadRows, RecordFailure
from eventbus.core.work import Delivery, LaneKey, RoutingDeferred, Tenant
from eventbus.database.inserts import insert, insert_values
from eventbus.database.waits import short_read, short_transaction
from eventbus.formats.context import event_id
from eventbus.formats.keys import likely_id
from eventbus.models import DeadLetter, Ownership
from eventbus.store import identity
from eventbus.store.claims import Claim
from eventbus.store.shown_ids import MOST_CORRECTED, correct_shown_id, shows_raw_key
from eventbus.text import printable

logger = logging.getLogger("eventbus")

State = DeadLetter.State
REQUESTED = (State.REPLAYED, State.DISCARDED)
_HOLDS = Q(state=State.FAILED, holds_lane=True)
_WAITS = Q(state__in=(State.HELD, State.REPLAYED))
# As a negation, so that it cannot use an index of states. Until PostgreSQL has analyzed a new
# backlog, it would prefer that to the index of lanes, and read the whole backlog for each load.
_HOLDS_OR_WAITS = ~Q(state=State.DISCARDED) & ~Q(state=State.FAILED, holds_lane=False)
_NO_HANDLER = "NoHandler"
# A handler's own exception of that name would have a traceback.
_LACKS_HANDLER = _HOLDS & Q(error_type=_NO_HANDLER, traceback="")
_NIL = UUID(int=0)
_FAILURE_FIELDS = ("state", "holds_lane", "error_type", "error", "traceback", "failed_at")
_ROWS_A_STATEMENT = 500
_READ_AHEAD = 4
_NOT_NEEDED_TO_RUN = ("error", "traceback", "group", "lane", "partition_id", "stored_at")


class RowsNotDeleted(Exception):
    """The database took a DELETE, and kept the rows."""


class Routes(Protocol):
    """The consumer's `Router`."""

    @property
    def names(self) -> Collection[str]:
        """Of today's handlers, former names included."""

    def peers(self, delivery: Delivery) -> Sequence[str]:
        """Every handler that wants the delivery's event."""

    def deliveries_for_row(self, row: DeadLetter) -> Sequence[Delivery] | None:
        """What a row stands for under today's handlers. None if its handler is gone."""


class StoredLanes(NamedTuple):
    held: list[LaneKey]
    released: dict[LaneKey, Tenant]
    below: int
    """Above every row's offset; 0 if there is no row at all."""
    rows: int
    size: int
    """Of the released lanes' rows."""
    largest: int


class _RowHead(NamedTuple):
    """Enough of a row to choose a page by."""

    lane_id: UUID
    pk: int
    state: str
    size: int


class DeadLetterStore:
    """One partition's rows. Call it inside a transaction in which the claim has been verified."""

    def __init__(self, claim: Claim, routes: Routes) -> None:
        self.claim = claim
        self.routes = routes
        self.on_hold: dict[LaneKey, threading.Event] = {}
        """Lanes that a rerun stops as a dead letter would. A load of one sets its event."""
        self._missing: set[str] = set()
        self._table = DeadLetter.objects.using(claim.using)

    def park(self, deliveries: Iterable[Delivery]) -> None:
        rows = [self._values(delivery) for delivery in deliveries]
        insert_values(DeadLetter, rows, self.claim.using, unless_same="identity")

    def dead_letter(self, failed: FinalFailure) -> DeadLetter:
        """Writes the dead letter. A second failure replaces the first in the same row."""
        row, failure = self._row(failed.delivery), failed.failure
        row.state, row.holds_lane, row.failed_at = State.FAILED, failed.holds_lane, timezone.now()
        row.error_type = printable(failure.kind, 255)
        row.error, row.traceback, row.attempts = str(failure), failure.traceback, failed.attempts
        fields = {name: getattr(row, name) for name in (*_FAILURE_FIELDS, "attempts", "retried_at")}
        if self._table.filter(identity=row.identity).update(**fields):
            return self._table.get(identity=row.identity)
        row.save(using=self.claim.using)
        return row

    def record_failure(self, attempt: RecordFailure) -> bool:
        """Returns False if the row has been changed or deleted since it was loaded."""
        row = self._table.filter(identity=self.claim.delivery_id(attempt.delivery))
        return (
            row.filter(_WAITS).update(
                error_type=printable(attempt.failure.kind, 255),
                error=str(attempt.failure),
                traceback=attempt.failure.traceback,
                attempts=attempt.failures,
                retried_at=timezone.now(),
            )
            > 0
        )

    def delete(self, deliveries: Sequence[Delivery]) -> None:
        keys, deleted = list({self.claim.delivery_id(delivery) for delivery in deliveries}), 0
        for first in range(0, len(keys), _ROWS_A_STATEMENT):
            some = self._table.filter(identity__in=keys[first : first + _ROWS_A_STATEMENT])
            count = some.delete()[0]
            if count < len(keys[first : first + _ROWS_A_STATEMENT]) and some.exists():
                raise RowsNotDeleted(
                    "A DELETE left rows in eventbus_deadletter, which would run again and again. "
                    "Look for a trigger, a rule or a row security policy on that table."
                )
            deleted += count
        if deleted < len(keys):
            text = "%s has handled %d stored events of %s whose rows were gone already."
            logger.warning(text, self.claim.subscriber, len(keys) - deleted, self.claim.partition)

    def load(self, loads: Sequence[LoadRows]) -> dict[LaneKey, list[Delivery] | None]:
        """Each lane's first deliveries, up to a dead letter that holds it; None if that is first.

        A lane whose rows cannot be decoded for now is left out. It writes too: rows that do not
        match today's handlers are rewritten, and then read again.
        """
        pages: dict[LaneKey, list[Delivery] | None] = {}
        for load in loads:
            if (reached := self.on_hold.get(load.lane)) is not None:
                pages[load.lane] = None
                reached.set()
        loads = [load for load in loads if load.lane not in pages]
        while loads:
            rewritten = []
            for load, rows in zip(loads, self._first_rows(loads), strict=True):
                try:
                    found = [self._delivery_or_rewrite(row, load.lane) for row in rows or ()]
                except RoutingDeferred:
                    continue
                if rows is None:
                    pages[load.lane] = None
                elif None in found:
                    rewritten.append(load)
                else:
                    pages[load.lane] = [delivery for delivery in found if delivery]
            loads = rewritten
        return pages

    def apply_operator_requests(self) -> set[LaneKey]:
        """Deletes discarded rows and queues replayed ones, up to a limit. Returns their lanes."""
        requests = self._table.filter(partition_id=self.claim.id, state__in=REQUESTED)
        found = dict(requests.values_list("pk", "lane")[:_ROWS_A_STATEMENT])
        requests.filter(pk__in=found, state=State.DISCARDED).delete()
        requests.filter(pk__in=found).update(state=State.HELD)
        return set(map(identity.lane_from, found.values()))

    def _first_rows(self, loads: Sequence[LoadRows]) -> list[list[DeadLetter] | None]:
        by_id = {self.claim.lane_id(load.lane): load for load in loads}
        heads = self._heads({id: load.count for id, load in by_id.items()})
        chosen = [_page(heads.get(id, []), load) for id, load in by_id.items()]
        pks = [pk for page in chosen for pk in page or ()]
        rows: dict[int, DeadLetter] = {}
        for first in range(0, len(pks), _ROWS_A_STATEMENT):
            some = self._table.filter(pk__in=pks[first : first + _ROWS_A_STATEMENT])
            rows |= {row.pk: row for row in some.defer(*_NOT_NEEDED_TO_RUN)}
        return [None if page is None else [rows[pk] for pk in page] for page in chosen]

    def _heads(self, counts: dict[UUID, int]) -> dict[UUID, list[_RowHead]]:
        """At least `counts` of each lane's first rows, if it has as many.

        One query reads many short lanes whole. A long lane uses up the query's limit, and the
        lanes after it are asked for again, in smaller groups, so that none is read to its end.
        """
        found: dict[UUID, list[_RowHead]] = {}
        left, group_size = list(counts), _ROWS_A_STATEMENT
        while left:
            ids, left = left[:group_size], left[group_size:]
            limit = sum(counts[id] for id in ids) * (1 if len(ids) == 1 else _READ_AHEAD)
            rows = self._table.filter(_HOLDS_OR_WAITS, lane_id__in=ids)
            rows = rows.order_by("lane_id", "offset", "index", "step", "pk")
            heads = list(map(_RowHead._make, rows.values_list(*_RowHead._fields)[:limit]))
            lanes = {id: list(own) for id, own in groupby(heads, attrgetter("lane_id"))}
            if len(heads) == limit:
                if len(lanes[last := heads[-1].lane_id]) < counts[last]:
                    del lanes[last]
                left += [id for id in ids if id not in lanes]
                group_size = max(1, len(ids) // _READ_AHEAD)
            found |= lanes
        return found

    def _delivery_or_rewrite(self, row: DeadLetter, lane: LaneKey) -> Delivery | None:
        """None if the row did not match today's handlers, and has been rewritten."""
        found = self.routes.deliveries_for_row(row)
        if found is None:
            self._mark_without_handler(row)
            return None
        if len(found) == 1 and found[0].handler == row.handler:
            found[0].lane = lane
            key = self.claim.delivery_id(found[0])
            if row.failed_at is not None:
                found[0].first_failure_run = FAILED_BEFORE
            if row.identity == key:
                return found[0]
            # It was edited by hand. Under its old key it could never be deleted.
            if self._table.filter(identity=key).exists():
                row.delete()
            else:
                self._table.filter(pk=row.pk).update(identity=key)
            return None
        successors = [self._row(each) for each in found]
        for successor in successors:
            # It may belong to another lane, which has to hear of it.
            successor.state = State.REPLAYED
            if row.edited_data is not None:
                successor.edited_data, successor.index = row.edited_data, row.index
        insert(successors, self.claim.using, unless_same="identity")
        row.delete(using=self.claim.using)
        return None

    def _mark_without_handler(self, row: DeadLetter) -> None:
        """The row keeps holding its lane: another version of the code may have the handler."""
        rows = self._table.filter(_WAITS, lane_id=row.lane_id, handler=row.handler)
        if row.handler in self.routes.names:
            rows = rows.filter(pk=row.pk)
        error = (
            f"{row.handler} no longer takes this event. If it was renamed, give the new handler "
            f'renamed_from="{row.handler}". If it is gone for good, discard this.'
        )
        rows.update(
            state=State.FAILED,
            failed_at=timezone.now(),
            error_type=_NO_HANDLER,
            error=f"{_NO_HANDLER}: {error}",
            traceback="",
        )
        if row.handler not in self._missing:
            self._missing.add(row.handler)
            holds = ", so it keeps holding its aggregate" if row.holds_lane else ""
            text = "%s cannot run dead letter %d%s. %s"
            logger.error(text, self.claim.subscriber, row.pk, holds, error)

    def _row(self, delivery: Delivery) -> DeadLetter:
        return DeadLetter(**self._values(delivery))

    def _values(self, delivery: Delivery) -> dict[str, Any]:
        claim, record, message = self.claim, delivery.record, delivery.message
        aggregate_id = message.aggregate_id if message else likely_id(record.key)
        return {
            "identity": claim.delivery_id(delivery),
            "subscriber": claim.subscriber,
            "group": claim.group,
            "handler": delivery.handler,
            "peers": list(self.routes.peers(delivery)),
            "state": State.HELD.value,
            "lane": identity.lane_text(delivery.lane),
            "lane_id": claim.lane_id(delivery.lane),
            "partition_id": claim.id,
            "topic": record.topic,
            "partition": record.partition,
            "offset": record.offset,
            "index": delivery.index,
            "step": delivery.step,
            "timestamp": record.timestamp,
            "key": record.key,
            "value": record.value,
            "headers": msgspec.msgpack.encode(list(record.headers)),
            "size": record.size,
            "aggregate_id": printable(aggregate_id or "", 255),
            "event_id": printable(event_id(record, message, delivery.index), 255),
            "event_type": printable(message.type if message else "", 255),
            "tenant": printable(delivery.tenant or "", 255),
        }


def _page(heads: list[_RowHead], load: LoadRows) -> list[int] | None:
    """The keys of the rows to load, or None if a dead letter is first."""
    if heads and heads[0].state == State.FAILED:
        return None
    chosen: list[int] = []
    room = load.size
    for head in heads[: load.count]:
        if head.state == State.FAILED or (chosen and head.size > room):
            break
        chosen.append(head.pk)
        room -= head.size
    return chosen


def stored_lanes(partitions: Sequence[DeadLetterStore]) -> dict[DeadLetterStore, StoredLanes]:
    """What the partitions of one subscriber have stored, for their new owner."""
    by_id = {each.claim.id: each for each in partitions}
    using, names = partitions[0].claim.using, partitions[0].routes.names
    rows = DeadLetter.objects.using(using).filter(partition_id__in=by_id)
    held: dict[UUID, list[LaneKey]] = {id: [] for id in by_id}
    released: dict[UUID, dict[LaneKey, Tenant]] = {id: {} for id in by_id}
    below, counts, sizes, largest = (dict.fromkeys(by_id, 0) for _ in range(4))
    with short_transaction(using):
        # Version 0.1 on MariaDB stored a lane's id as zeros where the server had refused it.
        for id, lane in set(rows.filter(lane_id=_NIL).values_list("partition_id", "lane")):
            lost = rows.filter(lane_id=_NIL, partition_id=id, lane=lane, lane__endswith=lane)
            lost.update(lane_id=by_id[id].claim.lane_id(identity.lane_from(lane)))
        # They waited for code that has their handler, and this code may be it.
        if (waiting := rows.filter(_LACKS_HANDLER, handler__in=names)).exists():
            waiting.update(state=State.HELD, error_type="", error="", failed_at=None)
        lanes = rows.values("partition_id", "lane_id").annotate(
            key=Max("lane"),
            holds=Count("pk", _HOLDS),
            waits=Count("pk", _WAITS),
            last=Max("offset"),
            owner=Max("tenant"),
            bytes=Sum("size"),
            largest=Max("size"),
            least_id=Min("aggregate_id"),
            greatest_id=Max("aggregate_id"),
        )
        mislabelled = []
        for found in lanes.order_by("last"):
            id, key = found["partition_id"], identity.lane_from(found["key"])
            below[id] = found["last"] + 1
            largest[id] = max(largest[id], found["largest"])
            if found["holds"]:
                held[id].append(key)
            elif found["waits"]:
                released[id][key] = found["owner"] or None
                counts[id] += found["waits"]
                sizes[id] += int(found["bytes"])
            if shows_raw_key(key, (found["least_id"], found["greatest_id"])):
                mislabelled.append((by_id[id], key))
        for store, key in mislabelled[:MOST_CORRECTED]:
            correct_shown_id(store.claim, key, store.routes.deliveries_for_row)
    return {
        each: StoredLanes(held[id], released[id], below[id], counts[id], sizes[id], largest[id])
        for id, each in by_id.items()
    }


def with_operator_requests(claims: Sequence[Claim]) -> list[Claim]:
    """Those whose partitions have replays or discards waiting, in one query."""
    if not claims:
        return []
    requests = _operator_requests(claims[0].group, claims[0].using)
    with short_read(claims[0].using):
        partitions = set(requests.values_list("partition_id", flat=True).distinct())
    return [claim for claim in claims if claim.id in partitions]


def without_rows(claims: Sequence[Claim]) -> list[Claim]:
    """Those whose partitions have no row at all, in one query that reads one row of each."""
    using = claims[0].using
    owned = Ownership.objects.using(using).filter(id__in=[claim.id for claim in claims])
    rows = DeadLetter.objects.using(using).filter(partition_id=OuterRef("id"))
    with short_read(using):
        has_rows = dict(owned.annotate(found=Exists(rows)).values_list("id", "found"))
    return [claim for claim in claims if not has_rows.get(claim.id, True)]


def has_operator_requests(group: str, topics: Iterable[str], using: str) -> bool:
    return _operator_requests(group, using).filter(topic__in=topics).exists()


def _operator_requests(group: str, using: str) -> QuerySet[DeadLetter]:
    return DeadLetter.objects.using(using).filter(state__in=REQUESTED, group=group)
