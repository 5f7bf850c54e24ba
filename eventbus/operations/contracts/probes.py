"""Asks the decoder that handlers use what it makes of one value, or of one field's name.

The types that it is given are rebuilt from a lock file, and leave out patterns: a regular
expression from another service's file is never run.
"""

import enum
import functools
import operator
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import msgspec

from eventbus.formats.base import DecodeError, Message
from eventbus.formats.names import given_names
from eventbus.formats.payloads import decoder_for
from eventbus.operations.contracts.schema import Shape

REFUSED: Any = object()

_TYPES: dict[str, Any] = {
    "any": Any,
    "null": type(None),
    "bool": bool,
    "int": int,
    "float": float,
    "decimal": Decimal,
    "str": str,
    "bytes": bytes,
    "uuid": UUID,
    "datetime": datetime,
    "date": date,
    "time": time,
    "timedelta": timedelta,
}


class _ClosedFlag(enum.Flag, boundary=enum.STRICT):
    """The default boundary depends on the version of Python."""


class _OpenEnum(enum.Enum):
    @classmethod
    def _missing_(cls, value: object) -> Any:
        return next(iter(cls))


class ScalarProbe:
    """Reads JSON values as the scalar members of a shape. Raises if no class could have them."""

    def __init__(self, shape: Shape) -> None:
        members = [_python_type(option) for option in shape.options if option.is_scalar]
        self._type = functools.reduce(operator.or_, members) if members else None
        self._exact = msgspec.json.Decoder(self._type)

    def read_exactly(self, value: Any) -> Any:
        """The value as msgspec alone reads it, or `REFUSED`."""
        try:
            return self._exact.decode(msgspec.json.encode(value))
        except msgspec.DecodeError:
            return REFUSED

    def read(self, value: Any) -> Any:
        """The value as a handler would get it, or `REFUSED`."""
        if (result := self.read_exactly(value)) is not REFUSED:
            return result
        result = _decoded(self._holder, {"values": [value]})
        return result if result is REFUSED else result.values[0]

    def read_key(self, key: str) -> Any:
        try:
            (result,) = msgspec.json.decode(msgspec.json.encode({key: 0}), type=self._dict)
        except (msgspec.DecodeError, TypeError):
            return REFUSED
        return result

    @functools.cached_property
    def _holder(self) -> type:
        return msgspec.defstruct("Holder", [("values", list.__class_getitem__(self._type))])

    @property
    def _dict(self) -> Any:
        return dict.__class_getitem__((self._type, int))


def probe_for(shape: Shape) -> ScalarProbe:
    # Keyed by JSON, since Python holds 1 and True to be equal.
    members = [
        [option.type, option.values, option.open, option.constraints]
        for option in shape.options
        if option.is_scalar
    ]
    key = msgspec.json.encode(members)
    if key not in _probes:
        _probes[key] = ScalarProbe(shape)
    return _probes[key]


_probes: dict[bytes, ScalarProbe] = {}


def matching_names(written: Sequence[str], declared: Sequence[str]) -> dict[str, str]:
    """For each declared field that gets a value, the written name that it comes from.

    Raises `AmbiguousName`.
    """
    fields = [msgspec.inspect.Field(name, name, msgspec.inspect.AnyType()) for name in declared]
    return given_names(fields, dict.fromkeys(written))


def _decoded(cls: Any, data: Any) -> Any:
    try:
        return decoder_for(cls)(Message("probe", None, msgspec.json.encode(data)))
    except DecodeError:
        return REFUSED


def _python_type(shape: Shape) -> Any:
    if shape.values:
        return _enum_type(shape)
    constraints = {name: value for name, value in shape.constraints.items() if name != "pattern"}
    plain = _TYPES[shape.type]
    return Annotated[plain, msgspec.Meta(**constraints)] if constraints else plain


def _enum_type(shape: Shape) -> Any:
    base: Any
    if shape.type == "flags":
        if not all(isinstance(value, int) for value in shape.values):
            # Only some versions of Python refuse them.
            raise TypeError("Flags are integers")
        base = enum.IntFlag if shape.open else _ClosedFlag
    elif shape.open:
        base = _OpenEnum
    else:
        return Literal[shape.values]
    return base("Choices", {f"member_{index}": value for index, value in enumerate(shape.values)})
