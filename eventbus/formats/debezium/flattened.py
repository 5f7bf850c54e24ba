"""Rows that Debezium's ExtractNewRecordState has taken out of their change events."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from eventbus.conf import Aggregate
from eventbus.core.records import Record, key_text
from eventbus.formats.base import DEBEZIUM, TOMBSTONE, UNTYPED, Message
from eventbus.formats.debezium import connect
from eventbus.formats.debezium.readers import DeclaredReaders
from eventbus.formats.debezium.rows import ENCODED_PLACEHOLDERS, filler_columns, logged_row
from eventbus.formats.headers import HeaderView
from eventbus.formats.jsontext import ANY, data_of, dump, embedded, parse
from eventbus.formats.keys import KeyReader
from eventbus.formats.plain import PlainJson

# Both "__deleted" and the placeholder of an unavailable text begin so.
_MARK = b"__de"


class PlainJsonOrRows(PlainJson):
    """The format "json". It reads a record that shows no sign of Kafka Connect as plain JSON."""

    def __init__(self, aggregate: Aggregate, read_key: KeyReader, readers: DeclaredReaders) -> None:
        super().__init__(aggregate, read_key)
        self._aggregate = aggregate
        self._readers = readers

    def read(self, record: Record) -> Sequence[Message]:
        data = data_of(record.value)
        if data is None:
            # The converter writes a flattened delete as `null`.
            return super().read(replace(record, value=None) if record.value else record)
        has_sign = data.find(b'"schema"') >= 0 or data.find(_MARK) >= 0
        if not has_sign and record.key and record.key.startswith(b"{"):
            has_sign = any(text in data for text in ENCODED_PLACEHOLDERS)
        if not (has_sign or connect.is_from_debezium(record)):
            return super().read(record)
        (plain,) = super().read(record)
        row, schema = parse(data, ANY, "The value"), None
        if connect.is_wrapper(row) and not self._is_opened_by_class(plain.type, row["payload"]):
            row, schema = connect.opened(row)
        if isinstance(row, dict):
            return (self._row_message(record, plain, row, schema),)
        # A delete, or the JSON text of one column.
        return super().read(replace(record, value=embedded(dump(row), "The payload")))

    def _is_opened_by_class(self, event_type: str, payload: Any) -> bool:
        is_column = isinstance(payload, dict) and "payload" in payload
        return self._readers.has_field(event_type, "payload") and not is_column

    def _row_message(
        self, record: Record, plain: Message, row: dict[str, Any], schema: Any
    ) -> Message:
        headers = HeaderView(record)
        connector = headers.text(connect.CONNECTOR_HEADER)
        is_deleted = row.get("__deleted") in ("true", True)
        may_be_filled = is_deleted and connector in (None, "postgresql")
        identity = self._aggregate.replica_identity
        fillers = filler_columns(row, schema, record, identity) if may_be_filled else ()
        logged = logged_row(row, schema, "$", fillers)
        message = plain
        if schema is not None:
            (message,) = super().read(replace(record, value=logged.data))
            if self._aggregate.id_from is None:
                message = replace(message, id=plain.id)  # A column "id" is the row's.
        if is_deleted and self._is_tombstone(message.type):
            return Message(TOMBSTONE, key_text(record.key), None)
        # The outbox router adds "id". Its payload is an application's JSON, and not a row.
        has_columns = schema is not None or (connector and "id" not in headers.raw)
        return replace(
            message,
            data=logged.data if schema is not None or logged.unavailable else plain.data,
            before=logged.data if message.type == "d" else None,
            dialect=DEBEZIUM if has_columns else message.dialect,
            column_types=logged.column_types,
            unavailable=logged.unavailable,
        )

    def _is_tombstone(self, event_type: str) -> bool:
        """A row marked `__deleted` stays an event for a project that can tell it from an update."""
        readers = self._readers
        return (
            event_type in (self._aggregate.type, UNTYPED)
            and not readers.has_field(event_type, "__deleted")
            and not readers.has_field(event_type, "__op")
            and not readers.would_miss_tombstones
        )
