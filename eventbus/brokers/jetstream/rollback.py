"""A server that lost power, or was restored, gives old sequences to new messages.

They would pass for repeats, and be acked without being handled.
"""

from datetime import UTC, datetime, timedelta

from eventbus.brokers.base import OffsetRange
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.connection import Session
from eventbus.core.records import Record

_EPOCH = datetime.fromtimestamp(0, UTC)


async def rolled_back_to(
    session: Session, topic: str, span: OffsetRange, delivered: int, newest: Record | None
) -> int | None:
    """An offset below which the stream is as it was, or None if all of it is.

    It once reached `delivered`, and `newest` is the last record that was read from it.
    """
    if span.end >= delivered:
        if newest is None:
            return None
        found = await api.message(session, topic, seq=newest.offset + 1)
        if found is None or found.milliseconds == newest.timestamp:
            return None
    if newest is None:
        return span.start
    written = _EPOCH + timedelta(milliseconds=newest.timestamp)
    return await api.offset_at(session, topic, span, written)
