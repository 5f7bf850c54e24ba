"""The scheduler's verdict."""

from datetime import timedelta

import pytest

from eventbus import Event, clock, schedule
from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerUnavailable, TopicSpec
from eventbus.brokers.memory import MemoryAdmin
from eventbus.conf import get_connection
from eventbus.operations.health import schedules
from eventbus.operations.health.schedules import ScheduleSummaryQuery
from eventbus.outbox.relay import Relay
from eventbus.outbox.topics import schedule_topic
from eventbus.scheduler import consumer
from eventbus.scheduler.service import Scheduler
from eventbus.scheduler.states import SchedulerState, write_state
from tests.operations.conftest import CONSOLE, text_of
from tests.waiting import wait_until


class Reminded(Event, aggregate="order", key="order_id", name="order.reminded"):
    order_id: str


@pytest.fixture(autouse=True)
def _uncached(monkeypatch):
    monkeypatch.setattr(schedules, "_CACHED_FOR", -1)


def summary():
    return ScheduleSummaryQuery(get_connection(), 60).answer()


def wait_for(condition):
    return wait_until(lambda: condition(found := summary()) and found, interval=0.2)


def remind(*delays):
    for delay in delays:
        schedule(Reminded(order_id="o-1"), delay=timedelta(seconds=delay))
    Relay(get_connection()).drain()


def report(ago, **fields):
    topic = schedule_topic(get_connection(), None)
    broker = broker_for(get_connection())
    broker.admin().create_topic(TopicSpec(name=topic.states, partitions=1), 5)
    at = clock.now() - timedelta(seconds=ago)
    state = SchedulerState(
        topic=topic.name, partition=0, state="loaded", reported_at=at, daily={}, **fields
    )
    broker.producer().send(write_state(state, topic), lambda error: None)


def test_a_paused_scheduler_counts_what_is_overdue(on_kafka, operator, serve, monkeypatch):
    monkeypatch.setattr(consumer, "REPORT_EVERY", 2.0)
    shop = on_kafka
    shop.declare()
    shop.command("scheduler", "--pause")
    remind(0, 2, 3600)
    serve(Scheduler(get_connection()))

    paused = wait_for(lambda found: found.overdue == 2 and found.health.status == "paused")

    assert paused.health.reason.endswith("ago, with 2 schedules overdue now.")
    assert "The scheduler: Paused." in shop.command("lag")
    page = wait_until(lambda: "Overdue 2" in (text := text_of(operator.get(CONSOLE))) and text)
    assert "The scheduler needs a look" in page
    assert "is serving" not in page
    shop.command("scheduler", "--resume")
    wait_for(lambda found: (found.total, found.overdue, found.health.status) == (1, 0, "ok"))


@pytest.mark.slow
def test_a_schedule_that_the_broker_refuses_makes_the_scheduler_late(on_kafka, serve):
    shop = on_kafka
    shop.create_topic(**{"max.message.bytes": "100"})
    remind(0)
    serve(Scheduler(get_connection()))
    assert wait_for(lambda found: found.health.status == "stalled").health.reason == (
        "The scheduler is running, but is late with 1 schedule."
    )


def test_schedules_that_no_scheduler_has_ever_read_are_stopped(shop):
    assert summary().health[:2] == ("ok", "Nothing has been scheduled.")
    remind(3600)
    assert summary().health.status == "stopped"


@pytest.mark.parametrize(
    ("ago", "fields", "status"),
    [
        (1, {"report_every": 5}, "ok"),
        (20, {"report_every": 5}, "stopped"),
        (70, {}, "ok"),
        (200, {}, "stopped"),
    ],
    ids=["alive", "killed", "version 0.1, alive", "version 0.1, killed"],
)
def test_a_scheduler_is_stopped_once_it_has_missed_three_reports(shop, ago, fields, status):
    report(ago, **fields)
    assert summary().health.status == status


def test_a_dead_schedulers_next_schedule_becomes_overdue(shop, operator):
    report(60, report_every=5, next_due=clock.now() - timedelta(seconds=30))
    assert "Overdue 1 or more Stopped" in text_of(operator.get(CONSOLE))


def test_a_pause_is_shown_with_the_broker_down(shop, monkeypatch):
    def fail(*arguments):
        raise BrokerUnavailable("The broker does not answer.")

    monkeypatch.setattr(MemoryAdmin, "offset_ranges", fail)
    shop.command("scheduler", "--pause")
    assert [finding.status for finding in summary().findings] == ["unknown", "paused"]
