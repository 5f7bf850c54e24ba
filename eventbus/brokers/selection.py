"""Which broker a connection gets: its BACKEND, its URL's adapter, or in tests a substitute."""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn

from django.conf import settings
from django.utils.module_loading import import_string

from eventbus.brokers.base import Broker, Capabilities
from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.text import first_line

# Each module has `connect(connection) -> Broker`, and is imported only when it is used.
_ADAPTERS = {
    "kafka": "eventbus.brokers.kafka",
    "database": "eventbus.brokers.database",
    "embedded": "eventbus.brokers.embedded",
    "memory": "eventbus.brokers.memory",
    "nats": "eventbus.brokers.jetstream",
}

overrides: list[Callable[[Connection], Broker]] = []
"""The test bus adds itself here. The last entry serves every connection."""


def broker_for(connection: Connection) -> Broker:
    """Return the connection's broker, which is made once. It touches no network."""
    broker = _connect(connection)
    if overrides:
        return overrides[-1](connection)
    is_real = connection.backend is not None or connection.scheme != "memory"
    if is_real and _tests_forbid_real_brokers():
        return _ForbiddenBroker(broker.capabilities, connection.address)
    return broker


@functools.cache
def _connect(connection: Connection) -> Broker:
    if connection.backend is not None:
        return _connect_backend(connection.backend, connection)
    if connection.scheme not in _ADAPTERS:
        raise ConfigurationError(
            "E005",
            f'{connection.setting("URL")} has the unknown scheme "{connection.scheme}".',
            # memory:// is for tests: it loses the events that a relay has taken from the outbox.
            suggest(connection.scheme, _ADAPTERS.keys() - {"memory"}),
        )
    if connection.scheme == "nats" and find_spec("nats") is None:
        problem = f"{connection.setting('URL')} names NATS, but nats-py is not installed."
        raise ConfigurationError("E005", problem, "Run: pip install nats-py")
    broker: Broker = import_module(_ADAPTERS[connection.scheme]).connect(connection)
    return broker


def _connect_backend(path: str, connection: Connection) -> Broker:
    culprit = f'{connection.setting("BACKEND")} names "{path}"'
    wanted = "Give the dotted path of a function `connect(connection)` that returns a Broker."
    try:
        connect = import_string(path)
    except Exception as error:
        problem = f"{culprit}, which cannot be imported: {_reason(error, connection)}."
        raise ConfigurationError("E008", problem, wanted) from error
    if not callable(connect):
        raise ConfigurationError("E008", f"{culprit}, which cannot be called.", wanted)
    try:
        broker: Broker = connect(connection)
    except Exception as error:
        raise ConfigurationError(
            "E009",
            f"{culprit}, which raised {type(error).__name__}: {_reason(error, connection)}.",
            "It is called with the connection's settings, and must not touch the network.",
        ) from error
    if missing := _missing_members(broker):
        raise ConfigurationError(
            "E009",
            f"{culprit}, whose result, of type {type(broker).__name__}, "
            f"lacks {', '.join(missing)}.",
            "Return an object that implements eventbus.brokers.Broker.",
        )
    return broker


def _reason(error: Exception, connection: Connection) -> str:
    """The error's first line, without the URL's login."""
    reason = first_line(error).rstrip(".")
    return reason.replace(f"{connection.login}@", "") if connection.login else reason


def _missing_members(broker: object) -> list[str]:
    missing, methods = [], ["consumer", "producer", "admin"]
    capabilities = getattr(broker, "capabilities", None)
    if not isinstance(capabilities, Capabilities):
        missing.append("`capabilities = Capabilities(...)`")
    elif capabilities.fencing:
        methods.append("fenced_producer")
    return missing + [
        f"`{name}()`" for name in methods if not callable(getattr(broker, name, None))
    ]


def _tests_forbid_real_brokers() -> bool:
    # Every runner calls `setup_test_environment`, which also stops Django sending real mail.
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    in_tests = hasattr(state, "saved_data")
    return in_tests and not getattr(settings, "EVENTBUS_REAL_BROKER_IN_TESTS", False)


class _ForbiddenBroker:
    """Fails a test that uses a real broker without having asked for one."""

    def __init__(self, capabilities: Capabilities, address: str) -> None:
        self.capabilities = capabilities
        self._address = address

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        # Not a BrokerError, which callers would take for an outage and wait out.
        raise AssertionError(
            f"A test tried to reach the real broker at {self._address}. Give it the "
            "`bus` fixture or eventbus.testing.BusMixin. If it needs that broker, set "
            "EVENTBUS_REAL_BROKER_IN_TESTS = True for it."
        )

    consumer = producer = fenced_producer = admin = _refuse
