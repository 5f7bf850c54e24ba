"""A test without the bus cannot reach a real broker, under either runner."""

import sys
from datetime import timedelta

import pytest
from django.test import TestCase
from django.utils import timezone

from eventbus import Event, publish
from eventbus.brokers import broker_for
from eventbus.conf import get_connection
from eventbus.outbox import PublishFailed, direct
from eventbus.testing import Bus, BusMixin
from tests.spawning import ROOT
from tests.waiting import wait_until

SETTINGS = """
INSTALLED_APPS = ["eventbus"]
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "real.sqlite3"}}}}
EVENTBUS = {{"default": {{"URL": "kafka://{address}", "SERVICE": "shop"}}}}
"""
TESTS = """
from django.test import TransactionTestCase
from eventbus import Event, publish
from eventbus.testing import BusMixin

class Rang(Event, aggregate="bell", name="rang"): ...

class TestA(BusMixin, TransactionTestCase):
    def setUp(self):
        publish(Rang(), outbox=False)

    def test_with_the_mixin(self):
        assert self.bus.published == [Rang()]

    def test_again_from_nothing(self):
        assert self.bus.published == [Rang()]

class TestB(TransactionTestCase):
    def test_forgetful(self):
        publish(Rang(), outbox=False)

def test_twice(bus):
    publish(Rang())
    assert (bus.twice, bus.published) == (True, [Rang()])
"""


class Knocked(Event, aggregate="door", name="knocked"):
    pass


@pytest.fixture
def run(listeners, tmp_path, spawn):
    (tmp_path / "settings.py").write_text(SETTINGS.format(address=listeners.add()))
    (tmp_path / "test_bell.py").write_text(TESTS)
    variables = {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": ROOT}
    return lambda *command: spawn([sys.executable, "-m", *command], env=variables, cwd=tmp_path)


def test_the_fixture_alone_brings_a_test_database(run, tmp_path):
    process = run("pytest", "--eventbus-twice", "test_bell.py::test_twice")
    assert process.wait(120) == 0
    assert not (tmp_path / "real.sqlite3").exists()


@pytest.mark.parametrize(
    ("runner", "summary"),
    [
        (["django", "test"], "FAILED (failures=1)"),
        (["pytest", "--eventbus-twice"], "1 failed, 3 passed"),
    ],
)
def test_only_the_forgetful_test_fails(run, listeners, runner, summary):
    process = run(*runner)

    assert process.wait(120) == 1
    assert summary in process.output
    assert f"A test tried to reach the real broker at {next(iter(listeners))}." in process.output
    assert listeners.called() == []


@pytest.fixture
def producers_end_with_the_test(monkeypatch):
    monkeypatch.setattr(direct, "_producers", made := {})
    yield
    for producer in made.values():
        producer.close()


@pytest.mark.django_db(transaction=True)
@pytest.mark.usefixtures("producers_end_with_the_test")
def test_opting_in_lasts_only_while_the_setting_does(listeners, configure, settings):
    configure(URL=f"kafka://{(address := listeners.add())}", PUBLISH_TIMEOUT=0.2)
    with pytest.raises(PublishFailed):
        publish(Knocked(), outbox=False)
    wait_until(lambda: listeners.called() == [address])

    del settings.EVENTBUS_REAL_BROKER_IN_TESTS
    with pytest.raises(AssertionError, match="EVENTBUS_REAL_BROKER_IN_TESTS = True"):
        publish(Knocked(), outbox=False)
    with pytest.raises(AssertionError, match="tried to reach the real broker"):
        broker_for(get_connection()).admin()


@pytest.mark.django_db
def test_the_bus_needs_no_schema_registry(listeners, configure, only_own_declarations):
    configure(
        SCHEMA_REGISTRY={"url": f"http://{listeners.add()}"},
        AGGREGATES={"door": {"FORMAT": "registry", "TOPIC": "doors", "SUBJECT": "doors"}},
    )
    with Bus() as bus:
        publish(Knocked())
        assert (bus.published, bus.records[0].topic) == ([Knocked()], "doors")
    assert (listeners.called(), get_connection().aggregate("door").format) == ([], "registry")


@pytest.mark.django_db
def test_the_clock_is_given_back(only_own_declarations):
    with Bus() as bus:
        bus.advance(timedelta(days=1))
        later = timezone.now()
    assert later - timezone.now() > timedelta(hours=23)


def test_the_mixin_in_the_wrong_place_is_refused():
    with pytest.raises(TypeError, match=r"Write class Late\(BusMixin, TestCase\)"):

        class Late(TestCase, BusMixin):
            pass
