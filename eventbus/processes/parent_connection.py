"""A child's socket to its parent. The parent sends a word a line, and the child JSON lines.

The parent says "stop" instead of sending a signal. Ctrl-C and systemd already signal every process,
and a second signal would force the exit.
"""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Literal, Self, cast

import msgspec

from eventbus.database.retrying import close_connections
from eventbus.processes.supervisor import ServiceGaveUp

logger = logging.getLogger("eventbus")

CHILD_VARIABLE = "EVENTBUS_CHILD"
"""In a child's environment: its number, a colon, and its end of the socket."""

GAVE_UP = 3
"""The exit status of a child that would only fail again if it were restarted."""

STOP = "stop"
Question = Literal["started", "live", "ready", "idle", "own", "shared"]
"""The last two ask for metrics: the process's own, and those that are the same in every child."""


class ChildAnswer(msgspec.Struct, frozen=True):
    question: Question
    reasons: list[str] = []
    """Why it is not live, ready or idle."""
    samples: Sequence[tuple[str, tuple[str, ...], float]] = ()
    """Each metric's name, labels and value."""


class ParentConnection:
    """A service that stops, and so stops the child, when the parent says so or has exited."""

    name = "The link to the parent"

    def __init__(self, number: int, channel: socket.socket) -> None:
        self.number = number
        self._socket = channel
        self._sending = threading.Lock()
        self._stopping = threading.Event()
        self.never_idle: ServiceGaveUp | None = None
        """Why the child stopped, if a service found that it can never become idle."""

    @classmethod
    def inherited(cls) -> Self | None:
        """None unless this is a child. It unsets the variable, so that subprocesses lack it."""
        if not (text := os.environ.pop(CHILD_VARIABLE, None)):
            return None
        number, descriptor = map(int, text.split(":"))
        os.set_inheritable(descriptor, False)
        return cls(number, socket.socket(fileno=descriptor))

    def listen(self, answer: Callable[[Question], ChildAnswer]) -> None:
        """Answers the parent's questions, on other threads, until the process exits."""
        threading.Thread(target=self._listen, args=[answer], daemon=True).start()

    def run(self) -> None:
        self._stopping.wait()

    def stop(self) -> None:
        self._stopping.set()

    def is_idle(self) -> bool:
        return True

    def _listen(self, answer: Callable[[Question], ChildAnswer]) -> None:
        told_to_stop = False
        with contextlib.suppress(OSError):
            for line in self._socket.makefile():
                if (word := line.strip()) == STOP:
                    told_to_stop = True
                    self.stop()
                else:
                    arguments = answer, cast(Question, word)
                    threading.Thread(target=self._reply, args=arguments, daemon=True).start()
        if told_to_stop:
            # The parent would have waited for us, unless a second signal forced it out.
            os._exit(1)
        logger.warning("Process %d has lost its parent, so it finishes and exits.", self.number)
        self.stop()

    def _reply(self, answer: Callable[[Question], ChildAnswer], question: Question) -> None:
        try:
            line = msgspec.json.encode(answer(question)) + b"\n"
        except ServiceGaveUp as reason:
            self.never_idle = reason
            self.stop()
            return
        finally:
            close_connections()
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(line)
