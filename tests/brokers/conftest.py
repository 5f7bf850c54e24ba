import contextlib
import logging

import pytest

from tests.brokers.brokers import BACKEND_URL, DATABASES, world_on
from tests.brokers.databases import log_database
from tests.brokers.world import World, unique


@pytest.fixture
def open_world():
    """`open_world(url, **options)`"""
    with contextlib.ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(contextlib.closing(World(url, **options)))


@pytest.fixture(scope="module")
def _log_urls(django_db_blocker):
    """The URL of each kind of database that the module's tests have used, and their clean-up."""
    stack = contextlib.ExitStack()
    yield {}, stack
    with django_db_blocker.unblock():
        stack.close()


@pytest.fixture
def log_url(request, _log_urls, tmp_path_factory, django_db_blocker):
    """`log_url(kind)` is a database broker's URL, which a module's tests share."""
    urls, stack = _log_urls

    def url_of(kind):
        if kind not in urls:
            if kind == "sqlite":
                url = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.sqlite3"
            else:
                server = request.getfixturevalue(kind)
                url = server.create_database()
                stack.callback(server.drop_database, url)
            urls[kind] = stack.enter_context(log_database(unique(kind).replace(".", "_"), url))
        return urls[kind]

    with django_db_blocker.unblock():
        yield url_of


@pytest.fixture
def world(request):
    """Parametrize it with `tests.brokers.brokers`."""
    if request.param == "backend":
        url = BACKEND_URL
    elif request.param in DATABASES:
        url = request.getfixturevalue("log_url")(request.param.removeprefix("database-"))
    elif request.param == "memory":
        url = f"memory://{unique('cluster')}"
    else:
        url = request.getfixturevalue(request.param.partition("-")[0]).url
    with contextlib.closing(world_on(request.param, url)) as world:
        yield world


@pytest.fixture
def said(caplog):
    """`said()` is what eventbus has logged above debug level."""
    caplog.set_level(logging.INFO, "eventbus")
    return lambda: [each.getMessage() for each in caplog.records if each.levelno > logging.DEBUG]
