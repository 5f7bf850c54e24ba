"""PostgreSQL's LISTEN and NOTIFY, which spare the relay the wait for its next poll."""

import contextlib
import logging
import selectors
import threading
import time

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

logger = logging.getLogger("eventbus.relay")

_CHANNEL = "eventbus_outbox"
_LISTEN_AGAIN_AFTER = 5.0
_NOTICE_STOP_WITHIN = 0.5


def can_notify(database: str) -> bool:
    return connections[database].vendor == "postgresql"


def notify(database: str) -> None:
    """Wakes the relay when the open transaction commits."""
    if can_notify(database):
        with connections[database].cursor() as cursor:
            cursor.execute(f"NOTIFY {_CHANNEL}")


class Wakeups:
    """Waits for a commit. It may miss one, so its user polls too. One thread uses it."""

    def __init__(self, database: str, stopping: threading.Event, *, listen: bool) -> None:
        self._database = database
        self._stopping = stopping
        self._listen = listen
        self._listener: BaseDatabaseWrapper | None = None
        self._next_attempt = 0.0

    def wait(self, timeout: float) -> None:
        if self._listener is None and not (self._listen and time.monotonic() >= self._next_attempt):
            self._stopping.wait(timeout)
            return
        try:
            if self._listener is None:
                # Without waiting: a commit may have come before anyone listened.
                self._connect()
                return
            with self._listener.wrap_database_errors:
                self._await_notification(self._listener, timeout)
        except (Error, OSError) as error:
            logger.debug("The relay cannot LISTEN, and polls for now: %s", error)
            self._next_attempt = time.monotonic() + _LISTEN_AGAIN_AFTER
            self.close()

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None and listener.connection is not None:
            # Closing may only hand the connection back to a pool.
            with contextlib.suppress(Error), listener.cursor() as cursor:
                cursor.execute(f"UNLISTEN {_CHANNEL}")
            with contextlib.suppress(Error):
                listener.close()

    def _connect(self) -> None:
        self._listener = connections.create_connection(self._database)
        self._listener.set_autocommit(True)
        with self._listener.cursor() as cursor:
            cursor.execute(f"LISTEN {_CHANNEL}")

    def _await_notification(self, listener: BaseDatabaseWrapper, timeout: float) -> None:
        driver, deadline = listener.connection, time.monotonic() + timeout
        with selectors.DefaultSelector() as selector:
            selector.register(driver.fileno(), selectors.EVENT_READ)
            while not selector.select(min(deadline - time.monotonic(), _NOTICE_STOP_WITHIN)):
                if self._stopping.is_set() or time.monotonic() >= deadline:
                    return
        if hasattr(driver, "pgconn"):
            driver.pgconn.consume_input()
            while driver.pgconn.notifies():
                pass
        else:  # psycopg2
            driver.poll()
            driver.notifies.clear()
