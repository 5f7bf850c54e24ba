"""Reads a handler's annotation to learn which events it takes, and in what shape."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from eventbus.core.records import Record
from eventbus.declare.envelope import Envelope
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import (
    Change,
    Event,
    Tombstone,
    change_class,
    dotted_name,
    named_events,
    upgrade_of,
    validate_event,
)

ArgumentShape = Literal["event", "envelope", "record"]

_CHOICES = "an event class, a union of them, Envelope[...], or Record"


@dataclass(frozen=True)
class HandlerSignature:
    """What a handler takes of one aggregate."""

    shape: ArgumentShape
    events: Mapping[str, type[Event]] | None = None
    """Classes by wire name and alias. None means every event of the aggregate, without classes."""


def read_signatures(
    function: Callable[..., Any], aggregate: str | None, *, batch: bool
) -> dict[str, HandlerSignature]:
    """What it takes of `aggregate`, or, given None, of each aggregate that the annotation names."""
    who = dotted_name(function)
    wanted = _unaliased(_hint(function, _only_parameter(function).annotation))
    is_list = typing.get_origin(wanted) in (list, Sequence) and bool(typing.get_args(wanted))
    if is_list and not batch:
        first = f'"{aggregate}", ' if aggregate else ""
        raise ConfigurationError(
            "E111",
            f"{who} takes a list, but has no batch size.",
            f"Change the decorator to @handler({first}batch=100), or take one event.",
        )
    if batch and not is_list:
        raise ConfigurationError(
            "E111",
            f"{who} has batch=, but its argument is not annotated as a list.",
            "Annotate it list[...], or remove batch=.",
        )
    if is_list:
        (wanted,) = typing.get_args(wanted)
    shape, roots = _shape_and_roots(wanted)
    if roots is None:
        if aggregate is None:
            raise _no_aggregate(who, "Record" if shape == "record" else "Envelope[dict]")
        return {aggregate: HandlerSignature(shape)}
    by_aggregate = {aggregate: roots} if aggregate else _roots_by_aggregate(who, roots)
    return {
        name: HandlerSignature(shape, _events(who, name, own)) for name, own in by_aggregate.items()
    }


def _shape_and_roots(wanted: Any) -> tuple[ArgumentShape, list[Any] | None]:
    """The roots are the classes that the annotation names. None stands for every event."""
    choices = _alternatives(wanted)
    if choices == [Record]:
        return "record", None
    if any(typing.get_origin(choice) is not Envelope for choice in choices):
        return "event", choices
    choices = [inner for choice in choices for inner in _alternatives(*typing.get_args(choice))]
    if len(choices) == 1 and dict in (choices[0], typing.get_origin(choices[0])):
        return "envelope", None
    return "envelope", choices


def _roots_by_aggregate(who: str, roots: Sequence[Any]) -> dict[str, list[Any]]:
    """Sorted, since Python does not keep a union's order. `Tombstone` goes to every aggregate."""
    found: dict[str, list[Any]] = {}
    for root in roots:
        if root is not Tombstone:
            for aggregate, selected in _aggregates_of(who, root):
                found.setdefault(aggregate, []).append(selected)
    if not found:
        raise _no_aggregate(who, "Tombstone")
    tombstones = [Tombstone] if Tombstone in roots else []
    return {aggregate: found[aggregate] + tombstones for aggregate in sorted(found)}


def _aggregates_of(who: str, root: Any) -> Iterator[tuple[str, Any]]:
    """Each class that `root` selects, after its aggregate."""
    if Change in (root, typing.get_origin(root)):
        (row,) = typing.get_args(root) or (dict,)
        if not (_is_event(row) and row.__wire__.aggregate):
            raise _no_aggregate(who, f"Change[{getattr(row, '__name__', row)}]")
        yield row.__wire__.aggregate, root
        return
    _require_event(who, root)
    if root is Event:
        # It would select whichever classes happen to be imported.
        raise _no_aggregate(who, "Event")
    classes = list(named_events(root))
    if not classes:
        raise _no_named_class(who, root, root.__wire__.aggregate)
    for cls in classes:
        validate_event(cls)
        assert cls.__wire__.aggregate is not None
        yield cls.__wire__.aggregate, cls


def _no_aggregate(who: str, annotation: str) -> ConfigurationError:
    return ConfigurationError(
        "E119",
        f"{who} does not say which aggregate it handles: its decorator names none, and "
        f"{annotation} may belong to any.",
        'Name it in the decorator, as in @handler("order").',
    )


def annotated_types(function: Callable[..., Any]) -> tuple[bool, list[Any]]:
    """Whether its one argument is an `Envelope`, and the alternatives that it names."""
    choices = _alternatives(_hint(function, _only_parameter(function).annotation))
    if any(Envelope not in (choice, typing.get_origin(choice)) for choice in choices):
        return False, choices
    inner = [each for choice in choices for each in typing.get_args(choice)]
    return True, [each for choice in inner for each in _alternatives(choice)]


def returned_type(function: Callable[..., Any]) -> Any:
    """The class that `function` says it returns, or None if that cannot be told."""
    try:
        hint = _hint(function, inspect.signature(function).return_annotation)
    except ConfigurationError:
        return None
    return typing.get_origin(hint) or hint


def _only_parameter(function: Callable[..., Any]) -> inspect.Parameter:
    try:
        signature = inspect.signature(function)
        (name,) = signature.bind(None).arguments
    except (TypeError, ValueError):
        raise ConfigurationError(
            "E110",
            f"{dotted_name(function)} cannot be called with one argument.",
            "Make the event its first argument, and give any others defaults.",
        ) from None
    parameter = signature.parameters[name]
    if parameter.annotation is parameter.empty:
        raise ConfigurationError(
            "E110",
            f'{dotted_name(function)} does not say what it handles: "{name}" has no annotation.',
            f"Annotate it with {_CHOICES}.",
        )
    return parameter


def _hint(function: Callable[..., Any], annotation: Any) -> Any:
    # Only this annotation is evaluated: the others may name what only a type checker imports.
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, _globals_of(function))["it"]
    except (NameError, AttributeError, TypeError, SyntaxError) as error:
        raise ConfigurationError(
            "E112",
            f"The annotation of {dotted_name(function)} cannot be read: {error}.",
            "Import what it names at the top of the module, outside `if TYPE_CHECKING`.",
        ) from error


def _globals_of(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _globals_of(function.func)
    holder = function if inspect.isroutine(function) else inspect.unwrap(type(function).__call__)
    return getattr(holder, "__globals__", {})


def _unaliased(hint: Any) -> Any:
    """Unwraps a `type` statement. Its class is matched by name, since Python 3.11 lacks it."""
    return _unaliased(hint.__value__) if type(hint).__name__ == "TypeAliasType" else hint


def _alternatives(hint: Any) -> list[Any]:
    hint = _unaliased(hint)
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return [hint]
    return [each for member in typing.get_args(hint) for each in _alternatives(member)]


def _events(who: str, aggregate: str, roots: Sequence[Any]) -> dict[str, type[Event]]:
    classes: dict[str, type[Event]] = {}
    for root in roots:
        _require_aggregate(who, aggregate, root, in_union=len(roots) > 1)
        for cls in _selected_classes(who, aggregate, root):
            for name in cls.__wire__.names:
                if (other := classes.setdefault(name, cls)) is not cls:
                    raise same_wire_name(name, other, cls)
    return classes


def _selected_classes(who: str, aggregate: str, root: Any) -> list[type[Event]]:
    if root is Tombstone:
        return [Tombstone]
    if Change in (root, typing.get_origin(root)):
        (row,) = typing.get_args(root) or (dict,)
        upgrade_of(row)
        return [change_class(row, aggregate)]
    _require_event(who, root)
    classes = [cls for cls in named_events(root) if cls.__wire__.aggregate == aggregate]
    if not classes:
        raise _no_named_class(who, root, aggregate)
    for cls in classes:
        validate_event(cls)
    return classes


def _is_event(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, Event)


def _require_event(who: str, root: Any) -> None:
    if not _is_event(root):
        raise ConfigurationError(
            "E113",
            f"The argument of {who} is annotated {getattr(root, '__name__', root)}, "
            "which is not an event.",
            f"Annotate it with {_CHOICES}. Envelope[dict] takes every event, without classes.",
        )


def _require_aggregate(who: str, aggregate: str, root: Any, *, in_union: bool) -> None:
    actual = root.__wire__.aggregate if _is_event(root) else None
    if actual in (aggregate, None):
        return
    fix = f'Change the decorator to @handler("{actual}"), or annotate an event of "{aggregate}".'
    raise ConfigurationError(
        "E114",
        f'{who} handles "{aggregate}", but its argument is annotated {root.__name__}, '
        f'an event of "{actual}".',
        f"{fix} To handle several aggregates, write @handler with none." if in_union else fix,
    )


def _no_named_class(who: str, root: type[Event], aggregate: str | None) -> ConfigurationError:
    owner = f' of "{aggregate}"' if aggregate else ""
    example = aggregate or "..."
    return ConfigurationError(
        "E115",
        f"{who} would never run: neither {root.__name__} nor a subclass of it is an event{owner} "
        "with a wire name.",
        f'Declare one, as in class {root.__name__}(..., aggregate="{example}", name="...").',
    )


def same_wire_name(name: str, first: type[Event], second: type[Event]) -> ConfigurationError:
    return ConfigurationError(
        "E104",
        f'{dotted_name(first)} and {dotted_name(second)} both go by the wire name "{name}".',
        "Rename one of them, or use one class in both places.",
    )
