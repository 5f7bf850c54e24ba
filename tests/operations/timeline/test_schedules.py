"""Pending schedules on every broker: listed, found, cancelled, and in an aggregate's story."""

import json
import re
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import CommandError

from eventbus import cancel, schedule
from eventbus.brokers.base import BrokerUnavailable, OutgoingRecord, TopicSpec
from eventbus.models import AffectedEvent, OperatorAction, OutboxRow
from eventbus.scheduler import pending
from eventbus.scheduler.records import write_schedule
from tests.operations.conftest import CONSOLE, confirm, text_of
from tests.operations.timeline.test_search import TIMELINE, links
from tests.services import free_port
from tests.waiting import wait_until

PENDING = f"{CONSOLE}schedules/pending/"
PAST, FAR = datetime(2000, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("nats", "embedded")]
everywhere = pytest.mark.parametrize("broker_url", ["kafka", "database", *SLOW], indirect=True)


@pytest.fixture
def broker_url(request, broker_url, spawn, tmp_path):
    match getattr(request, "param", None):
        case None:
            return broker_url
        case "database":
            return "database://"
        case "embedded":
            own = {"URL": f"embedded://127.0.0.1:{free_port()}", "SERVICE": "shop"}
            text = f"INSTALLED_APPS = ['eventbus']\nEVENTBUS = {{'default': {own}}}\n"
            (tmp_path / "own.py").write_text(text)
            command = [sys.executable, "-m", "django", "eventbus", "broker", "--settings", "own"]
            spawn(command, cwd=tmp_path).wait_for_line("is listening")
            return own["URL"]
    return request.getfixturevalue(request.param).url


def listed(site, *options):
    return [
        each["id"] for each in json.loads(site.command("schedules", "list", "--json", *options))
    ]


def foreign(site, order):
    return write_schedule(FAR, OutgoingRecord(site.topic("order"), order.encode(), b"{}"))


@everywhere
def test_a_cancelled_schedule_never_fires_although_no_relay_ran(site):
    shop = site.declare()
    schedule(shop.Paid(order_id="o-1"), at=FAR, id="far")
    for id, order in [("kept", "o-1"), ("dropped", "o-2"), ("paid", "o-1"), ("moved", "o-1")]:
        schedule(shop.Placed(order_id=order), at=PAST, id=id)
    cancel("paid")
    schedule(shop.Placed(order_id="o-3"), at=FAR - timedelta(days=1), id="moved")
    site.run_until_idle()

    (found,) = json.loads(site.command("schedules", "list", "--id", "far", "--json"))
    assert [found[name] for name in ("id", "at", "type", "aggregate_id", "in_outbox")] == [
        *("far", "2200-01-01T00:00:00+00:00", "order.paid", "o-1", False)
    ]
    assert listed(site)[2:] == ["moved", "far"]
    assert listed(site, "--key", "o-1") == ["kept", "far"]
    assert listed(site, "--key", "o-2", "--id", "far") == listed(site, "--key", "o-") == []

    assert "is cancelled" in site.command("schedules", "cancel", "dropped")
    assert listed(site, "--key", "o-2") == []
    site.start(relay=False, scheduler=True)
    wait_until(lambda: listed(site) == ["moved", "far"], interval=0.2)
    site.stop()
    assert [record.key for record in site.records("order")] == [b"o-1"]
    assert {(each["schedule_id"], each["state"]) for each in site.trace("order", "o-1")} == {
        *[("kept", "published"), ("paid", "cancelled"), ("moved", "cancelled")],
        ("far", "scheduled"),
    }
    assert OperatorAction.objects.get().summary == "Cancelled the schedule dropped"
    assert AffectedEvent.objects.get().aggregate_id == "o-2"
    with pytest.raises(CommandError, match='No pending schedule has the id "kept"'):
        site.command("schedules", "cancel", "kept")


def test_what_waits_in_the_outbox_counts_and_is_marked(site):
    shop = site.declare()
    assert site.command("schedules", "list") == "Nothing is scheduled.\n"
    for id in ("sent", "cancelled"):
        schedule(shop.Placed(order_id="o-1"), at=FAR, id=id)
    site.drain()
    schedule(shop.Placed(order_id="o-1"), at=PAST, id="unsent")
    cancel("cancelled")
    OutboxRow.objects.update(created_at=PAST)

    assert re.search(r"unsent .*\(in the outbox\)\n.* sent ", site.command("schedules", "list"))
    assert listed(site) == ["unsent", "sent"]
    assert "The outbox holds 1 cancellation" in site.stderr
    assert [each["schedule_id"] for each in site.trace("order", "o-1")] == ["unsent", "sent"]
    assert "queued in the outbox" in site.command("schedules", "cancel", "unsent")
    site.drain()
    assert (listed(site), site.stderr) == (["sent"], "")


def test_another_programs_schedule_is_found_and_cancelled_in_whatever_partition(site):
    site.declare()
    site.admin.create_topic(TopicSpec(name=site.topic("shop.schedules"), partitions=2), 30)
    escaped = foreign(site, "o-1").replace(b'"o-1"', b'"\\u006f-1"')
    site.write("shop.schedules", (b"a/b/1", escaped), (b"bad/1", b"{"), (None, b"no key"))
    site.write("shop.schedules", (b"a/b/2", foreign(site, 'o-"')), partition=1)

    assert listed(site, "--key", "o-1") == listed(site, "--key", 'o-"') == ["a/b"]
    site.command("schedules", "cancel", "a/b")
    assert listed(site) == []


def test_an_id_on_two_topics_needs_the_topic(site):
    site.configure(SCHEDULES={"shop.reminders": {}})
    shop = site.declare()
    for topic in (None, "shop.reminders"):
        schedule(shop.Placed(order_id="o-1"), at=FAR, id="same", topic=topic)
    site.drain()

    with pytest.raises(CommandError, match="Choose one with --topic"):
        site.command("schedules", "cancel", "same")
    site.command("schedules", "cancel", "same", "--topic", "shop.reminders")

    (left,) = json.loads(site.command("schedules", "list", "--json"))
    assert left["schedule_topic"] == site.topic("shop.schedules")


def test_the_page_lists_the_soonest_first_and_says_when_time_ran_out(site, staff, monkeypatch):
    monkeypatch.setattr(pending, "_RECORDS_A_READ", 8)
    shop, viewer = site.declare(), staff("view_console")
    for number in reversed(range(60)):
        schedule(shop.Placed(order_id=f"o-{number}"), at=FAR + timedelta(number), id=f"s{number}")
    schedule(shop.Paid(order_id="o-7"), at=datetime.max.replace(tzinfo=UTC), id="s60")
    site.drain()

    def shown(response):
        return [int(each) for each in re.findall(r"<code>s(\d+)", response.content.decode())]

    first = viewer.get(links(viewer.get(f"{CONSOLE}schedules/"), "List or find[^<]*")[0])
    assert shown(first) + shown(viewer.get(PENDING + links(first, "Later")[0])) == [*range(61)]
    assert "s0 order.placed order o-0 2200-01-01 00:00:00" in text_of(first)
    assert links(first, "(?:Cancel|Payload)") == []
    assert [shown(viewer.get(PENDING, {"q": q})) for q in ("o-7", "s7", "s")] == [[7, 60], [7], []]
    assert [each["schedule_id"] for each in site.trace("order", "o-7")] == ["s7", "s60"]

    monkeypatch.setattr("eventbus.admin.pending_schedules._TIMEOUT", 0)
    hurried = viewer.get(PENDING)
    assert "Ran out of time" in text_of(hurried) and "Nothing is" not in text_of(hurried)
    assert len(shown(viewer.get(PENDING + links(hurried, "Read for longer")[0]))) == 50


def test_a_story_has_the_journals_schedules_when_there_is_no_time_for_the_topic(
    site, operator, monkeypatch
):
    monkeypatch.setattr("eventbus.admin.timeline._SCHEDULES_TIMEOUT", 0)
    shop = site.declare()
    schedule(shop.Placed(order_id="o-1"), at=FAR, id="read")
    site.drain()
    site.run_until_idle(scheduler=True)
    schedule(shop.Placed(order_id="o-1"), at=FAR, id="unread")
    site.drain()

    def shown(response):
        return sorted(re.findall(r'The schedule "(\w+)" is due', text_of(response)))

    hurried = operator.get(TIMELINE, {"q": "o-1"})
    assert shown(hurried) == ["read"]
    patient = operator.get(TIMELINE + links(hurried, "Read for longer")[0])
    assert (shown(patient), "read in time" in text_of(patient)) == (["read", "unread"], False)


def test_a_broker_that_is_only_slow_is_not_called_unreachable(site, operator, monkeypatch):
    def time_out(self, topics, timeout):
        threading.Event().wait(timeout)
        raise BrokerUnavailable("Kafka is unreachable.")

    site.declare()
    monkeypatch.setattr(type(site.admin), "offset_ranges", time_out)
    monkeypatch.setattr("eventbus.admin.pending_schedules._TIMEOUT", 0.3)
    monkeypatch.setattr("eventbus.admin.timeline._SCHEDULES_TIMEOUT", 0.3)

    for page in (operator.get(PENDING), operator.get(TIMELINE, {"q": "o-1"})):
        assert links(page, "Read for longer") and "unreachable" not in text_of(page)


def test_a_read_that_is_too_long_for_a_live_broker_is_made_in_parts(site, monkeypatch):
    def read_slowly(self, ranges, timeout):
        if any(span.end - span.start > 3 for span in ranges.values()):
            raise BrokerUnavailable("Kafka is unreachable.")
        return read(self, ranges, timeout)

    shop = site.declare()
    for days in range(10):
        schedule(shop.Paid(order_id="o-1"), at=FAR + timedelta(days), id="moved")
    site.run_until_idle()
    read = type(site.admin).read
    monkeypatch.setattr(type(site.admin), "read", read_slowly)

    (found,) = json.loads(site.command("schedules", "list", "--json"))
    assert (found["at"], found["in_outbox"]) == ("2200-01-10T00:00:00+00:00", False)


def test_the_page_cancels_only_the_schedule_that_it_showed(site, operator):
    shop = site.declare()
    schedule(shop.Placed(order_id="o-1", total=424242), at=FAR, id="a&b")
    site.drain()
    (payload,) = links(operator.get(PENDING), "Payload")
    assert '"total": 424242' in text_of(operator.get(payload))
    (stale,) = links(operator.get(PENDING), "Cancel")
    question = operator.get(stale)
    assert "o-1 order.placed due at 2200-01-01" in text_of(question)
    schedule(shop.Paid(order_id="o-1"), at=FAR, id="a&b")
    site.drain()

    assert "has been replaced" in confirm(operator, stale, question)
    assert listed(site) == ["a&b"]
    (fresh,) = links(operator.get(TIMELINE, {"q": "o-1"}), "Cancel")
    assert 'The schedule "a&b" is cancelled' in confirm(operator, fresh)
    assert listed(site) == []
    assert OperatorAction.objects.get().via == "console"
