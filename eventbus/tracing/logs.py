"""Puts the event being handled on every log record, whichever logger writes it."""

import functools
import logging
from typing import Any

from eventbus.formats.context import aggregate_id, event_id
from eventbus.text import one_line
from eventbus.tracing.context import Unit, handling, members


@functools.cache
def install() -> None:
    make_record = logging.getLogRecordFactory()

    def make_labelled_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if unit := handling.get():
            vars(record).update(_fields(unit))
        return record

    logging.setLogRecordFactory(make_labelled_record)


def _fields(unit: Unit) -> dict[str, str | int]:
    """The names are prefixed, because `extra=` raises on a name that the record already has."""
    deliveries = members(unit)
    delivery = deliveries[0]
    if len(deliveries) > 1:
        return {"eventbus_handler": delivery.handler, "eventbus_batch_size": len(deliveries)}
    record, message = delivery.record, delivery.message
    return {
        "eventbus_handler": delivery.handler,
        "eventbus_event_id": one_line(event_id(record, message, delivery.index)),
        "eventbus_event_type": one_line(message.type if message else ""),
        "eventbus_aggregate_id": one_line(aggregate_id(delivery) or ""),
        "eventbus_position": f"{record.topic}[{record.partition}]@{record.offset}",
        "eventbus_attempt": delivery.attempt,
    }
