"""An event class as an AsyncAPI message, the way its aggregate's format carries it."""

import inspect

from eventbus.conf import Aggregate
from eventbus.declare.events import Event, Tombstone
from eventbus.operations.asyncapi.schemas import Json

_TEXT = {"type": "string"}


def message_of(cls: type[Event], data: Json, aggregate: Aggregate, *, kafka: bool) -> Json:
    """`data` is the schema of the event's fields."""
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
