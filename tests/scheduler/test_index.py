"""The scheduler's logic, with no broker and no clock."""

import json
import random
from datetime import UTC, date, datetime, timedelta

import pytest

from eventbus import Record
from eventbus.brokers.base import OutgoingRecord
from eventbus.scheduler.index import ScheduleIndex
from eventbus.scheduler.records import (
    MalformedScheduleError,
    read_due,
    read_record,
    write_cancellation,
    write_schedule,
)

SECOND = 1_000_000
CANCEL = write_cancellation()


def at(seconds, value=b"event"):
    due = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
    return write_schedule(due, OutgoingRecord("walk", None, value))


def read(timetable, *pairs):
    first = timetable.position
    return timetable.read([Record("s", 0, n, *pair) for n, pair in enumerate(pairs, first)])


def loaded(*pairs):
    timetable = ScheduleIndex(0, len(pairs))
    read(timetable, *pairs)
    return timetable


def carry_out(timetable, seconds):
    orders = timetable.orders(int(seconds * SECOND))
    for order in orders:
        timetable.succeeded(order)
    return [("fire" if order.record else "erase", order.key) for order in orders]


def test_a_schedule_fires_once_never_early_and_is_then_erased():
    timetable = loaded((b"a/1", at(10)))
    assert timetable.orders(10 * SECOND - 1) == []
    assert carry_out(timetable, 10) == [("fire", b"a/1")]
    assert carry_out(timetable, 10) == [("erase", b"a/1")]
    read(timetable, (b"a/1", None))
    assert carry_out(timetable, 99) == []
    assert timetable.is_done(99 * SECOND)


def test_nothing_fires_until_the_replay_has_reached_the_end():
    timetable = ScheduleIndex(0, 3)
    read(timetable, (b"a/1", at(1)), (b"b/1", at(1)))
    assert carry_out(timetable, 99) == []
    read(timetable, (b"a/2", CANCEL))
    assert carry_out(timetable, 99) == [("fire", b"b/1"), ("erase", b"a/1")]


def test_the_end_may_be_a_hole():
    timetable = ScheduleIndex(0, 9)
    timetable.read([Record("s", 0, 4, b"a/1", at(1))], end=9)
    assert carry_out(timetable, 1) == [("fire", b"a/1")]


def test_a_tombstone_does_not_erase_a_newer_schedule_with_the_same_id():
    timetable = loaded((b"a/1", at(1)), (b"a/2", at(5)), (b"a/1", None))
    assert carry_out(timetable, 5) == [("fire", b"a/2")]


def test_the_last_revision_is_erased_only_after_the_earlier_ones():
    timetable = loaded((b"a/1", at(1000)), (b"a/2", CANCEL))
    assert carry_out(timetable, 0) == [("erase", b"a/1")]
    assert carry_out(timetable, 0) == []
    read(timetable, (b"a/1", None))
    assert carry_out(timetable, 0) == [("erase", b"a/2")]


def test_a_repeat_of_a_superseded_revision_does_not_replace_the_newer_one():
    timetable = loaded((b"a/1", at(1)), (b"a/2", at(5)), (b"a/1", at(1)))
    assert carry_out(timetable, 5) == [("fire", b"a/2"), ("erase", b"a/1")]


def test_a_repeat_that_follows_its_own_tombstone_does_not_replace_the_newer_one():
    timetable = loaded((b"a/1", at(1)), (b"a/2", at(5)), (b"a/1", None), (b"a/1", at(1)))
    assert carry_out(timetable, 5) == [("fire", b"a/2"), ("erase", b"a/1")]


def test_a_late_repeat_does_not_outlive_a_cancellation_that_was_erased_an_hour_ago():
    timetable = loaded((b"a/1", at(1)), (b"a/2", CANCEL), (b"a/1", None), (b"a/2", None))
    assert carry_out(timetable, 0) == carry_out(timetable, 3599) == []
    read(timetable, (b"a/1", at(1)))
    assert timetable.days() == {}
    assert carry_out(timetable, 3599) == [("erase", b"a/1")]


def test_erased_revisions_are_not_remembered_for_ever():
    timetable = loaded((b"a/1", at(1)), (b"a/1", None))
    assert carry_out(timetable, 0) == carry_out(timetable, 3600) == []
    read(timetable, (b"a/1", at(1)))
    assert carry_out(timetable, 3600) == [("fire", b"a/1")]


def test_a_failed_dispatch_is_retried_and_never_erased():
    timetable = loaded((b"a/1", at(1)))
    (order,) = timetable.orders(SECOND)
    timetable.failed(order, SECOND)
    assert carry_out(timetable, 1.4) == []
    assert not timetable.is_done(SECOND)
    assert carry_out(timetable, 2) == [("fire", b"a/1")]


def test_a_cancellation_stops_the_retries():
    timetable = loaded((b"a/1", at(1)))
    (order,) = timetable.orders(SECOND)
    read(timetable, (b"a/2", CANCEL))
    timetable.failed(order, SECOND)
    assert carry_out(timetable, 99) == [("erase", b"a/1")]


def test_days_count_only_what_will_fire():
    day = 86_400
    timetable = loaded(
        *[(b"a/1", at(5)), (b"b/1", at(6)), (b"c/1", at(day)), (b"d/1", at(day))],
        *[(b"c/2", at(3 * day)), (b"d/2", CANCEL)],
    )
    assert timetable.days() == {date(1970, 1, 1): 2, date(1970, 1, 4): 1}
    carry_out(timetable, 5)
    assert timetable.days() == {date(1970, 1, 1): 1, date(1970, 1, 4): 1}


def test_a_malformed_record_neither_replaces_nor_stops_anything():
    timetable = ScheduleIndex(0, 0)
    malformed = read(timetable, (b"a/1", at(1)), (b"a/2", b"{"), (None, at(1)), (b"junk", None))
    assert [(record.offset, cause[:14]) for record, cause in malformed] == [
        (1, "Its value cann"),
        (2, "Its key is not"),
    ]
    assert carry_out(timetable, 1) == [("fire", b"a/1")]
    assert carry_out(timetable, 1) == [("erase", b"a/1")]


SAMPLE = {
    "action": "schedule",
    "version": 1,
    "at": "1970-01-01T01:00:01.5+01:00",
    "record": {
        "topic": "order",
        "key": "o-17",
        "headers": [["ce_id", "e1"], ["empty", None]],
        "value": {"base64": "AP8="},
    },
}


def test_the_stored_sample_of_version_1_is_read():
    value = json.dumps(SAMPLE).encode()
    assert read_due(value) == 1_500_000
    record = OutgoingRecord("order", b"o-17", b"\0\xff", [("ce_id", b"e1"), ("empty", None)])
    assert read_record(value) == record
    assert read_due(b'{"version": 1, "action": "cancel"}') is None


def test_version_1_is_written():
    assert json.loads(at(1, b"\0\xff")) == {
        "action": "schedule",
        "version": 1,
        "at": "1970-01-01T00:00:01Z",
        "record": {"topic": "walk", "key": None, "headers": [], "value": {"base64": "AP8="}},
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"at": "2030-01-01T00:00:00"}, "timezone"),
        ({"at": "9999-12-31T23:59:59-12:00"}, "out of range"),
        ({"version": 2}, "It has version 2"),
        ({"version": 2, "action": "repeat"}, "It has version 2"),
        ({"action": "repeat"}, "repeat"),
        ({"record": {"topic": "a b", "value": ""}}, "topic"),
        ({"record": {"topic": "a", "value": {"base64": "!"}}}, "base64"),
        ({"record": {"topic": "a", "value": "\ud800"}}, "cannot be read"),
    ],
)
def test_a_malformed_value_names_its_cause(change, cause):
    with pytest.raises(MalformedScheduleError, match=cause):
        read_due(json.dumps(SAMPLE | change).encode())


@pytest.mark.parametrize("value", [b"", b"\xff", b"null", b'{"x":' + b"[" * 100_000])
def test_junk_is_malformed(value):
    with pytest.raises(MalformedScheduleError):
        read_due(value)


@pytest.mark.parametrize("seed", range(60))
def test_through_crashes_and_compaction_the_last_revision_fires_and_no_dead_one_does(seed):
    rng, log, last, fired = random.Random(seed), [], {}, set()
    end, now, owed = 0, 0, []
    timetable = ScheduleIndex(0, 0)

    def append(key, value):
        nonlocal end
        log.append(Record("s", 0, end, key, value))
        end += 1

    def advance():
        timetable.read([record for record in log if record.offset >= timetable.position], end)
        for order in timetable.orders(now * SECOND):
            if order.record:
                key, due = last[order.key[:1]]
                assert (order.key, due is not None and due <= now) == (key, True)
            owed.append(order)

    def deliver(order):
        fired.add(order.key) if order.record else append(order.key, None)
        timetable.succeeded(order)

    for revision in range(300):
        choice = rng.random()
        if choice < 0.25:
            id = rng.choice([b"a", b"b", b"c"])
            key, due = b"%s/%d" % (id, revision), rng.choice([None, now, now + 3, now + 40])
            last[id] = key, due
            append(key, CANCEL if due is None else at(due))
        elif choice < 0.55:
            now += 1
            advance()
        elif choice < 0.85 and owed:
            order = owed.pop(rng.randrange(len(owed)))
            deliver(order) if rng.random() < 0.8 else timetable.failed(order, now * SECOND)
        elif choice > 0.9:
            if choice > 0.95:
                newest = {record.key: record for record in log}
                log[:] = [r for r in log if newest[r.key] is r and r.value is not None]
            timetable, owed = ScheduleIndex(0, end), []

    now += 1000
    for _ in range(6):
        advance()
        while owed:
            deliver(owed.pop())
    assert {key for key, due in last.values() if due is not None} <= fired
    assert set({record.key: record.value for record in log}.values()) <= {None}
    assert timetable.days() == {}
