"""Connections to NATS: their settings, and the thread whose event loop serves them."""

import asyncio
import contextlib
import logging
import ssl
import threading
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

import msgspec
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from eventbus.brokers.base import BrokerUnavailable
from eventbus.conf import Connection, Seconds, check_hosts
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.troubles import Troubles

LARGEST_BUFFER = 10_000

_OURS: dict[str, Any] = {
    "buffer_size": Annotated[int, msgspec.Meta(ge=1, le=LARGEST_BUFFER)],
    "lease": Seconds,
    "ack_wait": Seconds,
    "delivery_timeout": Annotated[float, msgspec.Meta(gt=0, le=120)],
}
_OF_NATS_PY: dict[str, Any] = {
    "user": Any,
    "password": Any,
    "token": Any,
    "user_credentials": Any,
    "nkeys_seed": str,
    "nkeys_seed_str": str,
    "tls": ssl.SSLContext,
    "tls_hostname": str,
    "tls_handshake_first": bool,
    "connect_timeout": Seconds,
    "inbox_prefix": str,
}


@dataclass(frozen=True, kw_only=True)
class NatsSettings:
    address: str
    client: dict[str, Any] = field(repr=False)
    """Arguments of nats-py's `connect`."""
    buffer_size: int = 1000
    lease: float = 10.0
    ack_wait: float = 30.0
    delivery_timeout: float = 30.0


def read_settings(connection: Connection) -> NatsSettings:
    check_hosts(connection, example="nats://host1:4222,host2:4222")
    servers = [f"nats://{host.strip()}" for host in connection.address.split(",")]
    client: dict[str, Any] = {"servers": servers, "name": connection.service}
    if connection.login:
        user, colon, password = map(unquote, connection.login.partition(":"))
        client |= {"user": user, "password": password} if colon else {"token": user}
    ours: dict[str, Any] = {}
    kinds = _OURS | _OF_NATS_PY
    for name, value in connection.options.items():
        setting = connection.setting("OPTIONS", name)
        if name not in kinds:
            fix = suggest(name, kinds)
            raise ConfigurationError("E003", f"{setting} is not an option for NATS.", fix)
        try:
            typed = msgspec.convert(value, kinds[name], strict=False)
        except msgspec.ValidationError as error:
            raise ConfigurationError("E003", f"{setting} has a wrong value.", f"{error}.") from None
        (ours if name in _OURS else client)[name] = typed
    return NatsSettings(address=connection.address, client=client, **ours)


logger = logging.getLogger("eventbus.nats")

T = TypeVar("T")

LONGEST_SILENCE = 5.0
_LONGEST_REQUEST = 60.0
_TUNING = {
    # nats-py would send what it had buffered before we could repeat what was lost ahead of it.
    "allow_reconnect": False,
    "max_reconnect_attempts": 1,
    "reconnect_time_wait": 0,
    "ping_interval": 10,
    "max_outstanding_pings": 2,
}


class Interrupted(BrokerUnavailable):
    """The connection broke, so a request under way may or may not have taken effect."""


class NatsUnreachable(BrokerUnavailable):
    """No server answered, or none let us in."""


class NatsSession:
    """One TCP connection. It never reconnects, so what it sent arrived in order, up to a point."""

    def __init__(self, address: str) -> None:
        self.client = Client()
        self.closed = False
        self.on_close: set[Callable[[], object]] = set()
        self._address = address

    @property
    def server(self) -> str | None:
        """The server's id, which changes when it restarts. Our only private API of nats-py."""
        return self.client._server_info.get("server_id")

    async def publish(
        self, subject: str, body: bytes, reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        try:
            await self.client.publish(subject, body, reply, headers)
        except (errors.Error, OSError):
            raise self.interruption() from None

    async def request(self, subject: str, body: bytes, headers: Any = None) -> bytes | None:
        """None if nothing listens to the subject.

        On a slow link the answer queues behind messages, so only silence shows a dead connection.
        """
        asking = spawn(self.client.request(subject, body, _LONGEST_REQUEST, headers=headers))
        self.on_close.add(asking.cancel)
        try:
            while not (asking.done() or self.closed):
                heard = self.client.stats["in_msgs"]
                await asyncio.wait([asking], timeout=LONGEST_SILENCE)
                if not asking.done() and self.client.stats["in_msgs"] == heard:
                    await self.close()
            if not asking.done() or asking.cancelled():
                raise self.interruption()
            return asking.result().data
        except errors.NoRespondersError:
            return None
        except (errors.Error, OSError):
            raise self.interruption() from None
        finally:
            self.on_close.discard(asking.cancel)
            asking.cancel()

    @contextlib.asynccontextmanager
    async def inbox(
        self, receive: Callable[[Msg], Awaitable[None]], wake: Callable[[], None], tail: str = ""
    ) -> AsyncIterator[str]:
        """Subscribe to a new reply subject, whose pulls end with it. A close calls `wake`."""
        inbox = f"{self.client.new_inbox()}{uuid.uuid4().hex[:4]}"
        try:
            subscription = await self.client.subscribe(inbox + tail, cb=receive)
        except (errors.Error, OSError):
            raise self.interruption() from None
        self.on_close.add(wake)
        try:
            yield inbox
        finally:
            self.on_close.discard(wake)
            with contextlib.suppress(errors.Error, OSError):
                await subscription.unsubscribe()

    def interruption(self) -> Interrupted:
        return Interrupted(f"NATS at {self._address} did not answer.")

    async def ended(self) -> None:
        self.closed = True
        for callback in list(self.on_close):
            callback()

    async def close(self) -> None:
        await self.ended()
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.client.close(), 1)


class NatsConnection:
    """An event loop and its sessions. It connects when asked, so each caller paces its retries."""

    def __init__(self, settings: NatsSettings, troubles: Troubles | None = None) -> None:
        self.loop = asyncio.new_event_loop()
        self.settings = settings
        self.troubles = troubles or Troubles(logger, level=logging.DEBUG, end_level=logging.DEBUG)
        self._sessions: dict[str, NatsSession] = {}
        self._connecting = asyncio.Lock()
        self._thread = threading.Thread(
            target=self.loop.run_forever, name="eventbus-nats", daemon=True
        )
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T], timeout: float) -> T:
        """Run `work` on the loop and wait for it, from another thread."""
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result(timeout)
        except TimeoutError:
            future.cancel()
            raise Interrupted(f"NATS at {self.settings.address} did not answer.") from None

    def close(self) -> None:
        with contextlib.suppress(Interrupted):
            self.run(self._shut_down(), 5)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def session(self, purpose: str = "") -> NatsSession:
        """Each purpose has a connection of its own, where nothing else can hold it up."""
        if not self._is_up(purpose):
            async with self._connecting:
                if not self._is_up(purpose):
                    if old := self._sessions.pop(purpose, None):
                        await old.close()
                    self._sessions[purpose] = await self._connect()
        return self._sessions[purpose]

    def _is_up(self, purpose: str) -> bool:
        session = self._sessions.get(purpose)
        return session is not None and not session.closed and session.client.is_connected

    async def _connect(self) -> NatsSession:
        address = self.settings.address
        session = NatsSession(address)
        causes: list[Exception] = []

        async def note(error: Exception) -> None:
            causes[:] = [error]
            logger.debug("%s", _reason(error))
            if "permissions violation" in str(error):
                self.troubles.begin(str(error), f"NATS at {address} refuses: {_reason(error)}.")

        options: dict[str, Any] = {**_TUNING, **self.settings.client}
        try:
            await session.client.connect(**options, error_cb=note, closed_cb=session.ended)
        except asyncio.CancelledError:
            await session.close()
            raise
        except Exception as error:
            reason = _reason(causes[0] if causes else error)
            await session.close()
            what = "refused the login" if "authorization" in reason.lower() else "is unreachable"
            line = f"NATS at {address} {what}"
            self.troubles.begin("connection", f"{line}: {reason}. Retrying.", kind=line)
            raise NatsUnreachable(f"{line}: {reason}.") from None
        self.troubles.end("connection", f"NATS at {address} is reachable again.")
        return session

    async def _shut_down(self) -> None:
        await cancel(*(asyncio.all_tasks() - {asyncio.current_task()}))
        for session in self._sessions.values():
            await session.close()


def _reason(error: Exception) -> str:
    return " ".join(str(error).removeprefix("nats: ").split()).strip("'.") or "no answer"


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task whose failure is not logged if nobody is left to ask for it."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel the tasks until they end: nats-py swallows a cancellation in some of its waits."""
    cancelled_too = False
    while running := [task for task in tasks if task is not None and not task.done()]:
        for task in running:
            task.cancel()
        try:
            await asyncio.wait(running, timeout=0.1)
        except asyncio.CancelledError:
            cancelled_too = True
    if cancelled_too:
        raise asyncio.CancelledError


async def race(*works: Coroutine[Any, Any, None]) -> None:
    """Runs them until the first one ends, and ends as it did."""
    tasks = [spawn(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    for task in done:
        task.result()


async def wait_and_clear(event: asyncio.Event, seconds: float) -> None:
    """Wait up to `seconds` for the event, and clear it."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
    event.clear()
