"""What an operator does with dead letters. The partition's owner carries it out."""

from collections.abc import Sequence

from django.db.models import QuerySet

from eventbus.conf import get_connection
from eventbus.formats.printable import printable
from eventbus.models import DeadLetter

State = DeadLetter.State


def stored(
    connection: str = "default",
    *,
    ids: Sequence[int] = (),
    subscriber: str | None = None,
    key: str | None = None,
) -> QuerySet[DeadLetter]:
    """Dead letters and what waits behind them, less those that have been discarded."""
    settings = get_connection(connection)
    rows = DeadLetter.objects.using(settings.database).exclude(state=State.DISCARDED)
    if settings.namespace:
        rows = rows.filter(group__startswith=settings.prefixed(""))
    if ids:
        rows = rows.filter(pk__in=ids)
    if subscriber is not None:
        rows = rows.filter(subscriber=subscriber)
    if key is not None:
        rows = rows.filter(aggregate_id=printable(key, 255))
    return rows


def shown_state(row: DeadLetter) -> str:
    """A replayed one is waiting for its turn, like the rest of its lane."""
    return State.FAILED.value if row.state == State.FAILED else State.HELD.value


def replay(rows: QuerySet[DeadLetter]) -> int:
    """Has the failed ones among `rows` run again, each followed by its lane. Returns how many."""
    return rows.filter(state=State.FAILED).update(state=State.REPLAYED)


def discard(rows: QuerySet[DeadLetter]) -> int:
    """Drops the failed ones among `rows`, and releases their lanes. Returns how many."""
    return rows.filter(state=State.FAILED).update(state=State.DISCARDED)
