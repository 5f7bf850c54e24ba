"""Middleware around handler calls, written like Django's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import MiddlewareNotUsed
from django.utils.module_loading import import_string

from eventbus.conf import Connection
from eventbus.core.records import Record
from eventbus.declare.envelope import Envelope
from eventbus.declare.errors import ConfigurationError


@dataclass(frozen=True, kw_only=True)
class HandlerCall:
    """What middleware is given in place of a request. Only a batch has several events."""

    subscriber: str
    """The name of the handler's subscriber."""
    handler: str
    """The name of the handler that is about to be called."""
    records: Sequence[Record]
    """The records of the call's events, undecoded."""
    envelopes: Sequence[Envelope[Any]]
    """The events, each decoded when it is first used. Empty for a handler of `Record`s."""
    tenant: str | None = None
    """That of the events, which a batch never mixes. Reading it decodes nothing."""


Step = Callable[[HandlerCall], Any]


def load_middleware(connection: Connection) -> list[Callable[[Step], Step]]:
    factories = []
    for path in connection.middleware:
        try:
            factories.append(import_string(path))
        except ImportError as error:
            raise ConfigurationError(
                "E006",
                f'EVENTBUS["{connection.alias}"]["MIDDLEWARE"] names "{path}", which cannot be '
                f"imported: {error}.",
                "Give the dotted path of a function or class.",
            ) from error
    return factories


def wrap(step: Step, factories: Sequence[Callable[[Step], Step]], *, is_async: bool) -> Step:
    """The first factory is the outermost. The result is async if `step` is."""
    inner_is_async = is_async
    for factory in reversed(factories):
        can_sync = getattr(factory, "sync_capable", True)
        can_async = getattr(factory, "async_capable", False)
        runs_async = can_async and (inner_is_async or not can_sync)
        try:
            step = factory(_adapt(step, inner_is_async, runs_async))
        except MiddlewareNotUsed:
            continue
        inner_is_async = runs_async
    return _adapt(step, inner_is_async, is_async)


def _adapt(step: Step, is_async: bool, wanted_async: bool) -> Step:
    if is_async == wanted_async:
        return step
    return sync_to_async(step) if wanted_async else async_to_sync(step)
