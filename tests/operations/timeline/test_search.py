"""Searches of a journal that the test has filled, on the page and with the command."""

import re
import time
from html import unescape

import pytest
from django.core.management import CommandError
from django.db import connection
from django.test.utils import CaptureQueriesContext

from eventbus import Envelope, publish
from eventbus.admin import timeline_link, timeline_url
from eventbus.brokers.base import BrokerUnavailable
from eventbus.models import DeadLetter, JournalGap, OutboxRow
from eventbus.operations.timeline import search
from eventbus.store.journal.entries import EventFacts, JournalEntry
from eventbus.store.journal.table import JournalTable
from tests.operations.conftest import CONSOLE, confirm, text_of

TIMELINE = f"{CONSOLE}timeline/"
DAY = 86_400


@pytest.fixture
def record(site):
    def record(id, order="o-1", *, age=0.0, kind="done", handler="charge", **more):
        number = next(offsets)
        place = {"topic": site.topic("order"), "partition": 0, "offset": number} | more
        facts = EventFacts(id, "crm", "order.placed", "order", order, **place)
        at = began - age + number / 1000
        table.insert([table.row_of(JournalEntry(kind, at, facts, "billing", handler, 1, 0.012))])

    site.declare()
    table, offsets, began = JournalTable(site.connection), iter(range(10**6)), time.time() - 60
    return record


def pay(envelope: Envelope[dict]):
    pass


def ids(story):
    return [event["id"] for event in story]


def links(response, text):
    found = re.findall(rf'<a href="([^"]*)"[^>]*>{text}</a>', response.content.decode())
    return list(map(unescape, found))


def test_one_box_takes_an_aggregate_an_event_or_a_correlation(site, record, staff):
    record("e1", correlation_id="request-7")
    record("e2", "o-2", correlation_id="request-7")
    record("e3", "o-3", causation_id="e2")
    record("e4", "O-1")
    viewer = staff("view_console")

    def found(text):
        return re.findall(r"Event (e\d)", text_of(viewer.get(TIMELINE, {"q": text})))

    assert f'action="{TIMELINE}"' in viewer.get(CONSOLE).content.decode()
    assert (found(" o-1 "), found("request-7")) == (["e1"], ["e1", "e2", "e3"])
    assert (found("e2"), found("e3"), found("o-3")) == (["e2", "e3"], ["e2", "e3"], ["e3"])
    assert "caused by e2" in text_of(viewer.get(TIMELINE, {"q": "o-3"}))
    assert "Nothing is known" in text_of(viewer.get(TIMELINE, {"q": "o-"}))


def test_the_log_and_causes_outrank_clocks_and_a_ring_of_causes_ends(site, record):
    now = int(time.time() * 1000)
    record("ahead", timestamp=now + 10**9)
    record("behind", timestamp=now - 10**9)
    record("effect", "o-2", causation_id="behind", timestamp=1, partition=1)
    record("own cause", causation_id="own cause")
    record("a", causation_id="b")
    record("b", causation_id="a")

    assert ids(site.trace("order", "o-1"))[:4] == ["ahead", "behind", "effect", "own cause"]
    assert site.command("trace", "order", "o-1").count("published") == 6


def test_a_recreated_topic_keeps_the_story_in_the_order_of_time(site, record):
    record("old", age=DAY, offset=500)
    record("new", offset=0)

    assert ids(site.trace("order", "o-1")) == ["old", "new"]


def test_a_renamed_handler_has_one_history(site, record):
    site.module.billing.handler("order", name="pay", renamed_from="charge")(pay)
    record("e1", kind="failed", offset=0)
    record("e1", handler="pay", offset=0)

    assert site.outcomes() == [("order.placed", "pay", "done", 2)]


def test_a_week_of_history_is_paged_and_nothing_is_left_out_unsaid(site, record, operator):
    for number in range(230):
        record(f"e{number}", age=6.9 * DAY * (1 - number / 230))

    with CaptureQueriesContext(connection) as queries:
        newest = operator.get(TIMELINE, {"q": "o-1"})
    assert len(queries) < 40
    older = operator.get(TIMELINE + links(newest, "Older")[0])

    assert re.findall(r"Event e(\d+)", text_of(older) + text_of(newest)) == [*map(str, range(230))]
    assert ("Older ones follow" in text_of(newest), links(older, "Older")) == (True, [])
    assert (len(site.trace("order", "o-1")), site.stderr) == (230, "")
    assert ids(site.trace("order", "o-1", "-n", 2)) == ["e228", "e229"]
    assert "Older events are left out" in site.stderr


def test_a_long_chain_of_effects_is_cut_with_a_warning(site, record):
    record("e0")
    for number in range(1, 6):
        record(f"e{number}", f"o-other{number}", causation_id=f"e{number - 1}")

    assert ids(site.trace("order", "o-1", "-n", 3)) == ["e0", "e1", "e2", "e3"]
    assert "caused more than 3 others" in site.stderr


def test_an_entry_written_twice_counts_once_and_a_later_versions_kind_shows(site, record):
    table = JournalTable(site.connection)
    facts = EventFacts("e1", "", "order.placed", "order", "o-1", offset=0)
    table.insert([table.row_of(JournalEntry("done", 5.0, facts, "billing", "charge", 1))] * 2)
    record("e2", kind="teleported")

    assert [each[2:] for each in site.outcomes()] == [("done", 1), ("teleported", 0)]


def test_connections_and_namespaces_that_share_a_table_keep_apart(site, record, settings):
    record("e1")
    site.configure(NAMESPACE="staging")

    assert site.trace("order", "o-1") == []


def test_a_gap_is_a_warning_only_if_it_may_be_within_the_story(site, record, operator):
    record("e1", age=DAY)
    table = JournalTable(site.connection)
    for number, age in enumerate([2 * DAY, 60]):
        times = {"since": time.time() - age, "until": time.time() - age + 5}
        who = {"holder": f"host:{number}", "services": "billing", "cause": "outage", "missed": 9}
        JournalGap.objects.create(id=number, journal=table.id, **times, **who)

    html = operator.get(TIMELINE, {"q": "o-1"}).content.decode()

    assert re.findall(r'eb-warn">The journal has a gap[^<]*(host:\d)', html) == ["host:1"]
    assert "The journal has 1 earlier gap" in html


def test_a_story_comes_without_the_broker(site, record, operator, monkeypatch):
    def unreachable(*arguments):
        raise BrokerUnavailable("Kafka is unreachable.")

    record("e1")
    monkeypatch.setattr(search, "pending_schedules", unreachable)

    text = text_of(operator.get(TIMELINE, {"q": "o-1"}))
    assert ("Event e1" in text, "Kafka is unreachable." in text) == (True, True)


def test_a_payload_opens_wherever_the_event_is_but_only_with_the_permission(site, staff):
    shop = site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            raise GiveUp("No")
    """)
    reader, viewer = staff("view_console", "view_payloads"), staff("view_console", "operate")
    publish(shop.Placed(order_id="o-1", total=424242))

    def payload():
        (link,) = links(reader.get(TIMELINE, {"q": "o-1"}), "Payload")
        assert viewer.get(link).status_code == 403
        return text_of(reader.get(link))

    def origin():
        return re.search(r'read from (.*?)\. \{ "order_id": "o-1", "total": 424242', payload())[1]

    assert origin() == "the outbox"
    site.run_until_idle(subscribers=False)
    assert origin() == f"{site.topic('order')}[0]@0"
    site.run_until_idle()
    assert origin() == f"{site.topic('order')}[0]@0"
    assert not re.search("Payload|424242", text_of(viewer.get(TIMELINE, {"q": "o-1"})))

    # Another broker has another event at that offset.
    site.configure(URL=f"{site.connection.url}-new")
    site.declare_topics()
    site.send("o-2", "another")
    assert origin() == "the copy in its dead letter"
    DeadLetter.objects.all().delete()
    assert "The broker no longer has this event" in payload()


def test_an_event_discarded_from_the_outbox_stays_in_the_story(site, operator):
    shop = site.declare()
    publish(shop.Placed(order_id="o-1"))
    OutboxRow.objects.update(state=OutboxRow.State.FAILED, error="Too large")

    confirm(operator, links(operator.get(f"{CONSOLE}outbox/"), "Discard")[0])

    assert [(e["type"], e["state"]) for e in site.trace("o-1")] == [("order.placed", "discarded")]


def test_an_operator_gets_from_a_handled_event_to_its_rerun(site, staff):
    site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            pass
    """)
    site.send("o-1", "e1")
    site.run_until_idle()
    operator = staff("view_console", "operate")

    (link,) = links(operator.get(TIMELINE, {"q": "o-1"}), "Rerun")

    assert "1 event" in text_of(operator.get(link))
    assert links(staff("view_console").get(TIMELINE, {"q": "o-1"}), "Rerun") == []


def test_a_made_up_address_opens_no_topic_of_another_team(site, operator):
    site.declare()
    site.send("o-1", "e1")
    address = {"connection": "default", "topic": site.topic("order"), "id": "e1"}
    assert "order_id" in text_of(operator.get(f"{TIMELINE}payload/", address))

    site.configure(NAMESPACE="ours")
    assert "order_id" not in text_of(operator.get(f"{TIMELINE}payload/", address))


@pytest.mark.parametrize("use_tz", [True, False])
def test_odd_input_is_answered_or_refused(site, record, operator, settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Tokyo"
    record("e1", timestamp=86_400_000)

    assert "1970-01-02 09:00:00.000" in text_of(operator.get(TIMELINE, {"q": "o-1"}))
    for text in ["", " ", "\0", "%", "x" * 5000, "\N{PILE OF POO}", "<b>"]:
        response = operator.get(TIMELINE, {"q": text})
        assert (response.status_code, b"<b>" in response.content) == (200, False)
    assert site.trace("order", "\udcff") == []
    for before in ["x", "-1", "9" * 30, "1..2"]:
        assert operator.get(TIMELINE, {"q": "o-1", "before": before}).status_code == 400
    assert operator.get(f"{TIMELINE}payload/", {"connection": "nope"}).status_code == 400
    with pytest.raises(CommandError, match=r'No aggregate type is named "ordr". .*"order"'):
        site.trace("ordr", "o-1")


def test_a_link_leads_to_exactly_that_aggregate(site, record, operator, settings):
    record("e1", ' 7 & "x"')

    link = timeline_link("order", ' 7 & "x"', text="<Story>")
    assert link == f'<a href="{TIMELINE}?q=+7+%26+%22x%22&amp;aggregate=order">&lt;Story&gt;</a>'
    assert "Event e1" in text_of(operator.get(timeline_url("order", ' 7 & "x"')))
    assert timeline_link("order", None) == timeline_link("order", "") == ""
    settings.ROOT_URLCONF = "tests.admin.urls"
    assert timeline_url(None, 0, site="ops") == "/ops/eventbus/console/timeline/?q=0"
