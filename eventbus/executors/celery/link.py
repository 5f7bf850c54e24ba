"""The connection to Redis, and what is logged when it or Celery's broker is away."""

import logging
import re
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from eventbus.formats.printable import printable

logger = logging.getLogger("eventbus.celery")

_TIMEOUT = 5.0


class Link:
    """A client that never retries by itself, and notices when the server is a new process."""

    def __init__(self, url: str, **options: Any) -> None:
        self.server = ""
        """Changes with a restart or a failover, after which Redis may have an older state."""
        self.client = redis.Redis.from_url(
            url,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=_TIMEOUT,
            socket_connect_timeout=_TIMEOUT,
            redis_connect_func=self._connected,
            **options,
        )
        where = self.client.connection_pool.connection_kwargs
        self.address = where.get("path") or f"{where.get('host')}:{where.get('port', 6379)}"

    def _connected(self, connection: Any) -> None:
        connection.on_connect()
        connection.send_command("INFO", "server")
        try:
            found = re.search(rb"run_id:(\w+)", connection.read_response())
        except redis.ResponseError:
            found = None
        self.server = found[1].decode()[:12] if found else ""


class Outage:
    """One line when something stops answering, and one when it is back."""

    def __init__(self, what: str, meanwhile: str) -> None:
        self._what = what
        self._meanwhile = meanwhile
        self.trouble: str | None = None
        """One line that says what is wrong, for as long as it is."""

    def failed(self, error: BaseException) -> None:
        cause = printable(" ".join(str(error).split()), 300).rstrip(".") or type(error).__name__
        is_new = self.trouble is None
        self.trouble = line = f"{self._what} is unavailable: {cause}."
        if is_new:
            logger.warning("%s %s", line, self._meanwhile)

    def over(self) -> None:
        if self.trouble is not None:
            self.trouble = None
            logger.info("%s is back.", self._what)
