"""What a handler can ask for besides its own events: tombstones, and changes to rows."""

import functools
import types
from typing import Any, Generic, Literal, TypeVar, get_args

from eventbus.declare.events import TOMBSTONE, Event

Row_co = TypeVar("Row_co", covariant=True)

Operation = Literal["c", "u", "d", "r", "t"]


class Tombstone(Event, name=TOMBSTONE, key="aggregate_id", builtin=True):
    """A record with no value and no type: its key was deleted from a compacted topic."""

    aggregate_id: str | None = None


class Change(Event, Generic[Row_co], builtin=True):
    """A Debezium change event, with the row on both sides of it."""

    op: Operation
    """Create, update, delete, read by a snapshot, or truncate."""
    before: Row_co | None = None
    after: Row_co | None = None


@functools.cache
def change_class(row: Any, aggregate: str) -> type[Event]:
    """The class that stands for `Change[row]` among an aggregate's events."""
    return types.new_class(
        f"Change[{getattr(row, '__name__', row)}]",
        (Change[row],),
        {
            "aggregate": aggregate,
            "name": "debezium.change",
            "aliases": get_args(Operation),
            "builtin": True,
        },
        lambda namespace: namespace.update(__module__=__name__, __row__=row),
    )
