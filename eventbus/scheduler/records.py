"""The records of a schedule topic, as docs/reference/stored-formats.md defines them.

A key is "<schedule id>/<revision>". Each `schedule` or `cancel` writes a new revision.
"""

import base64
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec

from eventbus.brokers.base import OutgoingRecord

VERSION = 1
_MAX_KEY_LENGTH = 1000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class MalformedScheduleError(Exception):
    """A record of a schedule topic cannot be read. The message says why."""


class _Base64Bytes(msgspec.Struct, frozen=True):
    base64: str


_Bytes = str | _Base64Bytes | None


class _ScheduledRecord(msgspec.Struct, frozen=True, kw_only=True):
    topic: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._-]{1,249}\Z")]
    key: _Bytes = None
    headers: list[tuple[Annotated[str, msgspec.Meta(pattern=r"^[^\x00]+\Z")], _Bytes]] = []
    value: _Bytes


class _ScheduleAction(msgspec.Struct, frozen=True, tag_field="action"):
    version: int


class _ScheduleValue(_ScheduleAction, frozen=True, tag="schedule"):
    at: Annotated[datetime, msgspec.Meta(tz=True)]
    record: _ScheduledRecord


class _CancelValue(_ScheduleAction, frozen=True, tag="cancel"):
    pass


class _VersionOnly(msgspec.Struct):
    version: int


_decode = msgspec.json.Decoder(_ScheduleValue | _CancelValue).decode
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError, OverflowError)


def microseconds(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def from_microseconds(count: int) -> datetime:
    return _EPOCH + count * _MICROSECOND


def write_key(schedule_id: bytes, revision: bytes) -> bytes:
    return schedule_id + b"/" + revision


def read_key(key: bytes | None) -> tuple[bytes, bytes]:
    """The schedule's id and the revision. Raises `MalformedScheduleError`."""
    schedule_id, _, revision = (key or b"").rpartition(b"/")
    if not (schedule_id and revision):
        raise MalformedScheduleError('Its key is not of the form "<id>/<revision>".')
    if len(schedule_id) + len(revision) >= _MAX_KEY_LENGTH:
        raise MalformedScheduleError(f"Its key is longer than {_MAX_KEY_LENGTH:,} bytes.")
    return schedule_id, revision


def write_schedule(at: datetime, record: OutgoingRecord) -> bytes:
    headers = [(name, _as_text(value)) for name, value in record.headers]
    payload = _ScheduledRecord(
        topic=record.topic, key=_as_text(record.key), headers=headers, value=_as_text(record.value)
    )
    return msgspec.json.encode(_ScheduleValue(VERSION, at.astimezone(UTC), payload))


def write_cancellation() -> bytes:
    return msgspec.json.encode(_CancelValue(VERSION))


def read_due(value: bytes) -> int | None:
    """When the schedule is due, in microseconds since the epoch, or None for a cancellation.

    Raises `MalformedScheduleError` unless the whole value is usable.
    """
    try:
        entry = _decode(value)
        if entry.version == VERSION:
            if isinstance(entry, _CancelValue):
                return None
            _outgoing(entry.record)
            return microseconds(entry.at.astimezone(UTC))
        version = entry.version
    except _UNREADABLE as error:
        version = _version_of(value)
        if version == VERSION:
            raise MalformedScheduleError(f"Its value cannot be read: {str(error)[:500]}") from None
    raise MalformedScheduleError(
        f"It has version {version}, and this scheduler reads version {VERSION}."
    )


def read_record(value: bytes) -> OutgoingRecord:
    """What to send for a value that `read_due` has accepted as a schedule."""
    return _outgoing(msgspec.json.decode(value, type=_ScheduleValue).record)


def _version_of(value: bytes) -> int:
    try:
        return msgspec.json.decode(value, type=_VersionOnly).version
    except _UNREADABLE:
        return VERSION


def _outgoing(payload: _ScheduledRecord) -> OutgoingRecord:
    headers = [(name, _as_bytes(value)) for name, value in payload.headers]
    return OutgoingRecord(payload.topic, _as_bytes(payload.key), _as_bytes(payload.value), headers)


def _as_text(data: bytes | None) -> _Bytes:
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        return _Base64Bytes(base64.b64encode(data or b"").decode())


def _as_bytes(text: _Bytes) -> bytes | None:
    if isinstance(text, _Base64Bytes):
        return base64.b64decode(text.base64, validate=True)
    return None if text is None else text.encode()
