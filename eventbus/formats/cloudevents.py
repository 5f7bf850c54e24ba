"""CloudEvents 1.0: binary and structured mode are read, binary mode is written."""

import base64
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from eventbus.core.records import Headers, Record, key_text
from eventbus.formats.base import JACKSON, DecodeError, Draft, Message
from eventbus.formats.headers import HeaderView, check_charset, is_json, media_type, record_headers
from eventbus.formats.jsontext import ANY, FIELDS, data_of, name_in, parse, quoted
from eventbus.formats.limits import check_attributes

REQUIRED_HEADERS = ("ce_specversion", "ce_id", "ce_source", "ce_type")
"""The required attributes. Any one of these headers means binary mode."""

_VERSIONS = ("1.0", "1", "0.3")


def is_structured(content_type: str | None) -> bool:
    return media_type(content_type).startswith("application/cloudevents")


def read_binary(record: Record, headers: HeaderView) -> Message:
    content_type = headers.label("content-type")
    if is_json(content_type):
        check_charset(content_type, record.value)

    def attribute(name: str) -> str | None:
        read = headers.label if name in ("type", "specversion") else headers.text
        return read(f"ce_{name}")

    message = _message(record, attribute, record.value, content_type, None)
    # The exact spelling, since the fast path in detection.py sees no other.
    return replace(message, dialect=JACKSON) if headers.raw.get("__TypeId__") else message


def read_structured(record: Record, content_type: str | None) -> Message:
    if content_type and (not is_json(content_type) or "-batch" in media_type(content_type)):
        raise DecodeError(
            f"The content-type is {quoted(content_type)}, but of structured CloudEvents only "
            "application/cloudevents+json can be read."
        )
    check_charset(content_type, record.value)
    fields = parse(record.value or b"", FIELDS, "The structured CloudEvent")
    data, encoded = data_of(fields.pop("data", None)), data_of(fields.pop("data_base64", None))
    check_attributes(len(fields), "The structured CloudEvent")
    attributes = {f"ce_{name.lower()}": _attribute(name, raw) for name, raw in fields.items()}

    def attribute(name: str) -> str | None:
        if name == "specversion":  # Often written as the number 1.0.
            return (attributes.get("ce_specversion") or "").strip()
        return name_in(fields.get(name), f'The CloudEvent\'s attribute "{name}"')

    data_type = attribute("datacontenttype")
    if encoded is not None:
        if data is not None:
            raise DecodeError("The CloudEvent has both data and data_base64.")
        data = _from_base64(encoded)
        if is_json(data_type):
            check_charset(data_type, data)
    present = {name: value for name, value in attributes.items() if value is not None}
    return _message(record, attribute, data, data_type, present)


def write_binary(draft: Draft) -> tuple[bytes | None, Headers]:
    own = {
        "ce_specversion": "1.0",
        "ce_id": draft.id,
        "ce_source": draft.source,
        "ce_type": draft.type,
        "ce_time": draft.time.isoformat(),
        "ce_correlationid": draft.correlation_id,
        "ce_causationid": draft.causation_id,
        "content-type": "application/json",
        # Forwarded from another event, these would describe that one.
        "ce_datacontenttype": None,
        "ce_partitionkey": None,
    }
    if draft.aggregate_id is None:
        own["ce_subject"] = None  # With no key, it would be read as the aggregate id.
    return draft.data, record_headers(draft, own)


def _message(
    record: Record,
    attribute: Callable[[str], str | None],
    data: bytes | None,
    data_type: str | None,
    attributes: dict[str, str] | None,
) -> Message:
    def required(name: str) -> str:
        if value := attribute(name):
            return value
        raise DecodeError(f'The CloudEvent lacks the required attribute "{name}".')

    if (version := required("specversion")) not in _VERSIONS:
        raise DecodeError(f"The CloudEvent's specversion is {quoted(version)}, not 1.0.")
    if (key := key_text(record.key)) is None:
        key = attribute("partitionkey") or attribute("subject")
    unreadable = None
    if data and not is_json(data_type):
        data, unreadable = None, f"The data's content type is {quoted(data_type)}, not JSON."
    return Message(
        type=required("type"),
        aggregate_id=key,
        data=data_of(data),
        id=required("id"),
        source=required("source"),
        # In binary mode it is a header, which is read only if a handler asks.
        time=attributes.get("ce_time") if attributes else None,
        attributes=attributes,
        unreadable=unreadable,
    )


def _attribute(name: str, raw: msgspec.Raw) -> str | None:
    value = parse(raw, ANY, f"The CloudEvent's attribute {quoted(name)}")
    return value if value is None or isinstance(value, str) else bytes(raw).decode()


def _from_base64(encoded: bytes) -> bytes:
    text = parse(encoded, ANY, "The CloudEvent's data_base64")
    try:
        return base64.b64decode("".join(str.split(text)), validate=True)
    except (ValueError, TypeError):
        raise DecodeError(f"The CloudEvent's data_base64 is not base64: {quoted(text)}.") from None
