"""What type checkers make of a user's code. Each line marked `# wrong` must be refused."""

import json
import re
import subprocess
import sys

import pytest

from tests.spawning import ROOT

CODE = """\
from collections.abc import Coroutine
from datetime import timedelta
from decimal import Decimal
from typing import Any, assert_type

from eventbus import Change, Envelope, Event, RetryPolicy, Subscriber, handler, publish, schedule
from eventbus.sagas import Saga, on, on_timeout
from eventbus.testing import Bus


class OrderEvent(Event, aggregate="order", key="order_id"):
    order_id: str


class Placed(OrderEvent, name="order.placed", aliases=["placed"]):
    note: str | None = None
    total: Decimal


class Paid(OrderEvent, name="order.paid"):
    pass


@handler("order", dedupe=True, retry=RetryPolicy(attempts=3))
def invoice(event: Placed) -> int:
    assert_type(event.total, Decimal)
    event.totl  # wrong
    event.total = Decimal(0)  # wrong
    return 1


search = Subscriber("search", start="latest", concurrency=4)


@search.handler("order", batch=500)
async def index(envelopes: list[Envelope[Placed | Paid]]) -> None:
    assert_type(envelopes[0].event, Placed | Paid)
    assert_type(envelopes[0].idempotency_key, str)
    envelopes[0].event.total  # wrong


@handler
def bare(event: Placed | Paid) -> int:
    return 1


@search.handler
async def bare_coroutine(event: Paid) -> None: ...


@handler(dedupe=True)
def with_options(event: Placed) -> str:
    return ""


@search.handler(batch=10)
def batch(events: list[Paid]) -> None: ...


def copy(change: Change[Placed], bus: Bus) -> None:
    assert_type(change.after, Placed | None)
    assert_type(bus.published, list[Event])
    bus.advance(30)  # wrong


class Checkout(Saga):
    states = ("paying", "done")

    @on(Placed, starts=True)
    def placed(self, event: Placed) -> None:
        assert_type(self.key, str)
        self.goto("paying", timeout=timedelta(minutes=30))
        self.goto("paying", timeout=30)  # wrong
        self.placed(Paid(order_id="o-1"))  # wrong
        self.unpaid(event)  # wrong

    @on_timeout("paying")
    def unpaid(self) -> None:
        self.finish("done")


on(Placed, if_missing="drop")  # wrong
on("order.placed")  # wrong

placed = Placed(order_id="o-1", total=Decimal(1))
assert_type(invoice(placed), int)
pending: Coroutine[Any, Any, None] = index([])
assert_type(bare(placed), int)
assert_type(with_options(placed), str)
pending = bare_coroutine(Paid(order_id="o-1"))
assert_type(publish(placed), str)
schedule(placed, delay=timedelta(minutes=1))

Placed(order_id="o-1")  # wrong
Placed(order_id=1, total=Decimal(1))  # wrong
Paid("o-1")  # wrong
invoice(Paid(order_id="o-1"))  # wrong
publish({"order_id": "o-1"})  # wrong
schedule(placed, delay=30)  # wrong
bare("o-1")  # wrong
batch([placed])  # wrong
handler(3)  # wrong
handler(retries=3)  # wrong
search.handler(on_failure="drop")  # wrong
handler("order", retries=3)  # wrong
handler("order", on_failure="drop")  # wrong
Subscriber("audit", ordering="offset")  # wrong
"""
WRONG = {number for number, line in enumerate(CODE.splitlines(), 1) if line.endswith("# wrong")}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "handlers.py").write_text(CODE)
    return tmp_path


def output_of(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True).stdout


def test_mypy_sees_fields_and_signatures_without_a_plugin(folder):
    options = ["--strict", "--config-file=", f"--cache-dir={ROOT}/.mypy_cache/user"]
    output = output_of(sys.executable, "-m", "mypy", *options, "handlers.py", cwd=folder)
    refused = re.findall(r"^handlers.py:(\d+): error", output, re.MULTILINE)
    assert set(map(int, refused)) == WRONG, output


def test_pyright_sees_fields_and_signatures(folder, node_modules):
    pyright = node_modules / ".bin" / "pyright"
    output = output_of(pyright, "--outputjson", "--pythonpath", sys.executable, ".", cwd=folder)
    errors = [d for d in json.loads(output)["generalDiagnostics"] if d["severity"] == "error"]
    assert {each["range"]["start"]["line"] + 1 for each in errors} == WRONG, output
