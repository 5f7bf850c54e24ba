"""Checks each saga's states, steps and database."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import combinations

from django.db import connections, router

from eventbus.checks.connections import raised_by
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.declare.events import Event
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.models import KeptEvent
from eventbus.outbox.channels import outbox_databases
from eventbus.sagas.definition import SagaDefinition, SagaStep, declared_sagas
from eventbus.sagas.instance import not_a_plain_method
from eventbus.sagas.model import MAX_STATE_LENGTH, Saga, no_timeout_step


def errors() -> Iterator[ConfigurationError]:
    for definition in declared_sagas():
        if found := list(_class_errors(definition)):
            yield from found
            continue
        for step in definition.steps:
            yield from _step_errors(definition, step)
        yield from _transition_errors(definition)
        for event, steps in definition.steps_by_event.items():
            yield from _event_errors(definition, event, steps)
        yield from _shared_timeouts(definition)
        yield from raised_by(_require_usable_database, definition)
        if not any(step.options.starts for step in definition.steps):
            yield ConfigurationError(
                "E301",
                f"No event starts {definition.model.__name__}.",
                "Add starts=True to the @on(...) of the event that begins it.",
            )


def _class_errors(definition: SagaDefinition) -> Iterator[ConfigurationError]:
    model = definition.model

    def wrong(problem: str, fix: str) -> ConfigurationError:
        return ConfigurationError("E300", f"{model.__name__} {problem}.", fix)

    states = model.states
    if not (isinstance(states, list | tuple) and states and all(map(_is_state, states))):
        yield wrong(
            f"has states = {states!r}",
            f'List names of up to {MAX_STATE_LENGTH} characters, as in ("paying", "done").',
        )
    if not isinstance(model.saga_subscriber, SubscriberOptions | None):
        yield wrong(f"has saga_subscriber = {model.saga_subscriber!r}", 'Use Subscriber("name").')
    if not isinstance(model.unmatched_after, timedelta):
        yield wrong(f"has unmatched_after = {model.unmatched_after!r}", "Use a timedelta.")
    if model._meta.parents:
        yield wrong("inherits from a model that has a table", "Make that model abstract.")
    own = {field.name: field for field in model._meta.concrete_fields}
    for field in Saga._meta.fields:
        # A field's copies keep its creation counter, which is what fields are compared by.
        if getattr(own.get(field.name), "creation_counter", None) != field.creation_counter:
            yield wrong(f'replaces the field "{field.name}" of Saga', "Give yours another name.")
    for other in declared_sagas():
        if other is not definition and other.name == definition.name:
            problem = f'shares the subscriber "{other.name}" with {other.model.__name__}'
            yield wrong(problem, "Give each saga its own.")


def _is_state(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_STATE_LENGTH and name.isprintable()


def _step_errors(definition: SagaDefinition, step: SagaStep) -> Iterator[ConfigurationError]:
    who, event = f"{definition.model.__name__}.{step.name}", step.options.event
    for state in step.options.states or ():
        if state not in definition.states:
            yield _undeclared(who, state, definition)
    method = step.method
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_lazy(method) for is_lazy in lazy):
        yield not_a_plain_method(definition, step)
    arguments = ["self"] if event is None else ["self", "event"]
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        fix = f"Declare it as def {step.name}({', '.join(arguments)})."
        yield ConfigurationError("E305", f"{who} cannot be called as a step.", fix)
        return
    if event is not None and event.__wire__.aggregate is None:
        yield ConfigurationError(
            "E305",
            f"{who} is a step for {event.__name__}, which belongs to no aggregate.",
            "Name an event class that has aggregate=. For several, stack @on(...).",
        )
    else:
        yield from raised_by(getattr, step, "annotation")


def _event_errors(
    definition: SagaDefinition, event: type[Event], steps: Sequence[SagaStep]
) -> Iterator[ConfigurationError]:
    saga = definition.model.__name__
    for step in steps:
        key, who = step.options.key, f"{saga}.{step.name}"
        if key is not None and key not in event.__struct_fields__:
            yield ConfigurationError(
                "E303",
                f'{who} has key="{key}", which is not a field of {event.__name__}.',
                suggest(key, event.__struct_fields__),
            )
        if not _accepts(step, event):
            yield ConfigurationError(
                "E305",
                f"{who} is a step for {event.__name__}, but its argument is annotated otherwise.",
                f"Annotate it {event.__name__}, or Envelope[{event.__name__}].",
            )
    for first, second in combinations(steps, 2):
        one, other, who = first.options, second.options, f"{saga}.{first.name} and .{second.name}"
        if (one.key or event.__wire__.key) != (other.key or event.__wire__.key):
            yield ConfigurationError(
                "E303",
                f"{who} find the saga of {event.__name__} by different keys.",
                "Give both the same key=.",
            )
        if when := _overlap(first, second):
            yield ConfigurationError(
                "E304",
                f"{who} are both the step for {event.__name__} {when}.",
                "Give each its own state=, or merge them.",
            )


def _accepts(step: SagaStep, event: type[Event]) -> bool:
    try:
        _, named = step.annotation
    except ConfigurationError:
        return True
    # Protocols and the like are the type checker's to judge.
    are_events = all(isinstance(each, type) and issubclass(each, Event) for each in named)
    return not (named and are_events) or issubclass(event, tuple(named))


def _overlap(first: SagaStep, second: SagaStep) -> str | None:
    one, other = first.options, second.options
    if one.starts and other.starts:
        return "at the start"
    if one.states is None and other.states is None:
        return "in any state"
    shared = {*(one.states or ())} & {*(other.states or ())}
    return f'in "{min(shared)}"' if shared else None


def _shared_timeouts(definition: SagaDefinition) -> Iterator[ConfigurationError]:
    timeouts = [step for step in definition.steps if step.options.event is None]
    for first, second in combinations(timeouts, 2):
        if when := _overlap(first, second):
            yield ConfigurationError(
                "E304",
                f"{definition.model.__name__}.{first.name} and .{second.name} are both the step "
                f"for the timeout {when}.",
                "Give each its own state, or merge them.",
            )


def _transition_errors(definition: SagaDefinition) -> Iterator[ConfigurationError]:
    """Finds wrong states that are written out. `goto` raises for those that are computed."""
    model = definition.model
    for name in dir(model):
        if not inspect.isfunction(method := inspect.getattr_static(model, name)):
            continue
        if method.__module__.startswith("django."):
            continue
        for state, has_timeout in _transitions_in(method):
            who = f"{model.__name__}.{name}"
            if state not in definition.states:
                yield _undeclared(who, state, definition)
            elif has_timeout and state not in definition.timeouts:
                yield no_timeout_step(who, state)


def _transitions_in(method: object) -> Iterator[tuple[str, bool]]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))  # type: ignore[arg-type]
    except (OSError, SyntaxError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(ast.Name("self"), "goto" | "finish")):
                given = {each.arg: each.value for each in node.keywords}
                state = node.args[0] if node.args else given.get("state")
                has_timeout = "timeout" in given and ast.unparse(given["timeout"]) != "None"
                if isinstance(state, ast.Constant) and isinstance(state.value, str):
                    yield state.value, has_timeout


def _undeclared(who: str, state: str, definition: SagaDefinition) -> ConfigurationError:
    return ConfigurationError(
        "E302",
        f'{who} names the state "{state}", which is not in `states`.',
        suggest(state, definition.states),
    )


def _require_usable_database(definition: SagaDefinition) -> None:
    saga, using = definition.model.__name__, definition.database
    is_drained = using in outbox_databases(definition.connection)
    if not (is_drained and router.allow_migrate_model(using, KeptEvent)):
        raise ConfigurationError(
            "E308",
            f'{saga} is in the database "{using}", where its steps need eventbus\'s tables and an '
            "outbox that a relay drains.",
            "Let the routers migrate eventbus there. If "
            f"{definition.connection.setting('OUTBOX_DATABASES')} is set, list it there.",
        )
    level = connections.settings[using]["OPTIONS"].get("isolation_level")
    if getattr(level, "name", None) == "REPEATABLE_READ":
        raise ConfigurationError(
            "W308",
            f'{saga} is in the database "{using}", whose isolation level hides an event that is '
            "kept just as the saga moves on. Such an event runs up to a minute late.",
            "Use READ COMMITTED, which is Django's default.",
        )
