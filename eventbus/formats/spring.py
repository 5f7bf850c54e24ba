"""Spring Kafka's JSON, with its type in `__TypeId__`."""

import msgspec

from eventbus.core.records import Headers, Record, key_text
from eventbus.formats.base import DecodeError, Draft, Message
from eventbus.formats.cloudevents import REQUIRED_HEADERS
from eventbus.formats.headers import (
    EVENT_ID,
    HeaderView,
    check_charset,
    context_of,
    message_of,
    record_headers,
)
from eventbus.formats.jsontext import PARSE_ERRORS, data_of, quoted, without_bom

# Not "id": Spring's messaging layer gives that name to a value that is new at every send.
_ID = EVENT_ID
_STRING = msgspec.json.Decoder(str)


def read(record: Record, headers: HeaderView, type_id: str) -> Message:
    if type_id.startswith(("java.util.", "java.lang.", "[L")):
        raise DecodeError(
            f"The header __TypeId__ is {quoted(type_id)}, which does not say what event this is. "
            'Have the producer send one event object a record, or set "FORMAT": "json".'
        )
    check_charset(headers.label("content-type"), record.value)
    data = data_of(record.value)
    return message_of(headers, type_id, aggregate_id(record), data, headers.text(_ID))


def aggregate_id(record: Record) -> str | None:
    if record.key and b'"' in record.key and HeaderView(record).raw.get("__key_typeid__"):
        try:
            return _STRING.decode(without_bom(record.key))
        except PARSE_ERRORS:
            pass  # A number or an object is its own text.
    return key_text(record.key)


def write(draft: Draft) -> tuple[bytes | None, Headers]:
    own = {
        **dict.fromkeys(
            (*REQUIRED_HEADERS, "__Key_TypeId__", "__ContentTypeId__", "__KeyTypeId__")
        ),
        "__TypeId__": draft.type,
        _ID: draft.id,
        "content-type": "application/json",
        **context_of(draft),
    }
    return draft.data, record_headers(draft, own)
