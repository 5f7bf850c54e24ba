"""Trouble that may pass is said once when it begins, and once when it ends."""

import logging


class Troubles:
    """Thread-safe without a lock, so that a fork cannot leave one held."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._present: dict[str, dict[str, object]] = {}

    def begin(self, subject: str, line: str, *, kind: str = "") -> None:
        """Silent if the subject already has this kind of trouble."""
        mine = object()
        if self._present.setdefault(subject, {}).setdefault(kind, mine) is mine:
            self._logger.warning("%s", line)

    def end(self, subject: str, line: str) -> None:
        if self._present.pop(subject, None):
            # As loud as the beginning, or a log of warnings would show an outage without an end.
            self._logger.warning("%s", line)

    def __contains__(self, subject: str) -> bool:
        return subject in self._present
