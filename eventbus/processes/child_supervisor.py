"""The parent's side of a child process: starting it, talking to it, and restarting it."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import Future

import msgspec
from django.utils.autoreload import get_child_arguments

from eventbus.core.retry import backoff
from eventbus.processes.parent_connection import (
    CHILD_VARIABLE,
    GAVE_UP,
    STOP,
    ChildAnswer,
    Question,
)
from eventbus.processes.supervisor import ServiceGaveUp

logger = logging.getLogger("eventbus")

_FIRST_WAIT = 0.5
_LONGEST_WAIT = 30.0
_RESET_BACKOFF_AFTER = 60.0
_MAX_EXITS_UNTIL_IDLE = 5
_IDLE_ANSWER_TIMEOUT = 30.0
# A child that is still loading Django has no handler for Ctrl-C, and nothing to finish.
_CLEAN_EXITS = (0, -signal.SIGINT, -signal.SIGTERM)


class ChildProcess:
    """Runs our own command line again. A fork would inherit old code and broken clients."""

    def __init__(self, number: int) -> None:
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = subprocess.Popen(
                get_child_arguments(),
                env={**os.environ, CHILD_VARIABLE: f"{number}:{child_socket.fileno()}"},
                pass_fds=[child_socket.fileno()],
            )
        self.pid = self._process.pid
        self._lock = threading.Lock()
        self._pending: dict[Question, Future[ChildAnswer]] = {}
        self._exited = False
        self._started = self.ask("started")
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def is_up(self) -> bool:
        """It has loaded Django, and not exited."""
        return self._started.done() and not self._exited

    def ask(self, question: Question) -> Future[ChildAnswer]:
        """Does not block. A pending question is not sent again, so the socket never fills."""
        with self._lock:
            if self._exited:
                refusal = Future[ChildAnswer]()
                refusal.set_exception(ChildProcessError())
                return refusal
            if question not in self._pending:
                self._pending[question] = Future()
                self._send(question)
            return self._pending[question]

    def stop(self) -> None:
        with self._lock:
            self._send(STOP)

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> int:
        status = self._process.wait()
        with self._lock:
            self._exited = True
            # What a handler has forked may still hold the other end.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            while self._pending:
                self._pending.popitem()[1].set_exception(ChildProcessError())
        return status

    def _send(self, word: str) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(f"{word}\n".encode())

    def _listen(self) -> None:
        # A child that is killed may leave half a line.
        with contextlib.suppress(OSError, msgspec.DecodeError), self._socket.makefile("rb") as file:
            for line in file:
                answer = msgspec.json.decode(line, type=ChildAnswer)
                with self._lock:
                    if asked := self._pending.pop(answer.question, None):
                        asked.set_result(answer)


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class ChildSupervisor:
    """A service that keeps one child running, and never two at once.

    With `reloading`, a child that fails is replaced when the code changes. With `until_idle`, the
    command must end, so it gives up on a child that keeps exiting.
    """

    def __init__(
        self, number: int, *, reloading: bool, until_idle: bool, stop_timeout: float
    ) -> None:
        self.name = f"Process {number}"
        self.child: ChildProcess | None = None
        self.restarts = 0
        self._number = number
        self._reloading = reloading
        self._until_idle = until_idle
        self._stop_timeout = stop_timeout
        self._changed = threading.Condition()
        self._stopping = self._outdated = False

    def run(self) -> None:
        exits = 0
        while child := self._start():
            began = time.monotonic()
            status = child.wait()
            ending = _describe_exit(status)
            if self._stopping:
                if status not in _CLEAN_EXITS:
                    raise ServiceGaveUp(f"it {ending}.")
                return
            if self._outdated:
                continue
            if self._reloading and status > 0:
                logger.error("%s %s. It starts again when the code changes.", self.name, ending)
                self._wait_to_restart(None)
                continue
            if status == GAVE_UP:
                raise ServiceGaveUp("it gave up, for the reason above.")
            exits = 1 if time.monotonic() - began > _RESET_BACKOFF_AFTER else exits + 1
            if self._until_idle and exits == _MAX_EXITS_UNTIL_IDLE:
                raise ServiceGaveUp(f"it has died {exits} times in a row, and last {ending}.")
            wait = backoff(exits, _FIRST_WAIT, _LONGEST_WAIT)
            line = f"{self.name} (pid {child.pid}) {ending}. It starts again in {wait:g} s."
            logger.log(logging.ERROR if status else logging.INFO, "%s", line)
            self._wait_to_restart(wait)
            self.restarts += 1

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._stop_child()

    def reload(self) -> None:
        with self._changed:
            self._outdated = True
            self._stop_child()

    def is_idle(self) -> bool:
        try:
            child = self.child
            return child is not None and not child.ask("idle").result(_IDLE_ANSWER_TIMEOUT).reasons
        except (ChildProcessError, TimeoutError):
            return False

    def _start(self) -> ChildProcess | None:
        with self._changed:
            if self._stopping:
                return None
            self._outdated = False
            self.child = ChildProcess(self._number)
        logger.info("%s has started, with pid %d.", self.name, self.child.pid)
        return self.child

    def _stop_child(self) -> None:
        self._changed.notify()
        if self.child is not None:
            self.child.stop()
            deadline = threading.Timer(self._stop_timeout, self.child.kill)
            deadline.daemon = True
            deadline.start()

    def _wait_to_restart(self, seconds: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._outdated, seconds)
