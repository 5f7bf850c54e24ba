"""The dead letters' pages, beside a running consumer."""

import json
import re
from html import unescape

import pytest

from eventbus import RetryPolicy, Subscriber
from eventbus.models import DeadLetter
from tests.operations.conftest import CONSOLE, confirm, text_of
from tests.operations.repairing import Step, declare_taxes, failed, steps
from tests.waiting import wait_until

LETTERS = f"{CONSOLE}dead-letters/"


def link(response, after, name):
    pattern = f'{re.escape(after)}.*?href="([^"]*)">{name}<'
    return unescape(re.search(pattern, response.content.decode(), re.DOTALL)[1])


def test_dead_letters_are_grouped_searched_and_counted_by_message(shop, operator):
    declare_taxes(shop)
    for number, country in enumerate(["NO"] * 3 + ["no"] + ["XX"] * 22):
        shop.send(f"o-{number}", 0, country=country)
    shop.send("o-0", 1, 2)
    shop.send("o-9", 1)
    shop.start()
    shop.settle()

    listing = operator.get(LETTERS)
    assert re.findall(r"for (\w\w) (\d+) Replay these", text_of(listing)) == [
        ("XX", "22"),
        ("NO", "3"),
        ("no", "1"),
    ]
    assert "4 dead letters" in text_of(operator.get(LETTERS, {"error": "RATE FOR NO"}))
    assert "No dead letter matches" in text_of(operator.get(LETTERS, {"error": "%"}))
    everything = text_of(operator.get(link(listing, ">GiveUp<", "Discard these")))
    assert "3 held events will then run." in everything
    assert "for XX 22 GiveUp: no tax rate for NO 3 GiveUp: no tax rate for no 1" in everything

    address = link(listing, "rate for NO", "Discard these")
    assert "2 held events will then run." in text_of(operator.get(address))
    assert "3 dead letters will be discarded." in confirm(operator, address)
    assert "22 dead letters" in shop.command("dead-letters", "discard", "--error", "for XX")
    shop.settle()
    assert [row.error for row in DeadLetter.objects.all()] == ["GiveUp: no tax rate for no"]


def test_a_replayed_one_that_fails_again_is_first_in_a_list_that_refreshes(shop, operator):
    declare_taxes(shop)
    shop.start()
    for order in ("o-1", "o-2"):
        shop.send(order, 0, country="XX")
        failed(order)

    confirm(operator, f"{LETTERS}replay/?id={failed('o-1').pk}")
    shop.settle()

    refreshed = operator.get(LETTERS, headers={"X-Eventbus-Refresh": "1"})
    assert "data-refreshes" in refreshed.content.decode()
    assert re.findall(r"o-\d", text_of(refreshed)) == ["o-1", "o-2"]


def test_an_order_s_71_events_are_paged(shop, operator):
    declare_taxes(shop)
    shop.send("o-1", 0, country="XX")
    shop.send("o-1", *range(1, 71))
    shop.start()
    shop.settle()
    address = f"{LETTERS}{failed('o-1').pk}/"
    assert "1 to 50 of 70" in text_of(operator.get(address))
    assert "work 70 " in text_of(operator.get(address, {"page": 2}))


@pytest.fixture
def flaky(shop):
    """Step 0 is no int, so it fails for good. Step 1 raises, and is retried by `retry`."""

    def declare(retry):
        @Subscriber("shop").handler("order", name="work", retry=retry)
        def work(event: Step):
            if event.step == 1:
                raise ConnectionError("the gateway says no")
            shop.seen.append((event.order_id, event.step))

    return declare


def test_a_held_successor_that_keeps_failing_is_shown_and_discarded(shop, flaky, operator):
    flaky(RetryPolicy(delay=600, max_delay=600))
    shop.send("o-1", "zero", 1, 2)
    shop.start()
    shop.settle()
    shop.command("dead-letters", "discard", "--all")
    row = wait_until(DeadLetter.objects.exclude(retried_at=None).first)

    listing = text_of(operator.get(LETTERS))
    assert "o-1 order.stepped ConnectionError: the gateway says no work 1 1" in listing
    assert "Draining" not in listing
    page = operator.get(f"{LETTERS}{row.pk}/")
    assert "the gateway says no" in text_of(page)
    assert "after 1 attempt. It will be tried again." in text_of(page)
    assert json.loads(shop.command("dead-letters", "list", "--json"))[0]["retrying"]
    assert shop.command("dead-letters", "discard", "--all") == "0 dead letters will be discarded."

    confirm(operator, link(page, "<h1>", "Discard"))
    shop.settle()
    assert (steps(shop, "o-1"), DeadLetter.objects.count()) == ([2], 0)


def test_three_replays_that_fail_again_are_no_outage(shop, flaky):
    flaky(RetryPolicy(attempts=2, delay=0.01))
    shop.start()
    for number in range(3):
        shop.send(f"o-{number}", 1)
        failed(f"o-{number}")
        shop.send("good", 2)
        shop.settle()

    shop.command("dead-letters", "replay", "--all")
    shop.settle()

    assert [(r.state, r.attempts) for r in DeadLetter.objects.all()] == [("failed", 2)] * 3


def test_rows_that_do_look_like_an_outage_can_be_discarded(shop, flaky):
    flaky(RetryPolicy(attempts=5, delay=0.2))
    for number in range(3):
        shop.send(f"o-{number}", "zero", 1, 2)
    shop.start()
    shop.settle()
    shop.command("dead-letters", "discard", "--all")
    shop.wait(lambda snapshot: any(h.outage for r in snapshot.reports for h in r.handlers))

    for number in range(3):
        shop.command("dead-letters", "discard", "--key", f"o-{number}")
    shop.settle()

    assert sorted(shop.seen) == [("o-0", 2), ("o-1", 2), ("o-2", 2)]
