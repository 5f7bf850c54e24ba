"""What surrounds an event's data: its key, id, time, headers and lineage."""

from collections.abc import Mapping
from datetime import UTC, datetime

from eventbus.core.records import Record, fingerprint
from eventbus.ports.format import DecodeError, Message


def key_text(key: bytes | None) -> str | None:
    return None if key is None else key.decode(errors="backslashreplace")


def event_id(record: Record, message: Message | None, index: int) -> str:
    """The producer's id, or one from the position that a recreated topic will not repeat."""
    if message is not None and message.id:
        return message.id
    return f"{record.topic}:{record.partition}:{record.offset}:{index}:{fingerprint(record):08x}"


def event_time(record: Record, message: Message) -> datetime | None:
    if message.time is None:
        if record.timestamp < 0:
            return None
        return datetime.fromtimestamp(record.timestamp / 1000, UTC)
    try:
        return datetime.fromisoformat(message.time)
    except ValueError:
        raise DecodeError(f"The event's time {message.time[:80]!r} is not RFC 3339.") from None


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
    return headers.get("ce_correlationid"), headers.get("ce_causationid")
