"""A loopback proxy in front of a test's own server: it delays, withholds and cuts traffic."""

import asyncio
import contextlib
import threading


class Proxy:
    """`delay` is seconds each way. What is under way when a connection is cut is lost.

    With `cut_after`, a function, each connection is cut after that many bytes in all. With
    `record=False` the traffic is not kept in `from_clients` and `from_server`.
    """

    def __init__(self, service, *, delay=0.0, cut_after=None, record=True):
        self.delay = delay
        self.cut_after = cut_after
        self.cuts = 0
        self.refusing = False
        self.silent = False
        """A black hole: nothing passes or is closed. When it ends, the withheld bytes arrive."""
        self.drop = lambda data: False
        """Whether a chunk from a client is thrown away."""
        self.rewrite = lambda data: data
        """What the server gets in place of a chunk from a client."""
        self.from_clients = bytearray()
        self.from_server = bytearray()
        self._target = service.host, service.port
        self._record = record
        self._connections = set()
        self._stranded = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._relay, "127.0.0.1", 0)
        )
        self.host, self.port = self._server.sockets[0].getsockname()
        self.address = f"{self.host}:{self.port}"
        self.url = service.url_template.format(self.address)
        # Kafka tells its clients where to connect next, and that must be the proxy too.
        self._readdress = service.name == "kafka" and [
            each.host.encode() + each.port.to_bytes(4) for each in (service, self)
        ]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @property
    def connections(self):
        return len(self._connections)

    def through(self, url):
        """`url`, such as that of one of the server's databases, by way of the proxy."""
        return url.replace("{}:{}".format(*self._target), self.address)

    def move_to(self, service):
        """New connections go to `service`, as after a change in DNS. The open ones stay."""
        self._target = service.host, service.port

    def strand(self):
        """The open connections stay open and never carry anything again. New ones work."""
        self._stranded = set(self._connections)

    def cut(self):
        async def cut_all():
            for task in self._connections:
                task.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cut_all(), self._loop).result()

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _relay(self, client_reader, client_writer):
        task, pumps, writers = asyncio.current_task(), [], [client_writer]
        allowance = [self.cut_after() if self.cut_after else float("inf")]
        self._connections.add(task)
        try:
            if not self.refusing:
                reader, writer = await asyncio.open_connection(*self._target)
                writers.append(writer)
                for ends in (
                    (client_reader, writer, self.from_clients),
                    (reader, client_writer, self.from_server),
                ):
                    pumps.append(asyncio.create_task(self._pump(*ends, allowance, task)))
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            self.cuts += allowance[0] <= 0
            for pump in pumps:
                pump.cancel()
            for each in writers:
                each.close()
            # A cut may fall on a connection that is already ending. The pumps are still awaited.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.gather(*pumps, return_exceptions=True)
            self._connections.discard(task)

    async def _pump(self, reader, writer, record, allowance, connection):
        under_way = asyncio.Queue()

        async def listen():
            with contextlib.suppress(OSError):
                while data := await reader.read(2**16):
                    if not (record is self.from_clients and self.drop(data)):
                        under_way.put_nowait((self._loop.time() + self.delay, data))
            under_way.put_nowait((0, b""))

        listening = asyncio.create_task(listen())
        try:
            while allowance[0] > 0:
                due, data = await under_way.get()
                await asyncio.sleep(due - self._loop.time())
                while self.silent or connection in self._stranded:
                    await asyncio.sleep(0.02)
                if not data:
                    return
                if self._readdress and record is self.from_server:
                    data = data.replace(*self._readdress)
                if record is self.from_clients:
                    data = self.rewrite(data)
                # A cut falls anywhere, in the middle of a message too.
                data = data[: max(min(len(data), allowance[0]), 0)]
                allowance[0] -= len(data)
                if self._record:
                    record += data
                writer.write(data)
        finally:
            listening.cancel()
