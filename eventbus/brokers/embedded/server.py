"""A fixed address in front of the mock cluster, which cannot choose its own."""

import asyncio
import contextlib
import errno
import io
import os
import struct
from collections.abc import AsyncIterator
from dataclasses import dataclass

from eventbus.brokers.base import BrokerError
from eventbus.brokers.embedded import Address
from eventbus.brokers.embedded.cluster import MockCluster

_API_KEY = 68  # ConsumerGroupHeartbeat.
_KNOWN_VERSIONS = (0, 1)
_LEAVING_EPOCH = -1
# API key, version, correlation id, and the length of the client id.
_HEADER = struct.Struct(">hhih")
_NULL = _NO_TAGS = b"\0"


@dataclass(frozen=True)
class Heartbeat:
    version: int
    member: bytes
    """The group id and member id, as they were encoded."""
    leaving: bool
    topics: list[bytes]
    """Empty unless the member is joining, or changing its subscription."""

    def leave_request(self) -> bytes:
        """The request with which this member would leave its group."""
        unchanged_timeout = -1
        # Subscription, (from version 1) pattern, assignor and owned partitions.
        optional_fields = 3 + self.version
        return b"".join(
            [
                _HEADER.pack(_API_KEY, self.version, 0, 0) + _NO_TAGS,
                self.member,
                struct.pack(">icci", _LEAVING_EPOCH, _NULL, _NULL, unchanged_timeout),
                _NULL * optional_fields + _NO_TAGS,
            ]
        )


def read_heartbeat(request: bytes) -> Heartbeat | None:
    """None for every other request, and for one that cannot be read."""
    try:
        key, version, _, client_id_size = _HEADER.unpack_from(request)
        if key != _API_KEY or version not in _KNOWN_VERSIONS:
            return None
        body = io.BytesIO(request[_HEADER.size + max(client_id_size, 0) :])
        if body.read(1) != _NO_TAGS:
            return None
        _group_id, _member_id = _string(body), _string(body)
        member = body.getvalue()[1 : body.tell()]
        (epoch,) = struct.unpack(">i", body.read(4))
        _instance_id, _rack, _rebalance_timeout = _string(body), _string(body), body.read(4)
        topics = [_string(body) for _ in range(_length(body))]
    except (struct.error, ValueError):
        return None
    return Heartbeat(version, member, epoch < 0, topics)


def _string(body: io.BytesIO) -> bytes:
    return body.read(_length(body))


def _length(body: io.BytesIO) -> int:
    """A compact length is a varint of one more than the length, with 0 for null."""
    value = 0
    for shift in range(0, 35, 7):
        (byte,) = body.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return max(value - 1, 0)
    raise ValueError("A varint is too long.")


_LARGEST_REQUEST = 100 * 2**20  # Kafka's own default.
_SIZE_BYTES = 4
_CHUNK = 2**18


@contextlib.asynccontextmanager
async def serving(address: Address) -> AsyncIterator[None]:
    """Clients can connect inside the block. Everything that they wrote ends with it."""
    clients: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = asyncio.create_task(_ProxiedConnection(cluster, reader, writer).serve())
        clients.add(client)
        client.add_done_callback(clients.discard)

    with contextlib.closing(MockCluster(advertised=address)) as cluster:
        try:
            server = await asyncio.start_server(accept, *address, limit=_CHUNK)
        except OSError as error:
            raise BrokerError(_cannot_listen(address, error)) from error
        try:
            yield
        finally:
            server.close()
            for client in clients:
                client.cancel()
            await asyncio.gather(*clients, return_exceptions=True)


def _cannot_listen(address: Address, error: OSError) -> str:
    if error.errno == errno.EADDRINUSE:
        return (
            f"{address} is in use, perhaps by an embedded broker that is already running. "
            "Stop that, or give the URL another port."
        )
    reason = os.strerror(error.errno) if error.errno else error
    return f"The embedded broker cannot listen on {address}: {reason}. Change the URL."


class _ProxiedConnection:
    """Relays one connection unchanged, and makes up for two faults of the mock.

    It never assigns a topic that was created after the member joined, so a member's topics are
    created first. It keeps a killed member's partitions for a whole session timeout, so a member
    whose connection ends is made to leave: on loopback, that means its process is gone.
    """

    def __init__(
        self, cluster: MockCluster, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._cluster = cluster
        self._reader = reader
        self._writer = writer
        self._heartbeat: Heartbeat | None = None

    async def serve(self) -> None:
        with contextlib.closing(self._writer), contextlib.suppress(OSError):
            await self._relay()
            if self._heartbeat and not self._heartbeat.leaving:
                await self._ask(self._heartbeat.leave_request())

    async def _relay(self) -> None:
        reader, writer = await asyncio.open_connection(*self._cluster.address, limit=_CHUNK)
        with contextlib.closing(writer):
            async with asyncio.TaskGroup() as directions:
                requests = directions.create_task(self._relay_requests(writer))
                responses = directions.create_task(self._relay_responses(reader))
                requests.add_done_callback(lambda _: responses.cancel())
                responses.add_done_callback(lambda _: requests.cancel())

    async def _relay_requests(self, mock: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while request := await _receive(self._reader):
                if heartbeat := read_heartbeat(request):
                    self._heartbeat = heartbeat
                    for topic in heartbeat.topics:
                        self._cluster.ensure_topic(topic)
                await _send(mock, request)

    async def _relay_responses(self, mock: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while chunk := await mock.read(_CHUNK):
                self._writer.write(chunk)
                await self._writer.drain()

    async def _ask(self, request: bytes) -> None:
        reader, writer = await asyncio.open_connection(*self._cluster.address)
        with contextlib.closing(writer):
            await _send(writer, request)
            await reader.read(_CHUNK)


async def _receive(reader: asyncio.StreamReader) -> bytes | None:
    """None for what cannot be a request, such as a browser's or a TLS client's first bytes."""
    size = int.from_bytes(await reader.readexactly(_SIZE_BYTES))
    return await reader.readexactly(size) if size <= _LARGEST_REQUEST else None


async def _send(writer: asyncio.StreamWriter, request: bytes) -> None:
    writer.write(len(request).to_bytes(_SIZE_BYTES) + request)
    await writer.drain()
