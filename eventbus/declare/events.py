"""Event classes, and their names on the wire."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    TypeVar,
    dataclass_transform,
    get_args,
)

import msgspec

from eventbus.declare.errors import ConfigurationError, nearest, suggest
from eventbus.text import django_text

TOMBSTONE = "eventbus.tombstone"
"""The type of a record that has neither a value nor a type."""

_CLASS_OPTIONS = ("aggregate", "key", "name", "aliases")


@dataclass(frozen=True)
class WireIdentity:
    """How an event class appears outside Python. Subclasses inherit `aggregate` and `key`."""

    aggregate: str | None = None
    key: str | None = None
    name: str | None = None
    aliases: tuple[str, ...] = ()
    builtin: bool = False
    """Defined by eventbus. Only handlers that name it receive it, and it has no aggregate."""
    internal: bool = False
    """Published and handled by eventbus alone, so it is not among the project's events."""

    @property
    def names(self) -> tuple[str, ...]:
        return () if self.name is None else (self.name, *self.aliases)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(msgspec.field,))
class _EventMeta(msgspec.StructMeta):
    def __new__(
        mcls, title: str, bases: tuple[type, ...], namespace: dict[str, Any], /, **options: Any
    ) -> "_EventMeta":
        inherited = next(
            (base.__wire__ for base in bases if hasattr(base, "__wire__")), WireIdentity()
        )
        aliases = options.pop("aliases", ())
        if isinstance(aliases, str) or not isinstance(aliases, Iterable):
            aliases = [aliases]
        namespace["__wire__"] = wire = WireIdentity(
            aggregate=options.pop("aggregate", inherited.aggregate),
            key=options.pop("key", inherited.key),
            name=options.pop("name", None),
            aliases=tuple(aliases),
            builtin=options.pop("builtin", False),
            internal=options.pop("internal", inherited.internal),
        )
        optional = [each for each in (wire.aggregate, wire.key, wire.name) if each is not None]
        for given in (*optional, *wire.aliases):
            if not (isinstance(given, str) and given):
                raise TypeError(
                    f"The event class {title} was given {given!r}. Its aggregate, key, name and "
                    "aliases must be strings that are not empty."
                )
        options.update(frozen=True, kw_only=True)
        try:
            return super().__new__(mcls, title, bases, namespace, **options)
        except TypeError as error:
            # Whatever is left of the options is msgspec's to judge.
            for option in options:
                if f"'{option}'" in str(error) and (meant := nearest(option, _CLASS_OPTIONS)):
                    raise TypeError(
                        f'The event class {title} has no option "{option}". Did you mean "{meant}"?'
                    ) from None
            raise


# Again, because mypy prefers the rules of a base class to those of the metaclass.
@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(msgspec.field,))
class Event(msgspec.Struct, metaclass=_EventMeta, frozen=True):
    """A fact about one aggregate. Subclass it, and declare the fields as annotations.

    Events are frozen, keyword-only msgspec structs.

    ```python
    class OrderEvent(Event, aggregate="order", key="order_id"):
        order_id: str


    class OrderPlaced(OrderEvent, name="order.placed"):
        total: int
    ```

    A class method `upgrade(cls, data, type)` may return old data in today's shape: it is given
    each payload as a dictionary, with the name that it came under, before it is validated.

    The keywords below go in the class statement, beside any of msgspec's, such as `rename`.

    Keyword Args:
        aggregate (str): The aggregate type, which is also the default topic. Subclasses inherit it.
        key (str): The field that holds the aggregate id, which decides order. Subclasses inherit
            it. Events without a key have no order.
        name (str): The type on the wire. Only a class that has one is published or received.
        aliases (Sequence[str]): Other types that are read as this class, such as a former name.
    """

    __wire__: ClassVar[WireIdentity]

    if TYPE_CHECKING:

        def __init_subclass__(
            cls,
            *,
            aggregate: str = ...,
            key: str = ...,
            name: str = ...,
            aliases: Sequence[str] = ...,
            **struct_options: Any,
        ) -> None: ...


def named_events(root: type[Event] = Event) -> Iterator[type[Event]]:
    """Yields those of `root` and its subclasses that have a wire name."""
    seen, unvisited = {root}, [root]
    for cls in unvisited:
        wire = cls.__wire__
        if wire.name is not None and not (wire.builtin or wire.internal):
            yield cls
        unvisited += [child for child in cls.__subclasses__() if child not in seen]
        seen.update(cls.__subclasses__())


def dotted_name(thing: Any) -> str:
    if isinstance(thing, functools.partial):
        return dotted_name(thing.func)
    return f"{thing.__module__}.{getattr(thing, '__qualname__', type(thing).__qualname__)}"


def validate_event(cls: type[Event]) -> None:
    """Raises unless instances of `cls` can be put on the wire."""
    wire = cls.__wire__
    if wire.builtin:
        raise ConfigurationError(
            "E101",
            f"{cls.__name__} can be received, but not published.",
            "Publish an event class of your own.",
        )
    if wire.name is None:
        raise ConfigurationError(
            "E101",
            f"{dotted_name(cls)} has no wire name.",
            f'Give it one, as in class {cls.__name__}(..., name="order.placed").',
        )
    if wire.aggregate is None:
        raise ConfigurationError(
            "E102",
            f"{dotted_name(cls)} belongs to no aggregate.",
            'Add aggregate="..." to it, or to a class it inherits from.',
        )
    if wire.key is not None and wire.key not in cls.__struct_fields__:
        raise ConfigurationError(
            "E103",
            f'{dotted_name(cls)} is keyed by "{wire.key}", which is not one of its fields.',
            suggest(wire.key, cls.__struct_fields__),
        )
    upgrade_of(cls)


def upgrade_of(cls: Any) -> Callable[[dict[str, Any], str], Any] | None:
    """Returns the class's `upgrade` hook, if it has one that is not just a field."""
    hook: Callable[..., Any] | None = getattr(cls, "upgrade", None)
    if not callable(hook):
        return None
    try:
        inspect.signature(hook).bind({}, "")
        if inspect.ismethod(hook):
            return hook
    except TypeError:
        pass
    raise ConfigurationError(
        "E109",
        f"{dotted_name(cls)}.upgrade cannot be called with a payload and its type.",
        "Declare it as @classmethod def upgrade(cls, data, type), and return the data.",
    )


def aggregate_id_of(event: Event) -> str | None:
    """The event's key as text; None if it has none, and so no order."""
    key = event.__wire__.key
    value = None if key is None else getattr(event, key)
    return None if value is None else str(msgspec.to_builtins(value, enc_hook=django_text))


Row_co = TypeVar("Row_co", covariant=True)

Operation = Literal["c", "u", "d", "r", "t"]


class Tombstone(Event, name=TOMBSTONE, key="aggregate_id", builtin=True):
    """A record with no value and no type: its key was deleted from a compacted topic."""

    aggregate_id: str | None = None
    """The key that was deleted."""
    aggregate_type: str | None = None
    """Whose topic `publish` sends it to. It is None in one that a handler is given."""


class Change(Event, Generic[Row_co], builtin=True):
    """A Debezium change event, with the row on both sides of it."""

    op: Operation
    """Create, update, delete, read by a snapshot, or truncate."""
    before: Row_co | None = None
    """The row as it was, if it existed and the database logs that."""
    after: Row_co | None = None
    """The row as it is now. None after a delete or a truncate."""
    unavailable: frozenset[str] = frozenset()
    """The row's fields that hold their defaults, because the database did not log their values."""


@functools.cache
def change_class(row: Any, aggregate: str) -> type[Event]:
    """The class that stands for `Change[row]` among an aggregate's events."""
    return types.new_class(
        f"Change[{getattr(row, '__name__', row)}]",
        (Change[row],),
        {
            "aggregate": aggregate,
            "name": "debezium.change",
            "aliases": get_args(Operation),
            "builtin": True,
        },
        lambda namespace: namespace.update(__module__=__name__, __row__=row),
    )
