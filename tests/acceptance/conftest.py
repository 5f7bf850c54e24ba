import pytest

from tests.acceptance.site import Site


@pytest.fixture
def site(tmp_path, kafka, postgres_url, redis_server, spawn):
    return Site(tmp_path / "site", spawn, kafka.url, postgres_url, redis_server.url)
