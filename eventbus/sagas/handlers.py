"""Declares a saga as a subscriber: a deduplicated handler for each aggregate that it follows."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import msgspec

from eventbus.core.retry import GiveUp
from eventbus.core.work import Delivery
from eventbus.declare.envelope import Envelope
from eventbus.declare.events import Event
from eventbus.declare.options import HandlerOptions
from eventbus.declare.subscribers import HandlerDeclaration, declared
from eventbus.models.sagas import MAX_KEY_LENGTH
from eventbus.sagas.definition import SagaDefinition, definition_of
from eventbus.sagas.events import RETRY, TIMEOUT, VERSION, SagaRetry, SagaTimeout
from eventbus.sagas.instance import SagaInstance, UnknownToThisRelease
from eventbus.sagas.model import Saga
from eventbus.text import printable
from eventbus.tracing.context import handling


def declare_saga(sender: type[Any], **kwargs: Any) -> None:
    """Receives `class_prepared` for every model."""
    if not issubclass(sender, Saga) or sender._meta.proxy:
        return
    definition = definition_of(sender)
    followed: dict[str, list[type[Event]]] = {}
    for step in definition.steps:
        if (event := step.options.event) and event.__wire__.aggregate:
            followed.setdefault(event.__wire__.aggregate, []).append(event)
    for aggregate, events in followed.items():
        wanted = functools.reduce(operator.or_, events)
        _declare(definition, aggregate, aggregate, _handle_event, wanted)
    own = Envelope[dict[str, Any]]
    _declare(definition, definition.aggregate, "timeouts-and-retries", _handle_own, own)


def _declare(
    definition: SagaDefinition,
    aggregate: str,
    suffix: str,
    handle: Callable[[SagaDefinition, Any], None],
    annotation: Any,
) -> None:
    def target(argument: Any) -> None:
        handle(definition, argument)

    model = definition.model
    target.__annotations__["argument"] = annotation
    target.__module__, target.__qualname__ = model.__module__, model.__qualname__
    # No method's name is part of it, so renaming a step keeps the inbox and the dead letters.
    options = HandlerOptions(name=f"{definition.name}.{suffix}", dedupe=True)
    declared.handlers.append(HandlerDeclaration(definition.name, aggregate, target, options, model))


def _handle_event(definition: SagaDefinition, event: Event) -> None:
    delivery = handling.get()
    assert isinstance(delivery, Delivery)
    key = definition.key_of(event, delivery.message.aggregate_id)
    if key and printable(key, MAX_KEY_LENGTH) == key:
        with SagaInstance(definition, key) as instance:
            instance.receive(event, delivery)
    elif not definition.ignores_missing(type(event)):
        raise GiveUp(_unusable_key(definition, event, key))


def _unusable_key(definition: SagaDefinition, event: Event, key: str | None) -> str:
    who = f"{definition.model.__name__} cannot tell which saga this {type(event).__name__} is for"
    if not key:
        return (
            f"{who}: its key is empty. Name a field that holds it with @on(..., key=), or add "
            'if_missing="ignore" if such events belong to no saga.'
        )
    return (
        f"{who}: a key has up to {MAX_KEY_LENGTH} characters of valid text with no NUL, unlike "
        f"{printable(key, 80)!r}. Name another field with @on(..., key=)."
    )


def _handle_own(definition: SagaDefinition, envelope: Envelope[dict[str, Any]]) -> None:
    delivery, version = handling.get(), envelope.event.get("version")
    assert isinstance(delivery, Delivery)
    if version != VERSION or envelope.type not in (TIMEOUT, RETRY):
        raise UnknownToThisRelease(
            f"This release of eventbus cannot read version {version} of {envelope.type!r}. Only "
            f'eventbus may write to the topic "{envelope.topic}".'
        )
    if envelope.type == TIMEOUT:
        timeout = msgspec.convert(envelope.event, SagaTimeout)
        with SagaInstance(definition, timeout.key) as instance:
            instance.time_out(timeout, delivery)
    else:
        retry = msgspec.convert(envelope.event, SagaRetry)
        with SagaInstance(definition, retry.key) as instance:
            instance.retry(retry.kept_id)
