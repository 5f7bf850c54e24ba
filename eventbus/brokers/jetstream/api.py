"""JetStream's JSON API. Sequences count from 1; a record's offset is its sequence less one."""

from datetime import datetime
from typing import Any, TypeVar

import msgspec

from eventbus.brokers.base import BrokerError, BrokerUnavailable, OffsetRange
from eventbus.brokers.jetstream.connection import NatsSession
from eventbus.brokers.jetstream.wire import decode, name_of
from eventbus.core.records import Record

T = TypeVar("T")

NANOSECONDS = 10**9
WRONG_LAST_SEQUENCE = 10071
_NO_CONSUMER, _NO_MESSAGE, _NO_STREAM = 10014, 10037, 10059
_UNAVAILABLE = 503


class ApiError(msgspec.Struct):
    code: int = 0
    err_code: int = 0
    description: str = ""

    def error(self, doing: str) -> BrokerError:
        kind = BrokerUnavailable if self.code == _UNAVAILABLE else BrokerError
        return kind(f"NATS could not {doing}: {self.description}.")


class ApiResponse(msgspec.Struct):
    error: ApiError | None = None
    seq: int = 0


class StreamState(msgspec.Struct):
    messages: int
    bytes: int
    first_seq: int
    last_seq: int


class Stream(msgspec.Struct):
    config: dict[str, Any]
    state: StreamState
    created: str = ""
    """It serves as the log's id."""

    @property
    def span(self) -> OffsetRange:
        return OffsetRange(max(self.state.first_seq - 1, 0), self.state.last_seq)


class SequenceInfo(msgspec.Struct):
    stream_seq: int


class Durable(msgspec.Struct):
    created: str
    config: dict[str, Any]
    delivered: SequenceInfo
    ack_floor: SequenceInfo
    num_ack_pending: int
    num_pending: int


class StoredMessage(msgspec.Struct):
    subject: str
    seq: int
    time: str
    hdrs: bytes = b""
    data: bytes = b""

    @property
    def milliseconds(self) -> int:
        time = datetime.fromisoformat(self.time)
        return int(time.replace(microsecond=0).timestamp()) * 1000 + time.microsecond // 1000

    def record(self, topic: str) -> Record:
        lines = self.hdrs.decode(errors="replace").split("\r\n")[1:]
        fields = (line.partition(":") for line in lines)
        headers = {name.strip(): value.strip() for name, colon, value in fields if colon}
        return decode(topic, self.seq, self.milliseconds, self.subject, headers, self.data)


class _MessageResponse(msgspec.Struct):
    message: StoredMessage


async def stream(session: NatsSession, topic: str) -> Stream | None:
    path = f"STREAM.INFO.{name_of(topic)}"
    return await _call(session, path, None, Stream, f'look up "{topic}"')


async def existing_stream(session: NatsSession, topic: str) -> Stream:
    return _required(await stream(session, topic), topic)


async def put_stream(session: NatsSession, verb: str, config: dict[str, Any]) -> None:
    name = config["name"]
    await _call(session, f"STREAM.{verb.upper()}.{name}", config, ApiResponse, f'{verb} "{name}"')


async def message(session: NatsSession, topic: str, **query: int | str) -> StoredMessage | None:
    path = f"STREAM.MSG.GET.{name_of(topic)}"
    found = await _call(session, path, query, _MessageResponse, f'read "{topic}"')
    return found.message if found else None


async def message_from(session: NatsSession, topic: str, sequence: int) -> StoredMessage | None:
    """The first message at or after `sequence`."""
    return await message(session, topic, seq=sequence, next_by_subj=">")


async def offset_at(session: NatsSession, topic: str, span: OffsetRange, time: datetime) -> int:
    milliseconds, low, high = int(time.timestamp() * 1000), span.start, span.end
    while low < high:
        middle = (low + high) // 2
        found = await message_from(session, topic, middle + 1)
        if found and found.milliseconds < milliseconds:
            low = found.seq
        else:
            high = middle
    return min(low, span.end)


async def durable(session: NatsSession, topic: str, group: str) -> Durable | None:
    path = f"CONSUMER.INFO.{name_of(topic)}.{name_of(group)}"
    return await _call(session, path, None, Durable, f"look up {group}")


async def put_durable(
    session: NatsSession, topic: str, group: str, config: dict[str, Any]
) -> Durable:
    """Create or change a durable."""
    path = f"CONSUMER.DURABLE.CREATE.{name_of(topic)}.{name_of(group)}"
    body = {"stream_name": name_of(topic), "config": config | {"durable_name": name_of(group)}}
    return _required(await _call(session, path, body, Durable, f"set up {group}"), topic)


async def delete_durable(session: NatsSession, topic: str, group: str) -> None:
    path = f"CONSUMER.DELETE.{name_of(topic)}.{name_of(group)}"
    await _call(session, path, None, ApiResponse, f"move {group}")


def pull_subject(topic: str, group: str) -> str:
    return f"$JS.API.CONSUMER.MSG.NEXT.{name_of(topic)}.{name_of(group)}"


def pull_body(batch: int, expires: float, heartbeat: float = 0) -> bytes:
    times = {"expires": int(expires * NANOSECONDS), "idle_heartbeat": int(heartbeat * NANOSECONDS)}
    return msgspec.json.encode({"batch": batch, **times})


def ack_subject(topic: str, group: str, sequence: int) -> str:
    """For a message read from the stream: the server finds what is pending by sequence alone."""
    return f"$JS.ACK.{name_of(topic)}.{name_of(group)}.1.{sequence}.1.0.0"


def read_ack_subject(subject: str) -> tuple[int, int, int, int, int]:
    """Deliveries so far, sequence, the delivery's number, nanoseconds, and messages to come."""
    tokens = subject.split(".")
    # The longer form has a domain and an account in front.
    count, sequence, number, time, pending = tokens[4:] if len(tokens) == 9 else tokens[6:11]
    return int(count), int(sequence), int(number), int(time), int(pending)


def _required(found: T | None, topic: str) -> T:
    if found is None:
        raise BrokerError(f'The topic "{topic}" does not exist.')
    return found


async def _call(session: NatsSession, path: str, body: Any, kind: type[T], doing: str) -> T | None:
    """None if there is no such stream, durable or message."""
    data = await session.request(f"$JS.API.{path}", msgspec.json.encode(body) if body else b"")
    if data is None:
        raise BrokerUnavailable(f"NATS could not {doing}: JetStream is not running on it.")
    try:
        if refusal := msgspec.json.decode(data, type=ApiResponse).error:
            if refusal.err_code in (_NO_STREAM, _NO_CONSUMER, _NO_MESSAGE):
                return None
            raise refusal.error(doing)
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise BrokerError(f"NATS could not {doing}: its answer is unreadable ({error}).") from None
