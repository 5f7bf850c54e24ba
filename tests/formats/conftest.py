from contextlib import closing

import pytest

from tests.formats.stand_in import StandIn


@pytest.fixture
def registry():
    with closing(StandIn()) as stand_in:
        yield stand_in
