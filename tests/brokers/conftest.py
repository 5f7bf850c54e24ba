import contextlib
import logging

import pytest

from tests.brokers.brokers import BACKEND_URL, world_on
from tests.brokers.world import World, unique


@pytest.fixture
def open_world():
    """`open_world(url, **options)`"""
    with contextlib.ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(contextlib.closing(World(url, **options)))


@pytest.fixture
def world(request):
    """Parametrize it with `tests.brokers.brokers`."""
    if request.param == "backend":
        url = BACKEND_URL
    elif request.param == "memory":
        url = f"memory://{unique('cluster')}"
    else:
        url = request.getfixturevalue(request.param.partition("-")[0]).url
    with contextlib.closing(world_on(request.param, url)) as world:
        yield world


@pytest.fixture
def said(caplog):
    """`said()` is what eventbus has logged above debug level."""
    caplog.set_level(logging.INFO, "eventbus")
    return lambda: [each.getMessage() for each in caplog.records if each.levelno > logging.DEBUG]
