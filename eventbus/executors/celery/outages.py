"""What is logged and shown while Redis or Celery's broker is not answering."""

import logging

from eventbus.text import printable

logger = logging.getLogger("eventbus.celery")


class Outage:
    """Logs one line when a server stops answering, and one when it is back.

    It is back once every `caller` that failed has succeeded, since a server can take one kind of
    request and refuse another.
    """

    def __init__(self, what: str, meanwhile: str) -> None:
        self._what = what
        self._meanwhile = meanwhile
        self._lines: dict[str, str] = {}

    @property
    def trouble(self) -> str | None:
        """One line that says what is wrong, for as long as it is."""
        return next(iter(self._lines.copy().values()), None)

    def failed(self, error: BaseException, caller: str = "") -> None:
        line = f"{self._what} is unavailable: {_cause(error)}."
        is_new = not self._lines
        self._lines[caller] = line
        if is_new:
            logger.warning("%s %s", line, self._meanwhile)

    def over(self, caller: str = "") -> None:
        if self._lines.pop(caller, None) and not self._lines:
            logger.info("%s is back.", self._what)


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).split())
    if text.startswith("No master found"):
        # redis-py goes on to print each Sentinel's client, in some versions with its password.
        text = text.partition(" : ")[0]
    return printable(text, 300).rstrip(".") or type(error.__cause__ or error).__name__
