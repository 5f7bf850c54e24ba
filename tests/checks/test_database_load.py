import pytest
from django.core import checks

from eventbus import Subscriber, signals
from eventbus.checks import database_load as module
from eventbus.checks.database_load import database_load
from eventbus.consumer.config import subscriber_configs
from tests.consumer.conftest import Tick
from tests.isolating import isolated_declarations


@pytest.fixture
def load(settings, monkeypatch):
    monkeypatch.setattr(module, "MOST_DEFAULT_THREADS", 6)
    monkeypatch.setattr(signals.delivery_failed, "receivers", [])
    monkeypatch.setattr(signals.dead_lettered, "receivers", [])

    def count(subscribers=1, *, kind="function", timeout=None, given=None, **options):
        base = {"URL": "kafka://host:9092", "SERVICE": "t", "OUTBOX_DATABASES": ["default"]}
        settings.EVENTBUS = {"default": base | (given or {})}
        for number in range(subscribers):

            def function(event: Tick): ...

            async def coroutine(event: Tick): ...

            declare = Subscriber(f"s{number}", **options).handler(name="h", timeout=timeout)
            declare(function if kind == "function" else coroutine)
        found = database_load(subscriber_configs())
        return found.handlers, found.spare, found.own

    with isolated_declarations():
        yield count


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, (32, 0, 15)),
        ({"subscribers": 10}, (32, 27, 42)),
        ({"subscribers": 40}, (32, 78, 132)),
        ({"given": {"THREADS": 8}}, (8, 0, 15)),
        ({"subscribers": 2, "timeout": 5}, (32, 64, 18)),
        ({"subscribers": 2, "concurrency": 4}, (8, 0, 18)),
        ({"subscribers": 2, "concurrency": 4, "timeout": 5}, (8, 32, 18)),
        ({"kind": "coroutine", "timeout": 5}, (38, 0, 15)),
        ({"kind": "coroutine", "concurrency": 4}, (10, 0, 15)),
        ({"given": {"URL": "database://", "JOURNAL_DAYS": 1}}, (32, 0, 23)),
    ],
)
def test_the_count(load, case, expected):
    assert load(**case) == expected


def test_a_receiver_of_failures_may_query(load):
    def receiver(**arguments): ...

    signals.dead_lettered.connect(receiver)

    assert load(2) == (32, 16, 20)


def test_the_deployment_check_states_it_and_fails_nothing(load):
    load(2)

    found = checks.run_checks(tags=["eventbus"], include_deployment_checks=True)

    (message,) = (each for each in found if each.id == "eventbus.I001")
    assert message.level == checks.INFO
    assert message.msg == (
        "Each consume process opens at most 66 database connections: 32 for handlers, 16 more if "
        "handlers hang, and up to 18 for eventbus's own work."
    )
