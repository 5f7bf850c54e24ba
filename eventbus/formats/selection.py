"""The format and the kind of key that an aggregate's settings name."""

import functools
from typing import TYPE_CHECKING

from django.utils.module_loading import import_string

from eventbus.conf import Aggregate, Connection
from eventbus.core.records import Record
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.formats import cloudevents, eventuate, spring
from eventbus.formats.base import Format
from eventbus.formats.debezium import connect
from eventbus.formats.debezium.changes import CloudEventChanges, DebeziumChanges
from eventbus.formats.debezium.flattened import PlainJsonOrRows
from eventbus.formats.debezium.outbox import DebeziumOutbox
from eventbus.formats.debezium.readers import DeclaredReaders
from eventbus.formats.detection import AutoDetectedFormat, Writer
from eventbus.formats.jsontext import quoted
from eventbus.formats.keys import NUMBER_SIZES, KeyedFormat, KeyReader, number_key
from eventbus.formats.limits import LimitedFormat

if TYPE_CHECKING:
    from eventbus.formats.registry import RegistryFormat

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
    "key_subject": ("registry",),
    "replica_identity": ("debezium", "json", "cloudevents"),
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
    limits, readers = connection.limits, DeclaredReaders(connection, aggregate_type)
    read_key = KeyReader(aggregate.key_type)
    if aggregate.key_subject is not None and aggregate.key_type != "registry":
        raise ConfigurationError(
            "E031",
            f'{path}["KEY_SUBJECT"] is set, but keys are not written by a schema.',
            'Remove it, or set "KEY_TYPE" to "registry".',
        )
    if aggregate.key_type == "registry" and name != "registry":
        raise ConfigurationError(
            "E031",
            f'{path}["KEY_TYPE"] is "registry", which means nothing to the format "{name}".',
            'Remove it, or set "FORMAT" to "registry".',
        )
    if name in _DETECTED:
        changes = CloudEventChanges(aggregate, readers)
        return AutoDetectedFormat(_DETECTED[name], limits, aggregate.key_type, changes)
    match name:
        case "json":
            read_key = KeyReader(aggregate.key_type, _id_of_row)
            inner = LimitedFormat(PlainJsonOrRows(aggregate, read_key, readers), limits)
        case "debezium":
            inner = LimitedFormat(DebeziumChanges(aggregate), limits, connect.aggregate_id)
        case "debezium-outbox":
            inner = LimitedFormat(DebeziumOutbox(aggregate), limits, connect.aggregate_id)
        case "registry":
            registry = _registry(connection, aggregate)
            inner = LimitedFormat(registry, limits, registry.aggregate_id)
        case _:
            inner = LimitedFormat(_imported(name, f'{path}["FORMAT"]'), limits)
            if aggregate.key_type is None:
                return inner  # A project's own format knows its keys.
    return KeyedFormat(inner, read_key)


def read_alike(first: str, second: str) -> bool:
    """Whether an aggregate with either of these formats reads what the other writes."""
    return first == second or {first, second} <= _DETECTED.keys()


def key_for(connection: Connection, aggregate_type: str, aggregate_id: str | None) -> bytes | None:
    """The key that an aggregate's records are published with, by its `KEY_TYPE`.

    Raises `ValueError` if the id does not fit. A first use of a registry's subject may wait.
    """
    if aggregate_id is None:
        return None
    aggregate = connection.aggregate(aggregate_type)
    key_type = aggregate.key_type
    try:
        if key_type in NUMBER_SIZES:
            return number_key(aggregate_id, key_type)
        if key_type == "registry":
            topic = connection.topic_of(aggregate_type)
            return _registry(connection, aggregate).write_key(topic, aggregate_id)
    except ValueError as error:
        setting = connection.setting("AGGREGATES", aggregate_type, "KEY_TYPE")
        raise ValueError(
            f'The id {quoted(aggregate_id)} cannot be a key of "{aggregate_type}", since '
            f'{setting} is "{key_type}": {error}.'
        ) from None
    return aggregate_id.encode()


def _id_of_row(record: Record) -> str | None:
    return connect.id_if_connects(record, or_one_column=True)


def _registry(connection: Connection, aggregate: Aggregate) -> "RegistryFormat":
    try:
        from eventbus.formats.registry import RegistryFormat
    except ImportError as error:
        raise ConfigurationError(
            "E032",
            f'The format "registry" needs a package that is not installed: {error}.',
            'Run: pip install "confluent-kafka[avro,json,protobuf]"',
        ) from error
    return RegistryFormat(connection, aggregate)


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
