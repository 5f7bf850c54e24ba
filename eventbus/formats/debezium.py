"""Reads Debezium's change and outbox events, as Kafka Connect's JSON converter writes them."""

import base64
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec

from eventbus.conf import Aggregate
from eventbus.core.records import Headers, Record
from eventbus.declare.errors import ConfigurationError
from eventbus.formats.base import TOMBSTONE, UNTYPED, DecodeError, Draft, Message
from eventbus.formats.headers import HeaderView
from eventbus.formats.jsontext import (
    ANY,
    FIELDS,
    PARSE_ERRORS,
    data_of,
    dump,
    embedded,
    key_of,
    name_in,
    parse,
    quoted,
    without_bom,
)
from eventbus.formats.limits import check_attributes
from eventbus.formats.plain import TypeAndId

_TYPE_NAMES = ("eventType", "type", "event_type", "event-type")


class _ReadOnly:
    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        raise ConfigurationError(
            "E033",
            f'"{draft.type}" cannot be published: only Debezium writes the "FORMAT" of '
            f'"{draft.aggregate_type}".',
            "Write to the table that it watches, or publish to another aggregate.",
        )


class DebeziumOutbox(_ReadOnly):
    def __init__(self, aggregate: Aggregate) -> None:
        self._type_and_id = TypeAndId(aggregate, _TYPE_NAMES)

    def read(self, record: Record) -> Sequence[Message]:
        type_and_id, headers, key = self._type_and_id, HeaderView(record), aggregate_id(record)
        if record.value is None and not type_and_id.type_header(headers):
            return (Message(TOMBSTONE, key, None),)
        data = data_of(record.value)
        fields = _fields(data)
        if fields.keys() == {"schema", "payload"}:
            data = data_of(dump(_unwrap(parse(data or b"", ANY, "The value"))))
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
            attributes=_texts({name: parse(raw, ANY, "The value") for name, raw in fields.items()}),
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


class DebeziumChanges(_ReadOnly):
    def read(self, record: Record) -> Sequence[Message]:
        key = aggregate_id(record)
        data = data_of(record.value)
        change = _unwrap(parse(data, ANY, "The change event")) if data else None
        if change is None:
            return (Message(TOMBSTONE, key, None),)
        if not isinstance(change, dict) or "op" not in change:
            raise DecodeError(
                'The value is not a Debezium change event: it has no "op". If a transformation '
                'flattens it, set "FORMAT": "json" and a "TYPE".'
            )
        op = name_in(msgspec.Raw(dump(change["op"])), 'The change event\'s "op"')
        if op is None:
            raise DecodeError('The change event\'s "op" is empty.')
        op = op.lower()
        before, after = _row(change, "before"), _row(change, "after")
        if op in ("c", "u", "r") and after is None:
            raise DecodeError(f'The change event has the op "{op}", but no row "after".')
        source = change["source"] if isinstance(change.get("source"), dict) else {}
        check_attributes(len(source), 'The change event\'s "source"')
        message = Message(
            type=op,
            aggregate_id=key,
            data=before if op == "d" else after,
            source=str(source.get("name") or ""),
            time=_time(source.get("ts_ms") or change.get("ts_ms")),
            attributes=_texts({f"source.{name}": value for name, value in source.items()}),
            before=before,
        )
        return (message,)


def _fields(data: bytes | None) -> dict[str, msgspec.Raw]:
    return parse(data, FIELDS, "The value") if data and not data.startswith(b'"') else {}


def _row(change: dict[str, Any], side: str) -> bytes | None:
    row = change.get(side)
    if not isinstance(row, dict | str | None):
        raise DecodeError(f'The change event\'s "{side}" is {quoted(row)}, not a row.')
    # MongoDB's connector writes a document as a string.
    return embedded(dump(row), f'The row "{side}"')


def _texts(values: dict[str, Any]) -> dict[str, str] | None:
    texts = {
        name: value if isinstance(value, str) else dump(value).decode()
        for name, value in values.items()
        if value is not None
    }
    return texts or None


def _time(milliseconds: Any) -> str | None:
    try:
        return datetime.fromtimestamp(int(milliseconds) / 1000, UTC).isoformat()
    except (TypeError, ValueError, OverflowError, OSError):
        return None


_EPOCH = datetime.fromtimestamp(0, UTC)
_CONNECT = "org.apache.kafka.connect.data."
_LONGEST_DECIMAL = 1024


def _unwrap(value: Any) -> Any:
    """The payload of Connect's `schema` and `payload` pair, or anything else as it is."""
    if isinstance(value, dict) and value.keys() == {"schema", "payload"}:
        try:
            return _with_logical_types(value["payload"], value["schema"], "$")
        except RecursionError:
            raise DecodeError("The value is nested too deeply.") from None
    return value


def aggregate_id(record: Record) -> str | None:
    """The key as an aggregate id, which is the same whichever converter wrote it."""
    if (key := record.key) is None:
        return None
    if without_bom(key).lstrip()[:1] in (b'"', b"{"):
        try:
            return key_of(_unwrap(ANY.decode(without_bom(key))))
        except PARSE_ERRORS:
            pass
    return key.decode(errors="backslashreplace")


def _with_logical_types(value: Any, schema: Any, path: str) -> Any:
    if value is None or not isinstance(schema, dict):
        return value
    try:
        if convert := _LOGICAL.get(schema.get("name", "")):
            return convert(value, schema)
        if isinstance(value, dict) and "fields" in schema:
            fields = {field["field"]: field for field in schema["fields"]}
            return {
                k: _with_logical_types(v, fields.get(k), f"{path}.{k}") for k, v in value.items()
            }
    except (ArithmeticError, ValueError, TypeError, LookupError):
        raise DecodeError(
            f"The value at `{path[:200]}` is {quoted(value)}, which does not fit its schema."
        ) from None
    if isinstance(value, list) and _may_convert(items := schema.get("items")):
        path += "[...]"
        return [_with_logical_types(item, items, path) for item in value]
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
