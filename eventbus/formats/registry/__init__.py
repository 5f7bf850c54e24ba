"""Avro, JSON Schema and Protobuf, through Confluent's Schema Registry.

This module handles the framing, schemas.py fetches schemas, and each kind is a `Codec` (codec.py).
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from eventbus.conf import Aggregate, Connection
from eventbus.core.records import Headers, Record, key_text
from eventbus.declare.registry import declared_events
from eventbus.formats.base import TOMBSTONE, UNTYPED, DecodeError, Draft, Message
from eventbus.formats.headers import HeaderView, message_of, record_headers
from eventbus.formats.jsontext import ANY, FIELDS, PARSE_ERRORS, data_of, key_of, parse
from eventbus.formats.keys import KeyReader, whole_number
from eventbus.formats.plain import TypeAndId
from eventbus.formats.registry.codec import DecimalText
from eventbus.formats.registry.schemas import SchemaId, schemas_of
from eventbus.text import django_text

_VALUE_SCHEMA = "__value_schema_id"
_KEY_SCHEMA = "__key_schema_id"


class RegistryFormat:
    def __init__(self, connection: Connection, aggregate: Aggregate) -> None:
        self._schemas = schemas_of(connection)
        self._type_and_id = TypeAndId(aggregate)
        self._subject = aggregate.subject or "{topic}-value"
        self._key_subject = aggregate.key_subject or "{topic}-key"
        self._key_type = aggregate.key_type
        self._read_number = KeyReader(aggregate.key_type)
        # The schema says what the fields are, so none is a type or an id unless a setting says so.
        self._named_fields = {aggregate.type_from, aggregate.id_from} - {None, ""}

    def read(self, record: Record) -> Sequence[Message]:
        type_and_id, headers = self._type_and_id, HeaderView(record)
        key = self.aggregate_id(record)
        name = data = None
        if record.value is not None:
            name, data = self._decode(record.value, headers.raw.get(_VALUE_SCHEMA), "value")
        elif not type_and_id.type_header(headers):
            return (Message(TOMBSTONE, key, None),)
        fields = parse(data, FIELDS, "The value") if data and self._named_fields else {}
        fields = {name: raw for name, raw in fields.items() if name in self._named_fields}
        type = type_and_id.type_in(headers, fields) or name or UNTYPED
        is_framed = key != key_text(record.key)
        id = type_and_id.id_in(headers, fields, key if is_framed else self._read_number(record))
        return (message_of(headers, type, key, data_of(data), id),)

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        subject = self._subject.replace("{topic}", draft.topic).replace("{type}", draft.type)
        schema_id, codec = self._schemas.latest(subject, "SUBJECT")
        try:
            names = _names_of(draft.aggregate_type, draft.type)
            body = codec.encode(_plain_values(draft), names)
        except Exception as error:
            raise ValueError(
                f'"{draft.type}" does not fit schema {schema_id}, the latest of the subject '
                f'"{subject}": {_first_line(error)}.'
            ) from None
        own = {**self._type_and_id.headers_of(draft), _VALUE_SCHEMA: None, _KEY_SCHEMA: None}
        return b"\0" + schema_id.to_bytes(4) + body, record_headers(draft, own)

    def write_key(self, topic: str, aggregate_id: str) -> bytes:
        """Frames the id by the key subject's latest schema, so that it is read back as it is."""
        subject = self._key_subject.replace("{topic}", topic)
        schema_id, codec = self._schemas.latest(subject, "KEY_SUBJECT")
        for value in _key_values(aggregate_id, codec.field_names):
            try:
                body = codec.encode(value, ())
            except Exception:
                continue
            if key_of(ANY.decode(codec.decode(body, None)[1])) == aggregate_id:
                return b"\0" + schema_id.to_bytes(4) + body
        raise ValueError(
            f'it does not fit schema {schema_id}, the latest of the subject "{subject}"'
        )

    def aggregate_id(self, record: Record) -> str | None:
        key, header = record.key, dict(record.headers).get(_KEY_SCHEMA)
        if self._key_type not in (None, "registry"):
            return key_text(key)
        # A Java number starts with zeros too, but a schema's id is never 0, nor that large.
        if key is not None and (header or (key[:2] == b"\0\0" and any(key[2:5]) and key[5:])):
            try:
                return key_of(parse(self._decode(key, header, "key")[1], ANY, "The key"))
            except DecodeError:
                if header:
                    raise
        return key_text(key)

    def _decode(self, framed: bytes, header: bytes | None, part: str) -> tuple[str | None, bytes]:
        schema_id, rest = _split(header or framed, f"The {part}", bool(header))
        codec = self._schemas.by_id(schema_id)
        try:
            return codec.decode(framed, rest) if header else codec.decode(rest, None)
        except RecursionError:
            raise DecodeError(f"The {part} is nested too deeply.") from None
        except Exception as error:
            raise DecodeError(
                f"The {part} does not fit its schema {schema_id}: {_first_line(error)}."
            ) from None


def _split(framed: bytes, what: str, is_header: bool) -> tuple[SchemaId, bytes]:
    if framed[:1] == b"\0" and len(framed) >= 5:
        # The registry answers an id that Java cannot hold as if the whole path were wrong.
        if framed[1] >= 0x80:
            raise DecodeError(f"{what} names a negative schema id.")
        return int.from_bytes(framed[1:5]), framed[5:]
    if framed[:1] == b"\1" and len(framed) >= 17:
        return UUID(bytes=framed[1:17]), framed[17:]
    if is_header:
        raise DecodeError(f"{what}'s schema header is neither a schema's id nor its GUID.")
    if framed[:1] in (b"", b"\0", b"\1"):
        raise DecodeError(f"{what} ends before its schema's id does.")
    raise DecodeError(
        f"{what} names no schema: there is no schema header, and its first byte is "
        f"{framed[0]:#04x}, not the magic byte 0x00."
    )


def _plain_values(draft: Draft) -> Any:
    """The draft's data, parsed, with `DecimalText` wherever its event has a `Decimal`."""
    data = ANY.decode(draft.data)
    if draft.event is None:
        return data
    return _with_decimals(
        data,
        msgspec.to_builtins(
            draft.event, builtin_types=(Decimal,), str_keys=True, enc_hook=django_text
        ),
    )


def _with_decimals(data: Any, typed: Any) -> Any:
    if isinstance(data, dict) and isinstance(typed, dict):
        return {name: _with_decimals(item, typed.get(name)) for name, item in data.items()}
    if isinstance(data, list) and isinstance(typed, list | tuple) and len(data) == len(typed):
        return list(map(_with_decimals, data, typed))
    return DecimalText(data) if isinstance(typed, Decimal) and isinstance(data, str) else data


def _key_values(aggregate_id: str, fields: Sequence[str]) -> Iterator[Any]:
    """What `key_of` may have made this id from."""
    number = whole_number(aggregate_id)
    for value in (aggregate_id,) if number is None else (number, aggregate_id):
        yield {fields[0]: value} if len(fields) == 1 else value
    with contextlib.suppress(*PARSE_ERRORS):
        yield ANY.decode(aggregate_id)


@functools.cache
def _names_of(aggregate_type: str, event_type: str) -> frozenset[str]:
    names = {event_type}
    for cls in declared_events():
        if (cls.__wire__.aggregate, cls.__wire__.name) == (aggregate_type, event_type):
            names.update(cls.__wire__.aliases)
    return frozenset(names)


def _first_line(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:300].rstrip(".")
