"""The bounds on a record's size, nesting and number of events."""

import re
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate

from eventbus.conf import Limits
from eventbus.core.records import Headers, Record, key_text
from eventbus.formats.base import UNTYPED, DecodeError, Draft, Format, Message

MAX_ATTRIBUTES = 1000

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_IRRELEVANT = bytes(set(range(256)) - set(b'[]{}"'))
_STRING = re.compile(rb'"[^"]*"?')


class LimitedFormat:
    """A format that reads nothing past the limits, and writes nothing it would refuse to read.

    Give it `aggregate_id` if keys are encoded. An unreadable record would otherwise hold the lane
    of its raw key, and its aggregate's later events would overtake it.
    """

    def __init__(
        self,
        inner: Format,
        limits: Limits,
        aggregate_id: Callable[[Record], str | None] | None = None,
    ) -> None:
        self._inner = inner
        self._limits = limits
        self._aggregate_id = aggregate_id

    def read(self, record: Record) -> Sequence[Message]:
        limits = self._limits
        try:
            _check_size(record.value, limits)
            messages = self._inner.read(record)
            check_count(len(messages), limits)
            for message in messages:
                _check_depth(message.data, limits)
                _check_depth(message.before, limits)
        except DecodeError as error:
            key = key_text(record.key)
            aggregate_id = self._aggregate_id(record) if self._aggregate_id else key
            if aggregate_id == key:
                raise
            return (unreadable(aggregate_id, error),)
        return messages

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        try:
            _check_depth(draft.data, self._limits)
            value, headers = self._inner.write(draft)
            _check_size(value, self._limits)
        except DecodeError as error:
            raise ValueError(f'"{draft.type}" cannot be published. {error}') from None
        return value, headers


def check_count(count: int, limits: Limits) -> None:
    if count > limits.events:
        raise _over_limit(f"The record holds {count:,} events", "EVENTS", limits.events)


def check_attributes(count: int, what: str) -> None:
    """Refuse so many attributes that reading them would stall the subscriber's loop."""
    if count > MAX_ATTRIBUTES:
        raise DecodeError(f"{what} has {count:,} attributes, and the limit is {MAX_ATTRIBUTES:,}.")


def _check_size(value: bytes | None, limits: Limits) -> None:
    if value and len(value) > limits.size:
        raise _over_limit(f"The value has {len(value):,} bytes", "SIZE", limits.size)


def _check_depth(data: bytes | None, limits: Limits) -> None:
    if data and len(data) > 2 * limits.depth and is_deeper(data, limits.depth):
        raise _over_limit("The data is nested too deeply", "DEPTH", limits.depth)


def is_deeper(data: bytes, depth: int) -> bool:
    """Whether the JSON has more levels than `depth`. Linear, and without parsing it."""
    # Counts the opening brackets: `replace` finds them two to three times faster than `count`.
    if len(data) - len(data.replace(b"{", b"").replace(b"[", b"")) <= depth:
        return False
    steps = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _IRRELEVANT)
    steps = _STRING.sub(b"", steps.replace(b'""', b""))
    return any(map(depth.__lt__, accumulate(array("b", steps))))


def _over_limit(problem: str, setting: str, limit: int) -> DecodeError:
    return DecodeError(
        f'{problem}, and the limit is {limit:,}. To allow it, raise "{setting}" in the '
        'connection\'s "LIMITS".'
    )


def unreadable(aggregate_id: str | None, error: DecodeError) -> Message:
    """An event of which only the aggregate is known. It becomes a dead letter in that lane."""
    return Message(UNTYPED, aggregate_id, None, unreadable=str(error))
