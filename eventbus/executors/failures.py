"""Turns a handler's exception into a `Failure`."""

import traceback

from eventbus.core.retry import Defer, GiveUp, RetryAfter, RetryPolicy
from eventbus.core.work import Failure
from eventbus.database.waits import is_connection_limit, note_shortage
from eventbus.declare.errors import ConfigurationError
from eventbus.formats.base import DecodeError
from eventbus.text import printable

MAX_TEXT = 2_000
MAX_TRACEBACK = 32_000
_WAIT_FOR_A_CONNECTION = 0.5


class NotBegun(Exception):
    """The handler was not called, for a reason that has nothing to do with its event."""


class OwnershipLapsed(NotBegun):
    """The partition may have another owner by now, so the delivery goes back to its lane."""


class InboxLocked(NotBegun):
    """Another transaction is writing the delivery's inbox row, so the delivery waits."""


def failure_of(error: BaseException, policy: RetryPolicy) -> Failure:
    """Its text and traceback are bounded, and safe to store and to send."""
    if isinstance(error, Defer):
        text = f"The handler asked to be called again in {error.seconds:g} s."
        return Failure("Defer", text, retry_after=error.seconds, deferred=True, requested=True)
    retry_after = error.seconds if isinstance(error, RetryAfter) else None
    is_permanent = isinstance(error, GiveUp | DecodeError | ConfigurationError)
    try:
        text = str(error)
    except Exception:
        text = "(its message cannot be printed)"
    if lacks_connection := is_connection_limit(error):
        note_shortage()
        retry_after = _WAIT_FOR_A_CONNECTION
    lines = [printable(line, MAX_TEXT) for line in traceback.format_exception(error)]
    return Failure(
        kind=type(error).__name__,
        text=printable(text, MAX_TEXT),
        traceback=printable("".join(lines), MAX_TRACEBACK),
        retry=retry_after is not None or (not is_permanent and isinstance(error, policy.on)),
        retry_after=retry_after,
        exception=error,
        deferred=lacks_connection or isinstance(error, NotBegun),
    )
