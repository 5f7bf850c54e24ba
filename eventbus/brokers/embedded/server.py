"""A fixed address in front of the mock cluster, which cannot choose its own."""

import asyncio
import contextlib
import errno
import os
from collections.abc import AsyncIterator

from eventbus.brokers.base import BrokerError
from eventbus.brokers.embedded.address import Address
from eventbus.brokers.embedded.cluster import MockCluster
from eventbus.brokers.embedded.heartbeats import Heartbeat, read_heartbeat

_LARGEST_REQUEST = 100 * 2**20  # Kafka's own default.
_SIZE_BYTES = 4
_CHUNK = 2**18


@contextlib.asynccontextmanager
async def serving(address: Address) -> AsyncIterator[None]:
    """Clients can connect inside the block. Everything that they wrote ends with it."""
    clients: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = asyncio.create_task(_Client(cluster, reader, writer).serve())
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


class _Client:
    """Relays one connection unchanged, and makes up for two habits of the mock.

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
                await self._ask(self._heartbeat.farewell())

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
