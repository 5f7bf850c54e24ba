"""Reads a column as its field's type, where the class decides: jsonb is a `dict`, or its text."""

from datetime import date, datetime, time, timedelta
from typing import Any

from msgspec import inspect as types

from eventbus.formats.base import Message
from eventbus.formats.coercion import Object, chosen_type, options_of
from eventbus.formats.jsontext import ANY, PARSE_ERRORS, non_finite
from eventbus.formats.names import given_names

_JSON = "io.debezium.data.Json"
_MICRO_DURATION = "io.debezium.time.MicroDuration"
_NANO_DURATION = "io.debezium.time.NanoDuration"
_ISO_TIME = "io.debezium.time.IsoTime"
LEFT_TO_THE_FIELD = (_JSON, _MICRO_DURATION, _NANO_DURATION, _ISO_TIME)
"""The logical types that stay as the connector wrote them until a class reads them."""

_MILLISECONDS_A_DAY = 86_400_000
_Container = Object | types.DictType | types.CollectionType | types.TupleType
_Anything = types.AnyType | types.RawType


def read_columns(row: dict[str, Any], kind: types.Type, message: Message) -> dict[str, Any]:
    """What it cannot read it leaves for validation to name."""
    kind, known = chosen_type(row, kind), message.column_types
    if not isinstance(kind, Object):
        return row
    row, names = dict(row), given_names(kind.fields, row)
    for field in kind.fields:
        if name := names.get(field.encode_name):
            logical = None if known is None else known.get(name, "")
            row[name] = _column(row[name], field.type, logical)
    return row


def _column(value: Any, kind: types.Type, logical: str | None) -> Any:
    """`logical` is None if the record has no schema."""
    if isinstance(value, list):
        kind = chosen_type(value, kind)
        if isinstance(kind, types.CollectionType):
            kind = kind.item_type
        elif not isinstance(kind, _Anything):
            return value
        return [_column(item, kind, logical) for item in value]
    try:
        if isinstance(value, str):
            return _text(value, kind, logical)
        if isinstance(value, int | float) and not isinstance(value, bool):
            return _number(value, chosen_type(value, kind), logical)
    except (*PARSE_ERRORS, ValueError, ArithmeticError):
        pass
    return value


def _text(text: str, kind: types.Type, logical: str | None) -> Any:
    options = [each for each in options_of(kind) if not isinstance(each, types.NoneType)]
    takes_text = [isinstance(each, types.StrType) for each in options]
    if logical == _JSON and not all(takes_text):
        return ANY.decode(text)
    if any(isinstance(each, _Container) for each in options) and not any(takes_text):
        parsed = ANY.decode(text)
        return parsed if isinstance(parsed, dict | list | None) else text
    match options:
        case [types.FloatType()]:
            return non_finite(text)
        # With time.precision.mode=isostring, a column without a time zone gets a "Z".
        case [types.DateType()]:
            return text.removesuffix("Z")
        case [types.TimeType()] if logical == _ISO_TIME:
            return text.removesuffix("Z")
    return text


def _number(number: float, kind: types.Type, logical: str | None) -> Any:
    match kind:
        case types.TimeDeltaType() if logical in (_MICRO_DURATION, None):
            return timedelta(microseconds=number)
        case types.TimeDeltaType() if logical == _NANO_DURATION:
            return timedelta(microseconds=number // 1000)
        case types.DateType() if logical is None and isinstance(number, int):
            return date(1970, 1, 1) + timedelta(days=number)
        case types.TimeType() if logical is None and _is_microseconds_of_a_day(number):
            return (datetime.combine(date.min, time()) + timedelta(microseconds=number)).time()
    return number


def _is_microseconds_of_a_day(number: float) -> bool:
    """A smaller number may be the milliseconds of another `time.precision.mode`."""
    return number == 0 or _MILLISECONDS_A_DAY <= number < 1000 * _MILLISECONDS_A_DAY
