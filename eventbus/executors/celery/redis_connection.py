"""The connection to the Redis that holds the tasks' state, directly or through Sentinels."""

import contextlib
import logging
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from eventbus.text import printable
from eventbus.troubles import Troubles

logger = logging.getLogger("eventbus.celery")

TIMEOUT = 5.0
"""The most seconds that Redis or Celery's broker gets to answer."""
SENTINEL_TIMEOUT = 1.0
"""Seconds that one Sentinel gets to answer, before the next is asked."""
SENTINEL_SCHEME = "sentinel://"

_SENTINEL_PORT = 26379
_LONGEST_USE = 10.0


def timeouts(seconds: float) -> dict[str, Any]:
    return {"socket_timeout": seconds, "socket_connect_timeout": seconds}


def _client_options(timeout: float) -> dict[str, Any]:
    return {"protocol": 2, "retry": Retry(NoBackoff(), 0), **timeouts(timeout)}


class ServerStatus:
    """Words an outage of Redis, or of Celery's broker, for `Troubles`."""

    def __init__(self, server: str, meanwhile: str) -> None:
        self._server, self._ending = server, f" {meanwhile}"
        self._troubles = Troubles(logger, end_level=logging.INFO)

    @property
    def trouble(self) -> str | None:
        return next((line.removesuffix(self._ending) for line in self._troubles.lines), None)

    def failed(self, error: BaseException, source: str = "") -> None:
        cause = " ".join(str(error).split())
        if cause.startswith("No master found"):
            # redis-py goes on to print each Sentinel's client, in some versions with its password.
            cause = cause.partition(" : ")[0]
        cause = printable(cause, 300).rstrip(".") or type(error.__cause__ or error).__name__
        line = f"{self._server} is unavailable: {cause}.{self._ending}"
        self._troubles.begin(self._server, line, source=source)

    def succeeded(self, source: str = "") -> None:
        self._troubles.end(self._server, f"{self._server} is back.", source=source)


class RedisConnection:
    """Lends a client whose every wait is bounded, and that never retries by itself.

    After a failover, open connections may be silent, or lead to the former primary, which refuses
    writes or even still takes them. So all connections are replaced after any error, and also
    every few seconds. Both that and the timeout are well within `lease`.

    Creating one connects to nothing. It raises `ValueError` if the URL cannot be read.
    """

    def __init__(self, url: str, lease: float = 30.0, **options: Any) -> None:
        self._use_for = min(max(lease / 3, 1.0), _LONGEST_USE)
        self.sentinels = Sentinels(url, options) if url.startswith(SENTINEL_SCHEME) else None
        if self.sentinels:
            options = self.sentinels.primary_options
            self.address = self.sentinels.address
        else:
            options |= parse_url(url)  # type: ignore[no-untyped-call]
            host_and_port = f"{options.get('host')}:{options.get('port', 6379)}"
            self.address = options.get("path") or host_and_port
        self._options = _client_options(min(self._use_for, TIMEOUT)) | options
        self._pool = _Pool(self._options)
        self._replace_at = 0.0
        try:
            self._pool.client.connection_pool.make_connection()
        except (TypeError, redis.RedisError):
            raise ValueError("The URL has an option that redis-py does not take") from None

    @property
    def server(self) -> str:
        """Changes with a restart or a failover, after which Redis may have an older state."""
        return self._pool.server

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        """Any thread may call it. It raises `RedisError` if there is no primary to talk to."""
        pool = self._current_pool()
        try:
            yield pool.client
        except redis.RedisError:
            pool.usable = False
            raise
        finally:
            if pool is not self._pool:
                pool.close()

    def close(self) -> None:
        self._pool.close()

    def _current_pool(self) -> "_Pool":
        pool = self._pool
        if pool.usable and time.monotonic() < self._replace_at:
            return pool
        # Set first, so that other threads go on with a usable pool meanwhile.
        self._replace_at = time.monotonic() + self._use_for
        try:
            fresh = self._connect()
        except redis.RedisError:
            if pool.usable:
                # Perhaps only DNS or the Sentinels are down.
                return pool
            raise
        finally:
            self._replace_at = time.monotonic() + self._use_for
        pool, self._pool = self._pool, fresh
        pool.close()
        return fresh

    def _connect(self) -> "_Pool":
        options = self._options
        if self.sentinels:
            host, port = self.sentinels.primary()
            options = {**options, "host": host, "port": port}
        pool = _Pool(options)
        try:
            pool.client.ping()
        except redis.RedisError:
            pool.close()
            if self.sentinels:
                self.sentinels.rotate()
            raise
        pool.usable = True
        return pool


class _Pool:
    """Connections to one server process, which was a primary when each was made."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.usable = False
        self.server = ""
        connections = redis.ConnectionPool(redis_connect_func=self._connected, **options)
        self.client: Any = redis.Redis(connection_pool=connections)

    def close(self) -> None:
        self.client.connection_pool.disconnect(inuse_connections=False)

    def _connected(self, connection: Any) -> None:
        connection.on_connect()
        connection.send_command("INFO")
        try:
            info = connection.read_response()
        except redis.ResponseError:
            info = b""
        if b"role:slave" in info:
            raise redis.ReadOnlyError("It is a read only replica")
        found = re.search(rb"run_id:(\w+)", info)
        server = found[1].decode()[:12] if found else ""
        if server != self.server:
            self.server, self.usable = server, False


class Sentinels:
    """Reads a `sentinel://` URL, and asks those Sentinels where the primary is.

    As in Celery, the URL's user, password and database are those of the primary.
    `options` are the primary's too, but for Celery's `master_name` and `sentinel_kwargs`. The
    URL's own take precedence. It raises `ValueError` if the URL cannot be read.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._addresses: list[tuple[str, int]] = []
        given: dict[str, Any] = {}
        for part in filter(None, map(str.strip, url.split(";"))):
            if not part.startswith(SENTINEL_SCHEME):
                raise ValueError("Not every address is a Sentinel's")
            found = parse_url(part.replace(SENTINEL_SCHEME, "redis://", 1))  # type: ignore[no-untyped-call]
            self._addresses.append(
                (found.pop("host", "localhost"), found.pop("port", _SENTINEL_PORT))
            )
            given = found | given

        tls = {name: value for name, value in given.items() if name.startswith("ssl_")}
        self.primary_options = {**options, **given}
        self.master_name: str | None = self.primary_options.pop("master_name", None)
        self._options = {
            **_client_options(SENTINEL_TIMEOUT),
            **({"ssl": True, **tls} if tls else {}),
            **(self.primary_options.pop("sentinel_kwargs", None) or {}),
        }
        for name in ("username", "password"):
            if value := self.primary_options.pop(f"sentinel_{name}", None):
                self._options[name] = value
        if any(name.startswith("ssl_") for name in self.primary_options):
            self.primary_options["connection_class"] = redis.SSLConnection
        locations = ", ".join(f"{host}:{port}" for host, port in self._addresses)
        self.address = f'{locations} (Sentinel, master "{self.master_name}")'

    def primary(self) -> tuple[str, int]:
        """Its host and port, from the first Sentinel that knows. Raises `RedisError` if none."""
        cause = ""
        for location in self._addresses:
            try:
                with redis.Redis(*location, **self._options) as sentinel:
                    ask: Any = sentinel.execute_command
                    found = ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.master_name)
                if found:
                    return found[0].decode(), int(found[1])
                cause = f"{location[0]}:{location[1]} knows no master of that name"
            except redis.RedisError as error:
                cause = str(error)
            self.rotate()
        raise redis.ConnectionError(f"No Sentinel names the primary: {cause}")

    def rotate(self) -> None:
        """Has another Sentinel asked first, when this one is down or may have missed a failover."""
        self._addresses = [*self._addresses[1:], self._addresses[0]]
