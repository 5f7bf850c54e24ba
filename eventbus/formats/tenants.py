"""Reads one header of an event, such as its tenant's, without decoding the others."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from eventbus.core.records import PackedHeaders, Record
from eventbus.formats.base import Message

_T = TypeVar("_T")


def tenant_of(header: str | None, record: Record, message: Message | None) -> str | None:
    """The event's tenant, given the connection's `tenant_header`. It never raises.

    It is None without that setting, or if the header is missing or blank. Like any header, it may
    be long and hold any character.
    """
    if header is None:
        return None
    text = header_text(header, record, message)
    return (text and text.strip()) or None


def tenant_in(header: str | None, headers: Mapping[str, str]) -> str | None:
    """`tenant_of` for an event on its way out."""
    text = None if header is None else _find(header, headers)
    return (text and text.strip()) or None


def header_text(name: str, record: Record, message: Message | None) -> str | None:
    """A header as `Envelope.headers` has it. Where none has this spelling, case is ignored."""
    if message is not None and message.attributes:
        text = _find(name, message.attributes)
        if text is not None:
            return text
    headers, value = record.headers, None
    if isinstance(headers, PackedHeaders):
        value = _decoder_of(name)(headers.packed).value
    if value is None:
        value = _find(name, dict(headers))
    return None if value is None else value.decode(errors="backslashreplace")


def _find(name: str, headers: Mapping[str, _T]) -> _T | None:
    if name in headers:
        return headers[name]
    wanted = name.lower()
    for other in reversed(list(headers)):
        if other.strip().lower() == wanted:
            return headers[other]
    return None


@functools.cache
def _decoder_of(name: str) -> Callable[[bytes], Any]:
    fields: Any = [("value", bytes | None, None)]
    one_header = msgspec.defstruct("OneHeader", fields, rename={"value": name}, gc=False)
    return msgspec.msgpack.Decoder(one_header).decode
