import contextlib

import pytest

from tests.acceptance.site import Site
from tests.spawning import Process


@pytest.fixture(scope="module")
def new_site(tmp_path_factory, kafka):
    """`new_site(database_url)` gives a `Site` that lasts for the module."""
    folder, processes = tmp_path_factory.mktemp("producers"), []
    with contextlib.ExitStack() as stack:

        def spawn(command, **options):
            processes.append(Process(command, folder / f"{len(processes)}.log", **options))
            return stack.enter_context(processes[-1])

        yield lambda database_url: Site(folder / "site", spawn, kafka.url, database_url)


@pytest.fixture(scope="module")
def module_database(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)
