import sys
import textwrap
import types
import uuid

import pytest
from celery import Celery, _state

from eventbus.declare import registry
from eventbus.declare.events import named_events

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
def only_own_declarations(request, monkeypatch):
    """Hides the handlers and the events of other tests, but not the events of the test's module."""
    foreign = {cls for cls in named_events() if cls.__module__ != request.module.__name__}
    foreign |= {cls for cls in named_events() if "<locals>" in cls.__qualname__}
    monkeypatch.setattr(
        registry, "named_events", lambda: (cls for cls in named_events() if cls not in foreign)
    )
    with registry.isolated():
        yield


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
