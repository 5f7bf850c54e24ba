"""The parent's side of one child process, from its start to its exit."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import Future

import msgspec
from django.utils.autoreload import get_child_arguments

from eventbus.processes.channel import STOP, VARIABLE, Answer, Question


class Child:
    """It runs our own command line afresh: a fork would inherit old code and broken clients."""

    def __init__(self, number: int) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                get_child_arguments(),
                env={**os.environ, VARIABLE: f"{number}:{theirs.fileno()}"},
                pass_fds=[theirs.fileno()],
            )
        self.pid = self._process.pid
        self._lock = threading.Lock()
        self._asked: dict[Question, Future[Answer]] = {}
        self._gone = False
        self._started = self.ask("started")
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def is_up(self) -> bool:
        """It has loaded Django, and not exited."""
        return self._started.done() and not self._gone

    def ask(self, question: Question) -> Future[Answer]:
        """A question is open only once at a time, so the socket never fills."""
        with self._lock:
            if self._gone:
                (refusal := Future[Answer]()).set_exception(ChildProcessError())
                return refusal
            if question not in self._asked:
                self._asked[question] = Future()
                self._say(question)
            return self._asked[question]

    def stop(self) -> None:
        with self._lock:
            self._say(STOP)

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> int:
        status = self._process.wait()
        with self._lock:
            self._gone = True
            # What a handler has forked may still hold the other end.
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)
            self._channel.close()
            while self._asked:
                self._asked.popitem()[1].set_exception(ChildProcessError())
        return status

    def _say(self, word: str) -> None:
        with contextlib.suppress(OSError):
            self._channel.sendall(f"{word}\n".encode())

    def _listen(self) -> None:
        # A child that is killed may leave half a line.
        with contextlib.suppress(OSError, msgspec.DecodeError), self._channel.makefile("rb") as up:
            for line in up:
                answer = msgspec.json.decode(line, type=Answer)
                with self._lock:
                    if asked := self._asked.pop(answer.question, None):
                        asked.set_result(answer)


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
