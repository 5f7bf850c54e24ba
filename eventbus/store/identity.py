"""The fixed-size keys of rows. They are stored, so how they are made must never change."""

import hashlib
import json
from uuid import UUID

from django.db import connections

from eventbus.core.records import Partition, fingerprint
from eventbus.core.work import Delivery, LaneKey, Tenant


def partition_id(group: str, partition: Partition) -> UUID:
    return _digest(group, *partition)


def lane_id(partition: UUID, lane: LaneKey) -> UUID:
    return _digest(partition.hex, lane)


def delivery_id(partition: UUID, delivery: Delivery) -> UUID:
    record = delivery.record
    return _digest(
        partition.hex, record.offset, fingerprint(record), delivery.index, delivery.handler
    )


def rate_id(group: str, handler: str, tenant: Tenant) -> UUID:
    return _digest(group, handler, tenant or "")


def storable(key: UUID, using: str) -> UUID:
    """The key as this database keeps it. MariaDB's uuid type refuses a quarter of all values."""
    raw, connection = key.bytes, connections[using]
    is_refusable = raw[6] >= 0x80 and 0 < raw[8] <= 0x80
    if is_refusable and connection.vendor == "mysql" and connection.features.has_native_uuid_field:
        return UUID(bytes=raw[:6] + bytes([raw[6] - 0x80]) + raw[7:])
    return key


def lane_text(lane: LaneKey) -> str:
    """ASCII, whatever the key holds."""
    return json.dumps(lane)


def lane_from(text: str) -> LaneKey:
    lane: LaneKey = json.loads(text)
    return lane


def _digest(*parts: str | int) -> UUID:
    return UUID(bytes=hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).digest())
