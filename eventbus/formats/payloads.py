"""An event's JSON data, to and from its class."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.inspect import Field
from msgspec.structs import replace

from eventbus.declare.events import Change, Event, dotted_name, upgrade_of
from eventbus.formats.base import DEBEZIUM, UNTYPED, DecodeError, Message
from eventbus.formats.coercion import coerce, optional_names
from eventbus.formats.debezium.columns import read_columns
from eventbus.formats.debezium.unavailable import (
    required_but_unavailable,
    unavailable_error,
    unavailable_fields,
)
from eventbus.formats.jsontext import (
    ANY,
    FIELDS,
    PARSE_ERRORS,
    HasNonFinite,
    data_of,
    dump,
    dump_non_finite,
    parse,
    quoted,
)
from eventbus.formats.names import AmbiguousName, given_names, respelling_test
from eventbus.text import django_text

Decoder = Callable[[Message], Any]

_encode = msgspec.json.Encoder(enc_hook=django_text).encode
_DECODE_FAILURES = (*PARSE_ERRORS, TypeError)
_TIMES = ("Expected `datetime", "Expected `date", "Expected `time", "Expected `duration")


@functools.cache
def decoder_for(cls: type[Event] | None) -> Decoder:
    """Validates a message's data as `cls`; with None, gives the plain JSON."""
    if row := getattr(cls, "__row__", None):
        return _change_decoder(row)
    return _decoder(cls or dict)


def untyped_error(message: Message) -> DecodeError:
    """Why handlers that take classes cannot be given an `UNTYPED` message."""
    return DecodeError(
        message.unreadable
        or 'The record does not say what type of event it is. In "AGGREGATES", set "TYPE" if the '
        'topic has only one, or "TYPE_FROM" to the header or field that holds it.'
    )


def with_data(message: Message, data: bytes) -> Message:
    """The message with the JSON that an operator has put in place of its data."""
    unavailable = message.unavailable
    if unavailable:
        with contextlib.suppress(DecodeError):
            given = parse(data, FIELDS, "The data")
            unavailable = tuple(name for name in unavailable if name not in given)
    # A deleted row is both the data and the row before.
    before = data if message.before and message.type == "d" else message.before
    return replace(message, data=data, before=before, unreadable=None, unavailable=unavailable)


def encode_event(event: object) -> bytes:
    return _encode(event)


@functools.cache
def clean_decoder_for(cls: Any) -> Callable[[Any], Any]:
    """Validates JSON as `cls` in one call of msgspec. Gives None if it needs any more than that."""
    if getattr(cls, "__row__", None) or upgrade_of(cls):
        return lambda data: None
    decode = msgspec.json.Decoder(cls).decode
    optional = optional_names(msgspec.inspect.type_info(cls))
    has_other_spelling = respelling_test(optional) if optional else None

    def read(data: bytes) -> Any:
        if has_other_spelling and has_other_spelling(data):
            return None
        try:
            return decode(data)
        except _DECODE_FAILURES:
            return None

    return read


def _decoder(cls: Any) -> Decoder:
    read_clean, lenient = clean_decoder_for(cls), _LenientDecoder(cls)

    def read(message: Message) -> Any:
        event = None if message.column_types else read_clean(message.data or b"")
        return lenient.read(message) if event is None else event

    return read


class _LenientDecoder:
    """Parses the data, upgrades and coerces it, and only then validates it."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self.decode = msgspec.json.Decoder(cls).decode
        self.upgrade = upgrade_of(cls)
        self.kind = msgspec.inspect.type_info(cls)
        key = cls.__wire__.key if hasattr(cls, "__wire__") else None
        self._fields: Sequence[Field] = getattr(self.kind, "fields", ())
        self._key = next((field.encode_name for field in self._fields if field.name == key), None)

    def read(self, message: Message) -> Any:
        what = "The data" if message.type == UNTYPED else f"The data of {quoted(message.type)}"
        if message.unreadable:
            raise DecodeError(message.unreadable)
        data = parse(data_of(message.data) or b"{}", ANY, what)
        try:
            if isinstance(data, dict):
                data = self._completed(self._upgraded(data, message, what), message, what)
            return self._validated(coerce(data, self.kind, message.dialect))
        except (*_DECODE_FAILURES, AmbiguousName) as error:
            raise DecodeError(f"{what} cannot be read: {_explained(error, message)}") from None

    def _completed(self, data: dict[str, Any], message: Message, what: str) -> dict[str, Any]:
        # Many producers put the aggregate's id in the record's key alone.
        key, aggregate_id = self._key, message.aggregate_id
        if key and aggregate_id is not None and key not in given_names(self._fields, data):
            data[key] = aggregate_id
        if lacking := required_but_unavailable(self._fields, data, message):
            raise DecodeError(f"{what} cannot be read: {unavailable_error(lacking, message)}")
        return read_columns(data, self.kind, message) if message.dialect == DEBEZIUM else data

    def _validated(self, data: Any) -> Any:
        try:
            return self.decode(dump(data))
        except HasNonFinite:
            # Only lax decoding reads "NaN", but it would also take any number for a time.
            self.decode(dump_non_finite(data, by_name=False))
            text = dump_non_finite(data, by_name=True)
            return msgspec.json.decode(text, type=self._cls, strict=False)

    def _upgraded(self, data: dict[str, Any], message: Message, what: str) -> dict[str, Any]:
        if self.upgrade is None:
            return data
        try:
            upgraded = self.upgrade(data, message.type)
            if not isinstance(upgraded, dict):
                raise TypeError(f"it returned {type(upgraded).__name__}, not the data")
        except Exception as error:
            problem = f"{what} failed in {dotted_name(self._cls)}.upgrade: {error!r}"
            if message.unavailable:
                problem += f". Note that {unavailable_error(message.unavailable, message)}"
            raise DecodeError(problem) from error
        return upgraded


def _explained(error: Exception, message: Message) -> str:
    text = str(error)
    is_schemaless_row = message.dialect == DEBEZIUM and message.column_types is None
    if text.startswith(_TIMES) and ("got `int`" in text or "got `float`" in text):
        or_else = ", or turn on the converter's schemas.enable" if is_schemaless_row else ""
        fix = f"convert it in the class's upgrade(){or_else}"
        return f"{text}. A number does not say its unit: {fix}."
    if is_schemaless_row and text.startswith(("Invalid decimal", "Expected `decimal")):
        return (
            f"{text}. Without its schema, the record does not say where the point is. Set "
            "decimal.handling.mode=string in the connector, or turn on the converter's "
            "schemas.enable."
        )
    return f"{text}."


def _change_decoder(row: Any) -> Decoder:
    read_row, kind = _decoder(row), msgspec.inspect.type_info(row)

    def read(message: Message) -> Change[Any]:
        before = after = None
        if message.before:
            try:
                before = read_row(replace(message, data=message.before))
            except DecodeError as error:
                if message.unavailable:
                    raise
                raise DecodeError(
                    f'{error} This is the row "before". If the database logs only its key, have '
                    "it log whole rows with REPLICA IDENTITY FULL, or give the other fields "
                    'defaults and set the aggregate\'s "REPLICA_IDENTITY" to "default".'
                ) from error
        if message.data and message.type != "d":
            after = read_row(message)
        op: Any = message.type
        unavailable = unavailable_fields(kind, message)
        return Change(op=op, before=before, after=after, unavailable=unavailable)

    return read
