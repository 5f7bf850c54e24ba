"""Describes today's event classes, handlers and settings as a `Lock`."""

import enum
import typing
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import NODEFAULT, UNSET
from msgspec import inspect as types
from msgspec.structs import replace

from eventbus.conf import Connection, aliases, get_connection
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.declare.events import Event, dotted_name, upgrade_of, validate_event
from eventbus.declare.registry import declared_events, subscribed_handlers
from eventbus.operations.contracts.lock import VERSION, EventContract, Lock, Route
from eventbus.operations.contracts.schema import (
    ANY,
    CONSTRAINTS,
    NULL,
    ClassSchema,
    FieldSchema,
    Shape,
    ShapeType,
)

_Class = types.StructType | types.DataclassType | types.TypedDictType | types.NamedTupleType
_SCALARS: dict[type[types.Type], ShapeType] = {
    types.AnyType: "any",
    types.RawType: "any",
    types.NoneType: "null",
    types.BoolType: "bool",
    types.IntType: "int",
    types.FloatType: "float",
    types.DecimalType: "decimal",
    types.StrType: "str",
    types.BytesType: "bytes",
    types.ByteArrayType: "bytes",
    types.MemoryViewType: "bytes",
    types.UUIDType: "uuid",
    types.DateTimeType: "datetime",
    types.DateType: "date",
    types.TimeType: "time",
    types.TimeDeltaType: "timedelta",
}
# The only factories that are called here, and the only ones that `omit_defaults` knows.
_EMPTY_FACTORIES = (list, set, dict)


class CurrentCode:
    """Today's lock, and the class behind each of its events. Raises `ConfigurationError`."""

    def __init__(self) -> None:
        connections = [get_connection(alias) for alias in sorted(aliases())]
        subscribers: dict[type[Event], set[str]] = {}
        for name, handlers in subscribed_handlers().items():
            for handler in handlers:
                for cls in (handler.signature.events or {}).values():
                    subscribers.setdefault(cls, set()).add(name)
        self._classes: dict[tuple[str, str], type[Event]] = {}
        events = {}
        for cls in declared_events():
            event = contract_of(cls, connections, sorted(subscribers.get(cls, ())))
            events[event.aggregate, event.name] = event
            self._classes[event.aggregate, event.name] = cls
        for connection in connections:
            _require_known_aggregates(connection, {aggregate for aggregate, _ in events})
        main = next((each for each in connections if each.alias == "default"), connections[0])
        ordered = tuple(events[key] for key in sorted(events))
        self.lock = Lock(version=VERSION, service=main.service, events=ordered)

    def class_of(self, event: EventContract) -> type[Event]:
        return self._classes[event.aggregate, event.name]


def contract_of(
    cls: type[Event], connections: Sequence[Connection], handled_by: Sequence[str]
) -> EventContract:
    validate_event(cls)
    wire = cls.__wire__
    assert wire.name is not None and wire.aggregate is not None
    builder = _SchemaBuilder()
    try:
        root = builder.shape_of(types.type_info(cls)).ref
    except (NameError, TypeError) as error:
        raise ConfigurationError(
            "E105",
            f"The fields of {dotted_name(cls)} cannot be described: {error}.",
            "Run `manage.py check`, which says how to mend them.",
        ) from error
    assert root is not None
    wire_names = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
    return EventContract(
        name=wire.name,
        aliases=tuple(sorted(wire.aliases)),
        aggregate=wire.aggregate,
        connections={each.alias: _route(each, wire.aggregate) for each in connections},
        key=wire_names[wire.key] if wire.key else None,
        published=_is_published(wire.aggregate, connections),
        handled_by=tuple(handled_by),
        upgrade=upgrade_of(cls) is not None,
        root=root,
        classes={name: builder.classes[name] for name in [root, *sorted(builder.classes)]},
    )


def _is_published(aggregate: str, connections: Sequence[Connection]) -> bool | None:
    if any(aggregate in (each.publishes or ()) for each in connections):
        return True
    return None if any(each.publishes is None for each in connections) else False


def _require_known_aggregates(connection: Connection, known: set[str]) -> None:
    for name in connection.publishes or ():
        if name not in known:
            raise ConfigurationError(
                "E106",
                f'{connection.setting("PUBLISHES")} has "{name}", to which no event class belongs.',
                suggest(name, known),
            )


def _route(connection: Connection, aggregate_type: str) -> Route:
    aggregate = connection.aggregate(aggregate_type)
    return Route(
        topic=aggregate.topic or aggregate_type,
        format=aggregate.format or "cloudevents",
        key_type=aggregate.key_type or "string",
    )


class _SchemaBuilder:
    """Turns msgspec's description of one event into shapes, and collects the classes in it."""

    def __init__(self) -> None:
        self.classes: dict[str, ClassSchema] = {}
        self._names: dict[Any, str] = {}

    def shape_of(self, kind: types.Type) -> Shape:
        limits: dict[str, Any] = {name: getattr(kind, name, None) for name in CONSTRAINTS}
        if type(kind) in _SCALARS:
            return Shape(type=_SCALARS[type(kind)], **limits)
        if isinstance(kind, _Class):
            return Shape(type="class", ref=self._add_class(kind))
        # Matched by its attributes, since only Python 3.15 has a frozen dictionary.
        if hasattr(kind, "key_type") and hasattr(kind, "value_type"):
            inner = (self.shape_of(kind.key_type), self.shape_of(kind.value_type))
            return Shape(type="dict", of=inner, **limits)
        match kind:
            case types.Metadata():
                return self.shape_of(kind.type)
            case types.SetType() | types.FrozenSetType():
                return Shape(type="set", of=(self.shape_of(kind.item_type),), **limits)
            case types.CollectionType():
                return Shape(type="list", of=(self.shape_of(kind.item_type),), **limits)
            case types.TupleType():
                return Shape(type="tuple", of=tuple(map(self.shape_of, kind.item_types)))
            case types.UnionType():
                return _union([self.shape_of(each) for each in sorted(kind.types, key=_sort_key)])
            case types.LiteralType():
                return _literal(kind.values)
            case types.EnumType():
                return _enum(kind.cls)
            case types.CustomType() if kind.cls is object:
                return ANY
        raise TypeError(f"{getattr(kind, 'cls', kind)} is not plain data")

    def _add_class(self, kind: _Class) -> str:
        if kind.cls in self._names:
            return self._names[kind.cls]
        name = title = _title(kind.cls)
        copies = 1
        while name in self._names.values():
            copies += 1
            name = f"{title}#{copies}"
        self._names[kind.cls] = name
        is_tuple = isinstance(kind, types.NamedTupleType)
        positional = is_tuple or getattr(kind, "array_like", False)
        cls: Any = typing.get_origin(kind.cls) or kind.cls
        omits = isinstance(kind, types.StructType) and cls.__struct_config__.omit_defaults
        fields = kind.fields if positional else sorted(kind.fields, key=lambda f: f.encode_name)
        self.classes[name] = ClassSchema(
            positional=positional,
            closed=is_tuple or getattr(kind, "forbid_unknown_fields", False),
            tag_field=getattr(kind, "tag_field", None),
            tag=getattr(kind, "tag", None),
            fields=tuple(self._field(field, omits and not positional) for field in fields),
        )
        return name

    def _field(self, field: types.Field, omits_defaults: bool) -> FieldSchema:
        default = field.default
        if field.default_factory in _EMPTY_FACTORIES:
            default = field.default_factory()
        may_be_unset = not field.required and field.default is field.default_factory is NODEFAULT
        return FieldSchema.named(
            field.encode_name,
            self.shape_of(field.type),
            required=field.required,
            default=_as_json(default),
            omitted=may_be_unset or (omits_defaults and default is not NODEFAULT),
        )


def _title(cls: Any) -> str:
    """A class's name without its module, so that moving it leaves the lock file as it is."""
    arguments = ", ".join(map(_title, typing.get_args(cls)))
    name = getattr(cls, "__name__", "") if isinstance(typing.get_origin(cls) or cls, type) else ""
    return f"{name}[{arguments}]" if name and arguments else name or arguments or str(cls)


def _sort_key(kind: types.Type) -> tuple[str, str]:
    # Python caches unions whatever their order, so the order as written is not even stable.
    return type(kind).__name__, str(getattr(kind, "tag", ""))


def _union(members: Sequence[Shape]) -> Shape:
    if any(member.type == "any" for member in members):
        return ANY
    literals = [each for each in members if each.type == "enum" and not each.open]
    others = [each for each in members if each not in literals and each.type != "null"]
    if literals:
        others.append(_literal([value for each in literals for value in each.values]))
    nullable = any(member.allows_null for member in members)
    if len(others) == 1:
        return replace(others[0], nullable=nullable)
    return Shape(type="union", of=tuple(others), nullable=nullable) if others else NULL


def _literal(values: Sequence[Any]) -> Shape:
    distinct = {(type(value).__name__, value) for value in values if value is not None}
    if not distinct:
        return NULL
    ordered = tuple(value for _, value in sorted(distinct))
    return Shape(type="enum", values=ordered, nullable=None in values)


def _enum(cls: type[enum.Enum]) -> Shape:
    shape = _literal([member.value for member in cls.__members__.values()])
    numbers = [abs(value) for value in shape.values if isinstance(value, int)]
    unknown = 2 << max(numbers).bit_length() if numbers else "a value from a later release"
    try:
        # Flags that drop an unknown bit, as all do on Python 3.11.2, would read a wrong value.
        is_open = cls(unknown).value == unknown or not issubclass(cls, enum.Flag)
    except Exception:
        is_open = False
    return replace(shape, type="flags" if issubclass(cls, enum.Flag) else "enum", open=is_open)


def _as_json(default: Any) -> Any:
    try:
        return msgspec.json.decode(msgspec.json.encode(default, order="deterministic"))
    except TypeError:
        return UNSET  # It has none, or one such as a lazy translation, which is not constant.
