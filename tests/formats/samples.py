"""Records as other systems write them, and short ways to read and write them."""

import json
import struct
from datetime import UTC, datetime

import msgspec

from eventbus import Record
from eventbus.conf import Connection
from eventbus.formats import Draft, FormatUnavailable, format_for
from eventbus.formats.payloads import decoder_for
from tests.waiting import wait_until

ORDER = b'{"order_id": "o-1", "total": 1250}'
BINARY = {
    "ce_specversion": "1.0",
    "ce_id": "e-1",
    "ce_source": "/shop",
    "ce_type": "order.placed",
    "content-type": "application/json",
}


def format_of(name=None, *, limits=None, registry=None, **aggregate):
    settings = {
        "ALIAS": "default",
        "URL": "memory://",
        "SERVICE": "shop",
        "AGGREGATES": {"order": {"FORMAT": name, **aggregate}},
        "LIMITS": limits or {},
        "SCHEMA_REGISTRY": registry or {},
    }
    return format_for(msgspec.convert(settings, Connection), "order")


def as_bytes(value):
    if isinstance(value, dict | list):
        value = json.dumps(value)
    return value.encode() if isinstance(value, str) else value


def record(value=ORDER, headers=(), key="o-1", timestamp=-1, topic="orders"):
    pairs = headers.items() if isinstance(headers, dict) else headers
    pairs = [(name, as_bytes(each)) for name, each in pairs]
    return Record(topic, 0, 7, as_bytes(key), as_bytes(value), pairs, timestamp)


def read(format, record):
    """Reads again, as a subscriber does, for as long as the format is unavailable."""

    def attempt():
        try:
            return [format.read(record)]
        except FormatUnavailable:
            return None

    return wait_until(attempt, message="the format stays unavailable", interval=0.002)[0]


def readings(format, record):
    """Each event's aggregate id, type, id and data."""
    return [
        (message.aggregate_id, message.type, message.id, decoder_for(None)(message))
        for message in read(format, record)
    ]


def structured(**changes):
    attributes = {"specversion": "1.0", "id": "e-1", "source": "/shop", "type": "order.placed"}
    return {**attributes, "data": json.loads(ORDER), **changes}


def eventuate(key="o-1", type="com.shop.OrderPlaced", id="e-1", data=ORDER, **headers):
    known = {"ID": id, "event-type": type, "event-aggregate-id": key, "PARTITION_ID": key}
    return as_bytes({"payload": as_bytes(data).decode(), "headers": {**known, **headers}})


def multi_message(*messages, count=None):
    """Eventuate's batch of (key, value) pairs."""

    def string(text):
        return struct.pack("<I", len(text)) + text

    def group(size):
        return struct.pack("<2H", 0, size)

    start = b"a8c79db675e14c4cbf1eb77d0d6d0f00" + struct.pack("<4H", 0, 1, 1, 0)
    pairs = group(1) + string(b"origin") + string(b"cdc")
    entries = [group(0) + string(key.encode()) + string(value) for key, value in messages]
    return start + pairs + group(len(messages) if count is None else count) + b"".join(entries)


def change(op, before=None, after=None):
    source = {"name": "shop", "table": "orders", "ts_ms": 1741080600123}
    return {"op": op, "before": before, "after": after, "source": source}


def draft(**changes):
    fields = {
        "id": "e-1",
        "source": "shop",
        "type": "order.placed",
        "aggregate_type": "order",
        "aggregate_id": "o-1",
        "time": datetime(2025, 3, 4, 9, 30, 0, 123456, UTC),
        "data": ORDER,
        "topic": "orders",
    }
    return Draft(**{**fields, **changes})


def written(format, draft):
    value, headers = format.write(draft)
    return record(value, headers, draft.aggregate_id)
