"""The demo's processes, with their output in one stream."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path

from honcho.colour import get_colours  # type: ignore[import-untyped]
from honcho.printer import Message, Printer  # type: ignore[import-untyped]

_START_WITHIN = 120


class Processes:
    """They share a process group, whose leader kills it when we end, however we end.

    A terminal's Ctrl-C does not reach that group, so we can stop them in a sensible order.
    """

    def __init__(self) -> None:
        self._leader = subprocess.Popen(
            ["sh", "-c", "trap '' HUP; read _; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._printer = Printer(sys.stdout, width=len("consumer"))
        self._colours = get_colours()
        self._printing = threading.Lock()
        self._muted = False

    def start(self, name: str, command: str) -> None:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        child = self._children[name] = subprocess.Popen(
            ["sh", "-c", f"exec {command}"],
            env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=self._leader.pid,
        )
        arguments = name, child.stdout, next(self._colours)
        threading.Thread(target=self._relay, args=arguments, daemon=True).start()

    def say(self, text: str) -> None:
        with self._printing:
            print(text, flush=True)

    def wait_for_port(self, port: int) -> None:
        deadline = time.monotonic() + _START_WITHIN

        def is_open() -> bool:
            if time.monotonic() > deadline:
                sys.exit(f"Nothing listens on port {port} after {_START_WITHIN} s.")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        self.watch(until=is_open)

    def watch(self, until: Callable[[], bool] = lambda: False) -> None:
        """Ends the demo if a process exits."""
        while not until():
            exited = [name for name, child in self._children.items() if child.poll() is not None]
            time.sleep(0.2)  # Also lets its last words through.
            if exited:
                sys.exit(f'The "{exited[0]}" process has exited, so the demo stops.')

    def stop(self, *, gently: Iterable[str]) -> None:
        """The rest are killed afterwards, so these still have their servers while they finish."""
        self._muted = True
        try:
            for child in filter(None, map(self._children.get, gently)):
                child.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(10)
        finally:
            self._leader.communicate()
            for child in self._children.values():
                child.wait()

    def _relay(self, name: str, lines: Iterable[bytes], colour: str) -> None:
        for line in lines:
            if not self._muted:
                with self._printing:
                    now = datetime.now().astimezone()
                    self._printer.write(Message("line", line, now, name, colour))
