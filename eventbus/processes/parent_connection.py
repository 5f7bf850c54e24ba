"""The child's side."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self, cast

import msgspec
from django.core.management.base import CommandError

from eventbus.consumer.service import SubscriberService
from eventbus.database.retrying import close_connections
from eventbus.management.services import are_idle, run_until_stopped
from eventbus.operations.metrics.inspector import Inspector
from eventbus.processes.channel import GAVE_UP, STOP, VARIABLE, Answer, Question
from eventbus.processes.supervisor import Service, Stopped

logger = logging.getLogger("eventbus")


class ParentConnection:
    """A service that ends, and so ends the others, when the parent says so or is gone."""

    name = "The link to the parent"

    def __init__(self, number: int, channel: socket.socket) -> None:
        self.number = number
        self._channel = channel
        self._sending = threading.Lock()
        self._released = threading.Event()
        self._never_idle: Stopped | None = None

    @classmethod
    def inherited(cls) -> Self | None:
        """None unless this process is a child. What a handler starts will not pass for one."""
        if not (text := os.environ.pop(VARIABLE, None)):
            return None
        number, descriptor = map(int, text.split(":"))
        os.set_inheritable(descriptor, False)
        return cls(number, socket.socket(fileno=descriptor))

    def serve(self, subscribers: Sequence[SubscriberService], services: Sequence[Service]) -> None:
        """Runs `services`, and answers the parent until the process exits."""
        answer = partial(_answer, Inspector(subscribers), services)
        threading.Thread(target=self._listen, args=[answer], daemon=True).start()
        try:
            run_until_stopped([*services, self], until_idle=False)
        except CommandError as error:
            if any(each.loop.stopped_by for each in subscribers):
                error.returncode = GAVE_UP
            raise
        if self._never_idle is not None:
            raise CommandError(str(self._never_idle), returncode=GAVE_UP)

    def run(self) -> None:
        self._released.wait()

    def stop(self) -> None:
        self._released.set()

    def is_idle(self) -> bool:
        return True

    def _listen(self, answer: Callable[[Question], Answer]) -> None:
        told_to_stop = False
        with contextlib.suppress(OSError):
            for line in self._channel.makefile():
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

    def _reply(self, answer: Callable[[Question], Answer], question: Question) -> None:
        try:
            line = msgspec.json.encode(answer(question)) + b"\n"
        except Stopped as reason:
            self._never_idle = reason
            self.stop()
            return
        finally:
            close_connections()
        with self._sending, contextlib.suppress(OSError):
            self._channel.sendall(line)


def _answer(inspector: Inspector, services: Sequence[Service], question: Question) -> Answer:
    match question:
        case "started":
            return Answer(question)
        case "live":
            return Answer(question, inspector.why_not_live())
        case "ready":
            return Answer(question, inspector.why_not_ready())
        case "idle":
            return Answer(question, [] if are_idle(services) else ["It has work."])
        case "own":
            return Answer(question, samples=inspector.own_samples())
        case "shared":
            return Answer(question, samples=inspector.shared_samples())
