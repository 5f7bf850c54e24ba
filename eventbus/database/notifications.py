"""PostgreSQL's LISTEN and NOTIFY, which spare a poller the wait for its next poll."""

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

_LISTEN_AGAIN_AFTER = 5.0
_CONNECT_AGAIN_AFTER = 30.0
_INTERRUPT_CHECK_INTERVAL = 0.5


def can_notify(database: str) -> bool:
    return connections[database].vendor == "postgresql"


def notify(database: str, channel: str) -> None:
    """Wakes the channel's listeners when the open transaction commits."""
    if can_notify(database):
        with connections[database].cursor() as cursor:
            cursor.execute(f"NOTIFY {channel}")


class CommitListener:
    """Waits for a commit that notifies `channel`. It can miss one, so its user polls too.

    Setting `interrupt` ends a wait: at once, or within half a second while it is listening.
    """

    def __init__(
        self,
        database: str,
        channel: str,
        interrupt: threading.Event,
        *,
        listen: bool,
        logger: logging.Logger,
        who: str,
        pooler_advice: str = "",
    ) -> None:
        self._database = database
        self._channel = channel
        self._interrupt = interrupt
        self._listen = listen and can_notify(database)
        self._logger = logger
        self._who = who
        self._pooler_advice = pooler_advice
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
                self._logger.debug("LISTEN has ended, and %s polls for now: %s", self._who, error)
                self._next_attempt = time.monotonic() + _LISTEN_AGAIN_AFTER
                self.close()
        elif self._listen and time.monotonic() >= self._next_attempt:
            # Without waiting: a commit may have come before anyone listened.
            self._start_listening()
        else:
            self._interrupt.wait(timeout)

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
                self._logger.info(
                    'The database "%s" is behind a connection pooler, so %s polls and does not '
                    "LISTEN.%s",
                    self._database,
                    self._who,
                    self._pooler_advice,
                )
                self._listen = False
                self.close()
                return
            drivers.keep_alive(listener)
            with listener.cursor() as cursor:
                cursor.execute(f"LISTEN {self._channel}")
        except Error as error:
            who = self._who.capitalize()
            line = f'{who} cannot LISTEN on "{self._database}", and polls for now: '
            self._troubles.begin("listen", line + first_line(error))
            self._next_attempt = time.monotonic() + _CONNECT_AGAIN_AFTER
            self.close()

    def _await_notification(self, listener: BaseDatabaseWrapper, timeout: float) -> None:
        driver, deadline = listener.connection, time.monotonic() + timeout
        with selectors.DefaultSelector() as selector:
            selector.register(driver.fileno(), selectors.EVENT_READ)
            while not selector.select(min(deadline - time.monotonic(), _INTERRUPT_CHECK_INTERVAL)):
                if self._interrupt.is_set() or time.monotonic() >= deadline:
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
