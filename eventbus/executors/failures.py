"""Turns a handler's exception into a `Failure`."""

import traceback

from eventbus.core.retry import GiveUp, RetryAfter, RetryPolicy
from eventbus.core.work import Failure
from eventbus.declare.errors import Mistake
from eventbus.formats.printable import printable
from eventbus.ports.format import DecodeError

MAX_TEXT = 2_000
MAX_TRACEBACK = 32_000


def failure_of(error: BaseException, policy: RetryPolicy) -> Failure:
    """Its text and traceback are bounded, and safe to store and to send."""
    asked = error.seconds if isinstance(error, RetryAfter) else None
    hopeless = isinstance(error, GiveUp | DecodeError | Mistake)
    try:
        text = str(error)
    except Exception:
        text = "(its message cannot be printed)"
    lines = [printable(line, MAX_TEXT) for line in traceback.format_exception(error)]
    return Failure(
        kind=type(error).__name__,
        text=printable(text, MAX_TEXT),
        traceback=printable("".join(lines), MAX_TRACEBACK),
        retry=asked is not None or (not hopeless and isinstance(error, policy.on)),
        retry_after=asked,
        exception=error,
    )
