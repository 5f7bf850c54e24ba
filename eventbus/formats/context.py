"""What surrounds an event's data: its key, id, time, headers and lineage."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

import msgspec

from eventbus.core.records import Record, fingerprint
from eventbus.core.work import Delivery
from eventbus.formats.base import TOMBSTONE, DecodeError, Message
from eventbus.formats.headers import CAUSATION, CORRELATION, EVENT_ID, HeaderView
from eventbus.formats.jsontext import quoted
from eventbus.formats.keys import likely_id

_EPOCH = datetime.fromtimestamp(0, UTC)
# Java leaves out seconds that are zero, and may add the zone's name in brackets.
_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d[^\[]{0,40})(\[[\w/+:-]+\])?", re.IGNORECASE)
# Ours come first. FastStream writes "correlation_id".
_CORRELATION_NAMES = (
    *("ce_correlationid", CORRELATION, "correlation_id", "correlationid", "correlationId"),
    *("x-correlation-id", "X-Correlation-ID", "X-Correlation-Id"),
)
_CAUSATION_NAMES = ("ce_causationid", CAUSATION, "causation_id", "causationid", "causationId")


def aggregate_id(delivery: Delivery) -> str | None:
    """The event's aggregate id, or else its record's key."""
    found: str | None = delivery.message.aggregate_id if delivery.message else None
    return found or likely_id(delivery.record.key)


def event_id(record: Record, message: Message | None, index: int) -> str:
    """The producer's id, or one from the position that a recreated topic will not repeat."""
    if message is not None and message.id:
        return message.id
    is_tombstone = message is not None and message.type == TOMBSTONE
    if is_tombstone and (given := dict(record.headers).get(EVENT_ID)):
        return given.decode(errors="backslashreplace")
    return f"{record.topic}:{record.partition}:{record.offset}:{index}:{fingerprint(record):08x}"


def event_time(record: Record, message: Message) -> datetime | None:
    """The event's own time, or else its record's."""
    text = message.time or _time_header(record)
    if text is None:
        try:
            return None if record.timestamp < 0 else _EPOCH + timedelta(0, 0, 0, record.timestamp)
        except OverflowError:
            return None  # A producer wrote microseconds or worse; the event itself is sound.
    time = parse_time(text)
    if time is None:
        raise DecodeError(f"The event's time {quoted(text)} is not RFC 3339.")
    if time.tzinfo is None:
        raise DecodeError(f"The event's time {quoted(text)} is ambiguous: it has no offset or Z.")
    return time


def written_at(record: Record) -> datetime | None:
    """The record's own time, if it has one that can be shown."""
    try:
        time = _EPOCH + timedelta(milliseconds=record.timestamp)
    except OverflowError:
        return None
    # Near the calendar's end, a change of time zone would overflow.
    return time if record.timestamp >= 0 and time.year < 9999 else None


def parse_time(text: str) -> datetime | None:
    """An ISO 8601 date with a time, or None."""
    try:
        return msgspec.convert(text, datetime)
    except msgspec.ValidationError:
        match = _ISO_TIME.fullmatch(text.strip())
    if match is None:
        return None
    try:
        time = datetime.fromisoformat(match[1].upper())
    except ValueError:
        return None
    # Dropping the name of a zone is safe only beside an offset.
    return None if match[2] and time.tzinfo is None else time


def text_headers(record: Record, message: Message) -> dict[str, str]:
    headers = {
        name: value.decode(errors="backslashreplace")
        for name, value in dict(record.headers).items()
        if value is not None
    }
    headers.update(message.attributes or {})
    return headers


def lineage(headers: Mapping[str, str]) -> tuple[str | None, str | None]:
    """The correlation id and the causation id."""
    if "ce_id" not in headers:
        headers = {name.lower(): value for name, value in headers.items()}
    return _first(headers, _CORRELATION_NAMES), _first(headers, _CAUSATION_NAMES)


def _first(headers: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    for name in names:
        if name in headers and (value := headers[name]):
            return value
    return None


def _time_header(record: Record) -> str | None:
    value = dict(record.headers).get("ce_time") or HeaderView(record).raw.get("ce_time")
    return (value or b"").decode(errors="backslashreplace").strip() or None
