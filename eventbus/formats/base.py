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
    """Something the format depends on is not there yet. The record waits; nothing fails.

    Args:
        reason: What is missing, for the log.
        retry_after: Seconds until the partition tries the record again.
    """

    def __init__(self, reason: str, retry_after: float = 1.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Message(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """One event as a format found it in a record, with its data still unvalidated."""

    type: str
    """The event's name on the wire, which selects its class. `TOMBSTONE` for a deletion."""
    aggregate_id: str | None
    """Decides order. With None, the event has none."""
    data: bytes | None
    """JSON, or None for an event without data."""
    id: str | None = None
    """The producer's id for the event. With None, one is made from the record's position."""
    source: str = ""
    """Who published it. `dedupe` tells events apart by their source and id."""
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
    """An event that is being published, as a format's `write` gets it."""

    id: str
    """The event's id. Write it, so that `dedupe` can recognise a repeat."""
    source: str
    """The connection's `SERVICE`."""
    type: str
    """The event's name on the wire."""
    aggregate_type: str
    """The aggregate type of its class."""
    aggregate_id: str | None
    """What the record's key will be made from, or None for no key."""
    time: datetime
    """When it was published, or for a schedule when it is due."""
    data: bytes
    """The event's fields, as JSON."""
    topic: str
    """The topic that it goes to."""
    headers: Mapping[str, str] = {}
    """The publisher's extra headers, and those that the event inherits."""
    correlation_id: str | None = None
    """Written as the header `correlation-id`, it is read back for you."""
    causation_id: str | None = None
    """Written as the header `causation-id`, it is read back for you."""
    event: object = None
    """What `data` was made from, for a format that needs the types of its values."""


class Format(Protocol):
    """Reads events from records, and writes them. One instance serves all threads."""

    def read(self, record: Record) -> Sequence[Message]:
        """Returns the record's events, in order. It never waits.

        Args:
            record: The same record must always read the same, since a replay reads it again.

        Raises:
            DecodeError: The record can never be read, and becomes a dead letter.
            FormatUnavailable: It cannot be read yet, and its partition tries again.
        """

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        """Returns the record's value and headers. Its key is made from the aggregate id.

        Args:
            draft: The event that is being published.
        """
