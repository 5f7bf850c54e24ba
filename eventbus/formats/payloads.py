"""An event's JSON data, to and from its class."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec

from eventbus.declare.events import Event
from eventbus.ports.format import DecodeError, Message


@functools.cache
def decoder_for(cls: type[Event] | None) -> Callable[[Message], Any]:
    """Validates a message's data as `cls`; with None, gives the plain JSON."""
    decode = msgspec.json.Decoder(cls or dict, strict=False).decode

    def read(message: Message) -> Any:
        try:
            return decode(message.data or b"{}")
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DecodeError(f'The data of "{message.type}" cannot be read: {error}') from None

    return read


def encode_event(event: Event) -> bytes:
    return msgspec.json.encode(event)
