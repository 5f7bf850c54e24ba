"""What an event's data looks like on the wire, as plain data that a lock file can hold."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET

from eventbus.text import printable

ShapeType = Literal[
    "any", "null", "bool", "int", "float", "decimal", "str", "bytes", "uuid", "datetime", "date",
    "time", "timedelta", "enum", "flags", "list", "set", "tuple", "dict", "class", "union",
]  # fmt: skip
Length = Annotated[int, msgspec.Meta(ge=0)]

CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern", "tz")
"""The arguments of `msgspec.Meta` that refuse values."""

_CONTAINERS = ("list", "set", "tuple", "dict", "class", "union")
_INNER_SHAPES = {"list": 1, "set": 1, "dict": 2}
_MOST_VALUES_SHOWN = 5


class LockPart(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Stored in lock files. A new field needs a new version of the file."""


class Shape(LockPart, frozen=True, kw_only=True):
    """One type, without what makes no difference on the wire, such as an enum's class."""

    type: ShapeType
    nullable: bool = False
    of: tuple["Shape", ...] = ()
    """A collection's item, a tuple's items, a dict's key and value, or a union's members."""
    ref: str | None = None
    """For a class, its key in the event's `classes`."""
    values: tuple[bool | int | str, ...] = ()
    open: bool = False
    """An enum that has a member for values that it does not know."""
    gt: int | float | None = None
    ge: int | float | None = None
    lt: int | float | None = None
    le: int | float | None = None
    multiple_of: int | float | None = None
    min_length: Length | None = None
    max_length: Length | None = None
    pattern: str | None = None
    tz: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "union":
            if not self.of or any(member.type == "union" for member in self.of):
                raise ValueError("A union needs members, none of which is a union")
        elif self.type != "tuple" and len(self.of) != (count := _INNER_SHAPES.get(self.type, 0)):
            raise ValueError(f'"{self.type}" needs {count} types in "of"')
        if (self.type == "class") != (self.ref is not None):
            raise ValueError('A class, and only a class, has a "ref"')
        if (self.type in ("enum", "flags")) != bool(self.values):
            raise ValueError('An enum, and only an enum, has "values"')

    @property
    def is_scalar(self) -> bool:
        return self.type not in _CONTAINERS

    @property
    def constraints(self) -> dict[str, Any]:
        found = {name: getattr(self, name) for name in CONSTRAINTS}
        return {name: value for name, value in found.items() if value is not None}

    @property
    def lengths(self) -> tuple[int, float]:
        """The shortest and the longest that it may be."""
        return self.min_length or 0, math.inf if self.max_length is None else self.max_length

    @property
    def options(self) -> tuple["Shape", ...]:
        """The members of a union, or else the type alone. Null is one of them if it is allowed."""
        members = self.of if self.type == "union" else (self,)
        return (*members, NULL) if self.nullable else members

    @property
    def allows_null(self) -> bool:
        return any(option.type in ("null", "any") for option in self.options)

    def walk(self) -> Iterator["Shape"]:
        yield self
        for inner in self.of:
            yield from inner.walk()

    def __str__(self) -> str:
        """Close to how Python spells it, as in `list[int(ge=0)] | None`."""
        text = self.ref or self.type.replace("null", "None")
        if self.type == "union":
            text = " | ".join(map(str, self.of))
        elif self.of:
            text += f"[{', '.join(map(str, self.of))}]"
        elif self.values:
            text += f"[{listed(self.values)}]"
        if self.constraints:
            text += f"({', '.join(f'{k}={v!r}' for k, v in self.constraints.items())})"
        return f"{text} | None" if self.nullable else text


ANY = Shape(type="any")
NULL = Shape(type="null")


class FieldSchema(Shape, frozen=True, kw_only=True):
    name: str
    """On the wire."""
    required: bool = True
    default: Any = UNSET
    """As JSON. It is unset if there is none, or if a factory makes it."""
    omitted: bool = False
    """A writer may leave it out: at its default if it has one, and otherwise when it is unset."""

    @classmethod
    def named(cls, name: str, shape: Shape, **details: Any) -> "FieldSchema":
        own = {each: getattr(shape, each) for each in Shape.__struct_fields__}
        return cls(name=name, **own, **details)


class ClassSchema(LockPart, frozen=True, kw_only=True):
    """A struct, dataclass, attrs class, TypedDict or NamedTuple."""

    positional: bool = False
    """It is written as an array. Otherwise its fields are sorted by name."""
    closed: bool = False
    """It refuses fields that it does not know."""
    tag_field: str | None = None
    tag: int | str | None = None
    fields: tuple[FieldSchema, ...]

    def __post_init__(self) -> None:
        if (self.tag is None) != (self.tag_field is None):
            raise ValueError('"tag" and "tag_field" go together')
        names = [field.name for field in self.written_fields]
        if len(set(names)) < len(names):
            raise ValueError("Two fields have the same name")

    @property
    def written_fields(self) -> tuple[FieldSchema, ...]:
        """The fields, after the tag if there is one."""
        if self.tag is None or self.tag_field is None:
            return self.fields
        return (FieldSchema(name=self.tag_field, type="enum", values=(self.tag,)), *self.fields)


Classes = Mapping[str, ClassSchema]


def shown(value: Any, limit: int = 60) -> str:
    """A JSON value, short enough for a message."""
    return printable(json.dumps(value, ensure_ascii=False), limit)


def listed(values: tuple[Any, ...]) -> str:
    more = len(values) - _MOST_VALUES_SHOWN
    text = ", ".join(map(shown, values[:_MOST_VALUES_SHOWN]))
    return f"{text} and {more:,} more" if more > 0 else text
