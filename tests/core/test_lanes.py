"""Order, chunks, rates and back-pressure, while nothing fails."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus.core.commands import SetPaused
from eventbus.core.work import RoutingDeferred, Run
from tests.core.bench import P0, P1, Bench, offsets, policy, record


@pytest.mark.parametrize(
    ("ordering", "running"),
    [("key", [0, 2, 3, 4]), ("partition", [0]), ("none", [0, 1, 2, 3, 4])],
)
def test_what_may_run_at_once(ordering, running):
    bench = Bench(ordering=ordering)
    bench.feed("aab--")
    assert bench.running == running


def test_a_slow_aggregate_holds_back_only_itself_and_the_commit():
    bench = Bench()
    bench.feed("ababb")
    bench.succeed(1, 3, 4)
    assert (bench.running, bench.level) == ([0], 0)


def test_the_handlers_of_an_event_run_in_turn_before_the_next_event():
    bench = Bench(policy("first"), policy("second"))
    bench.feed("aa")
    bench.succeed(0)
    assert bench.level == 0
    bench.work()
    calls = [(run.handler, *offsets(run)) for run in bench.said[Run]]
    assert calls == [("first", 0), ("second", 0), ("first", 1), ("second", 1)]


def test_a_record_of_several_events_is_finished_when_all_are():
    bench = Bench()
    bench.feed(["a+b", ""])
    bench.end(bench.runs[0], 1)
    assert bench.level == 0
    bench.work()
    assert bench.level == 2


def test_lanes_take_turns_at_a_worker():
    bench = Bench(slots=1)
    bench.feed("aaabc")
    bench.work()
    assert bench.handled == [0, 3, 4, 1, 2]


def test_a_batch_takes_what_is_ready_without_waiting_to_fill():
    bench = Bench(policy(batch=3))
    bench.feed("abac")
    assert [offsets(run) for run in bench.runs] == [[0, 2, 1], [3]]


def test_a_batch_never_jumps_another_handlers_delivery():
    bench = Bench(policy("index", batch=10), policy("mail"))
    bench.feed("aab")
    assert [offsets(run) for run in bench.runs] == [[0, 2]]


MANY_LANES = [f"k{number}" for number in range(2_000)]
ONE_LANE = "a" * 2_000


def chunk_sizes(keys, seconds_each, rounds):
    bench = Bench(slots=1, chunks=True)
    bench.feed(keys)
    for _ in range(rounds):
        size = len(bench.runs[0].deliveries)
        bench.end(bench.runs[0], size, seconds=size * seconds_each)
    return bench, [len(run.deliveries) for run in bench.said[Run]]


@pytest.mark.parametrize(
    ("seconds_each", "sizes"),
    [(0, [1, 4, 16, 64, 256, 512, 512]), (0.000_19, [1, 4, 10, 10, 10, 10, 10]), (0.01, [1] * 7)],
)
def test_chunks_grow_to_two_milliseconds(seconds_each, sizes):
    assert chunk_sizes(MANY_LANES, seconds_each, 6)[1] == sizes


@pytest.mark.parametrize(("seconds_each", "sizes"), [(0.018, [1, 4, 5, 5]), (0.06, [1, 1, 1, 1])])
def test_one_lanes_backlog_goes_in_runs_of_a_hundred_milliseconds(seconds_each, sizes):
    assert chunk_sizes(ONE_LANE, seconds_each, 3)[1] == sizes


def test_a_long_run_holds_one_lane_and_then_gives_the_others_their_turn():
    bench, _ = chunk_sizes("aaaaaaabbbbbbc", 0.018, 4)
    lanes = ["".join(each.lane for each in run.deliveries) for run in bench.said[Run]]
    assert lanes == ["a", "bbbb", "c", "aaaaa", "bb"]


@pytest.mark.parametrize("keys", [MANY_LANES, ONE_LANE])
def test_chunks_shrink_at_once(keys):
    bench, _ = chunk_sizes(keys, 0, 3)
    bench.end(bench.runs[0], 64, seconds=4)
    assert len(bench.running) == 1


def test_events_behind_a_slow_one_in_its_chunk_go_to_other_workers():
    bench = Bench(slots=2, chunks=True)
    bench.feed("a")
    bench.succeed(0, seconds=0)
    bench.feed("bccd")
    bench.progress(1, done=1)
    assert [offsets(run) for run in bench.runs] == [[1, 2, 3, 4], [4]]
    assert bench.level == 2
    bench.end(bench.runs[0], 2)
    assert bench.running == [3, 4]


def test_a_future_frees_its_worker_but_not_its_lane():
    bench = Bench(slots=1)
    bench.feed("aabc")
    bench.progress(0, frees_slot=True)
    assert bench.running == [0, 2]
    bench.succeed(0)
    assert bench.running == [2]


@pytest.mark.parametrize(
    ("rate", "batch", "most"), [(100, None, 1_003), (0.5, None, 6), (100, 50, 1_050)]
)
def test_a_rate_is_kept_to_and_reached(rate, batch, most):
    bench = Bench(policy(rate=rate, batch=batch))
    bench.feed("-" * 2_000)
    bench.work(10)
    assert rate * 10 <= len(bench.handled) <= most


def test_idle_time_buys_no_burst():
    bench = Bench(policy(rate=10))
    bench.wait(100)
    bench.feed("abcdef")
    assert bench.running == [0]


def test_a_full_partition_pauses_alone_until_a_quarter_has_finished():
    bench = Bench(slots=99, max_pending=8)
    bench.assign(P1)
    bench.feed("-" * 8)
    assert bench.paused == {P0}
    bench.succeed(0)
    assert bench.paused == {P0}
    bench.succeed(1)
    assert bench.said[SetPaused] == [SetPaused(P0, 1, True), SetPaused(P0, 1, False)]


def test_records_past_the_bound_wait_in_the_buffer_and_drain_from_it():
    bench = Bench(max_pending=2)
    bench.feed("abcde")
    assert bench.running == [0, 1]
    bench.work()
    assert (bench.level, bench.paused) == (5, set())


def test_bytes_pause_a_partition():
    bench = Bench(max_pending_bytes=100)
    bench.feed("ab", size=50)
    bench.feed("c")
    assert (bench.running, bench.paused) == ([0, 1], {P0})


def test_a_record_larger_than_the_bound_is_handled():
    bench = Bench(max_pending_bytes=100)
    bench.feed("a", size=1_000)
    bench.work()
    assert (bench.level, bench.paused) == (1, set())


def test_a_record_that_cannot_be_routed_yet_keeps_its_place():
    def registry_is_down(routed):
        if routed.offset == 1 and bench.now < 5:
            raise RoutingDeferred(1)

    bench = Bench()
    bench.before_routing = registry_is_down
    bench.fetch([record(0), record(1), record(2, "b")], end=3)
    bench.work(4)
    assert (bench.handled, bench.level) == ([0], 1)
    bench.work(1)
    assert (bench.handled, bench.level) == ([0, 1, 2], 3)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.text("abc-", max_size=25), st.sampled_from(["key", "partition", "none"]), st.randoms())
def test_exactly_the_first_unfinished_event_of_each_lane_runs(keys, ordering, random):
    def lane(offset):
        by_key = offset if keys[offset] == "-" else keys[offset]
        return {"key": by_key, "partition": 0, "none": offset}[ordering]

    bench, left = Bench(slots=99, ordering=ordering), list(range(len(keys)))
    bench.feed(keys)
    while left:
        heads = [at for i, at in enumerate(left) if lane(at) not in map(lane, left[:i])]
        assert (bench.running, bench.level) == (heads, left[0])
        bench.succeed(chosen := random.choice(heads))
        left.remove(chosen)
    assert (bench.level, bench.engine.is_idle(P0)) == (len(keys), True)
