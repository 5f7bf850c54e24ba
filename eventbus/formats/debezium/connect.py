"""Kafka Connect's JSON: its `schema` and `payload` wrapper, its logical types, and its keys."""

import base64
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

from eventbus.core.records import PackedHeaders, Record, key_text
from eventbus.formats.base import DecodeError
from eventbus.formats.jsontext import ANY, PARSE_ERRORS, key_of, quoted, without_bom

CONNECTOR_HEADER = "__debezium.context.connectorName"
"""Recent versions of Debezium put it on every record, tombstones included."""

_EPOCH = datetime.fromtimestamp(0, UTC)
_CONNECT = "org.apache.kafka.connect.data."
_LONGEST_DECIMAL = 1024


def is_from_debezium(record: Record) -> bool:
    headers = record.headers
    if isinstance(headers, PackedHeaders) and CONNECTOR_HEADER.encode() not in headers.packed:
        return False
    return CONNECTOR_HEADER in dict(headers)


def opened(value: Any) -> tuple[Any, Any]:
    """The payload and the schema of a wrapper. Anything else is a payload with no schema."""
    if isinstance(value, dict) and value.keys() == {"schema", "payload"}:
        return value["payload"], value["schema"]
    return value, None


def is_wrapper(value: Any) -> bool:
    """Stricter than `opened`, for a record that any producer may have written."""
    schema = opened(value)[1]
    return (
        isinstance(schema, dict)
        and "type" in schema
        and ("optional" in schema or schema["type"] == "struct")
    )


def unwrapped(value: Any) -> Any:
    """The payload, with its decimals, dates and times as text."""
    return with_logical_types(*opened(value), "$")


def field_schemas(schema: Any) -> dict[str, dict[str, Any]]:
    """A struct's fields, by name."""
    fields = schema.get("fields") if isinstance(schema, dict) else None
    if not isinstance(fields, list):
        return {}
    return {
        field["field"]: field
        for field in fields
        if isinstance(field, dict) and isinstance(field.get("field"), str)
    }


def parsed_key(record: Record) -> Any:
    """The key, if it is a JSON object or string. Otherwise None."""
    key = without_bom(record.key or b"")
    if key.lstrip()[:1] not in (b'"', b"{"):
        return None
    try:
        return ANY.decode(key)
    except PARSE_ERRORS:
        return None


def aggregate_id(record: Record) -> str | None:
    """The key as an aggregate id, which is the same whichever converter wrote it."""
    if (key := parsed_key(record)) is None:
        return key_text(record.key)
    return key_of(unwrapped(key))


def id_if_connects(record: Record, *, or_one_column: bool = False) -> str | None:
    """`aggregate_id`, for a topic that any producer may write: None unless Connect wrote the key.

    With `or_one_column`, a key such as `{"id": 1}` needs no other sign of Connect.
    """
    if (key := parsed_key(record)) is None:
        return None
    is_one_column = isinstance(key, dict) and [*map(type, key.values())] in ([str], [int])
    if not (is_wrapper(key) or is_from_debezium(record) or (or_one_column and is_one_column)):
        return None
    try:
        return key_of(unwrapped(key))
    except (DecodeError, RecursionError):
        return None


def with_logical_types(value: Any, schema: Any, path: str) -> Any:
    try:
        return _converted(value, schema, path)
    except RecursionError:
        raise DecodeError("The value is nested too deeply.") from None


def _converted(value: Any, schema: Any, path: str) -> Any:
    if value is None or not isinstance(schema, dict):
        return value
    try:
        if convert := _LOGICAL.get(schema.get("name", "")):
            return convert(value, schema)
    except (ArithmeticError, ValueError, TypeError, LookupError):
        raise DecodeError(
            f"The value at `{path[:200]}` is {quoted(value)}, which does not fit its schema."
        ) from None
    if isinstance(value, dict) and (fields := field_schemas(schema)):
        return {k: _converted(v, fields.get(k), f"{path}.{k}") for k, v in value.items()}
    if isinstance(value, list) and _may_convert(items := schema.get("items")):
        path += "[...]"
        return [_converted(item, items, path) for item in value]
    return value


def _may_convert(schema: Any) -> bool:
    return isinstance(schema, dict) and not schema.keys().isdisjoint(("name", "fields", "items"))


def _decimal(value: Any, scale: Any) -> Any:
    if not isinstance(value, str):
        return value  # decimal.format=numeric
    if len(value) > _LONGEST_DECIMAL:
        raise ValueError(value)
    unscaled = int.from_bytes(base64.b64decode(value, validate=True), signed=True)
    return str(Decimal(f"{unscaled}E{-int(scale)}"))


def _time_converter(per_second: int, part: Callable[[datetime], Any]) -> Callable[[Any, Any], str]:
    def convert(count: int, schema: Any) -> str:
        # Unary plus refuses a string, which `*` would repeat.
        since = timedelta(microseconds=+count * 1_000_000 // per_second)
        return str(part(_EPOCH + since).isoformat())

    return convert


def _date(days: int, schema: Any) -> str:
    return (date(1970, 1, 1) + timedelta(days)).isoformat()


def _naive(moment: datetime) -> datetime:
    # These types stand for columns without a time zone.
    return moment.replace(tzinfo=None)


_LOGICAL: dict[str, Callable[[Any, Any], Any]] = {
    f"{_CONNECT}Decimal": lambda value, schema: _decimal(value, schema["parameters"]["scale"]),
    f"{_CONNECT}Date": _date,
    f"{_CONNECT}Time": _time_converter(10**3, datetime.time),
    f"{_CONNECT}Timestamp": _time_converter(10**3, _naive),
    "io.debezium.data.VariableScaleDecimal": lambda v, schema: _decimal(v["value"], v["scale"]),
    "io.debezium.time.Date": _date,
    "io.debezium.time.Timestamp": _time_converter(10**3, _naive),
    "io.debezium.time.MicroTimestamp": _time_converter(10**6, _naive),
    "io.debezium.time.NanoTimestamp": _time_converter(10**9, _naive),
    "io.debezium.time.Time": _time_converter(10**3, datetime.time),
    "io.debezium.time.MicroTime": _time_converter(10**6, datetime.time),
    "io.debezium.time.NanoTime": _time_converter(10**9, datetime.time),
}
