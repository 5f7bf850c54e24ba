"""Which broker a project's tests get: the test bus's, or else none that is real."""

import sys
from collections.abc import Callable
from typing import NoReturn

from django.conf import settings

from eventbus.brokers.base import Broker, Membership, RebalanceListener
from eventbus.conf import Connection

stand_ins: list[Callable[[Connection], Broker]] = []
"""The last one serves every connection."""


def substitute(real: Broker, connection: Connection) -> Broker:
    if stand_ins:
        return stand_ins[-1](connection)
    if (
        _tests_are_running()
        and connection.scheme != "memory"
        and not getattr(settings, "EVENTBUS_REAL_BROKER_IN_TESTS", False)
    ):
        return _OutOfReach(real, connection)
    return real


def _tests_are_running() -> bool:
    """Every runner calls `setup_test_environment`, which is also what keeps real mail in."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


class _OutOfReach:
    def __init__(self, real: Broker, connection: Connection) -> None:
        self.capabilities = real.capabilities
        self._connection = connection

    def consumer(self, membership: Membership, listener: RebalanceListener) -> NoReturn:
        self._refuse()

    def producer(self) -> NoReturn:
        self._refuse()

    def fenced_producer(self, name: str, is_current: Callable[[], bool]) -> NoReturn:
        self._refuse()

    def admin(self) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        # Not a BrokerError, which callers would take for an outage and wait out.
        raise AssertionError(
            f"A test tried to reach the real broker at {self._connection.address}. Give it the "
            "`bus` fixture or eventbus.testing.BusMixin. If it needs that broker, set "
            "EVENTBUS_REAL_BROKER_IN_TESTS = True for it."
        )
