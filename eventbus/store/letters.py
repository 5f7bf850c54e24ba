"""A partition's dead letters and the deliveries stored behind them, as its owner sees them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import msgspec
from django.db.models import Count, Max, Q, QuerySet
from django.utils import timezone

from eventbus.core.commands import Verdict
from eventbus.core.work import Delivery, LaneKey
from eventbus.formats.context import event_id, key_text
from eventbus.formats.printable import printable
from eventbus.models import DeadLetter
from eventbus.store import identity
from eventbus.store.claims import Claim

State = DeadLetter.State
WISHES = (State.REPLAYED, State.DISCARDED)
_HOLDS = Q(state=State.FAILED, holds_lane=True)
_WAITS = Q(state__in=(State.HELD, State.REPLAYED))
_VERDICT_FIELDS = ("state", "holds_lane", "error_type", "error", "traceback", "failed_at")
_ROWS_A_STATEMENT = 500


class Routes(Protocol):
    def peers(self, delivery: Delivery) -> Sequence[str]:
        """Every handler that wants the delivery's event."""

    def heirs(self, row: DeadLetter) -> Sequence[Delivery] | None:
        """What a row stands for under today's handlers. None if its handler is gone."""


class Stored(NamedTuple):
    held: list[LaneKey]
    released: list[LaneKey]
    below: int
    """Above every row's offset; 0 if there is no row at all."""


class Letters:
    """Call it inside a transaction in which the claim has been verified."""

    def __init__(self, claim: Claim, routes: Routes) -> None:
        self._claim = claim
        self._routes = routes
        self._table = DeadLetter.objects.using(claim.using)

    def survey(self) -> Stored:
        held, released, below = [], [], 0
        for lane, holds, waits, last in (
            self._table.filter(partition_id=self._claim.id)
            .values("lane_id")
            .annotate(
                key=Max("lane"),
                holds=Count("pk", _HOLDS),
                waits=Count("pk", _WAITS),
                last=Max("offset"),
            )
            .values_list("key", "holds", "waits", "last")
        ):
            below = max(below, last + 1)
            if holds:
                held.append(identity.lane_from(lane))
            elif waits:
                released.append(identity.lane_from(lane))
        return Stored(held, released, below)

    def park(self, deliveries: Iterable[Delivery]) -> None:
        self._insert([self._row(delivery) for delivery in deliveries])

    def bury(self, verdict: Verdict) -> DeadLetter:
        """A second failure replaces the first, so that replays do not grow the row."""
        row, failure = self._row(verdict.delivery), verdict.failure
        row.state, row.holds_lane, row.failed_at = State.FAILED, verdict.holds_lane, timezone.now()
        row.error_type = printable(failure.kind, 255)
        row.error, row.traceback, row.attempts = str(failure), failure.traceback, verdict.attempts
        fields = {name: getattr(row, name) for name in (*_VERDICT_FIELDS, "attempts")}
        if self._table.filter(identity=row.identity).update(**fields):
            return self._table.get(identity=row.identity)
        row.save(using=self._claim.using)
        return row

    def forget(self, deliveries: Sequence[Delivery]) -> None:
        keys = [identity.delivery_id(self._claim.id, delivery) for delivery in deliveries]
        for first in range(0, len(keys), _ROWS_A_STATEMENT):
            self._table.filter(identity__in=keys[first : first + _ROWS_A_STATEMENT]).delete()

    def load(self, lane: LaneKey, count: int, size: int) -> list[Delivery] | None:
        """The lane's first deliveries, up to a dead letter that holds it; None if that is first."""
        while (rows := self._page(lane, count, size)) is not None:
            found = [self._adopt(row, lane) for row in rows]
            if None not in found:
                return [delivery for delivery in found if delivery]
        return None

    def take_wishes(self) -> set[LaneKey]:
        """Carries out some of the replays and discards asked for. Returns their lanes."""
        wishes = self._table.filter(partition_id=self._claim.id, state__in=WISHES)
        found = dict(wishes.values_list("pk", "lane")[:_ROWS_A_STATEMENT])
        wishes.filter(pk__in=found, state=State.DISCARDED).delete()
        wishes.filter(pk__in=found).update(state=State.HELD)
        return set(map(identity.lane_from, found.values()))

    def _page(self, lane: LaneKey, count: int, size: int) -> QuerySet[DeadLetter] | None:
        rows = self._table.filter(
            _HOLDS | _WAITS, lane_id=identity.lane_id(self._claim.id, lane)
        ).order_by("offset", "index", "step", "pk")
        chosen: list[int] = []
        for pk, state, row_size in rows.values_list("pk", "state", "size")[:count]:
            if state == State.FAILED and not chosen:
                return None
            if state == State.FAILED or (chosen and row_size > size):
                break
            chosen.append(pk)
            size -= row_size
        return rows.filter(pk__in=chosen).defer("error", "traceback")

    def _adopt(self, row: DeadLetter, lane: LaneKey) -> Delivery | None:
        """The row's delivery; or None, after rewriting a row that the code has moved away from."""
        heirs = self._routes.heirs(row)
        if heirs is None:
            self._table.filter(pk=row.pk).update(
                state=State.FAILED,
                holds_lane=False,
                failed_at=timezone.now(),
                error_type="NoHandler",
                error=f"NoHandler: {row.handler} no longer takes this event, and no other handler "
                "has taken its place. Bring one back and replay, or discard.",
            )
            return None
        if len(heirs) == 1 and heirs[0].handler == row.handler:
            heirs[0].lane = lane
            return heirs[0]
        successors = [self._row(heir) for heir in heirs]
        for successor in successors:
            # It may belong to another lane, which has to hear of it.
            successor.state = State.REPLAYED
        self._insert(successors)
        row.delete(using=self._claim.using)
        return None

    def _insert(self, rows: list[DeadLetter]) -> None:
        self._table.bulk_create(rows, ignore_conflicts=True, batch_size=_ROWS_A_STATEMENT)

    def _row(self, delivery: Delivery) -> DeadLetter:
        claim, record, message = self._claim, delivery.record, delivery.message
        aggregate_id = message.aggregate_id if message else key_text(record.key)
        return DeadLetter(
            identity=identity.delivery_id(claim.id, delivery),
            subscriber=claim.subscriber,
            group=claim.group,
            handler=delivery.handler,
            peers=list(self._routes.peers(delivery)),
            state=State.HELD,
            lane=identity.lane_text(delivery.lane),
            lane_id=identity.lane_id(claim.id, delivery.lane),
            partition_id=claim.id,
            topic=record.topic,
            partition=record.partition,
            offset=record.offset,
            index=delivery.index,
            step=delivery.step,
            timestamp=record.timestamp,
            key=record.key,
            value=record.value,
            headers=msgspec.msgpack.encode(list(record.headers)),
            size=record.size,
            aggregate_id=printable(aggregate_id or "", 255),
            event_id=printable(event_id(record, message, delivery.index), 255),
            event_type=printable(message.type if message else "", 255),
        )


def wished_for(claims: Sequence[Claim]) -> list[Claim]:
    """Those whose partitions have replays or discards waiting, in one query."""
    if not claims:
        return []
    wishes = _wishes(claims[0].group, claims[0].using)
    partitions = set(wishes.values_list("partition_id", flat=True).distinct())
    return [claim for claim in claims if claim.id in partitions]


def has_wishes(group: str, topics: Iterable[str], using: str) -> bool:
    return _wishes(group, using).filter(topic__in=topics).exists()


def _wishes(group: str, using: str) -> QuerySet[DeadLetter]:
    return DeadLetter.objects.using(using).filter(state__in=WISHES, group=group)
