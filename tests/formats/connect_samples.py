"""Rows, keys and change events as Kafka Connect's JSON converter writes them."""

from eventbus.declare.events import change_class
from eventbus.formats.payloads import decoder_for
from tests.formats.samples import format_of, record

DEBEZIUM_HEADERS = {"__debezium.context.connectorName": "postgresql"}
PLACEHOLDER = "__debezium_unavailable_value"


def column(type, name=None, **more):
    return {"type": type, "optional": False, **({"name": name} if name else {}), **more}


ID = column("int64")
TEXT = column("string")
JSONB = column("string", "io.debezium.data.Json")
MONEY = column("bytes", "org.apache.kafka.connect.data.Decimal", parameters={"scale": "2"})


def struct(**columns):
    return column("struct", fields=[{**each, "field": name} for name, each in columns.items()])


def wrapped(payload, **columns):
    return {"schema": struct(**columns), "payload": payload}


def change_record(op, before=None, after=None, *, columns=None, key=None, connector="postgresql"):
    """With `columns`, it has schemas."""
    value = {"op": op, "before": before, "after": after, "source": {"connector": connector}}
    key = key or {"id": 2}
    if columns is not None:
        value = wrapped(value, before=struct(**columns), after=struct(**columns))
        key = wrapped(key, id=ID)
    return record(value, key=key)


def change_in(given, row, format="debezium", **settings):
    """The `Change[row]` that a handler gets."""
    (message,) = format_of(format, **settings).read(given)
    return decoder_for(change_class(row, "order"))(message)
