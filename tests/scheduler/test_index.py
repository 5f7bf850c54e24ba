"""The scheduler's logic, with no broker and no clock."""

import random
from datetime import UTC, date, datetime, timedelta

import pytest

from eventbus import Record
from eventbus.brokers.base import OutgoingRecord
from eventbus.scheduler.index import ScheduleIndex
from eventbus.scheduler.records import (
    write_cancellation,
    write_schedule,
)

SECOND = 1_000_000
CANCEL = write_cancellation()


def at(seconds, value=b"event"):
    due = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
    return write_schedule(due, OutgoingRecord("walk", None, value))


def read(index, *pairs):
    first = index.position
    return index.read([Record("s", 0, n, *pair) for n, pair in enumerate(pairs, first)])


def loaded(*pairs):
    index = ScheduleIndex(0, len(pairs))
    read(index, *pairs)
    return index


def run_commands(index, seconds):
    commands = index.commands(int(seconds * SECOND))
    for command in commands:
        index.succeeded(command)
    return [("fire" if command.record else "erase", command.key) for command in commands]


def test_a_schedule_fires_once_never_early_and_is_then_erased():
    index = loaded((b"a/1", at(10)))
    assert index.commands(10 * SECOND - 1) == []
    assert run_commands(index, 10) == [("fire", b"a/1")]
    assert run_commands(index, 10) == [("erase", b"a/1")]
    read(index, (b"a/1", None))
    assert run_commands(index, 99) == []
    assert index.is_done(99 * SECOND)


def test_nothing_fires_until_the_replay_has_reached_the_end():
    index = ScheduleIndex(0, 3)
    read(index, (b"a/1", at(1)), (b"b/1", at(1)))
    assert run_commands(index, 99) == []
    read(index, (b"a/2", CANCEL))
    assert run_commands(index, 99) == [("fire", b"b/1"), ("erase", b"a/1")]


def test_the_end_may_be_a_hole():
    index = ScheduleIndex(0, 9)
    index.read([Record("s", 0, 4, b"a/1", at(1))], end=9)
    assert run_commands(index, 1) == [("fire", b"a/1")]


def test_a_tombstone_does_not_erase_a_newer_schedule_with_the_same_id():
    index = loaded((b"a/1", at(1)), (b"a/2", at(5)), (b"a/1", None))
    assert run_commands(index, 5) == [("fire", b"a/2")]


def test_the_last_revision_is_erased_only_after_the_earlier_ones():
    index = loaded((b"a/1", at(1000)), (b"a/2", CANCEL))
    assert run_commands(index, 0) == [("erase", b"a/1")]
    assert run_commands(index, 0) == []
    read(index, (b"a/1", None))
    assert run_commands(index, 0) == [("erase", b"a/2")]


def test_a_repeat_of_a_superseded_revision_does_not_replace_the_newer_one():
    index = loaded((b"a/1", at(1)), (b"a/2", at(5)), (b"a/1", at(1)))
    assert run_commands(index, 5) == [("fire", b"a/2"), ("erase", b"a/1")]


def test_a_repeat_that_follows_its_own_tombstone_does_not_replace_the_newer_one():
    index = loaded((b"a/1", at(1)), (b"a/2", at(5)), (b"a/1", None), (b"a/1", at(1)))
    assert run_commands(index, 5) == [("fire", b"a/2"), ("erase", b"a/1")]


def test_a_late_repeat_does_not_outlive_a_cancellation_that_was_erased_an_hour_ago():
    index = loaded((b"a/1", at(1)), (b"a/2", CANCEL), (b"a/1", None), (b"a/2", None))
    assert run_commands(index, 0) == run_commands(index, 3599) == []
    read(index, (b"a/1", at(1)))
    assert index.days() == {}
    assert run_commands(index, 3599) == [("erase", b"a/1")]


def test_erased_revisions_are_not_remembered_for_ever():
    index = loaded((b"a/1", at(1)), (b"a/1", None))
    assert run_commands(index, 0) == run_commands(index, 3600) == []
    read(index, (b"a/1", at(1)))
    assert run_commands(index, 3600) == [("fire", b"a/1")]


def test_a_failed_dispatch_is_retried_and_never_erased():
    index = loaded((b"a/1", at(1)))
    (command,) = index.commands(SECOND)
    index.failed(command, SECOND)
    assert run_commands(index, 1.4) == []
    assert not index.is_done(SECOND)
    assert run_commands(index, 2) == [("fire", b"a/1")]


def test_a_cancellation_stops_the_retries():
    index = loaded((b"a/1", at(1)))
    (command,) = index.commands(SECOND)
    read(index, (b"a/2", CANCEL))
    index.failed(command, SECOND)
    assert run_commands(index, 99) == [("erase", b"a/1")]


def test_days_count_only_what_will_fire():
    day = 86_400
    index = loaded(
        *[(b"a/1", at(5)), (b"b/1", at(6)), (b"c/1", at(day)), (b"d/1", at(day))],
        *[(b"c/2", at(3 * day)), (b"d/2", CANCEL)],
    )
    assert index.days() == {date(1970, 1, 1): 2, date(1970, 1, 4): 1}
    run_commands(index, 5)
    assert index.days() == {date(1970, 1, 1): 1, date(1970, 1, 4): 1}


def test_a_malformed_record_neither_replaces_nor_stops_anything():
    index = ScheduleIndex(0, 0)
    malformed = read(index, (b"a/1", at(1)), (b"a/2", b"{"), (None, at(1)), (b"junk", None))
    assert [(record.offset, cause[:14]) for record, cause in malformed] == [
        (1, "Its value cann"),
        (2, "Its key is not"),
    ]
    assert run_commands(index, 1) == [("fire", b"a/1")]
    assert run_commands(index, 1) == [("erase", b"a/1")]


@pytest.mark.parametrize("seed", range(60))
def test_through_crashes_and_compaction_the_last_revision_fires_and_no_dead_one_does(seed):
    rng, log, last, fired = random.Random(seed), [], {}, set()
    end, now, owed = 0, 0, []
    index = ScheduleIndex(0, 0)

    def append(key, value):
        nonlocal end
        log.append(Record("s", 0, end, key, value))
        end += 1

    def advance():
        index.read([record for record in log if record.offset >= index.position], end)
        for command in index.commands(now * SECOND):
            if command.record:
                key, due = last[command.key[:1]]
                assert (command.key, due is not None and due <= now) == (key, True)
            owed.append(command)

    def deliver(command):
        fired.add(command.key) if command.record else append(command.key, None)
        index.succeeded(command)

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
            command = owed.pop(rng.randrange(len(owed)))
            deliver(command) if rng.random() < 0.8 else index.failed(command, now * SECOND)
        elif choice > 0.9:
            if choice > 0.95:
                newest = {record.key: record for record in log}
                log[:] = [r for r in log if newest[r.key] is r and r.value is not None]
            index, owed = ScheduleIndex(0, end), []

    now += 1000
    for _ in range(6):
        advance()
        while owed:
            deliver(owed.pop())
    assert {key for key, due in last.values() if due is not None} <= fired
    assert set({record.key: record.value for record in log}.values()) <= {None}
    assert index.days() == {}
