"""The `bus` fixture. pytest loads this before Django is set up, so it imports the rest late."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from eventbus.testing import Bus


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("eventbus").addoption(
        "--eventbus-twice",
        action="store_true",
        help="start every test with bus.twice = True, to find handlers that are not idempotent",
    )


@pytest.fixture
def bus(db: None, pytestconfig: pytest.Config) -> Iterator["Bus"]:
    """Publishes, schedules and handles events in the test's own thread and transaction."""
    # `db` has to be a parameter: by those, pytest-django knows to make the test database.
    from eventbus.testing import Bus

    with Bus(twice=pytestconfig.getoption("eventbus_twice")) as bus:
        yield bus
