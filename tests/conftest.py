"""Fixtures for real services and processes. docs/explain/contributing.md describes them."""

import contextlib
import os
import uuid

import dj_database_url
import pytest
from django.db import connections

from eventbus.declare import registry
from eventbus.declare.events import named_events
from tests.isolating import isolated_declarations
from tests.services import SERVICES, Kafka, MariaDB, MySQL, Nats, Postgres, Redis, Unavailable
from tests.services.kafka_cluster import KafkaCluster
from tests.services.proxy import Proxy
from tests.services.sharing import Borrower, Owner
from tests.spawning import Process

pytest_plugins = ["tests.declaring"]

SHARED = pytest.StashKey()
PROCESSES = pytest.StashKey()
SKIPPING_FORBIDDEN = os.environ.get("EVENTBUS_REQUIRE_SERVICES") == "1"
TEST_DATABASE = os.environ.get("EVENTBUS_TEST_DATABASE", "postgres")


def pytest_configure(config):
    config.addinivalue_line("markers", "postgres: Django's test database must be PostgreSQL")
    config.addinivalue_line("markers", "row_locks: Django's test database cannot be SQLite")
    config.addinivalue_line("markers", "slow: only `make test-all` runs it")
    if hasattr(config, "workerinput"):
        # Linux shares the CPU out by session, and every spawned process has one. In a single
        # session, all the workers and their proxies would get one share between them.
        os.setsid()
        config.stash[SHARED] = Borrower(config.workerinput["services"])
    else:
        config.stash[SHARED] = owner = Owner()
        config.add_cleanup(owner.close)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["services"] = node.config.stash[SHARED].serve()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = _forbid_skipping((yield))
    if report.failed:
        for process in item.stash.get(PROCESSES, []):
            with contextlib.suppress(FileNotFoundError):
                report.sections.append((f"Process {process.pid}", process.describe()))
    # A test of bad text may log a lone surrogate, which would crash its xdist worker.
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skipping((yield))


def _forbid_skipping(report):
    if SKIPPING_FORBIDDEN and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}. EVENTBUS_REQUIRE_SERVICES=1 forbids skipping."
    return report


@contextlib.contextmanager
def _skip_if_missing(kind):
    try:
        yield
    except Unavailable as error:
        pytest.skip(f"needs {kind.name}: {error}")


def _shared(kind, config):
    with _skip_if_missing(kind):
        return kind.running_at(config.stash[SHARED].url(kind.name))


@pytest.fixture(scope="session")
def kafka(pytestconfig):
    return _shared(Kafka, pytestconfig)


@pytest.fixture(scope="session")
def redis_server(pytestconfig):
    return _shared(Redis, pytestconfig)


@pytest.fixture(scope="session")
def postgres(pytestconfig):
    return _shared(Postgres, pytestconfig)


@pytest.fixture(scope="session")
def nats(pytestconfig):
    return _shared(Nats, pytestconfig)


@pytest.fixture(scope="session")
def mariadb(pytestconfig):
    return _shared(MariaDB, pytestconfig)


@pytest.fixture(scope="session")
def mysql(pytestconfig):
    return _shared(MySQL, pytestconfig)


@pytest.fixture
def proxy_to():
    """`proxy_to(server)` gives a Proxy that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda server, **options: stack.enter_context(
            contextlib.closing(Proxy(server, record=False, **options))
        )


@pytest.fixture
def postgres_url(postgres):
    """A new, empty database on the shared server."""
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@contextlib.contextmanager
def _service_starter():
    def start(service):
        with _skip_if_missing(service):
            return stack.enter_context(service)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def start_service():
    """`start_service(Kafka(properties=...))` gives the test a server of its own."""
    with _service_starter() as start:
        yield start


@pytest.fixture(scope="module")
def start_module_service():
    """Like `start_service`, for a fixture that a module's tests share."""
    with _service_starter() as start:
        yield start


@pytest.fixture
def private_kafka(start_service):
    # After kill -9, the broker cannot register again until its old session has lapsed.
    quick_return = {"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 300}
    return start_service(Kafka(properties=quick_return))


@pytest.fixture(scope="module")
def _module_kafka_cluster(start_module_service):
    return start_module_service(KafkaCluster())


@pytest.fixture
def kafka_cluster(_module_kafka_cluster):
    """Three brokers, all up. A module's tests share them, and may stop or silence any."""
    _module_kafka_cluster.heal()
    return _module_kafka_cluster


@pytest.fixture
def private_redis(start_service):
    return start_service(Redis())


@pytest.fixture
def private_postgres(start_service):
    return start_service(Postgres())


@pytest.fixture
def private_nats(start_service):
    return start_service(Nats())


@pytest.fixture
def spawn(request, tmp_path):
    """`spawn(command, env=..., cwd=...)` starts a Process, whose output a failing test shows."""
    processes = request.node.stash.setdefault(PROCESSES, [])

    def start(command, **options):
        processes.append(Process(command, tmp_path / f"process-{len(processes)}.log", **options))
        return processes[-1]

    yield start
    for process in reversed(processes):
        process.close()


@pytest.fixture
def only_own_declarations(request, monkeypatch):
    """Hides the handlers and the events of other tests, but not the events of the test's module."""
    foreign = {cls for cls in named_events() if cls.__module__ != request.module.__name__}
    foreign |= {cls for cls in named_events() if "<locals>" in cls.__qualname__}
    monkeypatch.setattr(
        registry, "named_events", lambda: (cls for cls in named_events() if cls not in foreign)
    )
    with isolated_declarations():
        yield


@pytest.fixture(autouse=True)
def _database_markers(request):
    if request.node.get_closest_marker("row_locks"):
        if TEST_DATABASE == "sqlite":
            pytest.skip("needs row locks: EVENTBUS_TEST_DATABASE is sqlite")
        request.getfixturevalue(TEST_DATABASE)
    if request.node.get_closest_marker("postgres"):
        if TEST_DATABASE != "postgres":
            pytest.skip(f"needs postgres: EVENTBUS_TEST_DATABASE is {TEST_DATABASE}")
        request.getfixturevalue("postgres")


@pytest.fixture(scope="session")
def django_db_modify_db_settings(pytestconfig, tmp_path_factory):
    """Each pytest process has its own databases: on the chosen server, else in SQLite files."""
    server = None
    if TEST_DATABASE != "sqlite":
        is_optional = TEST_DATABASE == "postgres" and not SKIPPING_FORBIDDEN
        with contextlib.suppress(Unavailable) if is_optional else contextlib.nullcontext():
            url = pytestconfig.stash[SHARED].url(TEST_DATABASE)
            server = SERVICES[TEST_DATABASE].running_at(url)
    with contextlib.ExitStack() as stack:
        for alias, database in connections.settings.items():
            name = f"test_{alias}_{uuid.uuid4().hex[:12]}"
            if server is None:
                database["TEST"]["NAME"] = str(tmp_path_factory.getbasetemp() / f"{name}.sqlite3")
                continue
            database.update({"OPTIONS": {}, **dj_database_url.parse(server.url)})
            database["TEST"]["NAME"] = name
            # Importing models has already made a connection object for SQLite.
            with contextlib.suppress(AttributeError):
                del connections[alias]
            # Django cannot drop a database that a stray thread still has open.
            stack.callback(server.drop_database, server.database_url(name))
        yield
