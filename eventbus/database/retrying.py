"""Tries again, for as long as it takes, what must not be skipped."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from django.db import connections, reset_queries

from eventbus.declare.errors import ConfigurationError

logger = logging.getLogger("eventbus")

T = TypeVar("T")

_FIRST_WAIT = 0.05
_LONGEST_WAIT = 2.0


class Abandoned(Exception):
    """The subscriber, or the assignment that the work was for, has ended."""


@dataclass
class _Setback:
    wait: float = _FIRST_WAIT
    due_at: float = 0.0
    trouble: str | None = None


class Attempts:
    """Spaces out the attempts at each piece of database work, which is named by a subject.

    It logs one line when a subject keeps failing, and one when it works again. One thread makes
    the attempts; any may read `troubles`.
    """

    def __init__(self, who: str) -> None:
        self._who = who
        self._setbacks: dict[object, _Setback] = {}

    @property
    def troubles(self) -> list[str]:
        return [each.trouble for each in list(self._setbacks.values()) if each.trouble]

    def due_at(self, subject: object) -> float:
        """By `time.monotonic()`."""
        return setback.due_at if (setback := self._setbacks.get(subject)) else 0.0

    def forget(self, subject: object) -> None:
        self._setbacks.pop(subject, None)

    def make(self, subject: object, what: str, action: Callable[[], object]) -> bool:
        """Returns whether `action` has succeeded. It is not tried before it is due."""
        if time.monotonic() < self.due_at(subject):
            return False
        try:
            action()
        except (Abandoned, ConfigurationError):
            raise
        except Exception as error:
            self._failed(subject, what, error)
            return False
        if (setback := self._setbacks.pop(subject, None)) and setback.trouble:
            logger.info("%s can %s again.", self._who, what)
        reset_queries()
        return True

    def _failed(self, subject: object, what: str, error: Exception) -> None:
        # The first failure is often just a connection that the server dropped while idle.
        if setback := self._setbacks.get(subject):
            was_told = setback.trouble is not None
            setback.trouble = f"cannot {what}, and keeps trying: {explain(error)}"
            setback.wait = min(setback.wait * 2, _LONGEST_WAIT)
            if not was_told:
                logger.error("%s %s", self._who, setback.trouble)
                logger.debug("Its traceback:", exc_info=error)
        else:
            setback = self._setbacks[subject] = _Setback()
        close_connections()
        setback.due_at = time.monotonic() + setback.wait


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
    line = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    is_missing = "eventbus_" in line and ("no such table" in line or "exist" in line)
    return f"{line}. Run `manage.py migrate`." if is_missing else line
