"""The one argument of a task that eventbus sends: plain JSON, whatever its events hold."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from eventbus.core.records import PackedHeaders, Record
from eventbus.core.work import Delivery, LaneKey
from eventbus.formats.base import Message

VERSION = 1
TASK_ID_PREFIX = "eventbus-"


class TaskMessage(msgspec.Struct, frozen=True, kw_only=True):
    """Asks a worker for one run. Later versions may add fields, which this one ignores."""

    eventbus: int
    """The version."""
    connection: str
    group: str
    subscriber: str
    handler: str
    claims: dict[str, str]
    """For each partition of the run, the claim that must still be in force."""
    lease: float
    sent: float
    """On the consumer's clock. It tells one copy from another."""
    deliveries: str


class _PackedDelivery(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    lane: LaneKey
    record: Record
    message: Message | None
    data_is_value: bool
    """The message's data is the record's value, which travels once."""
    index: int
    attempt: int
    packed_headers: bytes | None
    """If given, they take the place of the record's."""
    supersedes: list["_PackedDelivery"] = []


_decode_deliveries = msgspec.msgpack.Decoder(list[_PackedDelivery]).decode


def pack(deliveries: Sequence[Delivery]) -> str:
    """Compressed, because Celery goes on to encode the text three more times."""
    items = [_packed(delivery) for delivery in deliveries]
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(items), 1)).decode()


def _packed(delivery: Delivery) -> _PackedDelivery:
    record, message, packed = delivery.record, delivery.message, None
    if same := message is not None and message.data == record.value:
        message = replace(message, data=None)
    if isinstance(headers := record.headers, PackedHeaders):
        record, packed = replace(record, headers=()), headers.packed
    lane, index, attempt = delivery.lane, delivery.index, delivery.attempt
    older = [_packed(each) for each in delivery.supersedes]
    return _PackedDelivery(lane, record, message, same, index, attempt, packed, older)


def unpack(task_message: TaskMessage) -> list[Delivery]:
    items = _decode_deliveries(zlib.decompress(base64.b64decode(task_message.deliveries)))
    return [_unpacked(item, task_message.handler) for item in items]


def _unpacked(item: _PackedDelivery, handler: str) -> Delivery:
    record, message = item.record, item.message
    if message is not None and item.data_is_value:
        message = replace(message, data=record.value)
    if item.packed_headers is not None:
        record = replace(record, headers=PackedHeaders(item.packed_headers))
    older = tuple(_unpacked(each, handler) for each in item.supersedes)
    return Delivery(
        handler, item.lane, record, message, item.index, attempt=item.attempt, supersedes=older
    )


def is_from_consumer(task_id: object, args: Any) -> bool:
    """Whether a task call came from a consumer, and not from `.delay()`."""
    return (
        isinstance(task_id, str)
        and task_id.startswith(TASK_ID_PREFIX)
        and isinstance(args, list | tuple)
        and len(args) == 1
        and isinstance(args[0], dict)
        and "eventbus" in args[0]
    )


def read_task_message(argument: dict[str, Any]) -> TaskMessage:
    if argument["eventbus"] != VERSION:
        raise ValueError(
            f"This worker reads version {VERSION} of eventbus's task messages, and was sent "
            f"version {argument['eventbus']!r:.20}. Upgrade the workers before the consumers."
        )
    return msgspec.convert(argument, TaskMessage)


def describe(deliveries: Sequence[Delivery]) -> str:
    """What Celery logs in place of the arguments: positions, and no payload."""
    record = deliveries[0].record
    more = f" and {len(deliveries) - 1} more" if len(deliveries) > 1 else ""
    return f"(<{record.topic}[{record.partition}]@{record.offset}{more}>,)"


class Unprintable(dict[str, Any]):
    """The argument as Celery keeps it for retries, whose errors would print the events."""

    def __repr__(self) -> str:
        return "<events>"
