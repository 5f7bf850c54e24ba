"""Retries database work that must not be skipped, for as long as it takes."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from django.db import connections, reset_queries

from eventbus.core.retry import backoff
from eventbus.declare.errors import ConfigurationError
from eventbus.text import first_line
from eventbus.troubles import Troubles

logger = logging.getLogger("eventbus")

T = TypeVar("T")

_FIRST_WAIT = 0.05
_LONGEST_WAIT = 2.0


class Abandoned(Exception):
    """`retry_forever` has given up, because its caller is closing."""


class Attempts:
    """Spaces out the attempts at each piece of database work, which is named by a subject.

    One thread makes the attempts. Any may read `troubles`.
    """

    def __init__(self, who: str) -> None:
        self._who = who
        self._failures: dict[object, tuple[int, float]] = {}
        """For each subject that is failing: how often in a row, and when it is due again."""
        self._troubles = Troubles(logger, level=logging.ERROR, end_level=logging.INFO)

    @property
    def troubles(self) -> list[str]:
        """What keeps failing, each as the rest of a sentence about the one who tries."""
        return [line.removeprefix(f"{self._who} ") for line in self._troubles.lines]

    def due_at(self, subject: object) -> float:
        """By `time.monotonic()`."""
        return self._failures.get(subject, (0, 0.0))[1]

    def is_due(self, subject: object) -> bool:
        return self.due_at(subject) <= time.monotonic()

    def forget(self, subject: object) -> None:
        self._failures.pop(subject, None)
        self._troubles.end(subject)

    def make(self, subject: object, what: str, action: Callable[[], object]) -> bool:
        """Returns whether `action` has succeeded. It is not tried before it is due."""
        failures, due_at = self._failures.get(subject, (0, 0.0))
        if time.monotonic() < due_at:
            return False
        try:
            action()
        except (Abandoned, ConfigurationError):
            raise
        except Exception as error:
            # The first failure is often just a connection that the server dropped while idle.
            if failures:
                line = f"{self._who} cannot {what}, and keeps trying: {explain(error)}"
                self._troubles.begin(subject, line)
                logger.debug("Its traceback:", exc_info=True)
            close_connections()
            wait = backoff(failures + 1, _FIRST_WAIT, _LONGEST_WAIT)
            self._failures[subject] = failures + 1, time.monotonic() + wait
            return False
        self._failures.pop(subject, None)
        self._troubles.end(subject, f"{self._who} can {what} again.")
        reset_queries()
        return True


def retry_forever(who: str, what: str, action: Callable[[], T], closed: threading.Event) -> T:
    """Makes attempts until one succeeds. Raises `Abandoned` once `closed` is set."""
    attempts, results = Attempts(who), []
    while not attempts.make(what, what, lambda: results.append(action())):
        if closed.wait(attempts.due_at(what) - time.monotonic()):
            raise Abandoned
    return results[0]


def close_connections() -> None:
    with contextlib.suppress(Exception):
        connections.close_all()


def explain(error: Exception) -> str:
    line = f"{type(error).__name__}: {first_line(error)[:300]}"
    is_missing = "eventbus_" in line and ("no such table" in line or "exist" in line)
    return f"{line}. Run `manage.py migrate`." if is_missing else line
