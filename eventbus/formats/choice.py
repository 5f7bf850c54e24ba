"""The format that an aggregate's settings name."""

import functools
from collections.abc import Callable

from django.utils.module_loading import import_string

from eventbus.conf import Aggregate, Connection
from eventbus.declare.errors import Mistake, suggest
from eventbus.formats import cloudevents, debezium, eventuate, spring
from eventbus.formats.detection import Detecting, Writer
from eventbus.formats.limits import Limited
from eventbus.formats.plain import PlainJson
from eventbus.ports.format import Format

_DETECTED: dict[str, Writer] = {
    "cloudevents": cloudevents.write_binary,
    "eventuate": eventuate.write_single,
    "spring": spring.write,
}
_LABELLED = ("json", "debezium-outbox", "registry")
_USED_BY = {
    "type": _LABELLED,
    "type_from": _LABELLED,
    "id_from": _LABELLED,
    "subject": ("registry",),
}


def _registry(connection: Connection, aggregate: Aggregate) -> Format:
    try:
        from eventbus.formats.registry import RegistryFormat
    except ImportError as error:
        raise Mistake(
            "E032",
            f'The format "registry" needs {error.name}, which is not installed.',
            'Run: pip install "django-eventbus[registry]"',
        ) from error
    return RegistryFormat(connection, aggregate)


_NAMED: dict[str, Callable[[Connection, Aggregate], Format]] = {
    "json": lambda connection, aggregate: PlainJson(aggregate),
    "debezium": lambda connection, aggregate: debezium.Changes(),
    "debezium-outbox": lambda connection, aggregate: debezium.Outbox(aggregate),
    "registry": _registry,
}


@functools.cache
def format_for(connection: Connection, aggregate_type: str) -> Format:
    """Raises `Mistake` for wrong settings, and never touches the network."""
    aggregate = connection.aggregate(aggregate_type)
    path = f'EVENTBUS["{connection.alias}"]["AGGREGATES"]["{aggregate_type}"]'
    name = aggregate.format or "cloudevents"
    if "." not in name and name not in _DETECTED and name not in _NAMED:
        raise Mistake(
            "E030",
            f'{path}["FORMAT"] is "{name}", which is neither a format nor a dotted path.',
            suggest(name, [*_DETECTED, *_NAMED]),
        )
    for setting, formats in _USED_BY.items():
        if getattr(aggregate, setting) is not None and name not in formats:
            raise Mistake(
                "E031",
                f'{path}["{setting.upper()}"] means nothing to the format "{name}".',
                f'Remove it, or set "FORMAT" to {" or ".join(map(_in_quotes, formats))}.',
            )
    if name in _DETECTED:
        return Detecting(_DETECTED[name], connection.limits)
    inner = _NAMED[name](connection, aggregate) if name in _NAMED else _imported(name, path)
    return Limited(inner, connection.limits)


def _in_quotes(name: str) -> str:
    return f'"{name}"'


def _imported(name: str, path: str) -> Format:
    fix = "Name a class that takes no arguments and has read(record) and write(draft)."
    try:
        made: Format = import_string(name)()
    except (ImportError, TypeError, ValueError) as error:
        raise Mistake("E030", f'{path}["FORMAT"] cannot be loaded: {error}.', fix) from error
    for method in ("read", "write"):
        if not callable(getattr(made, method, None)):
            raise Mistake("E030", f'{path}["FORMAT"] is {name}, which has no {method}().', fix)
    return made
