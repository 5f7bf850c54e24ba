"""Publishing among a project's signal receivers, time zones, transaction modes and collations."""

import contextlib
import json
from datetime import UTC, datetime, timedelta
from unittest import mock
from zoneinfo import ZoneInfo

import pytest
from django.contrib.auth.models import Group
from django.db import connection, connections, transaction
from django.db.models import CheckConstraint, Q, signals
from django.utils import timezone

from eventbus import cancel, publish, publish_many, schedule
from eventbus.brokers.base import TopicSpec
from eventbus.conf import get_connection
from eventbus.declare.errors import ConfigurationError
from eventbus.models import MalformedSchedule, OutboxRow
from eventbus.outbox import relay as relay_module
from eventbus.outbox.relay import Relay
from eventbus.outbox.status import discard_row, outbox_statuses, stuck_rows
from eventbus.outbox.topics import schedule_topic
from eventbus.scheduler.database import set_paused
from eventbus.scheduler.service import Scheduler
from tests.outbox.conftest import Site
from tests.outbox.events import Hop, Step
from tests.scheduler.test_api import settle
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db
BERLIN = ZoneInfo("Europe/Berlin")
MODEL_SIGNALS = ["pre_save", "post_save", "pre_delete", "post_delete"]


@pytest.fixture(params=MODEL_SIGNALS)
def senders(request):
    """The models that a receiver with no sender has heard of. It publishes for each."""
    heard, signal = [], getattr(signals, request.param)

    def receiver(sender, **_):
        heard.append(sender)
        if len(heard) < 10:
            publish(Hop(walker=sender.__name__))

    signal.connect(receiver)
    yield heard
    signal.disconnect(receiver)


def test_a_receiver_with_no_sender_hears_only_of_the_projects_rows(memory, senders):
    """F57"""
    memory.configure(OUTBOX_DATABASES=["default"])
    Group.objects.create(name="staff").delete()
    publish_many([Step(walker="ann", number=1), Step(walker="ann", number=2)])
    schedule(Step(walker="bob", number=1), delay=timedelta(0))
    cancel("another")
    publish(Step(walker="cy"))
    OutboxRow.objects.filter(pk=OutboxRow.objects.latest("id").pk).update(version=2)
    memory.drain()
    assert discard_row(memory.connection, "default", stuck_rows(memory.connection)[0].id)
    memory.write("shop.schedules", (b"a/1", b"not JSON"))
    for paused in (True, False):
        set_paused(memory.connection, schedule_topic(memory.connection, None), paused)
    settle(memory)

    assert senders == [Group]
    assert memory.numbers("hop") == {"Group": [0]}
    assert memory.numbers() == {"ann": [1, 2], "bob": [1]}
    assert (OutboxRow.objects.count(), MalformedSchedule.objects.count()) == (0, 1)


def scheduled_for():
    return json.loads(bytes(OutboxRow.objects.get().value))["at"]


@pytest.mark.parametrize(("fold", "expected"), [(0, "00:30"), (1, "01:30")])
def test_a_time_in_the_repeated_hour_keeps_its_fold(memory, fold, expected):
    """F58"""
    schedule(Step(walker="ann"), at=datetime(2030, 10, 27, 2, 30, fold=fold, tzinfo=BERLIN))
    assert scheduled_for() == f"2030-10-27T{expected}:00Z"


def test_a_delay_is_elapsed_time_across_a_change_of_the_clocks(memory, fake_clock):
    """F58"""
    fake_clock.time = datetime(2030, 10, 26, 12, tzinfo=BERLIN)
    schedule(Step(walker="ann"), delay=timedelta(days=1))
    assert scheduled_for() == "2030-10-27T10:00:00Z"


@pytest.fixture
def naive_berlin(settings, memory):
    settings.USE_TZ, settings.TIME_ZONE = False, "Europe/Berlin"
    memory.configure(OUTBOX_DATABASES=["default"])


def test_without_time_zones_a_schedule_can_start_from_djangos_now(memory, naive_berlin):
    with timezone.override("Asia/Tokyo"):
        schedule(Step(walker="ann"), at=timezone.now() + timedelta(seconds=90))
    wait = datetime.fromisoformat(scheduled_for()) - datetime.now(UTC)
    assert timedelta(0) < wait <= timedelta(seconds=90)


@pytest.mark.parametrize(("hour", "expected"), [(0, "00:30"), (1, "01:30")])
def test_a_naive_time_in_the_repeated_hour_is_the_next_that_it_names(
    memory, naive_berlin, fake_clock, hour, expected
):
    """F58"""
    fake_clock.time = datetime(2030, 10, 27, hour, 20, tzinfo=UTC)
    schedule(Step(walker="ann"), at=datetime.fromisoformat("2030-10-27T02:30"))
    assert scheduled_for() == f"2030-10-27T{expected}:00Z"


@pytest.mark.parametrize("day", [(3, 31), (10, 27)])
def test_a_rows_age_is_elapsed_time_with_naive_times(memory, naive_berlin, fake_clock, day):
    """F58. Berlin's clocks change at 01:00 UTC."""
    fake_clock.time = datetime(2030, *day, 0, 59, tzinfo=UTC)
    publish(Step(walker="ann"))
    fake_clock.advance(timedelta(minutes=2))
    assert outbox_statuses(memory.connection)[0].oldest_age == timedelta(minutes=2)


def test_a_retry_does_not_wait_out_the_repeated_hour(memory, naive_berlin, fake_clock, monkeypatch):
    """F58"""
    for name in ("_FAILED_CHECK_INTERVAL", "_ORPHAN_CHECK_INTERVAL"):
        monkeypatch.setattr(relay_module, name, 0)
    fake_clock.time = datetime(2030, 10, 27, 0, 59, 58, tzinfo=UTC)
    publish(Step(walker="ann"))
    OutboxRow.objects.update(version=2)
    relay = Relay(memory.connection)
    assert [relay.run_once() for _ in range(3)] == [0, 0, 0]
    OutboxRow.objects.update(version=1)
    fake_clock.advance(timedelta(seconds=5))
    assert relay.run_once() == 1


@pytest.fixture
def manual(monkeypatch):
    """The connection to "other", whose settings have "AUTOCOMMIT": False."""
    other = connections["other"]
    other.close()
    monkeypatch.setitem(other.settings_dict, "AUTOCOMMIT", False)
    yield other
    other.close()
    monkeypatch.undo()


manual_transactions = pytest.mark.django_db(transaction=True, databases=["default", "other"])


@manual_transactions
def test_an_outbox_without_autocommit_is_drained_once(memory, manual, serve):
    """F29"""
    publish(Step(walker="ann", number=0), using="other")
    manual.rollback()
    publish_many([Step(walker="ann", number=1), Step(walker="ann", number=2)], using="other")
    manual.commit()
    wait_until(serve(Relay(memory.connection, "other")).is_idle, 20)
    assert not OutboxRow.objects.using("other").exists()
    assert memory.numbers() == {"ann": [1, 2]}


@manual_transactions
def test_an_operators_discard_is_committed_without_autocommit(memory, manual):
    """F29"""
    publish(Step(walker="ann"), using="other")
    OutboxRow.objects.using("other").update(state=OutboxRow.State.FAILED)
    manual.commit()
    (row,) = stuck_rows(memory.connection)
    assert discard_row(memory.connection, "other", row.id)
    manual.rollback()
    assert OutboxRow.objects.using("other").get().state == OutboxRow.State.DISCARDED


@manual_transactions
def test_sending_at_a_commit_that_runs_no_callbacks_is_refused(memory, manual):
    """F29"""
    with (
        pytest.raises(ConfigurationError, match='"AUTOCOMMIT": False'),
        transaction.atomic("other"),
    ):
        publish(Step(walker="ann"), using="other", outbox=False)


def test_connections_whose_names_differ_only_in_case_keep_their_own_rows(settings, spawn):
    site = Site(settings, spawn, "memory://lower")
    lower = {**settings.EVENTBUS["default"], "OUTBOX_DATABASES": ["default"]}
    settings.EVENTBUS = {"default": lower, "Default": {**lower, "URL": "memory://upper"}}
    publish(Step(walker="ann", number=1))
    publish_many([Step(walker="bob"), Step(walker="cy")], connection="Default")
    aliases = ["default", "Default"]
    assert [outbox_statuses(get_connection(alias))[0].depth for alias in aliases] == [1, 2]
    assert [Relay(get_connection(alias)).run_once() for alias in aliases] == [1, 2]
    assert site.numbers() == {"ann": [1]}


def test_no_statement_outgrows_the_smallest_usual_packet_limit(memory):
    """F56"""
    sizes = []

    def measure(execute, sql, parameters, many, context):
        flat = [v for p in parameters or () for v in (p if isinstance(p, list) else [p])]
        sizes.append(sum(len(getattr(each, "obj", each)) for each in flat if is_binary(each)))
        return execute(sql, parameters, many, context)

    def is_binary(value):
        return isinstance(value, bytes | memoryview) or hasattr(value, "obj")

    with connection.execute_wrapper(measure):
        publish_many(Step(walker="ann", number=n, padding="x" * 400_000) for n in range(60))
        schedule(Step(walker="bob"), delay=timedelta(days=1))
        memory.drain()
        memory.write("shop.schedules", *((b"%d/1" % n, b"?" * 400_000) for n in range(60)))
        settle(memory)
    assert 400_000 < max(sizes) < 2 * 2**20
    assert memory.numbers() == {"ann": list(range(60))}
    assert MalformedSchedule.objects.count() == 60


@pytest.mark.django_db(transaction=True)
def test_a_malformed_schedule_that_the_database_refuses_is_reported_and_stored_later(
    memory, serve, caplog
):
    """F33. MySQL's INSERT IGNORE passes over a row that breaks a constraint."""
    topic = TopicSpec(name=memory.topic("shop.schedules"), partitions=1)
    memory.admin.create_topic(topic, 1)
    memory.write("shop.schedules", (b"a/1", b"?"), (b"b/1", b"?"), (b"c/1", b"?"))
    refusal = CheckConstraint(name="refusal", condition=~Q(offset=1))
    offsets = MalformedSchedule.objects.order_by("offset").values_list("offset", flat=True)
    with constrained(MalformedSchedule, refusal):
        serve(Scheduler(memory.connection))
        wait_until(lambda: list(offsets.all()) == [0, 2], 20)
        assert "is not stored yet" in caplog.text
    wait_until(lambda: list(offsets.all()) == [0, 1, 2], 20)


@contextlib.contextmanager
def constrained(model, constraint):
    # SQLite makes the table anew, from the model.
    declared = mock.patch.object(model._meta, "constraints", [constraint])
    with declared, connection.schema_editor() as editor:
        editor.add_constraint(model, constraint)
    try:
        yield
    finally:
        with connection.schema_editor() as editor:
            editor.remove_constraint(model, constraint)
