"""What a parent and its child say over their socket: a word a line down, JSON a line up.

The parent never signals a child to stop. Ctrl-C and systemd signal every process themselves, and a
second signal would force the exit.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

VARIABLE = "EVENTBUS_CHILD"
"""In a child's environment: its number, a colon, and its end of the socket."""

GAVE_UP = 3
"""The exit status of a child that would only fail again if it were restarted."""

STOP = "stop"
Question = Literal["started", "live", "ready", "idle", "own", "shared"]


class Answer(msgspec.Struct, frozen=True):
    question: Question
    reasons: list[str] = []
    """Why it is not live, ready or idle."""
    samples: Sequence[tuple[str, tuple[str, ...], float]] = ()
    """Each metric's name, labels and value."""
