"""`@on` and `@on_timeout`. They only mark methods, which `definition.py` collects."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import Event

F = TypeVar("F", bound=Callable[..., Any])

_MARKS = "__saga_steps__"


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    event: type[Event] | None
    """None for a timeout."""
    states: tuple[str, ...] | None
    """None means any but a final one."""
    starts: bool = False
    key: str | None = None
    ignores_missing: bool = False


def on(
    event: type[Event],
    *,
    state: str | Collection[str] | None = None,
    starts: bool = False,
    key: str | None = None,
    if_missing: Literal["keep", "ignore"] = "keep",
) -> Callable[[F], F]:
    """Makes a saga's method the step for an event. Stack it for several events.

    An event that comes before its saga has started, or in a state with no step for it, is kept
    until there is one.

    Args:
        event: The event class, whose subclasses count too.
        state: The state or states in which the step runs. By default it is any, until the saga has
            finished. A step that names the state wins over the default.
        starts: The event creates the saga if there is none. Add `state=()` for a step that must
            only start one.
        key: The event's field that holds the saga's key. By default the key is the aggregate id.
        if_missing: `"ignore"` drops the event if its saga does not exist. All of that event's steps
            must agree.
    """
    if not (isinstance(event, type) and issubclass(event, Event)):
        raise _wrong("@on", repr(event), "an event class, as in @on(OrderPlaced). It stacks")
    who = f"@on({event.__name__})"
    if not isinstance(starts, bool):
        raise _wrong(who, f"starts={starts!r}", "True or False")
    if not isinstance(key, str | None):
        raise _wrong(who, f"key={key!r}", "the name of one of the event's fields")
    if if_missing not in ("keep", "ignore"):
        raise _wrong(who, f"if_missing={if_missing!r}", '"keep" or "ignore"')
    if starts and if_missing == "ignore":
        raise _wrong(who, 'both starts=True and if_missing="ignore"', "only one of them")
    states = None if state is None else _states(who, state)
    if states == () and not starts:
        raise _wrong(who, "no state, so it would never run", "a state, or leave state= out")
    ignores = if_missing == "ignore"
    return _marker(
        StepOptions(event=event, states=states, starts=starts, key=key, ignores_missing=ignores)
    )


def on_timeout(state: str | Collection[str]) -> Callable[[F], F]:
    """Makes a saga's method the step for the timeout that `goto(state, timeout=...)` sets.

    The method takes no argument but `self`.

    Args:
        state: The state or states whose timeout it handles.
    """
    return _marker(StepOptions(event=None, states=_states("@on_timeout", state)))


def marks_of(method: object) -> tuple[StepOptions, ...]:
    marks: tuple[StepOptions, ...] = getattr(method, _MARKS, ())
    return marks


def _marker(options: StepOptions) -> Callable[[F], F]:
    def mark(method: F) -> F:
        setattr(method, _MARKS, (options, *marks_of(method)))
        return method

    return mark


def _states(who: str, given: object) -> tuple[str, ...]:
    states = given if isinstance(given, Collection) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) for each in states):
        raise _wrong(who, f"{given!r} as its state", "a state's name, or a list of them")
    return tuple(dict.fromkeys(map(str, states)))


def _wrong(who: str, given: str, expected: str) -> ConfigurationError:
    return ConfigurationError("E120", f"{who} was given {given}.", f"Give it {expected}.")
