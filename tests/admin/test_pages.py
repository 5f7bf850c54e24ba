import re
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.db import OperationalError

from eventbus import clock
from eventbus.admin import _ROUTES
from eventbus.brokers import broker_for
from eventbus.brokers.base import TopicSpec
from eventbus.conf import get_connection
from eventbus.models import Control, DeadLetter, OutboxRow
from eventbus.operations.health import dead_letters
from eventbus.operations.health.dead_letters import DeadLetterCounts
from eventbus.outbox.channels import channel_of
from eventbus.outbox.topics import schedule_topic
from eventbus.scheduler.states import SchedulerState, write_state
from eventbus.templatetags.eventbus_console import prose
from tests.operations.conftest import CONSOLE, confirm, text_of

LETTERS = f"{CONSOLE}dead-letters/"
PAGES = ["", "subscribers/shop/", "dead-letters/", "dead-letters/1000/", "outbox/", "schedules/"]
PAGES += ["schedules/pending/", "timeline/"]
PAGES += ["sagas/"]
OF_A_SAGA = ["sagas/s/", "sagas/s/instance/", "sagas/s/early/"]
PAGES += ["log/"]
ACTIONS = [
    *(f"subscribers/shop/{a}/{step}" for a in ("rerun", "rebuild") for step in ("", "cancel/")),
    "log/1/restore/",
    *(f"sagas/s/early/{action}/" for action in ("retry", "discard")),
    *(f"subscribers/shop/{action}/" for action in ("pause", "resume", "seek", "seek/cancel")),
    *(f"dead-letters/{action}/" for action in ("replay", "discard")),
    *(f"outbox/{action}/" for action in ("retry", "discard")),
    "schedules/cancel/",
]


@pytest.fixture
def shop(shop):
    shop.declare()
    return shop


@pytest.fixture
def store(shop):
    def store(order, state="failed", error_type="KeyError", **fields):
        attributes = {"identity": uuid.uuid4(), "lane_id": uuid.uuid5(uuid.NAMESPACE_OID, order)}
        attributes |= {"subscriber": "shop", "group": shop.group, "handler": "work"}
        attributes |= {"topic": shop.topic, "partition": 0, "offset": 0, "headers": b"\x90"}
        return DeadLetter.objects.create(
            **attributes | fields,
            partition_id=uuid.UUID(int=0),
            aggregate_id=order,
            state=state,
            error_type=error_type,
            failed_at=clock.for_database(clock.now()) if state == "failed" else None,
        )

    return store


def states():
    return list(DeadLetter.objects.order_by("pk").values_list("state", flat=True))


def logged():
    return [entry.object_repr for entry in LogEntry.objects.order_by("pk")]


def test_each_page_and_action_needs_its_permission(store, staff):
    store("o-1", id=1000)
    pages = [*PAGES, *OF_A_SAGA]
    paths = [*pages, "events/", "timeline/payload/", *ACTIONS]
    # One is a redirect. The tests of the log and of edits cover the other three.
    assert len(paths) == len(_ROUTES) - 4

    def allowed(*permissions):
        client = staff(*permissions)
        return [path for path in paths if client.get(CONSOLE + path).status_code != 403]

    assert allowed() == allowed("operate", "view_payloads") == []
    assert allowed("view_console") == pages
    assert allowed("view_console", "view_payloads") == [*pages, "events/", "timeline/payload/"]
    assert allowed("view_console", "operate") == [*pages, *ACTIONS]


def test_a_stranger_is_sent_to_log_in(shop, client):
    assert client.get(CONSOLE).url == f"/admin/login/?next={CONSOLE}"


def test_an_action_needs_a_post_with_a_token_and_the_permission(store, staff):
    store("o-1")
    forgetful = staff("view_console", "operate", enforce_csrf_checks=True)
    viewer = staff("view_console", "view_payloads")
    for path in ACTIONS:
        forgetful.get(f"{CONSOLE}{path}?all=1")
        for client in (forgetful, viewer):
            assert client.post(f"{CONSOLE}{path}?all=1", {"shown_at": 2**34}).status_code == 403
    assert (states(), Control.objects.count(), logged()) == (["failed"], 0, [])


def test_a_payload_needs_its_own_permission(store, staff, operator):
    row = store("o-1", value=b'{"card": "4242"}', traceback="line 7", error="KeyError: vat")
    shown, hidden = (
        text_of(c.get(f"{LETTERS}{row.pk}/")) for c in (operator, staff("view_console"))
    )
    assert [word in shown for word in ("4242", "line 7", "KeyError: vat")] == [True, True, True]
    assert [word in hidden for word in ("4242", "line 7", "KeyError: vat")] == [False, False, True]


def test_pausing_is_logged_with_a_link_back(shop, operator):
    assert "Paused by user0" in confirm(operator, f"{CONSOLE}subscribers/shop/pause/")
    assert "shop is resumed." in confirm(operator, f"{CONSOLE}subscribers/shop/resume/")

    assert logged() == ["Paused shop", "Resumed shop"]
    assert operator.get(LogEntry.objects.first().get_admin_url()).url.endswith("subscribers/shop/")


def test_a_seek_skips_no_more_than_its_preview_showed(shop, operator):
    shop.send("o-1", 0, 1)
    address = f"{CONSOLE}subscribers/shop/seek/?to=latest"
    preview = operator.get(address)
    assert "2 events will be skipped" in text_of(preview)
    shop.send("o-1", 2)

    assert "has expired" in text_of(operator.post(address, {"moves": "forged"}, follow=True))
    assert "shop has been moved." in confirm(operator, address, preview)
    assert (shop.lag("committed", "lag"), logged()) == ([(2, 1)], ["Moved shop"])


@pytest.mark.parametrize(
    ("query", "error"),
    [
        ("to=time", "Give the time to move to."),
        ("to=time&time=noon", "Time: Enter a valid date/time."),
        ("to=offset&offset=99", "has no offset 99"),
        ("to=latest&partition=4", "has no partition 4"),
    ],
)
def test_a_wrong_seek_is_explained(shop, operator, query, error):
    assert error in text_of(operator.get(f"{CONSOLE}subscribers/shop/seek/?{query}"))


def test_dead_letters_are_grouped_searched_and_paged(store, operator):
    for number in range(51):
        store(f"o-{number}")
    store("o-0", "held")
    store("o-99", error_type="OSError")

    first = operator.get(LETTERS)
    assert "KeyError work shop 51 Replay these Discard these OSError work shop 1" in text_of(first)
    older = re.search(r'href="(\?[^"]*)">Older', first.content.decode())[1]
    assert re.findall(r"o-\d+", text_of(operator.get(LETTERS + older))) == ["o-1", "o-0"]
    found = text_of(operator.get(f"{LETTERS}?q=o-0"))
    assert "1 dead letter " in found
    assert "o-0 unknown work 1 " in found


def test_a_search_that_finds_nothing_does_not_say_that_all_is_well(store, operator):
    store("o-17")
    text = text_of(operator.get(f"{LETTERS}?q=o-1"))
    assert "No dead letter matches" in text
    assert "A search needs the whole aggregate id." in text


def test_the_overview_says_what_to_do(shop, operator):
    shop.send("o-1", 0)
    assert "Start one with manage.py consume shop." in text_of(operator.get(CONSOLE))


def test_a_sentence_keeps_a_figure_with_its_unit_and_markup_as_text():
    assert prose("<b> took 1 min 9 s: a.b_c is 5 shops.") == (
        '&lt;b&gt; took <span class="eb-whole">1 min 9 s</span>: a<wbr>.b_c is 5 shops.'
    )


def test_rows_behind_no_failed_one_are_draining(store, operator):
    for order, state in [("o-1", "failed"), ("o-1", "held"), ("o-2", "held"), ("o-2", "held")]:
        store(order, state)
    store("o-3", "replayed")
    store("o-4", holds_lane=False)
    store("o-4", "held")
    store("o-5", group="another.namespace")

    assert dead_letters.counts_by_subscriber() == {
        "shop": DeadLetterCounts(failed=2, held=1, draining=4)
    }
    draining = text_of(operator.get(LETTERS)).partition("Draining")[2]
    assert re.findall(r"(o-\d) work shop (\d)", draining) == [
        ("o-2", "2"),
        ("o-3", "1"),
        ("o-4", "1"),
    ]


@pytest.mark.parametrize(("limit", "counts"), [(2000, (1, 1, 3)), (0, (1, 2, 2))])
def test_a_dead_letter_does_not_make_a_big_backlog_look_held(store, monkeypatch, limit, counts):
    """Only past a limit of dead letters is the count a guess from the newest rows."""
    monkeypatch.setattr(dead_letters, "_NEWEST_HELD", 2)
    monkeypatch.setattr(dead_letters, "_MOST_COUNTED_EXACTLY", limit)
    store("o-1")
    for order in ("o-1", "o-2", "o-3", "o-4"):
        store(order, "held")
    assert dead_letters.counts_by_subscriber() == {"shop": counts}


def test_a_selection_or_a_filter_is_acted_on_and_nothing_else(store, operator):
    rows = [store("o-1"), store("o-2"), store("o-3"), store("o-4", error_type="OSError")]

    assert "Select the dead letters first." in confirm(operator, f"{LETTERS}discard/")
    confirm(operator, f"{LETTERS}replay/?id={rows[0].pk}&id={rows[1].pk}")
    confirm(operator, f"{LETTERS}discard/?all=1&error_type=OSError")

    assert states() == ["replayed", "replayed", "failed", "discarded"]
    assert logged() == ["Replayed 2 dead letters", "Discarded 1 dead letter"]


def test_discarding_all_spares_what_failed_after_the_confirmation(store, operator):
    store("o-1")
    shown = operator.get(f"{LETTERS}discard/?all=1")
    store("o-2")
    confirm(operator, f"{LETTERS}discard/?all=1", shown)
    assert states() == ["discarded", "failed"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("subscribers/nobody/", 404),
        ("subscribers/shop/?period=year&page=x", 200),
        ("subscribers/shop/pause/?partition=x", 400),
        ("dead-letters/?q=%00", 400),
        ("dead-letters/?connection=none", 400),
        (f"dead-letters/{10**30}/", 302),
        ("dead-letters/replay/?id=x", 404),
        ("outbox/retry/?connection=default&database=none&id=1", 302),
    ],
)
def test_wrong_parameters_are_no_server_error(shop, operator, path, status):
    assert operator.get(CONSOLE + path).status_code == status


def test_a_stuck_outbox_row_is_shown_retried_and_discarded(shop, operator):
    row = OutboxRow.objects.create(
        channel=channel_of(get_connection()),
        lane=1,
        state=OutboxRow.State.FAILED,
        topic="order",
        key=b"o-1",
        event_id="e-1",
        error="Too large",
        created_at=clock.now() - timedelta(hours=3),
        retry_at=clock.now() + timedelta(hours=1),
    )
    assert "Waiting 1 Oldest 3 h Stuck 1 No relay is alive" in text_of(operator.get(CONSOLE))
    links = re.findall(r'href="([^"]*id=\d+)"', operator.get(f"{CONSOLE}outbox/").content.decode())
    retry, discard = (link.replace("&amp;", "&") for link in links)

    assert "Too large" in confirm(operator, retry)
    row.refresh_from_db()
    assert row.retry_at <= clock.now()
    confirm(operator, discard)
    row.refresh_from_db()
    assert row.state == OutboxRow.State.DISCARDED
    assert logged() == ["Retried the outbox event e-1", "Discarded the outbox event e-1"]


def test_an_outbox_database_that_is_down_leaves_the_pages_up(shop, operator, monkeypatch):
    def fail(connection):
        raise OperationalError("archive is down")

    monkeypatch.setattr("eventbus.outbox.status._databases", fail)
    for path in ("", "outbox/"):
        assert "cannot be read. archive is down" in text_of(operator.get(CONSOLE + path))


def test_schedules_are_summed_by_day_and_a_silent_scheduler_is_noticed(shop, operator):
    topic, day = schedule_topic(get_connection(), None), datetime(2099, 1, 2, tzinfo=UTC).date()
    shop.admin.create_topic(TopicSpec(name=topic.states, partitions=2), 5)
    producer = broker_for(get_connection()).producer()
    for number, hours in enumerate([0, 5]):
        at = clock.now() - timedelta(hours=hours)
        state = SchedulerState(
            topic=topic.name, partition=number, state="loaded", reported_at=at, daily={day: 600}
        )
        producer.send(write_state(state, topic), lambda error: None)

    text = text_of(operator.get(f"{CONSOLE}schedules/"))

    assert "Fri 2 Jan 2099 1,200" in text
    assert "No scheduler has reported for 5 h" in text


def test_it_works_on_a_custom_site_whatever_the_locale(store, operator, settings):
    settings.ROOT_URLCONF = "tests.admin.urls"
    settings.USE_TZ, settings.USE_THOUSAND_SEPARATOR, settings.LANGUAGE_CODE = False, True, "de"
    store("o-1", id=1000)
    base = "/ops/eventbus/console/"

    assert base in operator.get("/ops/").content.decode()
    for path in [*PAGES, "events/"]:
        assert f'href="{base}outbox/"' in operator.get(base + path).content.decode()
    assert 'name="id" value="1000"' in operator.get(f"{base}dead-letters/").content.decode()
    assert "will be replayed" in confirm(operator, f"{base}dead-letters/replay/?id=1000")


def test_a_refresh_leaves_messages_for_the_page(shop, operator):
    operator.post(f"{CONSOLE}subscribers/shop/pause/")
    fragment = operator.get(CONSOLE, headers={"X-Eventbus-Refresh": "1"})
    assert text_of(fragment).startswith("1 of 1 subscriber needs a look")
    assert "shop is paused." in text_of(operator.get(CONSOLE))
