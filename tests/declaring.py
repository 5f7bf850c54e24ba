import fcntl
import os
import selectors
import shutil
import socket
import subprocess
import sys
import textwrap
import types
import uuid
from pathlib import Path

import pytest
from celery import Celery, _state

NPM_PACKAGES = ["@asyncapi/specs@6.11.1", "pyright@1.1.414"]
PRELUDE = """\
from celery import shared_task
from django.db import transaction
from eventbus import *

class OrderEvent(Event, aggregate="order", key="order_id"):
    order_id: str

class Placed(OrderEvent, name="order.placed"):
    total: int = 0

class Paid(OrderEvent, name="order.paid"):
    pass

billing = Subscriber("billing")
"""


@pytest.fixture
def celery_app(monkeypatch):
    """The current app, which has no tasks but the test's."""
    monkeypatch.setattr(_state, "_on_app_finalizers", set())
    monkeypatch.setattr(_state._tls, "current_app", _state._tls.current_app)
    with Celery(uuid.uuid4().hex, broker="redis://127.0.0.1:1/0", fixups=[]) as app:
        yield app


@pytest.fixture
def declare(only_own_declarations, celery_app, monkeypatch):
    """Imports source as the module `shop`, after PRELUDE."""

    def run(source, *, postponed=False, prelude=PRELUDE):
        monkeypatch.setitem(sys.modules, "shop", module := types.ModuleType("shop"))
        future = "from __future__ import annotations\n" if postponed else ""
        exec(future + prelude + textwrap.dedent(source), vars(module))
        return module

    return run


@pytest.fixture
def configure(settings):
    """Sets the default connection, with these keys over the least that it needs."""

    def run(**keys):
        settings.EVENTBUS = {"default": {"URL": "kafka://127.0.0.1:1", "SERVICE": "shop", **keys}}

    run()
    return run


@pytest.fixture(scope="session")
def node_modules():
    """AsyncAPI's official schemas and pyright, fetched once by npm."""
    if shutil.which("npm") is None:
        pytest.skip("needs npm")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eventbus"
    folder = cache / "-".join(["npm", *(name.rpartition("@")[2] for name in NPM_PACKAGES)])
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            options = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(["npm", "install", *options, *NPM_PACKAGES], check=True)
            (folder / "complete").touch()
    return folder / "node_modules"


class Listeners(dict):
    """Ports that answer nothing, and tell whether anyone has connected."""

    def add(self):
        server = socket.create_server(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
        self[address] = server
        return address

    def called(self):
        with selectors.DefaultSelector() as selector:
            for address, server in self.items():
                selector.register(server, selectors.EVENT_READ, address)
            return [key.data for key, _ in selector.select(0)]


@pytest.fixture
def listeners():
    yield (servers := Listeners())
    for server in servers.values():
        server.close()
