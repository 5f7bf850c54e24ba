import io
import re
from dataclasses import dataclass

import pytest
from django.core.management import CommandError, call_command

from eventbus.declare import registry
from eventbus.declare.events import named_events
from eventbus.declare.subscribers import declared

PRELUDE = """\
import dataclasses, enum, msgspec
from datetime import *
from decimal import Decimal
from typing import *
from uuid import UUID, uuid4
from msgspec import Meta, Struct
from eventbus import *

class OrderEvent(Event, aggregate="order", key="order_id"):
    order_id: str
"""
HANDLER = """
@Subscriber("billing").handler("order")
def invoice(event: OrderEvent): ...
"""


@dataclass
class Result:
    output: str
    error: str | None

    @property
    def breaks(self):
        return self._findings("BREAK")

    @property
    def warnings(self):
        return self._findings("WARNING")

    def _findings(self, level):
        """Each as its subject, and who is harmed."""
        found = re.findall(
            rf"^{level} (.*)\n +(Today|The deployed|The service|\w+)", self.output, re.M
        )
        return [(subject.replace(", field ", " "), who) for subject, who in found]


def contracts(*arguments):
    output = io.StringIO()
    try:
        call_command("eventbus", "contracts", *map(str, arguments), stdout=output)
    except CommandError as error:
        return Result(output.getvalue(), str(error))
    return Result(output.getvalue(), None)


def placed(*fields, options="", before=""):
    """The source of the event "order.placed"."""
    options = options if options.startswith("name=") else f'name="order.placed", {options}'
    body = "".join(f"    {line}\n" for each in fields or ["pass"] for line in each.splitlines())
    return f"{before}\nclass Placed(OrderEvent, {options}):\n{body}"


@pytest.fixture
def release(declare, configure, monkeypatch, tmp_path):
    """Replaces the project's code and settings. The current folder is an empty one."""
    monkeypatch.chdir(tmp_path)

    def run(source, *, handled=True, **settings):
        configure(**settings)
        declared.handlers.clear()
        declared.subscribers.clear()
        earlier = set(named_events())
        declare(source + HANDLER * handled, prelude=PRELUDE)
        own = [cls for cls in named_events() if cls not in earlier]
        monkeypatch.setattr(registry, "named_events", lambda: own)

    return run


@pytest.fixture
def change(release):
    """Locks one release, and checks the next against it."""

    def run(old, new, **settings):
        release(old, **settings)
        assert contracts("write", "--accept").error is None
        release(new, **settings)
        result = contracts("check")
        assert bool(result.error) == bool(result.breaks), result
        return result

    return run
