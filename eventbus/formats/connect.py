"""Kafka Connect's JSON converter: its wrapper, and the logical types that its schema explains."""

import base64
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

from eventbus.core.records import Record
from eventbus.formats.base import DecodeError
from eventbus.formats.jsontext import ANY, PARSE_ERRORS, key_of, quoted, unmarked

_EPOCH = datetime.fromtimestamp(0, UTC)
_CONNECT = "org.apache.kafka.connect.data."
_LONGEST_DECIMAL = 1024


def unwrap(value: Any) -> Any:
    """The payload of a `schema` and `payload` pair; anything else as it is."""
    if isinstance(value, dict) and value.keys() == {"schema", "payload"}:
        try:
            return _explained(value["payload"], value["schema"], "$")
        except RecursionError:
            raise DecodeError("The value is nested too deeply.") from None
    return value


def aggregate_id(record: Record) -> str | None:
    """The same id whichever converter wrote the key."""
    if (key := record.key) is None:
        return None
    if unmarked(key).lstrip()[:1] in (b'"', b"{"):
        try:
            return key_of(unwrap(ANY.decode(unmarked(key))))
        except PARSE_ERRORS:
            pass
    return key.decode(errors="backslashreplace")


def _explained(value: Any, schema: Any, path: str) -> Any:
    if value is None or not isinstance(schema, dict):
        return value
    try:
        if convert := _LOGICAL.get(schema.get("name", "")):
            return convert(value, schema)
        if isinstance(value, dict) and "fields" in schema:
            fields = {field["field"]: field for field in schema["fields"]}
            return {k: _explained(v, fields.get(k), f"{path}.{k}") for k, v in value.items()}
    except (ArithmeticError, ValueError, TypeError, LookupError):
        raise DecodeError(
            f"The value at `{path[:200]}` is {quoted(value)}, which does not fit its schema."
        ) from None
    if isinstance(value, list) and _may_convert(items := schema.get("items")):
        path += "[...]"
        return [_explained(item, items, path) for item in value]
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


def _moment(per_second: int, part: Callable[[datetime], Any]) -> Callable[[Any, Any], str]:
    def convert(count: int, schema: Any) -> str:
        # Unary plus refuses a string, which `*` would repeat.
        since = timedelta(microseconds=+count * 1_000_000 // per_second)
        return str(part(_EPOCH + since).isoformat())

    return convert


def _date(days: int, schema: Any) -> str:
    return (date(1970, 1, 1) + timedelta(days)).isoformat()


def _local(moment: datetime) -> datetime:
    # These types stand for columns without a time zone.
    return moment.replace(tzinfo=None)


_LOGICAL: dict[str, Callable[[Any, Any], Any]] = {
    f"{_CONNECT}Decimal": lambda value, schema: _decimal(value, schema["parameters"]["scale"]),
    f"{_CONNECT}Date": _date,
    f"{_CONNECT}Time": _moment(10**3, datetime.time),
    f"{_CONNECT}Timestamp": _moment(10**3, _local),
    "io.debezium.data.VariableScaleDecimal": lambda v, schema: _decimal(v["value"], v["scale"]),
    "io.debezium.time.Date": _date,
    "io.debezium.time.Timestamp": _moment(10**3, _local),
    "io.debezium.time.MicroTimestamp": _moment(10**6, _local),
    "io.debezium.time.NanoTimestamp": _moment(10**9, _local),
    "io.debezium.time.Time": _moment(10**3, datetime.time),
    "io.debezium.time.MicroTime": _moment(10**6, datetime.time),
    "io.debezium.time.NanoTime": _moment(10**9, datetime.time),
}
