"""Reads a `sentinel://` URL, and asks those Sentinels where the primary is."""

from collections.abc import Mapping
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

SCHEME = "sentinel://"
SENTINEL_TIMEOUT = 1.0
"""Seconds that one Sentinel gets to answer, before the next is asked."""

_PORT = 26379


class Sentinels:
    """As in Celery, the URL's user, password and database are those of the primary.

    `options` are the primary's too, but for Celery's `master_name` and `sentinel_kwargs`. The
    URL's own take precedence. It raises `ValueError` if the URL cannot be read.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._addresses: list[tuple[str, int]] = []
        given: dict[str, Any] = {}
        for part in filter(None, map(str.strip, url.split(";"))):
            if not part.startswith(SCHEME):
                raise ValueError("Not every address is a Sentinel's")
            found = parse_url(part.replace(SCHEME, "redis://", 1))  # type: ignore[no-untyped-call]
            self._addresses.append((found.pop("host", "localhost"), found.pop("port", _PORT)))
            given = found | given

        tls = {name: value for name, value in given.items() if name.startswith("ssl_")}
        self.primary_options = {**options, **given}
        self.master_name: str | None = self.primary_options.pop("master_name", None)
        self._options = {
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": SENTINEL_TIMEOUT,
            "socket_connect_timeout": SENTINEL_TIMEOUT,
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
        """For when the first is down, or may have missed a failover."""
        self._addresses = [*self._addresses[1:], self._addresses[0]]
