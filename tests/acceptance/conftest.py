import pytest

from tests.acceptance.site import Site


@pytest.fixture
def broker(kafka):
    """brokers.py has another, for modules that run on each broker."""
    return kafka


@pytest.fixture
def site(tmp_path, broker, postgres_url, redis_server, spawn):
    site = Site(tmp_path / "site", spawn, broker.url, postgres_url, redis_server.url)
    if broker.url == "database://":
        site.log = broker
    return site
