"""Keeps one child running."""

import logging
import signal
import threading
import time

from eventbus.core.retry import backoff
from eventbus.processes.channel import GAVE_UP
from eventbus.processes.child import Child, describe_exit
from eventbus.processes.supervisor import Stopped

logger = logging.getLogger("eventbus")

_FIRST_WAIT = 0.5
_LONGEST_WAIT = 30.0
_STEADY_AFTER = 60.0
_MOST_DEATHS_IN_A_JOB = 5
_IDLE_ANSWER_WITHIN = 30.0
# A child that is still loading Django has no handler for Ctrl-C, and nothing to finish.
_CLEAN_EXITS = (0, -signal.SIGINT, -signal.SIGTERM)


class ChildSupervisor:
    """A service. It starts a child only once the last one has exited.

    With `reloading`, a child that fails is replaced when the code changes. With `until_idle`, the
    job must end, so a child that keeps dying fails it.
    """

    def __init__(self, number: int, *, reloading: bool, until_idle: bool, patience: float) -> None:
        self.name = f"Process {number}"
        self.child: Child | None = None
        self.restarts = 0
        self._number = number
        self._reloading = reloading
        self._until_idle = until_idle
        self._patience = patience
        self._changed = threading.Condition()
        self._stopping = self._outdated = False

    def run(self) -> None:
        deaths = 0
        while child := self._start():
            began = time.monotonic()
            status = child.wait()
            ending = describe_exit(status)
            if self._stopping:
                if status not in _CLEAN_EXITS:
                    raise Stopped(f"it {ending}.")
                return
            if self._outdated:
                continue
            if self._reloading and status > 0:
                logger.error("%s %s. It starts again when the code changes.", self.name, ending)
                self._rest(None)
                continue
            if status == GAVE_UP:
                raise Stopped("it gave up, for the reason above.")
            deaths = 1 if time.monotonic() - began > _STEADY_AFTER else deaths + 1
            if self._until_idle and deaths == _MOST_DEATHS_IN_A_JOB:
                raise Stopped(f"it has died {deaths} times in a row, and last {ending}.")
            wait = backoff(deaths, _FIRST_WAIT, _LONGEST_WAIT)
            logger.log(
                logging.ERROR if status else logging.INFO,
                "%s (pid %d) %s. It starts again in %g s.",
                *(self.name, child.pid, ending, wait),
            )
            self._rest(wait)
            self.restarts += 1

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._dismiss()

    def reload(self) -> None:
        with self._changed:
            self._outdated = True
            self._dismiss()

    def is_idle(self) -> bool:
        try:
            child = self.child
            return child is not None and not child.ask("idle").result(_IDLE_ANSWER_WITHIN).reasons
        except (ChildProcessError, TimeoutError):
            return False

    def _start(self) -> Child | None:
        with self._changed:
            if self._stopping:
                return None
            self._outdated = False
            self.child = Child(self._number)
        logger.info("%s has started, with pid %d.", self.name, self.child.pid)
        return self.child

    def _dismiss(self) -> None:
        self._changed.notify()
        if self.child is not None:
            self.child.stop()
            deadline = threading.Timer(self._patience, self.child.kill)
            deadline.daemon = True
            deadline.start()

    def _rest(self, seconds: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._outdated, seconds)
