"""What the tasks did, and the gates they wait at, in files: both outlive Redis."""

import json
import os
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


def middleware(handle):
    def describe(call):
        token = around.set([call.subscriber, [record.offset for record in call.records]])
        try:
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

    def open_gate(self, key):
        (self.folder / key).touch()
