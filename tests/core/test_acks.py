import base64
import zlib
from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus.core import metadata
from eventbus.core.acks import AckCounters, AckManager, LogRewound
from eventbus.core.records import Checkpoint, Record
from tests.core.bench import record

quickly = settings(derandomize=True, deadline=None, database=None, max_examples=150)

# Offsets 10 to 19, of which 10 and 14 are unfinished.
STORED_EB1 = "eb1:10:ef467fe:eJybwsjMyAoAAv0Anw=="


def tracking(*offsets, inherited="", **options):
    acks = AckManager(offsets[0], inherited, **options)
    for offset in offsets:
        acks.track(record(offset))
    return acks


def finishing(acks, *offsets):
    for offset in offsets:
        acks.ack(offset)
    return acks


def redone(checkpoint, offsets):
    """What the next owner runs."""
    acks = AckManager(checkpoint.level, checkpoint.metadata)
    return [at for at in offsets if at >= checkpoint.level and acks.track(record(at))]


def packed(value):
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(value))).decode()


def test_a_late_ack_releases_everything_behind_it():
    acks = finishing(tracking(10, 11, 12), 12, 11)
    assert acks.level == 10
    acks.ack(10)
    assert acks.level == 13


def test_a_record_is_finished_by_its_last_ack():
    acks = AckManager(0)
    acks.track(record(0), acks=3)
    assert finishing(acks, 0, 0).level == 0
    assert finishing(acks, 0).level == 1


def test_a_record_that_nobody_wants_is_finished_at_once():
    acks = AckManager(0)
    assert (acks.track(record(0), acks=0), acks.level) == (False, 1)


def test_the_counters():
    acks = tracking(10, 11, 14, 20, 25, inherited=STORED_EB1)
    acks.ack_stored(10)
    finishing(acks, 10, 99, 14, 20, 25).reset(0)
    assert acks.counters == AckCounters(duplicates=1, skipped=11, nacks=1, bad_acks=2, resets=1)


def test_room_is_bounded_by_count_and_by_bytes():
    acks = AckManager(0, max_records=4, max_bytes=100)
    acks.track(record(0, size=10))
    assert (acks.room, acks.load) == (3, 0.25)
    acks.track(record(1, size=90))
    assert (acks.room, acks.load) == (0, 1.0)
    acks.ack(1)
    assert (acks.room, acks.bytes) == (3, 10)


def test_a_reset_waits_for_the_drain():
    acks = tracking(10)
    assert (acks.reset(0), acks.level) == (False, 10)
    acks.ack(10)
    assert (acks.reset(0), acks.level) == (True, 0)


def test_an_offset_that_goes_backwards_is_refused():
    acks = tracking(10, 11)
    with pytest.raises(LogRewound):
        acks.track(record(11))
    assert len(acks) == 2


def test_a_checkpoint_lists_each_finished_offset_once():
    acks = finishing(tracking(0, 1, 2, lists_finished=True), 2, 1)
    assert acks.checkpoint(0) == Checkpoint(0, finished=[2, 1])
    assert acks.checkpoint(0) == Checkpoint(0)


def test_a_stored_sample_of_version_1_is_read():
    assert redone(Checkpoint(10, STORED_EB1), range(22)) == [10, 14, 20, 21]


def test_what_is_written_today_means_the_same_as_the_stored_sample():
    acks = finishing(tracking(*range(10, 20)), 11, 12, 13, 15, 16, 17, 18, 19)
    assert metadata.decode(10, acks.checkpoint(4096).metadata) == metadata.decode(10, STORED_EB1)


def test_an_owner_that_has_fetched_little_passes_on_what_it_inherited():
    acks = finishing(tracking(10, 11, inherited=STORED_EB1), 10)
    assert redone(acks.checkpoint(4096), range(21)) == [14, 20]


def test_what_does_not_fit_is_left_off_the_top():
    done = Random(1).sample(range(1, 40_000), 20_000)
    checkpoint = finishing(tracking(*range(40_000)), *done).checkpoint(4096)
    spared = sorted(set(range(40_000)) - set(redone(checkpoint, range(40_000))))
    assert 3_000 < len(checkpoint.metadata) <= 4096
    assert len(spared) > 5_000
    assert spared == sorted(done)[: len(spared)]


@pytest.mark.parametrize("limit", [0, 1, 20])
def test_with_no_room_for_metadata_the_level_stands_alone(limit):
    assert finishing(tracking(0, 1), 1).checkpoint(limit) == Checkpoint(0, "")


def test_nothing_is_listed_above_a_half_done_record_of_several_lanes():
    acks = tracking(0, 1)
    acks.track(record(2), acks=2, spans_lanes=True)
    acks.track(record(3))
    assert redone(finishing(acks, 1, 2, 3).checkpoint(4096), range(4)) == [0, 2, 3]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "kafka-streams",
        "eb1:10::",
        "eb1:10::é",
        "eb1:ten::" + packed([1, 3]),
        "eb2:10::" + packed([1, 3]),
        "eb1:10:zz:" + packed([1, 3]),
        "eb1:10::" + packed([1, 3])[:-8],
        "eb1:10::" + packed([1, 3, 1]),
        "eb1:10::" + packed([-1, 3]),
        "eb1:10::" + packed({"a": 1}),
        pytest.param("eb1:10::" + packed([1] * 2_000_000), id="a bomb"),
    ],
)
def test_metadata_that_is_not_ours_skips_nothing(text):
    assert redone(Checkpoint(10, text), range(14)) == [10, 11, 12, 13]


def test_metadata_is_ignored_after_the_group_was_rewound():
    assert redone(Checkpoint(9, STORED_EB1), range(14)) == [9, 10, 11, 12, 13]


def test_metadata_is_ignored_after_the_topic_was_recreated():
    acks = AckManager(10, STORED_EB1)
    assert all(acks.track(Record("orders", 0, at, b"new", b"")) for at in range(10, 20))


def test_metadata_is_ignored_if_the_record_at_its_level_is_gone():
    assert redone(Checkpoint(10, STORED_EB1), [11, 12]) == [11, 12]


@quickly
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3)), max_size=60), st.integers(0, 70))
def test_it_agrees_with_a_plain_list(moves, limit):
    acks, seen, unfinished, end = AckManager(5), [], [], 5
    for tracks, number in moves:
        if tracks:
            seen.append(end + number)
            unfinished.append(seen[-1])
            acks.track(record(seen[-1]))
            end = seen[-1] + 1
        elif unfinished:
            acks.ack(unfinished.pop(-number % len(unfinished)))
        assert (acks.level, len(acks)) == (min(unfinished, default=end), len(unfinished))
        assert redone(acks.checkpoint(4096), seen) == unfinished
    short = acks.checkpoint(limit)
    again = redone(short, seen)
    first_repeat = min(set(again) - set(unfinished), default=end)
    assert len(short.metadata) <= limit
    assert again == [at for at in seen if at in unfinished or at >= first_repeat]


@quickly
@given(st.integers(0, 1 << 62), st.lists(st.integers(1, 1 << 40), max_size=20), st.integers(0, 99))
def test_metadata_round_trips(level, lengths, anchor):
    ranges, edge = [], level
    for length in [*lengths, 1]:
        ranges.append(range(edge + length, edge := edge + 2 * length))
    finished = metadata.FinishedOffsets(ranges, anchor)
    assert metadata.decode(level, metadata.encode(level, finished, 4096)) == finished


@quickly
@given(st.binary(max_size=30))
def test_no_bytes_break_the_decoder(data):
    text = "eb1:10::" + base64.b64encode(zlib.compress(data)).decode()
    assert all(run.start >= 10 for run in metadata.decode(10, text).ranges)
