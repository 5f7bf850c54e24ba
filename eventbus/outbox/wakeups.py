"""PostgreSQL's LISTEN and NOTIFY, which spare the relay the wait for its next poll."""

import contextlib
import logging
import selectors
import threading
import time

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from eventbus.database import drivers
from eventbus.database.waits import bound_waits
from eventbus.text import first_line
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.relay")

_CHANNEL = "eventbus_outbox"
_LISTEN_AGAIN_AFTER = 5.0
_CONNECT_AGAIN_AFTER = 30.0
_STOP_CHECK_INTERVAL = 0.5


def can_notify(database: str) -> bool:
    return connections[database].vendor == "postgresql"


def notify(database: str) -> None:
    """Wakes the relay when the open transaction commits."""
    if can_notify(database):
        with connections[database].cursor() as cursor:
            cursor.execute(f"NOTIFY {_CHANNEL}")


class CommitListener:
    """Waits for a publisher to commit. It can miss one, so the relay polls."""

    def __init__(self, database: str, stopping: threading.Event, *, listen: bool) -> None:
        self._database = database
        self._stopping = stopping
        self._listen = listen
        self._listener: BaseDatabaseWrapper | None = None
        self._next_attempt = 0.0
        self._troubles = Troubles(logger, repeat_after=REMINDER)

    @property
    def is_listening(self) -> bool:
        return self._listener is not None

    def wait(self, timeout: float) -> None:
        if self._listener is not None:
            try:
                self._await_notification(self._listener, timeout)
            except (Error, OSError) as error:
                logger.debug("The relay's LISTEN has ended, and it polls for now: %s", error)
                self._next_attempt = time.monotonic() + _LISTEN_AGAIN_AFTER
                self.close()
        elif self._listen and time.monotonic() >= self._next_attempt:
            # Without waiting: a commit may have come before anyone listened.
            self._start_listening()
        else:
            self._stopping.wait(timeout)

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            with contextlib.suppress(Error):
                listener.close()

    def _start_listening(self) -> None:
        listener = self._listener = connections.create_connection(self._database)
        bound_waits(listener)
        try:
            if _is_behind_pooler(listener):
                logger.info(
                    'The database "%s" is behind a connection pooler, so the relay polls and does '
                    'not LISTEN. Set "OUTBOX_NOTIFY" to False to spare publishers the NOTIFY.',
                    self._database,
                )
                self._listen = False
                self.close()
                return
            drivers.keep_alive(listener)
            with listener.cursor() as cursor:
                cursor.execute(f"LISTEN {_CHANNEL}")
        except Error as error:
            line = f'The relay cannot LISTEN on "{self._database}", and polls for now: '
            self._troubles.begin("listen", line + first_line(error))
            self._next_attempt = time.monotonic() + _CONNECT_AGAIN_AFTER
            self.close()

    def _await_notification(self, listener: BaseDatabaseWrapper, timeout: float) -> None:
        driver, deadline = listener.connection, time.monotonic() + timeout
        with selectors.DefaultSelector() as selector:
            selector.register(driver.fileno(), selectors.EVENT_READ)
            while not selector.select(min(deadline - time.monotonic(), _STOP_CHECK_INTERVAL)):
                if self._stopping.is_set() or time.monotonic() >= deadline:
                    return
        with listener.wrap_database_errors:
            if hasattr(driver, "pgconn"):
                driver.pgconn.consume_input()
                while driver.pgconn.notifies():
                    pass
            else:  # psycopg2
                driver.poll()
                driver.notifies.clear()


def _is_behind_pooler(connection: BaseDatabaseWrapper) -> bool:
    """Detects PgBouncer and its like, which give their client a made-up process id.

    Trying LISTEN would not do as a test: it would stay on a server connection that others share,
    and UNLISTEN may reach another one.
    """
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] != connection.connection.info.backend_pid)
