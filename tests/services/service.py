"""What every test service has in common."""

import os
import random
import shutil
import signal
import socket
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from tests.spawning import Process

HOST = "127.0.0.1"


class Unavailable(Exception):
    """A service is not installed. The message says what to install."""


def free_port():
    """A loopback port below the ephemeral range, so no client takes it during a restart."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        if is_free(port):
            return port


def is_free(port):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def cache_folder():
    """Where what the tests download is kept between runs."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eventbus"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def find_program(name, package, also_in=()):
    folders = [*map(str, also_in), os.environ.get("PATH", ""), "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise Unavailable(f"{name} is not installed (Debian package: {package})")


class Service:
    """A server on a loopback port. It keeps its port and its data until `close()`."""

    name: str
    url_template: str
    ready_line: str
    stop_signal = signal.SIGTERM

    def __init__(self, *, port=None):
        self.host = HOST
        self.port = port or free_port()
        self.url = self.url_template.format(self.address)
        self.folder = None
        self.process = None
        self._ours = True

    @classmethod
    def running_at(cls, url):
        """A server that others use too: it has the helpers, but cannot be stopped."""
        parts = urlsplit(url)
        if not (parts.hostname and parts.port):
            example = cls.url_template.format(f"{HOST}:PORT")
            raise ValueError(f"{cls.variable()} must look like {example}")
        service = cls(port=parts.port)
        service.host, service.url, service._ours = parts.hostname, url, False
        return service

    @classmethod
    def variable(cls):
        """The environment variable that points the tests at a running server."""
        return f"EVENTBUS_TEST_{cls.name.upper()}"

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    @property
    def running(self):
        return self.process is not None and self.process.running

    def command(self):
        raise NotImplementedError

    def prepare(self):
        """Fill the new folder, before the first start."""

    def warm_up(self):
        """Finish starting, after the ready line."""

    def spawn(self, command, log):
        return Process(command, self.folder / log, cwd=self.folder)

    def run(self, command, timeout=180):
        """Run a set-up command to its end."""
        with self.spawn(command, "setup.log") as process:
            assert process.wait(timeout) == 0, process.describe()

    def start(self):
        """Returns once the server answers. Does nothing if it is running."""
        self._require_ours()
        if self.running:
            return self
        if self.process:
            self.process.close()
        if self.folder is None:
            self.folder = Path(tempfile.mkdtemp(prefix=f"eventbus-{self.name}-"))
            self.prepare()
        self.process = self.spawn(self.command(), "server.log")
        self.process.wait_for_line(self.ready_line, timeout=180)
        self.warm_up()
        return self

    def stop(self):
        """A clean shutdown."""
        self._end(self.stop_signal)

    def kill(self):
        """A crash."""
        self._end(signal.SIGKILL)

    def restart(self):
        self.stop()
        return self.start()

    def close(self):
        """End the server and delete its data."""
        self.kill()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder = self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *error):
        self.close()

    def _end(self, number):
        self._require_ours()
        if self.process:
            with self.process:
                self.process.signal(number)
                self.process.wait(120)

    def _require_ours(self):
        if not self._ours:
            raise RuntimeError(
                f"Other tests use this {self.name}. "
                f"To stop and start one, use the private_{self.name} fixture."
            )
