"""Quick events run in the log's order, and go into lanes once one could hold up another."""

import pytest

from eventbus.core.commands import CancelRun
from eventbus.core.retry import RetryPolicy
from eventbus.core.work import Delivery, DirectRoute
from tests.core.bench import ERROR, P0, P1, Bench, BenchEvent, offsets, policy, record

ONCE = RetryPolicy(attempts=1, detect_outages=False)
QUICK = 1e-6


def prove_quick(bench, events):
    bench.feed(["warm"] * events)
    while bench.runs:
        bench.end(bench.runs[0], len(bench.runs[0].items), seconds=QUICK)
    bench.handled.clear()
    return bench


def quick_bench(*handlers, **options):
    """Its handler has proved quick, and the next offset is 100."""
    return prove_quick(Bench(*handlers, chunks=True, least_stretch=4, **options), 100)


def with_dead_letter():
    """Like `quick_bench`, with a dead letter of the aggregate "a" at offset 0."""
    bench = Bench(policy(retry=ONCE), chunks=True, least_stretch=4)
    bench.feed("a")
    bench.fail(0)
    return prove_quick(bench, 99)


def stretch_of(bench):
    (run,) = (each for each in bench.runs if each.events)
    return run


def test_quick_events_run_in_the_logs_order_and_are_committed_when_they_end():
    bench = quick_bench()
    bench.feed_raw("abab")
    assert (offsets(stretch_of(bench)), bench.level) == ([100, 101, 102, 103], 100)
    assert not bench.engine.is_idle(P0)
    bench.succeed(100, seconds=QUICK)
    assert (bench.level, bench.engine.is_idle(P0)) == (104, True)
    assert bench.engine.snapshot().handlers["h"].succeeded == 104


def test_a_handler_that_has_not_proved_quick_keeps_to_lanes():
    bench = Bench(chunks=True, least_stretch=4)
    assert not bench.engine.wants_raw(P0)
    bench.feed_raw("abab")
    assert [offsets(run) for run in bench.runs] == [[0], [1]]


@pytest.mark.parametrize("options", [{"rate": 1e9}, {"batch": 3}, {"debounce": 1e-9}], ids=str)
def test_a_handler_whose_events_take_turns_never_gets_a_stretch(options):
    bench = Bench(policy(**options), chunks=True, least_stretch=4)
    for _ in range(10):
        bench.feed_raw([f"k{each}" for each in range(50)])
        bench.wait(1)
        while bench.runs:
            assert not bench.runs[0].events
            bench.end(bench.runs[0], len(bench.runs[0].items), seconds=QUICK)
    assert bench.handled


def test_one_run_at_a_time_keeps_the_order_of_a_partitions_stretch():
    bench = quick_bench()
    bench.feed_raw("ab")
    bench.feed_raw("ba")
    assert bench.running == [100, 101]
    bench.succeed(100, seconds=QUICK)
    assert (bench.running, bench.level) == ([102, 103], 102)


def test_a_failure_holds_up_only_its_own_aggregate():
    bench = quick_bench()
    bench.feed_raw("abcba")
    bench.end(stretch_of(bench), 1, ERROR, seconds=QUICK)
    assert (bench.running, bench.level) == ([102, 104], 101)
    bench.work(60)
    assert [each for each in bench.handled if each in (101, 103)] == [101, 103]
    assert (sorted(bench.handled), bench.level) == (list(range(100, 105)), 105)


def test_a_slow_event_holds_up_neither_its_run_nor_what_was_fetched_after_it():
    bench = quick_bench()
    bench.feed_raw("abcb")
    bench.feed_raw("db")
    bench.wait(0.03)
    assert bench.running == [100, 101, 102, 103, 104]
    bench.progress(101, done=1)
    others = [each for run in bench.runs if not run.events for each in offsets(run)]
    assert (sorted(others), bench.level) == ([102, 104], 101)


def test_an_event_of_a_dead_lettered_aggregate_is_held_and_does_not_run():
    bench = with_dead_letter()
    assert bench.engine.wants_raw(P0)
    bench.feed_raw("bab")
    bench.work()
    assert (bench.handled, bench.rows, bench.level) == ([100, 102], {0: "failed", 101: "held"}, 103)


def test_a_stretch_waits_for_an_earlier_event_of_one_of_its_aggregates():
    bench = quick_bench()
    bench.feed("a")
    bench.feed_raw("ba")
    assert bench.running == [100]
    bench.succeed(100, seconds=QUICK)
    assert offsets(stretch_of(bench)) == [101, 102]


def test_it_waits_only_briefly_if_that_earlier_event_is_slow():
    bench = quick_bench()
    bench.feed("a")
    bench.feed_raw("ba")
    bench.wait(0.03)
    assert bench.running == [100, 101]


def test_a_record_that_is_not_raw_comes_after_the_stretch_before_it():
    bench = quick_bench()
    bench.feed_raw("ab")
    bench.feed("ac")
    assert bench.running == [100, 101, 103]
    bench.work()
    assert bench.handled.index(100) < bench.handled.index(102)


def test_a_replay_comes_before_its_aggregates_events_in_a_waiting_stretch():
    bench = with_dead_letter()
    bench.feed_raw("bc")
    bench.feed_raw("ad")
    assert offsets(stretch_of(bench)) == [100, 101]
    bench.replay("a")
    bench.work()
    assert [each for each in bench.handled if each in (0, 102)] == [0, 102]
    assert (bench.rows, bench.level) == ({}, 104)


def test_a_drain_cancels_the_stretch_and_commits_what_it_had_done():
    bench = quick_bench()
    bench.feed_raw("abcd")
    bench.feed_raw("ef")
    run = stretch_of(bench)
    bench.engine.drain(P0)
    bench.step()
    assert (bench.said[CancelRun], bench.engine.is_drained(P0)) == ([CancelRun(run)], False)
    bench.progress(100, done=1)
    assert bench.engine.running_lanes(P0) == {"b": run}
    bench.end(run, 2, seconds=QUICK)
    assert (bench.running, bench.level, bench.engine.is_drained(P0)) == ([], 102, True)


def test_a_lapsed_proof_forbids_the_rest_of_a_stretch():
    bench = quick_bench()
    bench.engine.confirm({P0: 0.01})
    bench.feed_raw("ab")
    run = stretch_of(bench)
    bench.wait(0.02)
    bench.engine.confirm({P0: 10})
    assert run.begin_by < bench.now


def test_the_end_of_a_revoked_partitions_stretch_moves_no_offset():
    bench = quick_bench()
    bench.feed_raw("ab")
    run = stretch_of(bench)
    bench.engine.revoke(P0)
    bench.assign(offset=100)
    bench.end(run, 2, seconds=QUICK)
    assert bench.level == 100


def test_what_an_earlier_owner_finished_is_not_run_again():
    first = Bench()
    first.feed("abcd")
    first.succeed(1, 3)
    bench = quick_bench()
    commit = first.checkpoint()
    bench.assign(P1, commit.level, commit.metadata)
    bench.feed_raw("abcd", P1)
    assert bench.running == [0, 2]


def test_a_stretch_holds_no_more_than_max_pending():
    bench = quick_bench(max_pending=6)
    bench.feed_raw("abcd")
    bench.feed_raw("efghijklmn")
    assert P0 in bench.paused
    assert bench.engine.snapshot().partitions[0].pending == 6


def test_a_failed_batch_is_split_to_find_its_bad_event():
    bench = quick_bench(policy(batch=8, retry=ONCE))
    bench.feed_raw("abcdabcd")
    assert len(stretch_of(bench).events) == 8
    bench.work(60, bad=lambda offset: offset == 101)
    assert (bench.rows, bench.level) == ({101: "failed", 105: "held"}, 108)


def test_records_that_were_left_out_are_committed_and_are_not_counted_as_missing():
    bench = quick_bench()
    bench.engine.left_out(P0, 7)
    bench.engine.fetched_raw(P0, [bench.raw(record(103)), bench.raw(record(105))], 110)
    bench.step()
    assert bench.level == 100
    bench.succeed(103, seconds=QUICK)
    assert (bench.level, bench.engine.snapshot().acks.skipped) == (110, 1)


class MixedBench(Bench):
    """Each event goes to the handler that is named as its aggregate is."""

    def route(self, record):
        return [Delivery(record.key.decode(), record.key.decode(), record)]

    def raw(self, record):
        route = DirectRoute(record.key.decode(), "", "key", self.route)
        return BenchEvent(route, record.offset, record.key, b"", record.size, record)


def test_a_slow_call_in_a_mixed_run_is_reported_under_its_own_handler():
    bench = MixedBench(policy("a"), policy("b"), chunks=True, least_stretch=4)
    bench.feed("ab" * 50)
    while bench.runs:
        bench.end(bench.runs[0], len(bench.runs[0].items), seconds=QUICK)
    bench.feed_raw("ab")
    assert stretch_of(bench).is_mixed
    bench.progress(101, done=1, hung=True)
    handlers = bench.engine.snapshot().handlers
    assert (handlers["a"].active_runs, handlers["b"].active_runs) == (0, 1)
