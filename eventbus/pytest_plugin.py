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
def bus(request: pytest.FixtureRequest) -> Iterator["Bus"]:
    """Publishes, schedules and handles events in the test's own thread and transaction."""
    try:
        request.getfixturevalue("db")
    except pytest.FixtureLookupError:
        pytest.fail("The bus fixture needs pytest-django. Run: pip install pytest-django", False)
    from eventbus.testing import Bus

    with Bus(twice=request.config.getoption("eventbus_twice")) as bus:
        yield bus
