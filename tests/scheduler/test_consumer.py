"""A scheduler that is frozen, cut off or behind fires nothing that has been cancelled."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from eventbus import cancel, schedule
from eventbus.brokers.memory import MemoryConsumer, MemoryProducer
from eventbus.clock import uptime
from eventbus.models import MalformedSchedule
from eventbus.scheduler.service import Scheduler
from tests.outbox.conftest import with_a_database_server
from tests.outbox.events import Step
from tests.scheduler.test_api import settle
from tests.scheduler.test_service import QUICK_GROUP, pending
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)
HOUR = timedelta(hours=1)


@pytest.fixture
def proof(memory, monkeypatch):
    """Every consumer confirms its one partition for `proof.seconds` from now; with None, not."""

    class Proof:
        seconds = 3600

    def confirm_ownership(self):
        return {} if Proof.seconds is None else dict.fromkeys(self._next, uptime() + Proof.seconds)

    memory.configure(TOPICS={"shop.schedules": {"PARTITIONS": 1}})
    monkeypatch.setattr(MemoryConsumer, "confirm_ownership", confirm_ownership)
    return Proof


@pytest.mark.parametrize("seconds", [None, 0])
def test_nothing_fires_without_proof_of_ownership(memory, proof, seconds):
    """F38"""
    proof.seconds = seconds
    schedule(Step(walker="ann", number=1), delay=timedelta(0))
    scheduler = Scheduler(memory.connection)
    settle(memory, scheduler)
    assert memory.numbers() == {}
    proof.seconds = 3600
    settle(memory, scheduler)
    assert memory.numbers() == {"ann": [1]}


def test_a_cancellation_on_the_topic_counts_though_it_is_not_read_yet(
    memory, fake_clock, monkeypatch
):
    """F25"""
    schedule(Step(walker="ann", number=1), delay=HOUR, id="a")
    schedule(Step(walker="bob", number=1), delay=HOUR, id="b")
    scheduler = Scheduler(memory.connection)
    settle(memory, scheduler)
    with monkeypatch.context() as slow_fetches:
        slow_fetches.setattr(MemoryConsumer, "poll", lambda self, timeout: [])
        cancel("a")
        fake_clock.advance(HOUR)
        settle(memory, scheduler)
    settle(memory, scheduler)
    assert memory.numbers() == {"bob": [1]}


def test_unsent_events_are_taken_back_while_the_scheduler_is_blocked(
    memory, proof, serve, monkeypatch, caplog
):
    """F38"""
    send, confirm, happened = MemoryProducer.send, MemoryConsumer.confirm_ownership, []

    def never_send_events(self, record, report):
        if record.topic == memory.topic("walk"):
            happened.append("handed over")
        else:
            send(self, record, report)

    def block_in_a_commit(self):
        wait_until(lambda: not happened or "unblocked" in happened)
        return confirm(self)

    schedule(Step(walker="ann"), delay=timedelta(0))
    memory.drain()
    proof.seconds = 1
    monkeypatch.setattr(MemoryProducer, "send", never_send_events)
    monkeypatch.setattr(MemoryProducer, "close", lambda self: happened.append("closed"))
    monkeypatch.setattr(MemoryConsumer, "confirm_ownership", block_in_a_commit)
    monkeypatch.setattr("eventbus.scheduler.consumer.TIMEOUT", 0.1)
    serve(Scheduler(memory.connection))
    try:
        wait_until(lambda: "cannot confirm that it owns its partitions" in caplog.text, 20)
        assert happened == ["handed over", "closed"]
    finally:
        happened.append("unblocked")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_an_old_owner_does_not_fire_what_its_successor_has_seen_cancelled(
    site, kafka, proxy_to, serve, fault
):
    """F38 and F39. The schedule comes due just after the fault, while the proof is still good."""
    site.configure(TOPICS={"shop.schedules": {"PARTITIONS": 1}})
    site.configure(OPTIONS=QUICK_GROUP | {"session.timeout.ms": 10_000})
    proxy = proxy_to(kafka)
    schedule(Step(walker="first", number=1), delay=timedelta(0))
    site.drain()
    old = site.command("scheduler", URL=proxy.url)
    site.await_numbers({"first": [1]})
    due = datetime.now(UTC) + timedelta(seconds=4)
    schedule(Step(walker="cancelled", number=1), at=due, id="c")
    site.drain()
    wait_until(lambda: pending(site) == 1, interval=0.1)
    wait_until(lambda: datetime.now(UTC) > due - timedelta(seconds=1))
    if fault == "frozen":
        old.signal(signal.SIGSTOP)
    else:
        proxy.silent = True
    cancel("c")
    schedule(Step(walker="second", number=1), delay=timedelta(0))
    site.drain()
    successor = serve(Scheduler(site.connection))
    site.await_numbers({"first": [1], "second": [1]})
    wait_until(successor.is_idle)
    successor.stop()

    old.signal(signal.SIGCONT)
    proxy.silent = False
    wait_until(lambda: successor._consumer is None)
    schedule(Step(walker="third", number=1), delay=timedelta(0))
    site.drain()
    old.wait_until(lambda: "third" in site.numbers())
    assert site.numbers() == {"first": [1], "second": [1], "third": [1]}


@pytest.mark.slow
@with_a_database_server
def test_a_silent_database_delays_no_schedule(site, database_proxy):
    """F43"""
    site.configure(TOPICS={"shop.schedules": {"PARTITIONS": 1}})
    schedule(Step(walker="ann", number=1), delay=timedelta(0))
    site.drain()
    scheduler = site.command("scheduler", database=database_proxy)
    site.await_numbers({"ann": [1]})
    database_proxy.silent = True
    site.write("shop.schedules", (b"malformed/1", b"?"))
    schedule(Step(walker="ann", number=2), delay=timedelta(0))
    site.drain()
    site.await_numbers({"ann": [1, 2]})
    scheduler.wait_for_line("cannot tell whether")
    database_proxy.silent = False
    scheduler.wait_until(MalformedSchedule.objects.exists)
    assert scheduler.stop() == 0
