"""Logs an outage once when it begins and once when it ends, however often work is retried."""

import logging
import math
import time
from dataclasses import dataclass, field

from eventbus.text import printable

REMINDER = 30.0
"""The usual `repeat_after`, for trouble whose end nobody notices."""


@dataclass
class _Trouble:
    lines: dict[str, str] = field(default_factory=dict)
    """What each source last said."""
    logged_at: dict[str, float] = field(default_factory=dict)
    """By kind."""


class Troubles:
    """What is wrong at present, by subject. It takes no lock, so a fork cannot leave one held.

    By default the end is as loud as the beginning, or a log of warnings would show no end.
    """

    def __init__(
        self,
        logger: logging.Logger,
        *,
        level: int = logging.WARNING,
        end_level: int = logging.WARNING,
        repeat_after: float = math.inf,
    ) -> None:
        self._logger = logger
        self._level = level
        self._end_level = end_level
        self._repeat_after = repeat_after
        self._present: dict[object, _Trouble] = {}

    @property
    def lines(self) -> list[str]:
        """The latest line about each subject."""
        said = (list(trouble.lines.values()) for trouble in list(self._present.values()))
        return [lines[0] for lines in said if lines]

    def begin(self, subject: object, line: str, *, kind: str = "", source: str = "") -> None:
        """Logs `line`, unless the subject already has this `kind` of trouble.

        Where a server can take one caller's requests and refuse another's, each names itself as
        the `source`. The trouble then lasts until all of them have ended it.
        """
        trouble, now = self._present.setdefault(subject, _Trouble()), time.monotonic()
        trouble.lines[source] = line = printable(line, 2000)
        last = trouble.logged_at.setdefault(kind, now)
        if last is now or now >= last + self._repeat_after:
            trouble.logged_at[kind] = now
            self._logger.log(self._level, "%s", line)

    def end(self, subject: object, line: str | None = None, *, source: str = "") -> None:
        """Logs `line`, if the subject was in trouble and no longer is."""
        if (trouble := self._present.get(subject)) is None:
            return
        trouble.lines.pop(source, None)
        has_ended = not trouble.lines and self._present.pop(subject, None) is not None
        if has_ended and line:
            self._logger.log(self._end_level, "%s", line)

    def __contains__(self, subject: object) -> bool:
        return subject in self._present
