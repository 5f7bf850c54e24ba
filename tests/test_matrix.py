"""The other tests, again, on each database and version that the docs name."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.services import Unavailable
from tests.services.conda import conda_program
from tests.spawning import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

WITH_A_DATABASE = [
    *("tests/admin", "tests/consumer", "tests/database", "tests/operations", "tests/outbox"),
    *("tests/scheduler", "tests/store", "tests/testing", "tests/executors/test_calls.py"),
    *("tests/executors/test_connections.py", "tests/executors/test_dedupe.py", "tests/sagas"),
]
ON_EACH_VERSION = [
    *("tests", "--ignore=tests/acceptance", "--ignore=tests/chaos", "--ignore=tests/library"),
    *("--ignore=tests/simulation", "--ignore=tests/services"),
    *("tests/acceptance/test_main_job.py", "tests/acceptance/test_silent_peers.py"),
]
VERSIONS = {
    "lowest": (
        "3.11",
        [
            "django==5.2",
            "confluent-kafka==2.12.0",
            "celery==5.5.0",
            "redis==5.2.0",
            "msgspec==0.20.0",
        ],
    ),
    "newest": ("3.14", ["django~=6.1.0"]),
}


@pytest.fixture
def run_tests(spawn, kafka, redis_server, postgres, nats):
    def run(python, arguments, **more):
        servers = {each.variable(): each.url for each in (kafka, redis_server, postgres, nats)}
        command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
        command += ["-n", "3", "--dist", "loadfile"]
        process = spawn(command, env={**servers, **more, "PYTEST_XDIST_WORKER": None})
        assert process.wait(2300) == 0, process.describe(150)

    return run


@pytest.mark.parametrize("database", ["sqlite", "mariadb", "mysql"])
def test_on_each_database(request, run_tests, database):
    variables, wanted = {"EVENTBUS_TEST_DATABASE": database}, "not slow and not postgres"
    if database == "sqlite":
        wanted += " and not row_locks"
    else:
        server = request.getfixturevalue(database)
        variables[server.variable()] = server.url

    run_tests(sys.executable, ["-m", wanted, *WITH_A_DATABASE], **variables)


@pytest.mark.parametrize("name", VERSIONS)
def test_on_each_version(tmp_path, run_tests, name):
    version, pins = VERSIONS[name]
    try:
        base = conda_program(f"python={version}", "python")
    except Unavailable as error:
        pytest.skip(str(error))
    uv, python = find_uv_bin(), tmp_path / "venv/bin/python"
    subprocess.run([uv, "venv", "--python", base, tmp_path / "venv"], check=True)
    install = [uv, "pip", "install", "--python", python, "--editable", f"{ROOT}[demo,dev]", *pins]
    subprocess.run(install, check=True)

    run_tests(python, ["-m", "not slow", *ON_EACH_VERSION])
