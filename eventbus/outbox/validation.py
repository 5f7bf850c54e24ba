"""Refuses, in the publisher, an event that its own class could not read back."""

import contextlib
import functools
from collections.abc import Callable

import msgspec

from eventbus.conf import Connection
from eventbus.core.records import Record
from eventbus.declare.events import Event, upgrade_of
from eventbus.formats import format_for, key_for
from eventbus.formats.base import Draft, Message
from eventbus.formats.culprits import describe_culprit, describe_garbled
from eventbus.formats.jsontext import ANY, dump
from eventbus.formats.payloads import decoder_for, encode_event
from eventbus.outbox import InvalidEvent


def encoded(event: Event) -> bytes:
    """The event's JSON. Raises `InvalidEvent` if a value has no such form."""
    try:
        return encode_event(event)
    except RecursionError:
        raise _refusal(event, "it contains itself, or is nested too deeply") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise _refusal(event, describe_culprit(event) or str(error)) from None


def require_readable(event: Event, draft: Draft, connection: Connection) -> None:
    """Raises `InvalidEvent` unless the consumer's own decoder would accept the draft's data."""
    try:
        read_back = _read_back(type(event), draft)
    except Exception as error:
        if _format_mends(event, draft, connection):
            return
        raise _refusal(event, describe_culprit(event) or str(error)) from error
    if garbled := describe_garbled(event, read_back):
        raise _refusal(event, garbled)


def _read_back(cls: type[Event], draft: Draft) -> object:
    with contextlib.suppress(Exception):
        return _strict_reader(cls)(draft.data)
    return decoder_for(cls)(Message(draft.type, draft.aggregate_id, draft.data))


@functools.cache
def _strict_reader(cls: type[Event]) -> Callable[[bytes], object]:
    """It accepts less than the consumer's decoder, and is several times quicker with `upgrade`."""
    decode, upgrade = msgspec.json.Decoder(cls).decode, upgrade_of(cls)
    if upgrade is None:
        return decode
    name = cls.__wire__.names[0]
    # Unpacking refuses what the consumer would: a hook that returns no dictionary.
    return lambda data: decode(dump({**upgrade(ANY.decode(data), name)}))


def _format_mends(event: Event, draft: Draft, connection: Connection) -> bool:
    """A format may convert a value, as an Avro schema turns a number into a time."""
    format = format_for(connection, draft.aggregate_type)
    try:
        value, headers = format.write(draft)
        key = key_for(connection, draft.aggregate_type, draft.aggregate_id)
        (message,) = format.read(Record(draft.topic, 0, 0, key, value, headers))
        decoder_for(type(event))(message)
    except Exception:
        return False
    return True


def _refusal(event: Event, cause: str) -> InvalidEvent:
    return InvalidEvent(
        f"This {type(event).__name__} is not published, since no consumer could read it: "
        f"{cause.rstrip('.')}."
    )
