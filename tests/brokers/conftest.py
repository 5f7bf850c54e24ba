import contextlib
import logging

import pytest

from tests.brokers.world import World, unique


@pytest.fixture
def open_world():
    """`open_world(url, **options)`"""
    with contextlib.ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(contextlib.closing(World(url, **options)))


@pytest.fixture
def world(request, open_world):
    """Parametrize it with `tests.brokers.brokers`."""
    if request.param == "memory":
        return open_world(f"memory://{unique('cluster')}")
    if request.param == "nats":
        return open_world(request.getfixturevalue("nats").url)
    url = request.getfixturevalue("kafka").url
    if request.param == "kafka-consumer":
        return open_world(url, **{"group.protocol": "consumer"})
    return open_world(url, **{"heartbeat.interval.ms": 100})


@pytest.fixture
def said(caplog):
    """`said()` is what eventbus has logged above debug level."""
    caplog.set_level(logging.INFO, "eventbus")
    return lambda: [each.getMessage() for each in caplog.records if each.levelno > logging.DEBUG]
