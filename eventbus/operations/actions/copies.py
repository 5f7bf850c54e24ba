"""Copies of dead letters and outbox rows, which the action log keeps after a discard or an edit."""

from datetime import datetime
from typing import Any, Literal

import msgspec
from django.db import models

from eventbus.conf import Connection
from eventbus.core.records import Record
from eventbus.models import AffectedEvent, DeadLetter, OutboxRow
from eventbus.operations import action_log
from eventbus.operations.actions.events import ShownEvent, shown_events, source_of
from eventbus.outbox.status import StuckRow, whole_rows


class RowCopy(msgspec.Struct, frozen=True, kw_only=True):
    """Stored as MessagePack. A column that a later release adds gets its default."""

    version: Literal[1] = 1
    table: Literal["dead_letter", "outbox"]
    database: str
    columns: dict[str, Any]


def with_copy(row: DeadLetter | OutboxRow, restorable_until: datetime | None) -> AffectedEvent:
    """The log's item for `row`, with all that is needed to read and restore it."""
    columns = {field.attname: _plain(getattr(row, field.attname)) for field in row._meta.fields}
    if isinstance(row, DeadLetter):
        event = action_log.affected(row.aggregate_id, row.event_id, row.event_type, row.handler)
        copy = RowCopy(table="dead_letter", database=row._state.db or "", columns=columns)
    else:
        name = bytes(row.schedule_id or row.key or b"").decode(errors="backslashreplace")
        event = action_log.affected(name, row.event_id, row.event_type)
        copy = RowCopy(table="outbox", database=row._state.db or "", columns=columns)
    event.copy, event.restorable_until = msgspec.msgpack.encode(copy), restorable_until
    return event


def outbox_events(stuck: StuckRow, *, discarding: bool) -> list[AffectedEvent]:
    """The log's item for a stuck outbox row. Call it before a discard, which deletes the row."""
    if not discarding:
        return [action_log.affected(stuck.aggregate_id, stuck.event_id, stuck.event_type)]
    return [with_copy(row, action_log.restorable_until()) for row in whole_rows(stuck)]


def row_of(event: AffectedEvent) -> DeadLetter | OutboxRow | None:
    """The row as it was. None if there is no copy, or it is of a later version."""
    try:
        copy = msgspec.msgpack.decode(event.copy or b"", type=RowCopy)
    except msgspec.DecodeError:
        return None
    row = DeadLetter() if copy.table == "dead_letter" else OutboxRow()
    for field in row._meta.fields:
        if field.attname in copy.columns:
            setattr(row, field.attname, _restored(field, copy.columns[field.attname]))
    row._state.db = copy.database
    return row


def shown_event(row: DeadLetter | OutboxRow, connection: Connection, timeout: float) -> ShownEvent:
    """The row's event as it was published, decoded for display."""
    if isinstance(row, DeadLetter):
        record, index = row.record, row.event_index
    else:
        headers = msgspec.msgpack.decode(row.headers, type=list[tuple[str, bytes | None]])
        key, value = (None if each is None else bytes(each) for each in (row.key, row.value))
        record, index = Record(row.topic, 0, 0, key, value, headers), 0
    events = shown_events(source_of(connection, row.topic), record, timeout)
    return events[min(index, len(events) - 1)]


def _plain(value: object) -> object:
    return bytes(value) if isinstance(value, memoryview) else value


def _restored(field: "models.Field[Any, Any]", value: object) -> object:
    """MessagePack has turned UUIDs and naive times into text."""
    is_text = isinstance(field, models.UUIDField | models.DateTimeField)
    return field.to_python(value) if is_text else value
