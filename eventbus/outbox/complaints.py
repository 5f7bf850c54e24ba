"""Warnings about trouble that lasts."""

import logging
import time

from eventbus.text import printable

_REPEAT_AFTER = 30.0
_LONGEST = 2000


def first_line(error: Exception) -> str:
    """Of a database's error, whose other lines quote the statement."""
    return str(error).strip().partition("\n")[0]


class Complaints:
    """Each subject is logged at once, and then only now and again."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._quiet_until: dict[str, float] = {}

    def make(self, subject: str, line: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until.get(subject, now):
            self._quiet_until[subject] = now + _REPEAT_AFTER
            self._logger.warning("%s", printable(line, _LONGEST))
