"""Reads a handler's annotation to learn which events it takes, and in what shape."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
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

_CHOICES = "an event class, a union of them, Envelope[...], or Record"


@dataclass(frozen=True)
class HandlerSignature:
    shape: Literal["event", "envelope", "record"]
    events: Mapping[str, type[Event]] | None = None
    """Classes by wire name and alias. None means every event of the aggregate, without classes."""


def read_signature(
    function: Callable[..., Any], aggregate: str, *, batch: bool
) -> HandlerSignature:
    who = dotted_name(function)
    wanted = _unaliased(_hint(function, _only_parameter(function).annotation))
    is_list = typing.get_origin(wanted) in (list, Sequence) and bool(typing.get_args(wanted))
    if is_list and not batch:
        raise ConfigurationError(
            "E111",
            f"{who} takes a list, but has no batch size.",
            f'Change the decorator to @handler("{aggregate}", batch=100), or take one event.',
        )
    if batch and not is_list:
        raise ConfigurationError(
            "E111",
            f"{who} has batch=, but its argument is not annotated as a list.",
            "Annotate it list[...], or remove batch=.",
        )
    if is_list:
        (wanted,) = typing.get_args(wanted)
    choices = _alternatives(wanted)
    if choices == [Record]:
        return HandlerSignature("record")
    if any(typing.get_origin(choice) is not Envelope for choice in choices):
        return HandlerSignature("event", _events(who, aggregate, choices))
    choices = [inner for choice in choices for inner in _alternatives(*typing.get_args(choice))]
    if len(choices) == 1 and dict in (choices[0], typing.get_origin(choices[0])):
        return HandlerSignature("envelope")
    return HandlerSignature("envelope", _events(who, aggregate, choices))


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
    if not (isinstance(root, type) and issubclass(root, Event)):
        raise ConfigurationError(
            "E113",
            f"The argument of {who} is annotated {getattr(root, '__name__', root)}, "
            "which is not an event.",
            f"Annotate it with {_CHOICES}. Envelope[dict] takes every event, without classes.",
        )
    if (actual := root.__wire__.aggregate) not in (aggregate, None):
        raise ConfigurationError(
            "E114",
            f'{who} handles "{aggregate}", but its argument is annotated {root.__name__}, '
            f'an event of "{actual}".',
            f'Change the decorator to @handler("{actual}"), or annotate an event of "{aggregate}".',
        )
    classes = [cls for cls in named_events(root) if cls.__wire__.aggregate == aggregate]
    if not classes:
        raise ConfigurationError(
            "E115",
            f"{who} would never run: neither {root.__name__} nor a subclass of it is an event of "
            f'"{aggregate}" with a wire name.',
            f'Declare one, as in class {root.__name__}(..., aggregate="{aggregate}", name="...").',
        )
    for cls in classes:
        validate_event(cls)
    return classes


def same_wire_name(name: str, first: type[Event], second: type[Event]) -> ConfigurationError:
    return ConfigurationError(
        "E104",
        f'{dotted_name(first)} and {dotted_name(second)} both go by the wire name "{name}".',
        "Rename one of them, or use one class in both places.",
    )
