"""An event's JSON data, to and from its class."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec

from eventbus.declare.events import Change, Event, dotted_name, upgrade_of
from eventbus.formats.base import UNTYPED, DecodeError, Message
from eventbus.formats.coercion import alternative_names, coerce, spellings
from eventbus.formats.jsontext import ANY, PARSE_ERRORS, data_of, dump, parse, quoted

Decoder = Callable[[Message], Any]

_DECODE_FAILURES = (*PARSE_ERRORS, TypeError)
_TIMES = ("Expected `datetime", "Expected `date", "Expected `time", "Expected `duration")


@functools.cache
def decoder_for(cls: type[Event] | None) -> Decoder:
    """Validates a message's data as `cls`; with None, gives the plain JSON."""
    if row := getattr(cls, "__row__", None):
        return _change_decoder(_decoder(row))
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
    return msgspec.structs.replace(message, data=data, unreadable=None)


def encode_event(event: Event) -> bytes:
    return msgspec.json.encode(event)


def _decoder(cls: Any) -> Decoder:
    """Clean data costs one call of msgspec. Anything else goes to `_LenientDecoder`."""
    lenient = _LenientDecoder(cls)
    decode: Callable[[Any], Any] = lenient.decode
    if lenient.upgrade:
        return lenient.read
    alternatives = [f'"{name}"'.encode() for name in sorted(alternative_names(lenient.kind))]

    def read(message: Message) -> Any:
        try:
            return decode(message.data)
        except _DECODE_FAILURES:
            pass
        return lenient.read(message)

    def read_any_spelling(message: Message) -> Any:
        find = (message.data or b"").find
        for name in alternatives:
            if find(name) >= 0:
                return lenient.read(message)
        return read(message)

    return read_any_spelling if alternatives else read


class _LenientDecoder:
    """Parses the data, upgrades and coerces it, and only then validates it."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self.decode = msgspec.json.Decoder(cls).decode
        self.upgrade = upgrade_of(cls)
        self.kind = msgspec.inspect.type_info(cls)
        key = cls.__wire__.key if hasattr(cls, "__wire__") else None
        fields = getattr(self.kind, "fields", ())
        self._key_names = next((spellings(field) for field in fields if field.name == key), [])

    def read(self, message: Message) -> Any:
        what = "The data" if message.type == UNTYPED else f"The data of {quoted(message.type)}"
        if message.unreadable:
            raise DecodeError(message.unreadable)
        data = parse(data_of(message.data) or b"{}", ANY, what)
        if isinstance(data, dict):
            data = self._upgraded(data, message, what)
            # Many producers put the aggregate's id in the record's key alone.
            keys = self._key_names
            if keys and message.aggregate_id is not None and data.keys().isdisjoint(keys):
                data[keys[0]] = message.aggregate_id
        try:
            return self.decode(dump(coerce(data, self.kind)))
        except _DECODE_FAILURES as error:
            raise DecodeError(f"{what} cannot be read: {_explained(error)}") from None

    def _upgraded(self, data: dict[str, Any], message: Message, what: str) -> dict[str, Any]:
        if self.upgrade is None:
            return data
        try:
            upgraded = self.upgrade(data, message.type)
            if not isinstance(upgraded, dict):
                raise TypeError(f"it returned {type(upgraded).__name__}, not the data")
        except Exception as error:
            hook = f"{dotted_name(self._cls)}.upgrade"
            raise DecodeError(f"{what} failed in {hook}: {error!r}") from error
        return upgraded


def _explained(error: Exception) -> str:
    text = str(error)
    if text.startswith(_TIMES) and ("got `int`" in text or "got `float`" in text):
        return f"{text}. A number does not say its unit: convert it in the class's upgrade()."
    return f"{text}."


def _change_decoder(read_row: Decoder) -> Decoder:
    def read(message: Message) -> Change[Any]:
        before = after = None
        if message.before:
            try:
                before = read_row(Message(message.type, message.aggregate_id, message.before))
            except DecodeError as error:
                raise DecodeError(
                    f'{error} This is the row "before". If the database logs only its key, have '
                    "it log whole rows, or give the other fields defaults."
                ) from error
        if message.data and message.type != "d":
            after = read_row(message)
        op: Any = message.type
        return Change(op=op, before=before, after=after)

    return read
