"""Plain JSON: the value is the data, and its type is in a header, a setting or a field."""

from collections.abc import Mapping, Sequence

import msgspec

from eventbus.conf import Aggregate
from eventbus.core.records import Headers, Record, key_text
from eventbus.formats.base import TOMBSTONE, UNTYPED, Draft, Message
from eventbus.formats.headers import (
    HeaderView,
    check_charset,
    context_of,
    message_of,
    record_headers,
)
from eventbus.formats.jsontext import FIELDS, data_of, name_in, parse
from eventbus.formats.keys import KeyReader


class TypeAndId:
    """Where an aggregate's settings say that its events keep their type and id."""

    def __init__(self, aggregate: Aggregate, type_names: Sequence[str] = ("type",)) -> None:
        self._only_type = aggregate.type
        self.type_names = (aggregate.type_from,) if aggregate.type_from else type_names
        self._id_name = "id" if aggregate.id_from is None else aggregate.id_from
        self._id_is_set = aggregate.id_from is not None

    def type_in(self, headers: HeaderView, fields: Mapping[str, msgspec.Raw]) -> str | None:
        found = self.type_header(headers) or self._only_type
        for name in self.type_names:
            found = found or name_in(fields.get(name), f'The field "{name}"')
        return found

    def type_header(self, headers: HeaderView) -> str | None:
        return next(filter(None, map(headers.label, self.type_names)), None)

    def id_in(
        self, headers: HeaderView, fields: Mapping[str, msgspec.Raw], key: str | None
    ) -> str | None:
        if not (name := self._id_name):
            return None
        if found := headers.text(name):
            return found
        if self._id_is_set:
            return name_in(fields.get(name), f'The field "{name}"')
        # An entity's id, taken for the event's, would make its later events look like duplicates.
        found = None if self._only_type else name_in(fields.get(name), f'The field "{name}"')
        return None if found == key else found

    def headers_of(self, draft: Draft) -> dict[str, str | None]:
        own = {self.type_names[0]: draft.type, **context_of(draft)}
        return {self._id_name: draft.id, **own} if self._id_name else own


class PlainJson:
    def __init__(self, aggregate: Aggregate, read_key: KeyReader) -> None:
        self._type_and_id = TypeAndId(aggregate)
        self._read_key = read_key

    def read(self, record: Record) -> Sequence[Message]:
        type_and_id, headers, key = self._type_and_id, HeaderView(record), key_text(record.key)
        if record.value is None and not type_and_id.type_header(headers):
            return (Message(TOMBSTONE, key, None),)
        check_charset(headers.label("content-type"), record.value)
        data = data_of(record.value)
        fields = parse(data, FIELDS, "The value") if data else {}
        type = type_and_id.type_in(headers, fields) or UNTYPED
        id = type_and_id.id_in(headers, fields, self._read_key(record) if "id" in fields else key)
        return (message_of(headers, type, key, data, id),)

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        own = {**self._type_and_id.headers_of(draft), "content-type": "application/json"}
        return draft.data, record_headers(draft, own)
