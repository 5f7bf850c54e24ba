"""Queries that list and count dead letters. Replaying and discarding are in `actions`."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from uuid import UUID

from django.db import connections
from django.db.models import Count, Exists, Func, Min, OuterRef, Q, QuerySet
from django.db.models.functions import MD5, SHA256

from eventbus.conf import get_connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.models import DeadLetter
from eventbus.operations.action_log import same_text
from eventbus.operations.health.subscribers import known_subscribers
from eventbus.text import counted, printable

State = DeadLetter.State
RETRYING = Q(state=State.HELD, retried_at__isnull=False)
FAILING = Q(state=State.FAILED) | RETRYING
"""The rows that an operator can replay or discard."""
_NEWEST_HELD = 2000
_MOST_LANES = 500
_MOST_COUNTED_EXACTLY = 2000


class DeadLetterCounts(NamedTuple):
    failed: int = 0
    held: int = 0
    """Waiting behind a failed one."""
    draining: int = 0
    """Waiting only for their turn: replayed, or the backlog of a slow lane."""


class ErrorMessage(NamedTuple):
    text: str
    digest: str
    """What `with_message` takes."""
    failed: int


class FailureCause(NamedTuple):
    subscriber: str
    handler: str
    error_type: str
    failed: int


class OrphanedRows(NamedTuple):
    subscriber: str
    group: str
    size: int


class LaneBacklog(NamedTuple):
    """A lane whose rows wait behind no failed one."""

    first: DeadLetter
    size: int


def stored(
    connection: str = "default",
    *,
    ids: Sequence[int] = (),
    subscriber: str | None = None,
    key: str | None = None,
) -> QuerySet[DeadLetter]:
    """The connection's dead letters and what waits behind them, less the discarded ones.

    Rows of no current subscriber are among them only if `ids` or `subscriber` names them.
    """
    own, others = _groups(connection)
    rows = _in_namespace(connection)
    if ids or subscriber is not None:
        rows = rows.exclude(group__in=others - own)
    else:
        rows = rows.filter(group__in=own)
    if ids:
        rows = rows.filter(pk__in=ids)
    if subscriber is not None:
        rows = rows.filter(same_text("subscriber", subscriber))
    if key is not None:
        rows = rows.filter(same_text("aggregate_id", printable(key, 255)))
    return rows


def orphans(connection: str = "default") -> list[OrphanedRows]:
    """What is stored for subscribers that this code does not have: removed, or another's."""
    own, others = _groups(connection)
    rows = _in_namespace(connection).exclude(group__in=own | others)
    counts = rows.values_list("subscriber", "group").annotate(count=Count("*"))
    return sorted(OrphanedRows(*each) for each in counts)


def _groups(connection: str) -> tuple[set[str], set[str]]:
    """Those of the connection's subscribers, and those of every other connection's."""
    configs = known_subscribers()
    own = {config.group for config in configs if config.connection.alias == connection}
    return own, {config.group for config in configs if config.connection.alias != connection}


def _in_namespace(connection: str) -> QuerySet[DeadLetter]:
    settings = get_connection(connection)
    rows = DeadLetter.objects.using(settings.database).exclude(state=State.DISCARDED)
    return rows.filter(group__startswith=settings.prefixed("")) if settings.namespace else rows


def counts_by_subscriber(connection: str = "default") -> dict[str, DeadLetterCounts]:
    """By subscriber."""
    rows = stored(connection)
    grouped = rows.values_list("subscriber", "state").annotate(count=Count("*"))
    counts = Counter({(name, state): count for name, state, count in grouped})
    names = {name for name, _ in counts}
    free = Counter({n: counts[n, State.HELD] for n in names if not counts[n, State.FAILED]})
    mixed = [name for name in names if name not in free and counts[name, State.HELD]]
    # With few dead letters, what they hold is quick to count, however much else is draining.
    for name in [name for name in mixed if counts[name, State.FAILED] <= _MOST_COUNTED_EXACTLY]:
        holders = rows.filter(subscriber=name, state=State.FAILED, holds_lane=True)
        behind = _table(rows).filter(state=State.HELD, lane_id__in=holders.values("lane_id"))
        free[name] = max(0, counts[name, State.HELD] - behind.count())
    if mixed := [name for name in mixed if name not in free]:
        held = rows.filter(state=State.HELD, subscriber__in=mixed)
        unheld = held.filter(lane_id__in=_free_lanes(held))
        free.update(dict(unheld.values_list("subscriber").annotate(count=Count("*"))))
    return {
        name: DeadLetterCounts(
            counts[name, State.FAILED],
            counts[name, State.HELD] - free[name],
            counts[name, State.REPLAYED] + free[name],
        )
        for name in names
    }


def left_undone(configs: Sequence[SubscriberConfig]) -> Iterator[str]:
    """A sentence for each of the subscribers that has dead letters."""
    used = dict.fromkeys(config.connection.alias for config in configs)
    counts = {alias: counts_by_subscriber(alias) for alias in used}
    for config in configs:
        alias = config.connection.alias
        if (found := counts[alias].get(config.name)) and found.failed:
            held = f", and {counted(found.held, 'event')} held behind" if found.held else ""
            command = "manage.py eventbus dead-letters list"
            if alias != "default":
                command += f" --connection {shlex.quote(alias)}"
            letters = counted(found.failed, "dead letter")
            yield f"{config.name} has {letters}{held}. See `{command}`."


def causes(rows: QuerySet[DeadLetter]) -> list[FailureCause]:
    """Of the failed ones among `rows`, commonest first."""
    grouped = rows.filter(state=State.FAILED).values_list("subscriber", "handler", "error_type")
    found = [FailureCause(*each) for each in grouped.annotate(count=Count("*"))]
    return sorted(found, key=lambda cause: (-cause.failed, cause))


def messages(rows: QuerySet[DeadLetter], most: int) -> list[ErrorMessage]:
    """The commonest error messages of `rows`. It reads each row, where `causes` reads an index."""
    grouped = rows.values_list(_digest(rows)).annotate(first=Min("pk"), count=Count("*"))
    found = list(grouped.order_by("-count", "first")[:most])
    examples = _table(rows).filter(pk__in=[first for _, first, _ in found])
    texts = dict(examples.values_list("pk", "error"))
    return [ErrorMessage(texts[pk], digest, count) for digest, pk, count in found if pk in texts]


def of_cause(rows: QuerySet[DeadLetter], cause: FailureCause) -> QuerySet[DeadLetter]:
    names = {"subscriber": cause.subscriber, "handler": cause.handler}
    return rows.filter(error_type=cause.error_type, **names)


def with_message(rows: QuerySet[DeadLetter], digest: str) -> QuerySet[DeadLetter]:
    return rows.alias(message=_digest(rows)).filter(message=digest)


def with_error_text(rows: QuerySet[DeadLetter], text: str) -> QuerySet[DeadLetter]:
    return rows.filter(error__icontains=printable(text, 2000))


def _digest(rows: QuerySet[DeadLetter]) -> Func:
    """Of the error. It fits in a URL, and MySQL would compare the text itself without its case."""
    # PostgreSQL's SHA256 needs an extension, and so does the newest MySQL's MD5.
    return SHA256("error") if connections[rows.db].vendor == "mysql" else MD5("error")


def released_by(rows: QuerySet[DeadLetter]) -> int:
    """How many held deliveries will run once `rows` are out of their way."""
    lanes = rows.filter(Q(holds_lane=True) | RETRYING).values("lane_id")
    # NOT EXISTS, since PostgreSQL takes quadratic time over a long NOT IN.
    others = _table(rows).filter(~Exists(rows.filter(pk=OuterRef("pk"))))
    holders = others.filter(lane_id=OuterRef("lane_id"), state=State.FAILED, holds_lane=True)
    return others.filter(~Exists(holders), lane_id__in=lanes, state=State.HELD).count()


def held_behind(letters: Sequence[DeadLetter], connection: str = "default") -> dict[UUID, int]:
    """By the `lane_id` of those that hold their lanes."""
    lanes = [each.lane_id for each in letters if each.holds_lane or each.is_retrying]
    rows = _in_namespace(connection).filter(lane_id__in=lanes, state=State.HELD)
    rows = rows.exclude(pk__in=[each.pk for each in letters])
    return dict(rows.values_list("lane_id").annotate(count=Count("*")))


def lane_of(letter: DeadLetter, connection: str = "default") -> QuerySet[DeadLetter]:
    """The other rows of its lane, in the order in which they will run."""
    rows = _in_namespace(connection).filter(lane_id=letter.lane_id).exclude(pk=letter.pk)
    return rows.order_by("offset", "index", "step")


def backlogs(rows: QuerySet[DeadLetter], most: int) -> list[LaneBacklog]:
    """The longest of the lanes that are being worked off from the database, and not failing."""
    lanes = {
        *_free_lanes(rows.filter(state=State.HELD)),
        *rows.filter(state=State.REPLAYED).values_list("lane_id", flat=True)[:most],
    }
    failing = _table(rows).filter(RETRYING, lane_id__in=lanes)
    lanes.difference_update(failing.values_list("lane_id", flat=True))
    waiting = rows.filter(lane_id__in=lanes, state__in=(State.HELD, State.REPLAYED))
    longest = waiting.values("lane_id").annotate(first=Min("pk"), size=Count("*"))
    sizes = dict(longest.order_by("-size", "first").values_list("first", "size")[:most])
    firsts = without_payloads(_table(rows)).in_bulk(sizes)
    return [LaneBacklog(firsts[pk], size) for pk, size in sizes.items() if pk in firsts]


def without_payloads(rows: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
    return rows.defer("key", "value", "headers", "traceback", "edited_data")


def _free_lanes(held: QuerySet[DeadLetter]) -> list[UUID]:
    """Judged by the newest rows alone, so that it is quick with millions."""
    lanes = set(held.order_by("-pk").values_list("lane_id", flat=True)[:_NEWEST_HELD])
    reported = _table(held).filter(lane_id__in=lanes, state=State.FAILED, holds_lane=True)
    return list(lanes.difference(reported.values_list("lane_id", flat=True)))[:_MOST_LANES]


def _table(rows: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
    return DeadLetter.objects.using(rows.db)


def shown_state(row: DeadLetter) -> str:
    """A replayed one is waiting for its turn, like the rest of its lane."""
    return State.FAILED.value if row.state == State.FAILED else State.HELD.value
