"""A broker of the user's own, named by BACKEND."""

import re
import sys

import pytest
from django.core.checks import run_checks

from eventbus.brokers import Capabilities, broker_for
from eventbus.conf import get_connection
from tests.acceptance.site import Site
from tests.brokers.sqlite_backend import SqliteBroker

SQLITE = "tests.brokers.sqlite_backend.connect"
NAMES = 'EVENTBUS["default"]["BACKEND"] names'


@pytest.fixture
def check(configure, only_own_declarations):
    def messages(backend, url="acme://ada:hunter2@127.0.0.1:1", **keys):
        configure(URL=url, BACKEND=backend, **keys)
        return [f"{each.id} {each.msg} {each.hint}" for each in run_checks(tags=["eventbus"])]

    return messages


@pytest.mark.parametrize("scheme", ["acme", "kafka"])
def test_it_serves_the_connection_whatever_the_scheme_and_is_made_once(check, scheme):
    assert check(SQLITE, f"{scheme}://somewhere") == []
    broker = broker_for(get_connection())
    assert type(broker) is SqliteBroker
    assert broker_for(get_connection()) is broker


def test_declarations_are_checked_against_its_capabilities(check):
    (line,) = check(SQLITE, TOPICS={"order": {"PARTITIONS": 6}})
    assert re.match(r"eventbus.E040 .* a topic on acme:// has at most 1", line)


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("nowhere.connect", "cannot be imported: No module named 'nowhere'."),
        ("tests.brokers.sqlite_backend.conect", 'does not define a "conect" attribute/class.'),
        ("connect", "cannot be imported: connect doesn't look like a module path."),
        (".pulsar.connect", "cannot be imported: "),
        ("", "cannot be imported: "),
        ("tests.brokers.sqlite_backend", "cannot be called."),
    ],
)
def test_a_wrong_path_is_named(check, path, problem):
    (line,) = check(path)
    assert line.startswith(f'eventbus.E008 {NAMES} "{path}", which ')
    assert problem in line
    assert line.endswith("a function `connect(connection)` that returns a Broker.")


def test_a_function_in_place_of_its_path_is_refused(check):
    (line,) = check(SqliteBroker)
    assert line.startswith('eventbus.E003 EVENTBUS["default"]["BACKEND"] has a wrong value.')


def returns_nothing(connection):
    pass


def takes_nothing():
    pass


def refuses(connection):
    raise ValueError(f"{connection.url} has no tenant.")


class Unfenced(SqliteBroker):
    capabilities = Capabilities(fencing=True)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        (
            "returns_nothing",
            "whose result, of type NoneType, lacks `capabilities = Capabilities(...)`, "
            "`consumer()`, `producer()`, `admin()`. Return an object that implements",
        ),
        ("Unfenced", "whose result, of type Unfenced, lacks `fenced_producer()`."),
        ("takes_nothing", "which raised TypeError: takes_nothing() takes 0 positional arguments"),
        ("refuses", "which raised ValueError: acme://127.0.0.1:1 has no tenant. It is called"),
    ],
)
def test_a_wrong_result_is_explained_without_the_login(check, name, problem):
    (line,) = check(f"{__name__}.{name}")
    assert line.startswith(f'eventbus.E009 {NAMES} "{__name__}.{name}", {problem}')


@pytest.mark.parametrize("scheme", ["acme", "memory"])
def test_a_projects_tests_cannot_reach_it_by_accident(configure, settings, scheme):
    configure(URL=f"{scheme}://somewhere", BACKEND=SQLITE)
    del settings.EVENTBUS_REAL_BROKER_IN_TESTS
    with pytest.raises(AssertionError, match="tried to reach the real broker at somewhere"):
        broker_for(get_connection()).producer()


def test_a_project_publishes_and_consumes_through_it(tmp_path, spawn):
    urls = f"file://{tmp_path}/broker", f"sqlite:///{tmp_path}/site.sqlite3"
    site = Site(tmp_path / "site", spawn, *urls)
    handlers = """
        @handler("order")
        def step(event: Stepped):
            print("handled", event.order_id, event.step)
    """
    site.install(handlers, BACKEND=SQLITE, TOPICS={"order": {"PARTITIONS": 1}})
    site.run("eventbus", "topics", "apply")
    script = """
from eventbus import publish
from tests.acceptance.probe import Stepped
for step in range(3):
    publish(Stepped(order_id="o-1", step=step), outbox=False)
"""
    site.run("shell", "-c", script)

    first, second = (site.run("consume", "--until-idle") for _ in range(2))

    assert re.findall(r"handled (.*)", first) == ["o-1 0", "o-1 1", "o-1 2"]
    assert "handled o-1" not in second


@pytest.fixture
def run_contract(spawn, tmp_path):
    def run(backend, *arguments):
        variables = {
            "EVENTBUS_TEST_BACKEND": backend,
            "EVENTBUS_TEST_BACKEND_URL": f"file://{tmp_path}/broker",
            "EVENTBUS_REQUIRE_SERVICES": None,
        }
        command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *arguments]
        process = spawn([*command, "tests/brokers/contract"], env=variables)
        return process.wait(240), process.output

    return run


def test_the_contract_suite_runs_on_it_alone_and_skips_what_it_cannot_do(run_contract):
    status, output = run_contract(SQLITE)

    assert status == 0
    outcomes = dict(re.findall(r"::(test_\S+) (PASSED|SKIPPED)", output))
    assert all("backend" in name.partition("[")[2] for name in outcomes)
    assert outcomes["test_groups_do_not_share_progress[backend]"] == "PASSED"
    assert outcomes["test_a_group_can_start_at_a_time[backend]"] == "SKIPPED"
    assert "the backend lacks seek_by_time" in output
    assert list(outcomes.values()).count("PASSED") >= 28


class Forgetful(SqliteBroker):
    def __init__(self, connection):
        super().__init__(connection.address)

    def commit(self, group, topic, level):
        pass


def test_the_contract_suite_fails_a_backend_that_loses_commits(run_contract):
    status, output = run_contract(f"{__name__}.Forgetful", "-k", "begins_at_the_commit")

    assert status == 1
    assert "assert [0, 1, 2, 3, 4, 5, ...] == [3, 4, 5, 6, 7, 8, ...]" in output
