"""Change events, in Debezium's own envelope or from its CloudEvents converter."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from eventbus.conf import Aggregate
from eventbus.core.records import Record, key_text
from eventbus.formats import cloudevents
from eventbus.formats.base import DEBEZIUM, TOMBSTONE, DecodeError, Message
from eventbus.formats.debezium import connect
from eventbus.formats.debezium.read_only import ReadOnlyFormat
from eventbus.formats.debezium.readers import DeclaredReaders
from eventbus.formats.debezium.rows import LoggedRow, filler_columns, logged_row
from eventbus.formats.headers import as_attributes
from eventbus.formats.jsontext import ANY, data_of, dump, embedded, name_in, parse, quoted
from eventbus.formats.limits import check_attributes

_EXTENSION = "ce_iodebezium"


class DebeziumChanges(ReadOnlyFormat):
    def __init__(self, aggregate: Aggregate) -> None:
        self._replica_identity = aggregate.replica_identity

    def read(self, record: Record) -> Sequence[Message]:
        data = data_of(record.value)
        change, schema = connect.opened(parse(data, ANY, "The change event") if data else None)
        if change is None:
            return (Message(TOMBSTONE, connect.aggregate_id(record), None),)
        if isinstance(change, dict) and "specversion" in change:
            return (self.from_cloudevent(record, cloudevents.read_structured(record, None)),)
        if not isinstance(change, dict) or "op" not in change:
            raise DecodeError(
                'The value is not a Debezium change event: it has no "op". If a transformation '
                'flattens it, set "FORMAT": "json" and a "TYPE".'
            )
        return (self._message(record, change, schema),)

    def from_cloudevent(self, record: Record, event: Message) -> Message:
        """The converter keeps the rows in the data, and the rest of the envelope in attributes."""
        if event.unreadable:
            raise DecodeError(event.unreadable)
        attributes = event.attributes or {}
        source = {
            name.removeprefix(_EXTENSION): value
            for name, value in attributes.items()
            if name.startswith(_EXTENSION)
        }
        rows, schema = connect.opened(parse(event.data or b"{}", ANY, "The CloudEvent's data"))
        if "op" not in source or not isinstance(rows, dict):
            raise DecodeError(
                'The CloudEvent is not a Debezium change event: it lacks the rows or "iodebeziumop"'
                ". In the connector, leave value.converter.extension.attributes.enable on."
            )
        change = self._message(record, {**rows, "op": source.pop("op"), "source": source}, schema)
        # Debezium's default id is a place in the database's log, which all rows of a snapshot
        # share. With it, dedupe=True would drop all but the first.
        is_position = (event.id or "").startswith("name:")
        return replace(
            change,
            id=None if is_position else event.id,
            source=event.source,
            time=event.time,
            attributes={**attributes, **(change.attributes or {})},
        )

    def _message(self, record: Record, change: dict[str, Any], schema: Any) -> Message:
        op = name_in(msgspec.Raw(dump(change["op"])), 'The change event\'s "op"')
        if op is None:
            raise DecodeError('The change event\'s "op" is empty.')
        op = op.lower()
        source = change["source"] if isinstance(change.get("source"), dict) else {}
        check_attributes(len(source), 'The change event\'s "source"')
        # Other databases log the whole of a deleted row.
        may_be_filled = op == "d" and source.get("connector", "postgresql") == "postgresql"
        before = self._row(change, schema, "before", record if may_be_filled else None)
        after = self._row(change, schema, "after", None)
        if op in ("c", "u", "r") and after.data is None:
            raise DecodeError(f'The change event has the op "{op}", but no row "after".')
        side, row = ("before", before) if op == "d" else ("after", after)
        return Message(
            type=op,
            aggregate_id=connect.aggregate_id(record),
            data=row.data,
            source=str(source.get("name") or ""),
            time=_time(source.get("ts_ms") or change.get("ts_ms")),
            attributes=as_attributes({f"source.{name}": value for name, value in source.items()}),
            before=before.data,
            dialect=DEBEZIUM if isinstance(change.get(side), dict) else None,
            column_types=row.column_types,
            unavailable=tuple(dict.fromkeys((*after.unavailable, *before.unavailable))),
        )

    def _row(
        self, change: dict[str, Any], schema: Any, side: str, deletion: Record | None
    ) -> LoggedRow:
        row = change.get(side)
        if isinstance(row, str | None):
            # MongoDB's connector writes a document as a string.
            return LoggedRow(embedded(dump(row), f'The row "{side}"'))
        if not isinstance(row, dict):
            raise DecodeError(f'The change event\'s "{side}" is {quoted(row)}, not a row.')
        schema = connect.field_schemas(schema).get(side)
        fillers = filler_columns(row, schema, deletion, self._replica_identity) if deletion else ()
        return logged_row(row, schema, f"$.{side}", fillers)


class CloudEventChanges:
    """Finds Debezium's changes among the structured CloudEvents of a topic with no `FORMAT`."""

    def __init__(self, aggregate: Aggregate, readers: DeclaredReaders) -> None:
        self._changes = DebeziumChanges(aggregate)
        self._readers = readers

    def opened(self, record: Record, event: Message) -> Message:
        """Any other producer's event is returned as it is."""
        is_change = event.type.startswith("io.debezium.") and event.type.endswith("DataChangeEvent")
        if not (is_change or event.source.startswith("/debezium/")):
            return event
        if is_change and not self._readers.has_type(event.type):
            event = self._changes.from_cloudevent(record, event)
        elif event.data and not self._readers.has_field(event.type, "payload"):
            data = connect.unwrapped(parse(event.data, ANY, "The CloudEvent's data"))
            event = replace(event, data=embedded(dump(data), "The CloudEvent's data"))
        if record.key is None:
            return event
        return replace(event, aggregate_id=connect.aggregate_id(record), lane=key_text(record.key))


def _time(milliseconds: Any) -> str | None:
    try:
        return datetime.fromtimestamp(int(milliseconds) / 1000, UTC).isoformat()
    except (TypeError, ValueError, OverflowError, OSError):
        return None
