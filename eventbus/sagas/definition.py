"""A saga's class, read: its name, its steps, and which step takes an event in a state."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from django.db import router

from eventbus.conf import Connection, get_connection
from eventbus.declare.annotations import annotated_types
from eventbus.declare.events import Event, named_events
from eventbus.declare.handlers import Handler
from eventbus.declare.registry import subscribed_handlers
from eventbus.declare.subscribers import SubscriberOptions, declared
from eventbus.sagas.events import RETRY, TIMEOUT, SagaRetry, SagaTimeout, on_aggregate
from eventbus.sagas.steps import StepOptions, marks_of


@dataclass(frozen=True, eq=False)
class SagaStep:
    name: str
    method: Callable[..., Any]
    options: StepOptions

    @cached_property
    def annotation(self) -> tuple[bool, list[Any]]:
        """Whether it takes an `Envelope`, and the types named. Raises `ConfigurationError`."""
        taken = list(inspect.signature(self.method).parameters.values())[1:2]
        if not taken or taken[0].annotation is inspect.Parameter.empty:
            return False, []
        return annotated_types(functools.partial(self.method, None))


class SagaDefinition:
    """Get one from `definition_of`. It raises nothing for a wrong class: the checks report that."""

    def __init__(self, model: type[Any]) -> None:
        self.model = model
        subscriber = model.saga_subscriber
        is_named = isinstance(subscriber, SubscriberOptions)
        self.name: str = subscriber.name if is_named else model._meta.label_lower
        """Its subscriber's, too. It is stored in the history and in kept events."""
        self.aggregate = f"saga.{self.name}"
        """That of its own topic."""
        self.timeout_event = on_aggregate(SagaTimeout, self.aggregate, TIMEOUT)
        self.retry_event = on_aggregate(SagaRetry, self.aggregate, RETRY)
        self.steps = list(_steps_in(model))
        self.timeouts = {
            state: step
            for step in self.steps
            if step.options.event is None
            for state in step.options.states or ()
        }

    @property
    def states(self) -> tuple[str, ...]:
        return tuple(map(str, self.model.states))

    @property
    def database(self) -> str:
        """It also holds the saga's inbox, history and kept events, and what its steps publish."""
        return router.db_for_write(self.model)

    @cached_property
    def handlers(self) -> dict[str, Handler]:
        """By aggregate."""
        own = [each for each in subscribed_handlers()[self.name] if each.saga is self.model]
        return {handler.aggregate: handler for handler in own}

    @property
    def connection(self) -> Connection:
        return get_connection(self.handlers[self.aggregate].subscriber.connection)

    @cached_property
    def steps_by_event(self) -> dict[type[Event], list[SagaStep]]:
        """For each class with a wire name. Ask only once every app's events are imported."""
        found: dict[type[Event], list[SagaStep]] = {}
        for step in self.steps:
            for cls in named_events(step.options.event) if step.options.event else ():
                found.setdefault(cls, []).append(step)
        return found

    @cached_property
    def event_classes(self) -> dict[tuple[str | None, str], type[Event]]:
        """By aggregate and wire name, aliases included."""
        return {
            (cls.__wire__.aggregate, name): cls
            for cls in self.steps_by_event
            for name in cls.__wire__.names
        }

    def step_for(self, event: type[Event], state: str | None, is_final: bool) -> SagaStep | None:
        """`state` is None before the start. A step that names the state wins over the default."""
        steps = self.steps_by_event[event]
        if state is None:
            return next((step for step in steps if step.options.starts), None)
        default = None
        for step in steps:
            if step.options.states is None:
                default = step
            elif state in step.options.states:
                return step
        return None if is_final else default

    def key_of(self, event: Event, aggregate_id: str | None) -> str | None:
        field = self.steps_by_event[type(event)][0].options.key
        if field is None:
            return aggregate_id
        value = getattr(event, field)
        return None if value is None else str(msgspec.to_builtins(value))

    def ignores_missing(self, event: type[Event]) -> bool:
        return all(step.options.ignores_missing for step in self.steps_by_event[event])


_definitions: dict[type[Any], SagaDefinition] = {}


def definition_of(model: type[Any]) -> SagaDefinition:
    """A proxy model shares that of its concrete model."""
    model = model._meta.concrete_model
    return _definitions.get(model) or _definitions.setdefault(model, SagaDefinition(model))


def declared_sagas() -> list[SagaDefinition]:
    models = dict.fromkeys(each.saga for each in declared.handlers if each.saga is not None)
    return [definition_of(model) for model in models]


def _steps_in(model: type[Any]) -> Iterator[SagaStep]:
    """An override that has no decorator of its own is a step like the method that it replaces."""
    marks: dict[str, tuple[StepOptions, ...]] = {}
    for cls in reversed(model.__mro__):
        for name, member in vars(cls).items():
            if found := marks_of(member):
                marks[name] = found
    for name, found in marks.items():
        for options in found:
            yield SagaStep(name, getattr(model, name), options)
