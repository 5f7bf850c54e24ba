"""Runs services on threads until a signal, a failure, or the end of the work."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Protocol

from eventbus.conf import Connection
from eventbus.database.retrying import close_connections
from eventbus.database.waits import use_own_connections

logger = logging.getLogger("eventbus")

_POLL_INTERVAL = 0.2


class Service(Protocol):
    """A subscriber, the relay, the scheduler: something that `consume` keeps running."""

    @property
    def name(self) -> str: ...

    def run(self) -> None:
        """Returns once it has been stopped. It rides out outages, and raises only to give up."""

    def stop(self) -> None:
        """Asks for a clean end, without waiting for it. Any thread may call it, at any time."""

    def is_idle(self) -> bool:
        """Whether all the work that exists now is done. Any thread may call it; it may wait."""


class ServiceGaveUp(Exception):
    """A service cannot go on. The message says why, so no traceback is logged."""


def stop_timeout_for(connections: Iterable[Connection]) -> float:
    """How long a clean stop may take: the wait for handlers, then the last commit and leaving."""
    return max((each.drain_timeout for each in connections), default=0) + 15


def supervise(
    services: Sequence[Service],
    *,
    until: Callable[[], bool] | None = None,
    stop_timeout: float = 30,
) -> list[str]:
    """Blocks until SIGTERM or SIGINT, until `until()` holds, or until a service ends.

    Then it gives the services `stop_timeout` seconds to stop. Returns a line for each that failed.
    """
    ending = threading.Event()
    failures: list[str] = []

    def run(name: str, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            if not isinstance(error, ServiceGaveUp):
                logger.exception("%s has crashed.", name)
            failures.append(f"{name} stopped: {error}")
        finally:
            ending.set()
            close_connections()

    def start(name: str, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=run, args=(name, work), name=name, daemon=True)
        thread.start()
        return thread

    def watch() -> None:
        use_own_connections()
        while not ending.wait(_POLL_INTERVAL):
            if until and until():
                return

    with _set_on_signal(ending):
        threads = [start(service.name, service.run) for service in services]
        if until is not None:
            start("The wait for idleness", watch)
        # Short waits: a signal that lands on another thread does not wake this one to handle it.
        while not ending.wait(_POLL_INTERVAL):
            pass
        for service in services:
            service.stop()
        deadline = time.monotonic() + stop_timeout
        for thread in threads:
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(_POLL_INTERVAL)
            if thread.is_alive():
                failures.append(f"{thread.name} did not stop within {stop_timeout:g} s.")
    return failures


@contextmanager
def _set_on_signal(ending: threading.Event) -> Iterator[None]:
    received: list[int] = []

    def on_signal(number: int, frame: FrameType | None) -> None:
        # The main thread may be holding any lock here, so this takes none.
        if received:
            os.write(2, b"Exiting at once. What was not committed will be delivered again.\n")
            os._exit(128 + number)
        received.append(number)
        threading.Thread(target=announce, daemon=True).start()

    def announce() -> None:
        logger.info("Finishing what is running. Send the signal again to exit at once.")
        ending.set()

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)
