"""Describes a connection's events and handlers as an AsyncAPI 3 document, without a broker."""

import inspect
import re
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from eventbus.conf import Aggregate, Connection
from eventbus.consumer.config import SubscriberConfig, subscriber_configs
from eventbus.declare.annotations import HandlerSignature
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.declare.events import Event, Tombstone
from eventbus.declare.handlers import Handler, function_of
from eventbus.declare.registry import declared_events

Json = dict[str, Any]

_PROTOCOLS = {"kafka": "kafka", "embedded": "kafka", "nats": "nats"}


def document(connection: Connection, *, version: str, sends: Sequence[str] = ()) -> Json:
    """`sends` names the aggregates that the service publishes."""
    everywhere = subscriber_configs()
    here = [config for config in everywhere if config.connection.alias == connection.alias]
    owned: dict[str, list[type[Event]]] = {}
    for cls in declared_events():
        owned.setdefault(cls.__wire__.aggregate or "", []).append(cls)
    for name in sends:
        if name not in owned:
            raise ConfigurationError(
                "E106", f'No event class belongs to "{name}".', suggest(name, owned)
            )

    elsewhere = _aggregates(everywhere) - _aggregates(here) - {*sends}
    events = {name: list(classes) for name, classes in owned.items() if name not in elsewhere}
    for handler in (handler for config in here for handler in config.handlers):
        for aggregate, signature in handler.signatures.items():
            known = events.setdefault(aggregate, [])
            known += [cls for cls in _taken_by(signature) if cls not in known]

    builder = _DocumentBuilder(connection, events)
    for name in dict.fromkeys(sends):
        builder.add_operation(f"publish.{name}", "send", name, owned[name], {})
    for config in here:
        for handler in config.handlers:
            builder.add_handler(handler, config.group)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": connection.service, "version": version},
        "defaultContentType": "application/json",
        "servers": _servers(connection),
        "channels": builder.channels,
        "operations": builder.operations,
        "components": {"messages": builder.messages, "schemas": builder.schemas},
    }


class _DocumentBuilder:
    """Turns topics into channels, event classes into messages, and handlers into operations."""

    def __init__(self, connection: Connection, events: dict[str, list[type[Event]]]) -> None:
        self.channels: Json = {}
        self.messages: Json = {}
        self.operations: Json = {}
        self._connection = connection
        self._kafka = _PROTOCOLS.get(connection.scheme) == "kafka"
        self._keys: dict[tuple[str, type[Event]], str] = {}
        data, self.schemas = schemas_of([*dict.fromkeys(c for cs in events.values() for c in cs)])
        for aggregate, classes in sorted(events.items()):
            listed = self._channel(aggregate)["messages"]
            for cls in classes:
                message = message_of(
                    cls, data[cls], connection.aggregate(aggregate), kafka=self._kafka
                )
                key = _unused_key(message.get("name") or cls.__name__, self.messages)
                self._keys[aggregate, cls] = key
                self.messages[key] = message
                listed[key] = {"$ref": f"#/components/messages/{key}"}

    def add_handler(self, handler: Handler, group: str) -> None:
        details: Json = {"tags": [{"name": handler.subscriber.name}]}
        if text := function_of(handler.target).__doc__:
            details["description"] = inspect.cleandoc(text)
        if self._kafka:
            details["bindings"] = {"kafka": {"groupId": {"type": "string", "enum": [group]}}}
        # An operation has one channel, so a handler of several aggregates is one for each.
        for aggregate, signature in handler.signatures.items():
            name = f"{handler.name}.{aggregate}" if handler.spans else handler.name
            self.add_operation(name, "receive", aggregate, _taken_by(signature), details)

    def add_operation(
        self, name: str, action: str, aggregate: str, classes: Sequence[type[Event]], details: Json
    ) -> None:
        """With no classes, the operation covers every message of the channel."""
        channel = f"#/channels/{self._connection.topic_of(aggregate)}"
        operation: Json = {"action": action, "channel": {"$ref": channel}}
        if classes:
            keys = [self._keys[aggregate, cls] for cls in classes]
            operation["messages"] = [{"$ref": f"{channel}/messages/{key}"} for key in keys]
        self.operations[_unused_key(name, self.operations)] = operation | details

    def _channel(self, aggregate: str) -> Json:
        connection = self._connection
        topic = connection.topic_of(aggregate)
        channel: Json = self.channels.setdefault(topic, {"address": topic, "messages": {}})
        declared = connection.topics.get(connection.aggregate(aggregate).topic or aggregate)
        if self._kafka and declared:
            sizes = {"partitions": declared.partitions, "replicas": declared.replication}
            channel["bindings"] = {"kafka": {name: size for name, size in sizes.items() if size}}
        return channel


def _aggregates(among: Sequence[SubscriberConfig]) -> set[str]:
    return {name for config in among for each in config.handlers for name in each.signatures}


def _taken_by(signature: HandlerSignature) -> list[type[Event]]:
    return [*dict.fromkeys((signature.events or {}).values())]


def _unused_key(name: str, taken: Collection[str]) -> str:
    """Makes a unique key from the characters that AsyncAPI allows, which need no escaping."""
    key = re.sub(r"[^A-Za-z0-9._-]+", "_", name)
    while key in taken:
        key += "_"
    return key


def _servers(connection: Connection) -> Json:
    if (protocol := _PROTOCOLS.get(connection.scheme)) is None:
        return {}
    security = str(connection.options.get("security.protocol", "plaintext")).lower()
    if connection.scheme == "kafka" and security != "plaintext":
        protocol = "kafka-secure"
    servers: Json = {}
    for number, host in enumerate(connection.address.split(","), 1):
        name = _unused_key(f"{connection.alias}-{number}", servers)
        servers[name] = {"host": host.strip(), "protocol": protocol}
    return servers


_TEXT = {"type": "string"}


def message_of(cls: type[Event], data: Json, aggregate: Aggregate, *, kafka: bool) -> Json:
    """Describes an event as its aggregate's format carries it. `data` is its fields' schema."""
    if cls is Tombstone:
        return {"title": "Tombstone", "description": cls.__doc__, "payload": {"type": "null"}}
    wire = cls.__wire__
    message: Json = {"name": cls.__name__ if wire.builtin else wire.name, "title": cls.__name__}
    if cls.__doc__:
        message["description"] = inspect.cleandoc(cls.__doc__)
    format = aggregate.format or "cloudevents"
    message |= {"payload": data, **_framing(format, {**_TEXT, "enum": [*wire.names]}, data)}
    message["x-format"] = format
    if kafka and wire.key:
        key = {**_TEXT, "description": f"The aggregate's id: the field {wire.key}."}
        message["bindings"] = {"kafka": {"key": key}}
    return message


def _framing(format: str, names: Json, data: Json) -> Json:
    if format == "cloudevents":
        required = {
            "ce_specversion": {**_TEXT, "const": "1.0"},
            "ce_id": _TEXT,
            "ce_source": _TEXT,
            "ce_type": names,
        }
        optional = {
            "ce_time": {**_TEXT, "format": "date-time"},
            "ce_correlationid": _TEXT,
            "ce_causationid": _TEXT,
        }
        return {
            "headers": _object(required, optional),
            "correlationId": {"location": "$message.header#/ce_correlationid"},
        }
    if format == "spring":
        return {"headers": _object({"__TypeId__": names}, {})}
    if format == "eventuate":
        inner = {**_TEXT, "contentMediaType": "application/json", "contentSchema": data}
        headers = _object({"ID": _TEXT, "event-type": names}, {"event-aggregate-id": _TEXT})
        return {"payload": _object({"payload": inner, "headers": headers}, {})}
    return {}


def _object(required: Json, optional: Json) -> Json:
    return {"type": "object", "required": [*required], "properties": required | optional}


def schemas_of(classes: Sequence[type[Event]]) -> tuple[dict[type[Event], Json], dict[str, Json]]:
    """A reference for each class, and the components that they lead to."""
    references, components = msgspec.json.schema_components(
        classes, schema_hook=lambda kind: {}, ref_template="#/components/schemas/{name}"
    )
    return (
        dict(zip(classes, references, strict=True)),
        {name: _in_draft_7(schema) for name, schema in components.items()},
    )


def _in_draft_7(schema: Any) -> Any:
    """Converts msgspec's JSON Schema 2020-12 to draft 7, on which AsyncAPI's dialect builds."""
    if isinstance(schema, list):
        return [_in_draft_7(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {name: value for name, value in schema.items() if name != "discriminator"}
    if "prefixItems" in schema:
        if "items" in schema:
            schema["additionalItems"] = schema["items"]
        schema["items"] = schema.pop("prefixItems")
    for keyword in schema.keys() & {"items", "anyOf", "additionalProperties", "propertyNames"}:
        schema[keyword] = _in_draft_7(schema[keyword])
    if "properties" in schema:
        schema["properties"] = {k: _in_draft_7(v) for k, v in schema["properties"].items()}
    return schema
