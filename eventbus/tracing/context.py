"""Which deliveries the running code is handling, and what it adds to the events it publishes."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

import msgspec
from django.utils.functional import Promise

from eventbus.core.work import Delivery, RawEvent, Run
from eventbus.text import plain_text

Unit = Delivery | list[Delivery] | RawEvent | list[RawEvent]
"""What one call of a handler takes: a list for a batch handler. `members` gives its deliveries."""

Call = Callable[[Unit], Any]

handling: ContextVar[Unit | None] = ContextVar("handling", default=None)

current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)
"""Set by the executors that run in the consumer's process, before a run's first call."""

step_database: ContextVar[str | None] = ContextVar("step_database", default=None)
"""The database of the saga step that is running, whose transaction `publish` joins."""


def members(unit: Unit) -> list[Delivery]:
    items: list[Any] = unit if isinstance(unit, list) else [unit]
    return [each.delivery for each in items] if isinstance(items[0], RawEvent) else items


class EventContext(msgspec.Struct, frozen=True, kw_only=True):
    """What the open `event_context` blocks have set. Each call of a handler starts without any."""

    headers: Mapping[str, str] = {}
    correlation_id: str | None = None
    incoming_tenant_header: str | None = None
    """The `TENANT_HEADER` of the connection whose event is being handled."""
    outer: "EventContext | None" = None
    """What the end of the innermost block restores."""


NO_CONTEXT = EventContext()

current_context: ContextVar[EventContext] = ContextVar("current_context", default=NO_CONTEXT)


def event_context(
    *, headers: Mapping[str, str] | None = None, correlation_id: str | UUID | None = None
) -> "_ContextBlock":
    """Gives headers and a correlation id to all that is published or scheduled in a `with` block.

    An inner block adds to an outer one, and wins where both set the same thing.

    ```python
    with event_context(headers={"tenant": "acme"}, correlation_id=request_id):
        publish(OrderPlaced(order_id="o-1", total=42))
    ```

    Args:
        headers: Extra headers, text to text. A call's own `headers=` win over them.
        correlation_id: The id by which these events, and all that they cause, are found together.
    """
    if not isinstance(correlation_id, str | UUID | None):
        raise TypeError(f"correlation_id must be a str, not {type(correlation_id).__name__}.")
    text = None if correlation_id is None else plain_text(correlation_id)
    return _ContextBlock(checked_headers(headers), text)


class _ContextBlock:
    # Not `contextmanager`, whose result would decorate a coroutine function and have no effect.

    def __init__(self, headers: Mapping[str, str], correlation_id: str | None) -> None:
        self._headers = headers
        self._correlation_id = correlation_id

    def __enter__(self) -> None:
        outer = current_context.get()
        inner = EventContext(
            headers=overlaid(outer.headers, self._headers),
            correlation_id=self._correlation_id or outer.correlation_id,
            incoming_tenant_header=outer.incoming_tenant_header,
            outer=outer,
        )
        current_context.set(inner)

    def __exit__(self, *exception: object) -> None:
        # No token is kept, so one block may be entered by several threads or tasks at once.
        inner = current_context.get()
        current_context.set(inner.outer or inner)


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """A copy in plain text. Raises `TypeError` or `ValueError`, naming the header at fault."""
    if not headers:
        return {}
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a dictionary, not {type(headers).__name__}.")
    checked = {}
    for name, value in headers.items():
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"A header's name must be printable text, unlike {name!r}.")
        if not isinstance(value, str | Promise):
            raise TypeError(f'The header "{name}" must be a str, not {type(value).__name__}.')
        checked[plain_text(name)] = plain_text(value)
    return checked


def overlaid(under: Mapping[str, str], over: Mapping[str, str]) -> Mapping[str, str]:
    """Both sets of headers. One in `over` replaces that of its name in `under`, in any case."""
    if not (under and over):
        return under or over
    replaced = {name.lower() for name in over}
    return {name: text for name, text in under.items() if name.lower() not in replaced} | {**over}
