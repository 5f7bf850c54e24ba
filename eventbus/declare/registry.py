"""Turns what the apps declared into subscribers with their handlers."""

from dataclasses import dataclass, field

from django.apps import apps
from django.utils.module_loading import autodiscover_modules

from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import Event, dotted_name, named_events
from eventbus.declare.handlers import Handler, function_of, require_outermost, resolve
from eventbus.declare.subscribers import HandlerDeclaration, SubscriberOptions, declared


@dataclass
class ResolvedHandlers:
    """Each subscriber's valid handlers, in the order declared, and every error found."""

    handlers: dict[str, list[Handler]] = field(default_factory=dict)
    errors: list[ConfigurationError] = field(default_factory=list)


def discover() -> None:
    autodiscover_modules("events")
    autodiscover_modules("handlers")


def declared_events() -> list[type[Event]]:
    """Every imported event class that has a wire name."""
    return list(named_events())


def resolve_all() -> ResolvedHandlers:
    found = ResolvedHandlers()
    subscribers: dict[str, SubscriberOptions] = {}
    for subscriber in declared.subscribers:
        if subscribers.setdefault(subscriber.name, subscriber) is not subscriber:
            found.errors.append(
                ConfigurationError(
                    "E121",
                    f'Subscriber("{subscriber.name}") is declared twice.',
                    "Declare it once, and import it where it is needed.",
                )
            )
    for declaration in declared.handlers:
        try:
            name = declaration.subscriber or _app_label(declaration)
            handlers = found.handlers.setdefault(name, [])
            require_outermost(declaration.target)
            subscriber = subscribers.setdefault(name, SubscriberOptions(name))
            resolved = resolve(declaration, subscriber)
            _require_own_names(resolved[0], handlers)
            handlers += resolved
        except ConfigurationError as error:
            found.errors.append(error)
    return found


def subscribed_handlers() -> dict[str, list[Handler]]:
    """Handlers by subscriber name. Raises the first error, so that nothing runs half declared."""
    found = resolve_all()
    if found.errors:
        raise found.errors[0]
    return found.handlers


def _app_label(declaration: HandlerDeclaration) -> str:
    function = function_of(declaration.target)
    app = apps.get_containing_app_config(dotted_name(function))
    if app is None:
        raise ConfigurationError(
            "E122",
            f"{dotted_name(function)} is in no installed app, so it has no subscriber.",
            'Add its app to INSTALLED_APPS, or declare it with Subscriber("name").handler(...).',
        )
    return app.label


def _require_own_names(handler: Handler, handlers: list[Handler]) -> None:
    subscriber = handler.subscriber.name
    for other in handlers:
        if other.name == handler.name:
            raise ConfigurationError(
                "E123",
                f'The subscriber "{subscriber}" has two handlers named "{handler.name}".',
                "Give one of them its own name=.",
            )
        if shared := {*other.names} & {*handler.names}:
            raise ConfigurationError(
                "E123",
                f'{other.name} and {handler.name} of the subscriber "{subscriber}" would both get '
                f'the dead letters and inbox rows of "{min(shared)}".',
                "Take that name out of renamed_from=, or give the other handler another name=.",
            )
