"""Looking at events, from the command line and in the admin."""

import json

import pytest
from django.core.management import CommandError

from eventbus.operations import events
from tests.console.conftest import CONSOLE, text_of


def tail(shop, *arguments):
    lines = shop.command("tail", "order", "--json", *arguments).splitlines()
    return [(each["aggregate_id"], each["data"]) for each in map(json.loads, lines)]


def test_tail_prints_the_latest_events_oldest_first(shop, kafka):
    shop.connect(kafka.url)
    shop.declare(partitions=2)
    shop.send("o-1", 0, 1)
    shop.send("o-2", 5, partition=1)
    assert tail(shop, "-n", 2) == [("o-1", {"step": 1}), ("o-2", {"step": 5})]
    assert shop.lag("committed") == [(None,), (None,)]


def test_a_search_reads_back_as_far_as_its_limit(shop, operator, monkeypatch):
    monkeypatch.setattr(events, "_RECORDS_A_READ", 4)
    shop.declare()
    shop.send("o-1", 0)
    shop.send("o-2", *range(10))
    assert tail(shop, "--key", "o-1") == [("o-1", {"step": 0})]

    monkeypatch.setattr(events, "MOST_SEARCHED", 8)
    text = text_of(operator.get(f"{CONSOLE}events/?q=o-1"))
    assert "No event of o-1 was found. Newest first, from the last 8 records." in text


def test_following_gives_each_new_event_once(shop):
    shop.declare(partitions=2)
    shop.send("o-1", 0)
    follower = events.Follower(events.source_named("order"), None, 60)
    shop.send("o-1", 1)
    shop.send("o-2", 2, partition=1)
    assert [event.line for event in follower.poll()] == ['{"step": 1}', '{"step": 2}']
    assert list(follower.poll()) == []


def test_an_unreadable_record_is_shown_and_cannot_drive_the_terminal(shop, operator):
    shop.declare()
    shop.send_raw(b"o-\xff", b"\x1b[2J\x00", [("ce_specversion", b"9"), ("items", b"<b>")])

    line = shop.command("tail", "order")
    assert "o-\\xff  (unreadable: " in line
    assert line.endswith("\\x1b[2J\\x00")
    text = text_of(operator.get(f"{CONSOLE}events/?partition=0&offset=0"))
    assert "It cannot be decoded" in text
    assert "items <b>" in text


def test_only_the_projects_own_topics_can_be_read(shop, operator):
    shop.declare()
    with pytest.raises(CommandError, match='no topic or aggregate type "salaries"'):
        shop.command("tail", "salaries")
    assert "no topic or aggregate" in text_of(operator.get(f"{CONSOLE}events/?source=salaries"))


def test_handlers_lists_what_is_declared(shop):
    shop.declare(partitions=0)
    assert shop.command("handlers").split()[-5:] == ["shop", shop.topic, "work", "all", "thread"]
