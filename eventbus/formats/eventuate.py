"""Eventuate Tram's messages, alone or many to a record."""

import struct
from datetime import UTC
from email.utils import format_datetime, parsedate_to_datetime
from typing import Any

import msgspec

from eventbus.conf import Limits
from eventbus.core.records import Headers, key_text
from eventbus.formats.base import JACKSON, DecodeError, Draft, Message
from eventbus.formats.headers import SOURCE, TIME, as_attributes, context_of, merged
from eventbus.formats.jsontext import dump, embedded, parse
from eventbus.formats.limits import check_attributes, check_count, unreadable

MAGIC = b"a8c79db675e14c4cbf1eb77d0d6d0f00"

_PAIRS_AN_EVENT = 10
_LAYOUT = struct.Struct("<4H")
_GROUP = struct.Struct("<2H")
_LENGTH = struct.Struct("<I")


class _EventuateMessage(msgspec.Struct):
    headers: dict[str, str | int | float | bool | None]
    payload: msgspec.Raw = msgspec.Raw(b"null")


_MESSAGE = msgspec.json.Decoder(_EventuateMessage)


def read_single(key: bytes | None, value: bytes, what: str = "The Eventuate message") -> Message:
    envelope = parse(value, _MESSAGE, what)
    check_attributes(len(envelope.headers), what)
    headers = as_attributes(envelope.headers) or {}
    known = {name.lower(): item.strip() for name, item in headers.items()}
    if not known.get("event-type"):
        raise DecodeError(f'{what} has no "event-type" among its headers.')
    aggregate_id = known.get("event-aggregate-id") or known.get("partition_id")
    return Message(
        type=known["event-type"],
        aggregate_id=key_text(key) if aggregate_id is None else aggregate_id,
        data=embedded(envelope.payload, f"{what}'s payload"),
        id=known.get("id") or None,
        source=known.get(SOURCE, ""),
        time=known.get(TIME) or _time(known.get("date")),
        attributes=headers,
        dialect=JACKSON,
    )


def read_many(value: bytes, limits: Limits) -> list[Message]:
    cursor = _Cursor(value, _PAIRS_AN_EVENT * limits.events)
    block_length, template, schema, version = cursor.unpack(_LAYOUT, "its header")
    if (block_length, template, schema) != (0, 1, 1):
        raise DecodeError(
            f"The multi-message record has an unknown layout: block length {block_length}, "
            f"template {template}, schema {schema}, version {version}."
        )
    cursor.skip_pairs()
    count = cursor.count()
    check_count(count, limits)
    messages = []
    for number in range(1, count + 1):
        cursor.skip_pairs()
        key, inner = cursor.string(), cursor.string()
        what = f"Message {number} of the multi-message record"
        try:
            messages.append(read_single(key or None, inner, what))
        except DecodeError as error:
            messages.append(unreadable(key_text(key or None), error))
    if not messages:
        raise DecodeError("The multi-message record holds no message.")
    # Zeros are an encoder's unused buffer. Anything else may be events that the count left out.
    if value[cursor.position :].strip(b"\0 \t\r\n"):
        raise DecodeError(f"The multi-message record goes on after its {count} messages.")
    return messages


def write_single(draft: Draft) -> tuple[bytes | None, Headers]:
    # Java neither writes nor needs the zero of "04 Mar".
    date = format_datetime(draft.time.astimezone(UTC), usegmt=True).replace(", 0", ", ")
    own = {
        "ID": draft.id,
        "PARTITION_ID": draft.aggregate_id,
        "DESTINATION": draft.topic,
        "DATE": date,
        "event-type": draft.type,
        "event-aggregate-type": draft.aggregate_type,
        "event-aggregate-id": draft.aggregate_id,
        **context_of(draft),
    }
    return dump({"payload": draft.data.decode(), "headers": merged(draft, own)}), []


def _time(date: str | None) -> str | None:
    try:
        return parsedate_to_datetime(date).isoformat() if date else None
    except (ValueError, OverflowError):
        return date  # Refused, by name, if a handler asks for the time.


class _Cursor:
    """No length in the record is trusted further than the record goes."""

    def __init__(self, value: bytes, most_pairs: int) -> None:
        self._value = value
        self._most_pairs = most_pairs
        self._pairs = 0
        self.position = len(MAGIC)

    def unpack(self, layout: struct.Struct, inside: str) -> tuple[Any, ...]:
        return layout.unpack(self._take(layout.size, inside))

    def count(self) -> int:
        block_length, count = self.unpack(_GROUP, "a group's header")
        if block_length:
            raise DecodeError(f"The multi-message record is damaged at byte {self.position - 4}.")
        return int(count)

    def string(self) -> bytes:
        return self._take(self.unpack(_LENGTH, "a string's length")[0], "a string")

    def skip_pairs(self) -> None:
        self._pairs += (count := self.count())
        if self._pairs > self._most_pairs:
            raise DecodeError(
                f"The multi-message record has over {self._most_pairs:,} header pairs. To allow "
                'it, raise "EVENTS" in the connection\'s "LIMITS".'
            )
        for _ in range(2 * count):
            self.string()

    def _take(self, size: int, inside: str) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._value):
            raise DecodeError(f"The multi-message record ends inside {inside}, at byte {start}.")
        return self._value[start : self.position]
