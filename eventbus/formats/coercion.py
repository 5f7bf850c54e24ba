"""Rewrites parsed JSON towards a class's types, wherever only one reading is possible.

What it cannot mend it leaves for validation to name.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from msgspec import inspect as types

from eventbus.formats.base import JACKSON
from eventbus.formats.context import parse_time
from eventbus.formats.durations import parse_duration
from eventbus.formats.jackson import from_jackson
from eventbus.formats.jsontext import Number
from eventbus.formats.names import given_names

Object = types.StructType | types.DataclassType | types.TypedDictType
_Text = types.StrType | types.DecimalType | types.UUIDType | types.BytesType

_NUMBER = re.compile(r"[+-]?\d{1,100}(\.\d{1,100})?([eE][+-]?\d{1,2})?", re.ASCII)
# "1.000" may mean one or a thousand.
_GROUPED = re.compile(r"[+-]?\d{1,3}\.\d{3}")
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def coerce(value: Any, kind: types.Type, dialect: str | None = None) -> Any:
    """Raises `AmbiguousName`."""
    kind = chosen_type(value, kind)
    if isinstance(value, dict):
        if isinstance(kind, Object):
            return _coerce_object(value, kind, dialect)
        if isinstance(kind, types.DictType):
            return {name: coerce(item, kind.value_type, dialect) for name, item in value.items()}
        return value
    if value is None or isinstance(value, bool):
        return value
    if dialect == JACKSON:
        value = from_jackson(value, kind)
    if isinstance(value, list):
        if isinstance(kind, types.CollectionType):
            return [coerce(item, kind.item_type, dialect) for item in value]
        if isinstance(kind, types.TupleType) and len(value) == len(kind.item_types):
            return [coerce(*pair, dialect) for pair in zip(value, kind.item_types, strict=True)]
        return value
    return _coerce_scalar(value, kind, dialect)


def optional_names(kind: types.Type) -> set[str]:
    """Of the fields that have defaults. Validation alone would miss other spellings of these."""
    return {
        field.encode_name
        for each in _nested_types(kind, set())
        if isinstance(each, Object)
        for field in each.fields
        if not field.required
    }


def takes_none(kind: types.Type) -> bool:
    return any(isinstance(option, types.NoneType) for option in options_of(kind))


def _nested_types(kind: types.Type, seen: set[int]) -> Iterator[types.Type]:
    if id(kind) in seen:
        return
    seen.add(id(kind))
    yield kind
    inner = [getattr(kind, name, None) for name in ("type", "item_type", "value_type")]
    inner += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    inner += [field.type for field in getattr(kind, "fields", ())]
    for each in filter(None, inner):
        yield from _nested_types(each, seen)


def _coerce_object(given: dict[str, Any], kind: Object, dialect: str | None) -> dict[str, Any]:
    coerced, names = dict(given), given_names(kind.fields, given)
    for field in kind.fields:
        name = field.encode_name
        if (other := names.get(name, name)) != name:
            coerced[name] = coerced.pop(other, given[other])
        # To Java and to databases, null and absent are the same.
        if (value := coerced.get(name)) is not None:
            coerced[name] = coerce(value, field.type, dialect)
        elif takes_none(field.type):
            if field.required:
                coerced[name] = None
        elif not field.required and not isinstance(field.type, types.AnyType):
            coerced.pop(name, None)
    return coerced


def _coerce_scalar(value: Any, kind: types.Type, dialect: str | None) -> Any:
    text = value.digits if isinstance(value, Number) else str(value).strip()
    if isinstance(kind, types.StrType):
        return text if isinstance(value, int) else value
    if isinstance(kind, types.BoolType):
        return _TRUTH.get(text.lower(), value)
    if isinstance(kind, types.FloatType):
        return float(text) if _NUMBER.fullmatch(text) else value
    if isinstance(kind, types.IntType):
        if _NUMBER.fullmatch(text) and not (isinstance(value, str) and _GROUPED.fullmatch(text)):
            number = Decimal(text)
            return int(number) if number == int(number) else value
        return value
    if isinstance(kind, types.EnumType | types.LiteralType):
        choices = (
            kind.values if isinstance(kind, types.LiteralType) else [m.value for m in kind.cls]
        )
        return value if value in choices else next((c for c in choices if str(c) == text), value)
    if not isinstance(value, str):
        return value
    if isinstance(kind, types.DateTimeType):
        return parse_time(text) or value
    if isinstance(kind, types.TimeDeltaType):
        # Java's Period has years of the calendar.
        duration = parse_duration(text, has_fixed_years=dialect != JACKSON)
        return value if duration is None else duration
    return text if isinstance(kind, _Text | types.DateType | types.TimeType) else value


def options_of(kind: types.Type) -> list[types.Type]:
    if isinstance(kind, types.Metadata):
        return options_of(kind.type)
    if isinstance(kind, types.UnionType):
        return [option for member in kind.types for option in options_of(member)]
    return [kind]


def chosen_type(value: Any, kind: types.Type) -> types.Type:
    """The one member of a union that `value` can be meant as, or else the union."""
    options = [option for option in options_of(kind) if not isinstance(option, types.NoneType)]
    if len(options) > 1:
        options = [option for option in options if _may_be(value, option)]
    return options[0] if len(options) == 1 else kind


def _may_be(value: Any, kind: types.Type) -> bool:
    if isinstance(kind, types.StructType) and kind.tag_field and isinstance(value, dict):
        return bool(value.get(kind.tag_field) == kind.tag)
    if isinstance(kind, Object | types.DictType):
        return isinstance(value, dict)
    if isinstance(kind, types.CollectionType | types.TupleType):
        return isinstance(value, list)
    return not isinstance(value, dict | list)
