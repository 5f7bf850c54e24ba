"""Since when an event has been waiting."""

import contextlib

from eventbus.core.records import Record
from eventbus.core.snapshot import PartitionSnapshot
from eventbus.formats.base import DecodeError, Message
from eventbus.formats.context import event_time

_UNDECODED = Message("", None, None)


def published_at(record: Record, message: Message | None) -> float | None:
    """The Unix time of the event itself, or of its record if that is earlier or is all there is.

    A record's time is when the relay sent it, which leaves out the wait in the outbox.
    """
    times = [record.timestamp / 1000] if record.timestamp >= 0 else []
    with contextlib.suppress(DecodeError):
        if own := event_time(record, message or _UNDECODED):
            times.append(own.timestamp())
    return min(times, default=None)


def oldest_published_at(state: PartitionSnapshot) -> float | None:
    """`published_at` of the record that holds the partition's commit back."""
    if state.oldest is None:
        return None
    head = state.oldest_lane.head if state.oldest_lane else None
    is_same = head is not None and head.record.offset == state.oldest.offset
    return published_at(state.oldest, head.message if head and is_same else None)
