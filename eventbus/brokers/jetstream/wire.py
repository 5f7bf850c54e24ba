"""Topics, keys and headers in the terms of NATS: see docs/reference/stored-formats.md."""

import base64
import re
import uuid
from collections.abc import Mapping
from urllib.parse import quote_from_bytes, unquote_to_bytes

import msgspec

from eventbus.brokers.base import OutgoingRecord
from eventbus.core.records import Record

EXTRA = "Eventbus-Extra"
MESSAGE_ID = "Nats-Msg-Id"

_NO_KEY = "%"
_LONGEST_TOKEN = 1024
_PLAIN_NAME = re.compile(r"(?!nats-|eventbus-extra$|status$|description$)[\w.-]+", re.I | re.A)
_PLAIN_VALUE = re.compile(rb"[!-~]([ -~]*[!-~])?")


class _ExtraHeader(msgspec.Struct, omit_defaults=True):
    """What a subject and NATS headers cannot hold exactly."""

    version: int
    key: bytes | None = None
    headers: list[tuple[str, bytes | None]] | None = None
    tombstone: bool = False


def name_of(topic_or_group: str) -> str:
    """A stream's or a durable's name cannot hold a dot, and ours never hold a tilde."""
    return topic_or_group.replace(".", "~")


def subjects_of(topic: str) -> str:
    """One token deep, so that "shop" and "shop.orders" do not overlap."""
    return f"{topic}.*"


def encode(record: OutgoingRecord) -> tuple[str, dict[str, str]]:
    extra = _ExtraHeader(1, tombstone=record.value is None)
    token = quote_from_bytes(record.key or b"", safe=":/@=").replace(".", "%2E")
    if not 0 < len(token) <= _LONGEST_TOKEN:
        token, extra.key = _NO_KEY, record.key
    headers = {
        name: value.decode()
        for name, value in record.headers
        if value and _PLAIN_NAME.fullmatch(name) and _PLAIN_VALUE.fullmatch(value)
    }
    if len(headers) < len(record.headers):
        extra.headers = list(record.headers)
    if extra != _ExtraHeader(1):
        headers[EXTRA] = base64.b64encode(msgspec.msgpack.encode(extra)).decode()
    # Every message has one, so that sending it again after a cut stores it once.
    headers[MESSAGE_ID] = quote_from_bytes((record.id or uuid.uuid4().hex).encode(), safe=":/@=")
    return f"{record.topic}.{token}", headers


def decode(
    topic: str,
    sequence: int,
    milliseconds: int,
    subject: str,
    given: Mapping[str, str] | None,
    data: bytes,
) -> Record:
    token = subject[len(topic) + 1 :] if subject.startswith(f"{topic}.") else subject
    key = None if token == _NO_KEY else unquote_to_bytes(token)
    value: bytes | None = data
    given = given or {}
    headers: list[tuple[str, bytes | None]] = [
        (name, text.encode()) for name, text in given.items() if name != MESSAGE_ID
    ]
    if EXTRA in given and (extra := _read_extra(given[EXTRA])):
        key = key if extra.key is None else extra.key
        value = None if extra.tombstone else data
        headers = extra.headers or [each for each in headers if each[0] != EXTRA]
    size = len(data) + len(key or b"")
    return Record(topic, 0, sequence - 1, key, value, headers, milliseconds, size)


def _read_extra(text: str) -> _ExtraHeader | None:
    """One that cannot be read stays an ordinary header."""
    try:
        extra = msgspec.msgpack.decode(base64.b64decode(text), type=_ExtraHeader)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return extra if extra.version == 1 else None
