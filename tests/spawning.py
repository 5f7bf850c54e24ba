"""Real processes that never outlive the test that started them."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

from tests.waiting import wait_until

ROOT = Path(__file__).resolve().parent.parent
# Its input ends only when we die, which covers a pytest that is itself killed.
KILL_GROUP_AT_END_OF_INPUT = 'read _; kill -s KILL -- "-$0"'


class Process:
    """A command in its own process group, with stdout and stderr in the file `log`.

    `env` is laid over our environment, and a value of None removes a variable. Other keywords go
    to Popen. After `close()`, nothing of the group is left.
    """

    def __init__(self, command, log, *, env=None, cwd=ROOT, **popen):
        self.command = [str(word) for word in command]
        self.log = Path(log)
        variables = {**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})}
        with self.log.open("wb") as output:
            self.popen = subprocess.Popen(
                self.command,
                env={name: str(value) for name, value in variables.items() if value is not None},
                cwd=cwd,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **popen},
            )
        self.pid = self.popen.pid
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", KILL_GROUP_AT_END_OF_INPUT, str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def returncode(self):
        return self.popen.poll()

    @property
    def running(self):
        return self.returncode is None

    def describe(self, lines=60):
        state = "running" if self.running else f"exit status {self.returncode}"
        tail = "\n".join(self.output.splitlines()[-lines:])
        return f"$ {shlex.join(self.command)}  ({state})\n{tail}"

    def wait_until(self, condition, timeout=60, message="the condition is false"):
        """Like `wait_until`, but fails at once if the process exits first."""
        __tracebackhide__ = True

        def holds():
            exited = not self.running
            value = condition()
            if exited and not value:
                raise AssertionError(f"The process exited, and {message}\n{self.describe()}")
            return value

        return wait_until(holds, timeout, lambda: f"{message}\n{self.describe()}")

    def wait_for_line(self, text, timeout=60, *, count=1):
        """Return the `count`th line that holds `text`, a string or a compiled pattern."""
        __tracebackhide__ = True
        pattern = re.compile(re.escape(text)) if isinstance(text, str) else text

        def lines():
            return [line for line in self.output.splitlines() if pattern.search(line)][count - 1 :]

        return self.wait_until(lines, timeout, f"{count} line(s) with {text!r} never came")[0]

    def wait(self, timeout=60):
        """Return the exit status."""
        __tracebackhide__ = True
        wait_until(lambda: not self.running, timeout, lambda: f"no exit\n{self.describe()}")
        return self.returncode

    def signal(self, number, *, group=False):
        """Signal the process, or with `group` its children too, as a terminal's Ctrl-C does."""
        if not group:
            self.popen.send_signal(number)
        elif self._watchdog.returncode is None:  # After close(), the id may be someone else's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def stop(self, timeout=60):
        """SIGTERM; returns the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self):
        """kill -9 of the whole group."""
        self.signal(signal.SIGKILL, group=True)
        return self.popen.wait()

    def close(self):
        self.kill()
        self._watchdog.kill()
        self._watchdog.wait()
        self._watchdog.stdin.close()
