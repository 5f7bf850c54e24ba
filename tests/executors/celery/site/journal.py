"""What the tasks did, and the gates they wait at, in files: both outlive Redis."""

import json
import os
import signal
import time
from contextvars import ContextVar
from pathlib import Path

around = ContextVar("around", default=None)


def note(what, event=None, **facts):
    where = {"key": event.key, "number": event.number} if event else {}
    with (Path(os.environ["JOURNAL"]) / "journal").open("a") as file:
        file.write(json.dumps({"what": what, **where, "pid": os.getpid(), **facts}) + "\n")


def wait_at(gate):
    while not (Path(os.environ["JOURNAL"]) / gate).exists():
        time.sleep(0.02)


def freeze_once(key, place):
    """Stops this process, if the test has asked for that with `Journal.freeze`."""
    wish = Path(os.environ["JOURNAL"]) / f"freeze {key} in {place}"
    if wish.exists():
        wish.unlink()
        os.kill(os.getpid(), signal.SIGSTOP)


def middleware(handle):
    def describe(call):
        token = around.set([call.subscriber, [record.offset for record in call.records]])
        try:
            key = call.records[0].key.decode()
            freeze_once(key, "middleware")
            if key == "slow middleware":
                wait_at(key)
            return handle(call)
        finally:
            around.reset(token)

    return describe


class Journal:
    def __init__(self, folder):
        self.folder = folder
        self._file = folder / "journal"
        self._file.touch()

    def entries(self, key, what=None):
        lines = self._file.read_text().split("\n")[:-1]
        found = [entry for entry in map(json.loads, lines) if entry.get("key") == key]
        return [entry for entry in found if what in (None, entry["what"])]

    def story(self, key):
        return [f"{entry['what']} {entry['number']}" for entry in self.entries(key)]

    def freeze(self, key, place):
        (self.folder / f"freeze {key} in {place}").touch()

    def open_gate(self, key):
        (self.folder / key).touch()
