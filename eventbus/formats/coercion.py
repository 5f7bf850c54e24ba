"""Rewrites parsed JSON towards a class's types, wherever only one reading is possible.

It never refuses anything: what it cannot mend it leaves for validation to name.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from msgspec import inspect as types

from eventbus.formats.context import parse_time
from eventbus.formats.jsontext import Number

_Object = types.StructType | types.DataclassType | types.TypedDictType
_Text = types.StrType | types.DecimalType | types.UUIDType | types.BytesType

_NUMBER = re.compile(r"[+-]?\d{1,100}(\.\d{1,100})?([eE][+-]?\d{1,2})?", re.ASCII)
# "1.000" may mean one or a thousand.
_GROUPED = re.compile(r"[+-]?\d{1,3}\.\d{3}")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def coerce(value: Any, kind: types.Type) -> Any:
    kind = _choose(value, kind)
    if isinstance(value, dict):
        if isinstance(kind, _Object):
            return _coerce_object(value, kind)
        if isinstance(kind, types.DictType):
            return {name: coerce(item, kind.value_type) for name, item in value.items()}
    elif isinstance(value, list):
        if isinstance(kind, types.CollectionType):
            return [coerce(item, kind.item_type) for item in value]
        if isinstance(kind, types.TupleType) and len(value) == len(kind.item_types):
            return list(map(coerce, value, kind.item_types))
    elif value is not None and not isinstance(value, bool):
        return _coerce_scalar(value, kind)
    return value


def spellings(field: types.Field) -> list[str]:
    """The names that a field is read under, its declared one first."""
    name = field.encode_name
    first, *rest = name.split("_")
    camel = first + "".join(word[:1].upper() + word[1:] for word in rest) if first else name
    return list(dict.fromkeys((name, camel, _WORD_START.sub("_", name).lower())))


def alternative_names(kind: types.Type) -> set[str]:
    """Other spellings of fields that have defaults: validation alone would drop these unseen."""
    names = set()
    for each in _nested_types(kind, set()):
        if isinstance(each, _Object):
            optional = {name for f in each.fields if not f.required for name in spellings(f)}
            names |= optional - {field.encode_name for field in each.fields}
    return names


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


def _coerce_object(given: dict[str, Any], kind: _Object) -> dict[str, Any]:
    coerced = dict(given)
    declared = {field.encode_name for field in kind.fields}
    for field in kind.fields:
        name = field.encode_name
        if name not in given:
            for other in spellings(field):
                if other in given and other not in declared:
                    coerced[name] = coerced.pop(other, given[other])
        # To Java and to databases, null and absent are the same.
        if (value := coerced.get(name)) is not None:
            coerced[name] = coerce(value, field.type)
        elif any(isinstance(option, types.NoneType) for option in _options(field.type)):
            if field.required:
                coerced[name] = None
        elif not field.required and not isinstance(field.type, types.AnyType):
            coerced.pop(name, None)
    return coerced


def _coerce_scalar(value: str | int | float, kind: types.Type) -> Any:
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
    return text if isinstance(kind, _Text | types.DateType | types.TimeType) else value


def _options(kind: types.Type) -> list[types.Type]:
    if isinstance(kind, types.Metadata):
        return _options(kind.type)
    if isinstance(kind, types.UnionType):
        return [option for member in kind.types for option in _options(member)]
    return [kind]


def _choose(value: Any, kind: types.Type) -> types.Type:
    """The one member of a union that `value` can be meant as, or else the union."""
    options = [option for option in _options(kind) if not isinstance(option, types.NoneType)]
    if len(options) > 1:
        options = [option for option in options if _may_be(value, option)]
    return options[0] if len(options) == 1 else kind


def _may_be(value: Any, kind: types.Type) -> bool:
    if isinstance(kind, types.StructType) and kind.tag_field and isinstance(value, dict):
        return bool(value.get(kind.tag_field) == kind.tag)
    if isinstance(kind, _Object | types.DictType):
        return isinstance(value, dict)
    if isinstance(kind, types.CollectionType | types.TupleType):
        return isinstance(value, list)
    return not isinstance(value, dict | list)
