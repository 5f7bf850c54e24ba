"""`schedule` and `cancel` through the outbox and the scheduler, stepped on a fake clock."""

import json
import logging
import zlib
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.core.management import CommandError, call_command

from eventbus import EventTooLarge, cancel, schedule
from eventbus.brokers import broker_for
from eventbus.brokers.base import TopicSpec
from eventbus.declare.errors import ConfigurationError
from eventbus.models import MalformedSchedule, OutboxRow
from eventbus.outbox.relay import Relay
from eventbus.scheduler.index import ScheduleIndex
from eventbus.scheduler.service import Scheduler, schedulers
from eventbus.scheduler.states import read_state, scheduler_states, schedules_by_day
from tests.outbox.events import Step
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db
HOUR = timedelta(hours=1)


def settle(site, scheduler=None):
    """Without `scheduler`, a new one starts and stops."""
    site.drain()
    stepped = scheduler or Scheduler(site.connection)
    while stepped.step():
        pass
    if scheduler is None:
        stepped.close()


def test_an_event_is_published_at_its_time_and_not_before(memory, fake_clock):
    schedule(Step(walker="ann", number=1), delay=HOUR, headers={"tenant": "a"})
    fake_clock.advance(HOUR - timedelta(microseconds=1))
    settle(memory)
    assert memory.numbers() == {}

    fake_clock.advance(timedelta(microseconds=1))
    settle(memory)
    settle(memory)
    (record,) = memory.records()
    assert (record.key, dict(record.headers)["tenant"]) == (b"ann", b"a")
    assert datetime.fromisoformat(dict(record.headers)["ce_time"].decode()) == fake_clock.time


def test_a_past_time_fires_at_once(memory):
    schedule(Step(walker="ann", number=1), at=datetime(1901, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")))
    settle(memory)
    assert memory.numbers() == {"ann": [1]}


def test_the_same_id_replaces_and_cancel_removes(memory, fake_clock):
    assert schedule(Step(walker="ann", number=1), delay=HOUR, id="a/b é") == "a/b é"
    schedule(Step(walker="ann", number=2), delay=2 * HOUR, id="a/b é")
    cancel(schedule(Step(walker="bob"), delay=HOUR))
    cancel("never existed")
    fake_clock.advance(3 * HOUR)
    settle(memory)
    assert memory.numbers() == {"ann": [2]}
    latest = {record.key: record.value for record in memory.records("shop.schedules")}
    assert list(latest.values()) == [None] * 5


def test_an_id_can_be_used_again_and_each_call_has_its_own_event_id(memory):
    for _ in range(2):
        cancel("a")
        schedule(Step(walker="ann"), delay=timedelta(0), id="a")
        settle(memory)
    assert len({dict(record.headers)["ce_id"] for record in memory.records()}) == 2


def test_a_repeat_after_a_crash_has_the_same_event_id(memory, monkeypatch):
    schedule(Step(walker="ann"), delay=timedelta(0))
    with monkeypatch.context() as dies_before_its_tombstone:
        dies_before_its_tombstone.setattr(ScheduleIndex, "tombstones", lambda self, now: [])
        settle(memory)
    settle(memory)
    first, second = memory.records()
    assert dict(first.headers)["ce_id"] == dict(second.headers)["ce_id"]


def test_a_revision_leaves_the_outbox_before_the_next_is_sent(memory):
    for _ in range(3):
        schedule(Step(walker="ann"), delay=HOUR, id="a")
    assert Relay(memory.connection).run_once() == 1


def test_nothing_fires_while_paused_and_a_cancellation_meanwhile_counts(memory):
    schedule(Step(walker="ann", number=1), delay=timedelta(0))
    schedule(Step(walker="bob", number=1), delay=timedelta(0), id="b")
    scheduler = Scheduler(memory.connection)
    scheduler.set_paused(True)
    settle(memory, scheduler)
    assert memory.numbers() == {}
    assert {state.paused for state in scheduler_states(memory.connection)} == {True}
    cancel("b")
    scheduler.set_paused(False)
    settle(memory, scheduler)
    assert memory.numbers() == {"ann": [1]}


@pytest.mark.django_db(transaction=True)
def test_an_operators_pause_holds_a_scheduler_that_starts_later(memory, serve):
    schedule(Step(walker="ann", number=1), delay=timedelta(0))
    memory.drain()
    call_command("eventbus", "scheduler", "--pause")
    serve(Scheduler(memory.connection))

    def states():
        return [(state.state, state.paused) for state in scheduler_states(memory.connection)]

    wait_until(lambda: states() == [("loaded", True)] * 5)
    assert memory.numbers() == {}
    call_command("eventbus", "scheduler", "shop.schedules", "--resume")
    memory.await_numbers({"ann": [1]})
    with pytest.raises(CommandError, match=r'Did you mean "shop\.schedules"'):
        call_command("eventbus", "scheduler", "shop.schedule", "--pause")


def test_each_partition_reports_its_schedules_by_day(memory, fake_clock):
    for number, hours in enumerate([1, 2, 24, 72]):
        schedule(Step(walker="ann"), delay=hours * HOUR, id=str(number))
    settle(memory)
    states = scheduler_states(memory.connection)
    assert [(s.partition, s.state) for s in states] == [(n, "loaded") for n in range(5)]
    assert schedules_by_day(states) == {
        date(2030, 1, 1): 2,
        date(2030, 1, 2): 1,
        date(2030, 1, 4): 1,
    }
    reports = [
        json.loads(zlib.decompress(r.value)) for r in memory.records("shop.schedules_states")
    ]
    assert {report["state"] for report in reports} == {"loading", "loaded"}


def test_the_stored_sample_of_a_state_is_read():
    state = read_state(
        zlib.compress(
            b'{"version":1,"topic":"s","partition":3,"state":"loaded","paused":false,'
            b'"reported_at":"2030-01-01T12:00:00Z","daily":{"2030-01-02":7}}'
        )
    )
    assert (state.partition, state.daily) == (3, {date(2030, 1, 2): 7})
    assert read_state(b"not zlib") is None


def test_a_malformed_record_is_set_aside_once_with_its_cause(memory):
    schedule(Step(walker="ann", number=1), delay=timedelta(0))
    memory.drain()
    memory.write("shop.schedules", (b"a/1", b'{"version": 1, "action": "\\u0000"}'))
    settle(memory)
    settle(memory)
    (row,) = MalformedSchedule.objects.all()
    assert (bytes(row.key), bytes(row.value)) == (b"a/1", b'{"version": 1, "action": "\\u0000"}')
    assert "$.action" in row.cause
    assert memory.numbers() == {"ann": [1]}


def test_schedule_topics_are_chosen_per_call(memory):
    memory.configure(SCHEDULES={"reminders": {"TICK": 5, "STATES_SUFFIX": ".status"}})
    schedule(Step(walker="ann", number=1), delay=timedelta(0), id="a", topic="reminders")
    cancel("a")
    default, reminders = schedulers()
    settle(memory, default)
    assert memory.numbers() == {}
    settle(memory, reminders)
    assert memory.numbers() == {"ann": [1]}
    assert memory.records("reminders.status")
    with pytest.raises(ConfigurationError, match='Did you mean "reminders"'):
        cancel("a", topic="reminder")


def test_a_project_that_schedules_nothing_gets_no_topic_and_no_client(memory, monkeypatch):
    for client in ("consumer", "producer"):
        monkeypatch.setattr(broker_for(memory.connection), client, None)
    (scheduler,) = schedulers()
    assert scheduler.step() == 0
    assert scheduler.is_idle()
    names = [memory.topic("shop.schedules"), memory.topic("shop.schedules_states")]
    assert memory.admin.offset_ranges(names, 1) == {}


@pytest.mark.parametrize("policy", ["delete", "compact,delete"])
def test_a_schedule_topic_that_is_not_compacted_is_reported(memory, caplog, policy):
    name = memory.topic("shop.schedules")
    memory.admin.create_topic(
        TopicSpec(name=name, partitions=1, config={"cleanup.policy": policy}), 1
    )
    settle(memory)
    (error,) = [r.getMessage() for r in caplog.records if r.levelno == logging.ERROR]
    assert f'"{name}" has cleanup.policy={policy}' in error


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"at": datetime.fromisoformat("2030-01-01")}, ValueError, "has no time zone"),
        ({"at": date(2030, 1, 1)}, TypeError, "takes a datetime"),
        ({}, TypeError, "exactly one of"),
        ({"at": datetime(2030, 1, 1, tzinfo=UTC), "delay": HOUR}, TypeError, "exactly one of"),
        ({"delay": 30}, TypeError, "takes a timedelta"),
        ({"delay": timedelta.max}, ValueError, "years 1 to 9999"),
        ({"delay": HOUR, "id": 17}, TypeError, "must be a str"),
        ({"delay": HOUR, "id": ""}, ValueError, "1 to 200 characters"),
        ({"delay": HOUR, "id": "x" * 201}, ValueError, "1 to 200 characters"),
    ],
)
def test_a_bad_call_is_refused(memory, arguments, error, message):
    with pytest.raises(error, match=message):
        schedule(Step(walker="ann"), **arguments)
    assert not OutboxRow.objects.exists()


def test_a_schedule_must_fit_the_schedule_topic_too(memory):
    with pytest.raises(EventTooLarge, match=r"shop\.schedules"):
        schedule(Step(walker="ann", padding='"' * 400_000), delay=HOUR)
