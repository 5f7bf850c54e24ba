"""Recognizes CloudEvents, Eventuate and Spring records, so they share a topic with no setting."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from eventbus.conf import Limits
from eventbus.core.records import Headers, PackedHeaders, Record, TypeHeaders, key_text
from eventbus.formats import cloudevents, eventuate, spring
from eventbus.formats.base import TOMBSTONE, DecodeError, Draft, Message
from eventbus.formats.debezium import connect
from eventbus.formats.debezium.changes import CloudEventChanges
from eventbus.formats.headers import HeaderView, foreign_charset, is_json
from eventbus.formats.jsontext import FIELDS, parse
from eventbus.formats.keys import NUMBER_SIZES, STARTS_OF_TEXT, KeyedFormat, KeyReader
from eventbus.formats.limits import LimitedFormat, is_deeper

Writer = Callable[[Draft], tuple[bytes | None, Headers]]

T = TypeVar("T")

_KEY_ATTRIBUTES = frozenset({"ce_partitionkey", "ce_subject"})
_OUTBOX = ("It looks like Debezium's outbox.", "debezium-outbox")
_REMEMBERED = 1024
_LONGEST_REMEMBERED = 1024


class _CloudEventHeaders(msgspec.Struct, gc=False):
    """The headers that the fast path needs. Reading only these makes no object of the others."""

    ce_type: bytes
    ce_specversion: bytes
    ce_id: bytes
    ce_source: bytes
    content_type: bytes | None = msgspec.field(default=None, name="content-type")
    spring_type: bytes | None = msgspec.field(default=None, name="__TypeId__")


_read_headers = msgspec.msgpack.Decoder(_CloudEventHeaders).decode


class AutoDetectedFormat:
    """`_GeneralReader`, with a fast path for binary CloudEvents like those it has already read.

    The fast path is taken only where it gives the same message.
    """

    def __init__(
        self, write: Writer, limits: Limits, key_type: str | None, changes: CloudEventChanges
    ) -> None:
        reader = LimitedFormat(_GeneralReader(write, limits, changes), limits, spring.aggregate_id)
        self._read_key = KeyReader(key_type, connect.id_if_connects)
        self._general = KeyedFormat(reader, self._read_key)
        self._has_number_keys = key_type in NUMBER_SIZES
        self._size = limits.size
        self._depth = limits.depth
        # A level takes two bytes, so nothing this short can be past a limit.
        self._always_within_limits = min(limits.size, 2 * limits.depth)
        self._types: dict[tuple[Any, Any, Any], str] = {}

    def read(self, record: Record) -> Sequence[Message]:
        # Every record passes here: each call and lookup shows in the product's throughput.
        headers = record.headers
        value: Any = record.value
        try:
            if isinstance(headers, PackedHeaders):
                found = _read_headers(headers.packed)
            else:
                found = msgspec.convert(dict(headers), _CloudEventHeaders)
            name = self._types[
                found.ce_type,
                found.ce_specversion,
                # If it is missing, the names show that it is not there in another letter case.
                found.content_type or tuple(dict(headers)),
            ]
            id = found.ce_id.decode().strip()
            source = found.ce_source.decode().strip()
            if id and source and value[0] == 123 and not found.spring_type:  # "{"
                size = len(value)
                if size <= self._always_within_limits or (
                    size <= self._size and not is_deeper(value, self._depth)
                ):
                    if (key := record.key) is None:
                        names = map(str.lower, map(str.strip, dict(headers)))
                        if _KEY_ATTRIBUTES.isdisjoint(names):
                            return (Message(name, None, value, id, source),)
                    elif key[0] in STARTS_OF_TEXT and not self._has_number_keys:
                        return (Message(name, key.decode(), value, id, source),)
                    else:
                        text = key_text(key)
                        aggregate_id = self._read_key(record)
                        lane = None if aggregate_id == text else text
                        return (Message(name, aggregate_id, value, id, source, lane=lane),)
        except (LookupError, TypeError, ValueError, msgspec.ValidationError):
            pass
        messages = self._general.read(record)
        self._remember(record, dict(headers), messages[0])
        return messages

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        return self._general.write(draft)

    def headers_of_type(self, record: Record) -> TypeHeaders | None:
        """For a record that it has read: headers that give any record the same type, if any do."""
        named = dict(record.headers)
        kind, content_type = named.get("ce_type"), named.get("content-type")
        is_known = (kind, named.get("ce_specversion"), content_type) in self._types
        return (kind, content_type) if is_known else None

    def finder(self, by_type: Mapping[str, T]) -> Callable[[Mapping[str, Any], Any, Any], T | None]:
        """A look-up by a record's headers, key and value, which does not make its message.

        It finds something only if `read` would give one message of that type, whose data is the
        value and whose aggregate id is the key.
        """
        types, short, size, depth = self._types, self._always_within_limits, self._size, self._depth
        key_starts = frozenset() if self._has_number_keys else STARTS_OF_TEXT

        def find(headers: Mapping[str, Any], key: Any, value: Any) -> T | None:
            try:
                name = types[headers["ce_type"], headers["ce_specversion"], headers["content-type"]]
                if (
                    headers["ce_id"].decode().strip()
                    and headers["ce_source"].decode().strip()
                    and key[0] in key_starts
                    and (key.isascii() or key.decode())
                    and value[0] == 123  # "{"
                    and (
                        len(value) <= short or (len(value) <= size and not is_deeper(value, depth))
                    )
                ):
                    return by_type[name]
            except (LookupError, TypeError, ValueError, AttributeError):
                pass
            return None

        return find

    def _remember(self, record: Record, headers: dict[str, Any], message: Message) -> None:
        """Let later records with these headers take the fast path."""
        kind, version = headers.get("ce_type"), headers.get("ce_specversion")
        if not (kind and version) or message.unreadable:
            return
        view = HeaderView(record)
        content_type = view.label("content-type")
        if "content-type" in view.raw:
            is_utf8_json = is_json(content_type) and not foreign_charset(content_type)
            is_binary = not cloudevents.is_structured(content_type)
            if not (headers.get("content-type") and is_utf8_json and is_binary):
                return
        signature = (kind, version, headers.get("content-type") or tuple(headers))
        if len(repr(signature)) <= _LONGEST_REMEMBERED:
            if len(self._types) >= _REMEMBERED:
                self._types.clear()
            self._types[signature] = message.type


class _GeneralReader:
    def __init__(self, write: Writer, limits: Limits, changes: CloudEventChanges) -> None:
        self._changes = changes
        self._write = write
        self._limits = limits

    def read(self, record: Record) -> Sequence[Message]:
        headers, value = HeaderView(record), record.value
        content_type = headers.label("content-type")
        if value is not None and cloudevents.is_structured(content_type):
            return (self._structured(record, content_type),)
        if any(map(headers.raw.get, cloudevents.REQUIRED_HEADERS)):
            return (cloudevents.read_binary(record, headers),)
        if type_id := headers.label("__TypeId__"):
            return (spring.read(record, headers, type_id),)
        if value is None:
            return (Message(TOMBSTONE, spring.aggregate_id(record), None),)
        if value.startswith(eventuate.MAGIC):
            return eventuate.read_many(value, self._limits)
        if (value[:1] == b"\0" and value[1:2] < b" ") or "__value_schema_id" in headers.raw:
            raise _unknown("It looks like Schema Registry's.", "registry")
        if record.topic.startswith("outbox.event.") and value.startswith(b'"'):
            raise _unknown(*_OUTBOX)
        fields = parse(value, FIELDS, "The record is in no known format: its value")
        if "specversion" in fields:
            return (self._structured(record, None),)
        if "headers" in fields and "payload" in fields:
            return (eventuate.read_single(record.key, value),)
        if record.topic.startswith("outbox.event."):
            raise _unknown(*_OUTBOX)
        if fields.keys() >= {"op", "source"} or fields.keys() == {"schema", "payload"}:
            raise _unknown("It looks like a Debezium change event.", "debezium")
        raise _unknown("It is JSON, but not CloudEvents, Eventuate's or Spring's.", "json")

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        return self._write(draft)

    def _structured(self, record: Record, content_type: str | None) -> Message:
        return self._changes.opened(record, cloudevents.read_structured(record, content_type))


def _unknown(guess: str, name: str) -> DecodeError:
    return DecodeError(
        f'The record is in no known format. {guess} To read it so, set "FORMAT": "{name}" for its '
        'aggregate in "AGGREGATES".'
    )
