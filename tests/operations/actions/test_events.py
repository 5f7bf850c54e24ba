"""Looking at events, from the command line and in the admin."""

import io
import json
import os
import re
import time
from html import unescape

import pytest
from confluent_kafka import Producer
from django.core.management import CommandError, call_command

from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.errors import KafkaUnreachable
from eventbus.operations.actions import events
from tests.operations.conftest import CONSOLE, text_of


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


@pytest.mark.parametrize(
    ("times", "shown"),
    [
        ([[1, 2, 3], [4, 5, 6, 7]], ["[1]@1", "[1]@2", "[1]@3"]),
        ([[1, 3, 5], [2, 4, 6]], ["[1]@1", "[0]@2", "[1]@2"]),
        ([[2, 3, 1], []], ["[0]@0", "[0]@1", "[0]@2"]),
    ],
    ids=["all in one partition", "interleaved", "a producer's clock is behind"],
)
def test_the_latest_are_chosen_by_time_and_keep_their_partitions_order(
    shop, kafka, monkeypatch, times, shown
):
    monkeypatch.setattr(events, "_RECORDS_A_READ", 4)
    shop.connect(kafka.url)
    shop.declare(partitions=2)
    producer = Producer({"bootstrap.servers": kafka.bootstrap})
    for partition, own in enumerate(times):
        for at in own:
            producer.produce(shop.topic, b"{}", partition=partition, timestamp=at)
    producer.flush(60)
    assert [
        line.split()[2] for line in shop.command("tail", "order", "-n", 3).splitlines()
    ] == shown


@pytest.mark.parametrize(
    ("arguments", "note"),
    [([], "{} is empty.\n"), (["--key", "o-9"], "{} has no event of o-9.\n")],
)
def test_tail_says_when_there_is_nothing(shop, arguments, note):
    shop.declare()
    out, errors = io.StringIO(), io.StringIO()
    call_command("eventbus", "tail", "order", *arguments, stdout=out, stderr=errors)
    assert (out.getvalue(), errors.getvalue()) == ("", note.format(shop.topic))


def test_tail_ends_quietly_when_its_reader_leaves(shop):
    shop.declare()
    shop.send("o-1", 0)
    reading, writing = os.pipe()
    os.close(reading)
    # Closing flushes, as Python does at its exit.
    with open(writing, "w") as out:
        call_command(
            "eventbus", "tail", "order", "--follow", stdout=out, stderr=(errors := io.StringIO())
        )
    assert errors.getvalue() == ""


def test_a_search_reads_back_as_far_as_its_limit(shop, operator, monkeypatch):
    monkeypatch.setattr(events, "_RECORDS_A_READ", 4)
    shop.declare()
    shop.send("o-1", 0)
    shop.send("o-2", *range(10))
    assert tail(shop, "--key", "o-1") == [("o-1", {"step": 0})]

    monkeypatch.setattr(events, "MOST_SEARCHED", 8)
    text = text_of(operator.get(f"{CONSOLE}events/?source=order&q=o-1"))
    assert "No event of o-1 was found. Newest first, from the last 8 records." in text


def test_following_gives_each_new_event_once(shop):
    shop.declare(partitions=2)
    shop.send("o-1", 0)
    follower = events.TopicFollower(events.source_named("order"), None, 60)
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
    text = text_of(operator.get(f"{CONSOLE}events/?source=order&partition=0&offset=0"))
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


def follow(client, page, label):
    address = re.search(rf'href="([^"]*)">{label}', page.content.decode())[1]
    return client.get(f"{CONSOLE}events/{unescape(address)}")


def steps_on(page):
    return [json.loads(event.line)["step"] for event in page.context["result"].events]


def test_an_aggregates_events_are_paged_with_none_missed_or_repeated(shop, kafka, operator):
    shop.connect(kafka.url)
    shop.declare(partitions=2)
    producer = Producer({"bootstrap.servers": kafka.bootstrap})
    for step in range(71):
        for key in (b"o-1", b"o-2"):
            value = b'{"step": %d}' % step
            producer.produce(shop.topic, value, key, partition=step % 2, timestamp=step + 1)
    producer.flush(60)

    first = operator.get(f"{CONSOLE}events/?source=order&q=o-1&longer=1")
    second = follow(operator, first, "Older")

    assert (steps_on(first), steps_on(second)) == ([*range(70, 20, -1)], [*range(20, -1, -1)])
    assert "Older" not in text_of(second)


def test_a_search_goes_on_from_its_limit(shop, operator, monkeypatch):
    monkeypatch.setattr(events, "_RECORDS_A_READ", 4)
    monkeypatch.setattr(events, "MOST_SEARCHED", 8)
    shop.declare()
    shop.send("o-1", 0)
    shop.send("o-2", *range(10))
    first = operator.get(f"{CONSOLE}events/?source=order&q=o-1")
    assert steps_on(follow(operator, first, "Search further back")) == [0]


@pytest.mark.slow
def test_a_search_whose_read_is_too_slow_says_so_and_goes_on(shop, kafka, operator, monkeypatch):
    def read(admin, ranges, timeout, real=KafkaAdmin.read):
        if timeout > 5 or next(quick_reads, False):
            return real(admin, ranges, 60)
        time.sleep(timeout)
        return real(admin, ranges, 0)

    quick_reads = iter([True])
    monkeypatch.setattr(events, "_RECORDS_A_READ", 4)
    monkeypatch.setattr(KafkaAdmin, "read", read)
    shop.connect(kafka.url)
    shop.declare()
    shop.send("o-1", 0)
    shop.send("o-2", *range(10))

    page = operator.get(f"{CONSOLE}events/?source=order&q=o-1")

    text = text_of(page)
    assert "Ran out of time" in text
    assert "unreachable" not in text and "No event" not in text
    assert steps_on(follow(operator, page, "Go on")) == [0]


def test_a_broker_that_is_slow_to_list_the_topic_is_not_called_unreachable(
    shop, kafka, operator, monkeypatch
):
    def offset_ranges(admin, topics, timeout, real=KafkaAdmin.offset_ranges):
        if timeout < 5:
            time.sleep(timeout)
            raise KafkaUnreachable("Kafka is unreachable: no answer.")
        return real(admin, topics, 60)

    shop.connect(kafka.url)
    shop.declare()
    shop.send("o-1", 0)
    monkeypatch.setattr("eventbus.admin.events._TIMEOUT", 0.01)
    monkeypatch.setattr(KafkaAdmin, "offset_ranges", offset_ranges)

    page = operator.get(f"{CONSOLE}events/?source=order")

    assert "Ran out of time before the broker" in text_of(page)
    assert steps_on(follow(operator, page, "Go on")) == [0]


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("source=nope:order", 404),
        ("source=a:b:order", 404),
        ("source=order&below=forged", 400),
        (f"source=order&partition={2**31}&offset=0", 400),
        ("source=order&partition=7&offset=0", 200),
    ],
)
def test_a_wrong_address_is_no_server_error(shop, operator, query, status):
    shop.declare()
    assert operator.get(f"{CONSOLE}events/?{query}").status_code == status
