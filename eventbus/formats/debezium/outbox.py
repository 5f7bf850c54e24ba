"""Events from Debezium's outbox router."""

from collections.abc import Sequence

import msgspec

from eventbus.conf import Aggregate
from eventbus.core.records import Record
from eventbus.formats.base import TOMBSTONE, UNTYPED, Message
from eventbus.formats.debezium.connect import aggregate_id, unwrapped
from eventbus.formats.debezium.read_only import ReadOnlyFormat
from eventbus.formats.headers import HeaderView, as_attributes
from eventbus.formats.jsontext import ANY, FIELDS, data_of, dump, embedded, parse
from eventbus.formats.limits import check_attributes
from eventbus.formats.plain import TypeAndId

_TYPE_NAMES = ("eventType", "type", "event_type", "event-type")


class DebeziumOutbox(ReadOnlyFormat):
    def __init__(self, aggregate: Aggregate) -> None:
        self._type_and_id = TypeAndId(aggregate, _TYPE_NAMES)

    def read(self, record: Record) -> Sequence[Message]:
        type_and_id, headers, key = self._type_and_id, HeaderView(record), aggregate_id(record)
        if record.value is None and not type_and_id.type_header(headers):
            return (Message(TOMBSTONE, key, None),)
        data = data_of(record.value)
        fields = _fields(data)
        if fields.keys() == {"schema", "payload"}:
            data = data_of(dump(unwrapped(parse(data or b"", ANY, "The value"))))
            fields = _fields(data)
        if self._is_envelope(fields, type_and_id.type_header(headers)):
            data = data_of(fields.pop("payload"))
            check_attributes(len(fields), "The outbox router's envelope")
        else:
            fields = {}
        message = Message(
            type=type_and_id.type_in(headers, fields) or UNTYPED,
            aggregate_id=key,
            data=embedded(data, "The payload"),
            id=type_and_id.id_in(headers, fields, key),
            attributes=as_attributes(
                {name: parse(raw, ANY, "The value") for name, raw in fields.items()}
            ),
        )
        return (message,)

    def _is_envelope(self, fields: dict[str, msgspec.Raw], type_header: str | None) -> bool:
        """Tells the router's enclosing object from an event with a field named "payload"."""
        if "payload" not in fields:
            return False
        if bytes(fields["payload"]).startswith(b'"{'):
            return True
        types = [bytes(fields[name]) for name in self._type_and_id.type_names if name in fields]
        return dump(type_header) in types if type_header else bool(types)


def _fields(data: bytes | None) -> dict[str, msgspec.Raw]:
    return parse(data, FIELDS, "The value") if data and not data.startswith(b'"') else {}
