"""What a wire format implements."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Protocol

import msgspec

from eventbus.core.records import Headers, Record
from eventbus.declare.events import TOMBSTONE as TOMBSTONE

UNTYPED = ""
"""The type of an event whose record does not say what it is. No handler may pass it over."""

JACKSON = "jackson"
DEBEZIUM = "debezium"


class DecodeError(Exception):
    """The bytes cannot be read, and never will be: it names the field and the cause."""


class FormatUnavailable(Exception):
    """Something the format depends on is not there yet. The record waits; nothing fails."""

    def __init__(self, reason: str, retry_after: float = 1.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Message(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """One event as a format found it in a record, with its data still unvalidated."""

    type: str
    aggregate_id: str | None
    data: bytes | None
    """JSON, or None for an event without data."""
    id: str | None = None
    source: str = ""
    time: str | None = None
    """RFC 3339; parsed only if a handler asks. None leaves it to the record."""
    attributes: Mapping[str, str] | None = None
    """Headers that the format keeps outside the record's own."""
    before: bytes | None = None
    """JSON: for a change to a row, the row as it was."""
    unreadable: str | None = None
    """Why `data` is None although the event has some. Only a handler that wants it fails."""
    lane: str | None = None
    """The name of the event's lane, if that is not its aggregate id. See `KeyedFormat`."""
    dialect: str | None = None
    """`JACKSON` or `DEBEZIUM`, if the data is known to follow that writer's conventions."""
    column_types: Mapping[str, str] | None = None
    """For a row that came with a schema: the logical types that are still to be converted."""
    unavailable: tuple[str, ...] = ()
    """The columns that are left out of a row, because the database did not log them."""


class Draft(msgspec.Struct, frozen=True, kw_only=True):
    """An event on its way out."""

    id: str
    source: str
    type: str
    aggregate_type: str
    aggregate_id: str | None
    time: datetime
    data: bytes
    """JSON."""
    topic: str
    headers: Mapping[str, str] = {}
    correlation_id: str | None = None
    causation_id: str | None = None
    event: object = None
    """What `data` was made from, for a format that needs the types of its values."""


class Format(Protocol):
    def read(self, record: Record) -> Sequence[Message]:
        """The record's events, in order. It never waits, and the same record reads the same.

        Raises `DecodeError` or `FormatUnavailable`.
        """

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        """The record's value and headers. Its key is made from the aggregate id."""
