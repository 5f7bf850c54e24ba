"""The format that an aggregate's settings name."""

import functools

from django.utils.module_loading import import_string

from eventbus.conf import Aggregate, Connection
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.formats import cloudevents, debezium, eventuate, spring
from eventbus.formats.base import Format
from eventbus.formats.detection import AutoDetectedFormat, Writer
from eventbus.formats.limits import LimitedFormat
from eventbus.formats.plain import PlainJson

_DETECTED: dict[str, Writer] = {
    "cloudevents": cloudevents.write_binary,
    "eventuate": eventuate.write_single,
    "spring": spring.write,
}
_NAMES = (*_DETECTED, "json", "debezium", "debezium-outbox", "registry")
_WITH_TYPE_SETTINGS = ("json", "debezium-outbox", "registry")
_USED_BY = {
    "type": _WITH_TYPE_SETTINGS,
    "type_from": _WITH_TYPE_SETTINGS,
    "id_from": _WITH_TYPE_SETTINGS,
    "subject": ("registry",),
}


@functools.cache
def format_for(connection: Connection, aggregate_type: str) -> Format:
    """Raises `ConfigurationError` for wrong settings, and never touches the network."""
    aggregate = connection.aggregate(aggregate_type)
    path = connection.setting("AGGREGATES", aggregate_type)
    name = aggregate.format or "cloudevents"
    if "." not in name and name not in _NAMES:
        raise ConfigurationError(
            "E030",
            f'{path}["FORMAT"] is "{name}", which is neither a format nor a dotted path.',
            suggest(name, _NAMES),
        )
    for setting, formats in _USED_BY.items():
        if getattr(aggregate, setting) is not None and name not in formats:
            choices = " or ".join(f'"{each}"' for each in formats)
            raise ConfigurationError(
                "E031",
                f'{path}["{setting.upper()}"] means nothing to the format "{name}".',
                f'Remove it, or set "FORMAT" to {choices}.',
            )
    limits = connection.limits
    match name:
        case "json":
            return LimitedFormat(PlainJson(aggregate), limits)
        case "debezium":
            return LimitedFormat(debezium.DebeziumChanges(), limits, debezium.aggregate_id)
        case "debezium-outbox":
            return LimitedFormat(debezium.DebeziumOutbox(aggregate), limits, debezium.aggregate_id)
        case "registry":
            return _registry(connection, aggregate)
    if name in _DETECTED:
        return AutoDetectedFormat(_DETECTED[name], limits)
    return LimitedFormat(_imported(name, f'{path}["FORMAT"]'), limits)


def read_alike(first: str, second: str) -> bool:
    """Whether an aggregate with either of these formats reads what the other writes."""
    return first == second or {first, second} <= _DETECTED.keys()


def _registry(connection: Connection, aggregate: Aggregate) -> Format:
    try:
        from eventbus.formats.registry import RegistryFormat
    except ImportError as error:
        raise ConfigurationError(
            "E032",
            f'The format "registry" needs a package that is not installed: {error}.',
            'Run: pip install "confluent-kafka[avro,json,protobuf]"',
        ) from error
    inner = RegistryFormat(connection, aggregate)
    return LimitedFormat(inner, connection.limits, inner.aggregate_id)


def _imported(name: str, setting: str) -> Format:
    fix = "Name a class that takes no arguments and has read(record) and write(draft)."
    try:
        made: Format = import_string(name)()
    except (ImportError, TypeError, ValueError) as error:
        raise ConfigurationError("E030", f"{setting} cannot be loaded: {error}.", fix) from error
    for method in ("read", "write"):
        if not callable(getattr(made, method, None)):
            raise ConfigurationError("E030", f"{setting} is {name}, which has no {method}().", fix)
    return made
