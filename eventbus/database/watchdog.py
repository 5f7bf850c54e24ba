"""Ends a wait for a database that has gone silent. No driver has a timeout for that."""

import os
import threading
import time

from django.db.backends.base.base import BaseDatabaseWrapper

from eventbus.database import drivers

_CHECK_EVERY = 0.5


class Watchdog:
    """One thread for the process, which sleeps while no connection is being waited for."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._deadlines: dict[BaseDatabaseWrapper, float] = {}
        self._interrupted: set[BaseDatabaseWrapper] = set()
        self._thread: threading.Thread | None = None
        self._is_asleep = False

    def start(self, connection: BaseDatabaseWrapper, seconds: float) -> None:
        """Interrupts the connection unless `stop` is called within `seconds`."""
        drivers.note_socket(connection)
        with self._changed:
            self._deadlines[connection] = time.monotonic() + seconds
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=self._run, name="eventbus-database-watchdog", daemon=True
                )
                self._thread.start()
            if self._is_asleep:
                self._changed.notify()

    def stop(self, connection: BaseDatabaseWrapper) -> bool:
        """Returns whether it was interrupted."""
        with self._changed:
            self._deadlines.pop(connection, None)
            was_interrupted = connection in self._interrupted
            self._interrupted.discard(connection)
            return was_interrupted

    def _run(self) -> None:
        while True:
            with self._changed:
                self._is_asleep = True
                self._changed.wait_for(lambda: self._deadlines)
                self._is_asleep = False
            slept_from = time.monotonic()
            time.sleep(_CHECK_EVERY)
            # After a freeze of this process, the answer may be waiting unread.
            if (now := time.monotonic()) - slept_from < 4 * _CHECK_EVERY:
                self._interrupt_overdue(now)

    def _interrupt_overdue(self, now: float) -> None:
        # Under the lock, so that the waiting thread cannot close the socket meanwhile.
        with self._changed:
            for connection, deadline in list(self._deadlines.items()):
                if now >= deadline and drivers.interrupt(connection):
                    del self._deadlines[connection]
                    self._interrupted.add(connection)


watchdog = Watchdog()
