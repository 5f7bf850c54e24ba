"""Tries again, for as long as it takes, what must not be skipped."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from django.db import connections, reset_queries

logger = logging.getLogger("eventbus")

T = TypeVar("T")

_FIRST_WAIT = 0.05
_LONGEST_WAIT = 2.0


class Abandoned(Exception):
    """The subscriber, or the assignment that the work was for, has ended."""


def persist(who: str, what: str, action: Callable[[], T], closed: threading.Event) -> T:
    """Logs one line if `action` keeps failing, and one when it works again."""
    wait, told = _FIRST_WAIT, False
    while True:
        try:
            result = action()
        except Abandoned:
            raise
        except Exception as error:
            # The first failure is often just a connection that the server dropped while idle.
            if wait > _FIRST_WAIT and not told:
                told = True
                logger.error("%s cannot %s, and keeps trying: %s", who, what, explain(error))
                logger.debug("Its traceback:", exc_info=True)
            close_connections()
            if closed.wait(wait):
                raise Abandoned from error
            wait = min(wait * 2, _LONGEST_WAIT)
        else:
            if told:
                logger.info("%s can %s again.", who, what)
            reset_queries()
            return result


def close_connections() -> None:
    with contextlib.suppress(Exception):
        connections.close_all()


def explain(error: Exception) -> str:
    line = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    is_missing = "eventbus_" in line and ("no such table" in line or "exist" in line)
    return f"{line}. Run `manage.py migrate`." if is_missing else line
