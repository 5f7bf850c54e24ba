"""Writes a tombstone, which is the same record in every format: a key, headers and no value."""

from eventbus.conf import Connection
from eventbus.core.records import Headers
from eventbus.formats.base import Draft
from eventbus.formats.cloudevents import REQUIRED_HEADERS
from eventbus.formats.debezium import connect
from eventbus.formats.debezium.read_only import ReadOnlyFormat
from eventbus.formats.headers import EVENT_ID, context_of, record_headers
from eventbus.formats.keys import KeyReader

# With any of these, a record without a value would be read as an event without data.
_TYPE_HEADERS = (*REQUIRED_HEADERS, "__TypeId__", "type", "content-type")


def write_tombstone(draft: Draft, connection: Connection) -> tuple[bytes | None, Headers]:
    aggregate = connection.aggregate(draft.aggregate_type)
    if aggregate.format in ("debezium", "debezium-outbox"):
        ReadOnlyFormat().write(draft)
    own = {
        **dict.fromkeys((*_TYPE_HEADERS, aggregate.type_from or "type")),
        EVENT_ID: draft.id,
        **context_of(draft),
    }
    keys = KeyReader(aggregate.key_type, connect.id_if_connects)
    return None, [*record_headers(draft, own), *keys.headers_for(draft.aggregate_id)]
