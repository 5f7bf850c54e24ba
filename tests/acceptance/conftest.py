import pytest

from tests.acceptance.site import Site
from tests.spawning import Process


@pytest.fixture(scope="session")
def _migrated_template(postgres, tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("template"), postgres.create_database()
    processes = []

    def spawn(command, **options):
        processes.append(Process(command, folder / "migrate.log", **options))
        return processes[-1]

    try:
        Site(folder / "site", spawn, "memory://", url).install("")
    finally:
        for process in processes:
            process.close()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def migrated_url(postgres, _migrated_template):
    """A new database with eventbus's tables. A copy costs far less than `migrate` does."""
    url = postgres.create_database(copy_of=_migrated_template)
    yield url
    postgres.drop_database(url)


@pytest.fixture
def broker(kafka):
    """brokers.py has another, for modules that run on each broker."""
    return kafka


@pytest.fixture
def site(tmp_path, broker, migrated_url, redis_server, spawn):
    site = Site(tmp_path / "site", spawn, broker.url, migrated_url, redis_server.url, migrated=True)
    if broker.url == "database://":
        site.log = broker
    return site
