"""Batches that wait to fill, debounced aggregates, and deferred events."""

from unittest.mock import Mock

from eventbus.core import dispatch
from eventbus.core.commands import ReportFailure, ReportOutage, ReportSuperseded, Run
from eventbus.core.retry import RetryPolicy
from eventbus.core.snapshot import Wait
from eventbus.core.work import Failure
from tests.core.bench import P0, Bench, offsets, policy

GIVE_UP = Failure("GiveUp", "no", retry=False)
DEFER = Failure("Defer", "", retry_after=30, deferred=True, requested=True)


def trickle(bench, keys, gap):
    for key in keys:
        bench.feed([key])
        bench.work(gap)


def runs(bench):
    return [offsets(run) for run in bench.said[Run]]


def test_events_that_trickle_in_make_one_batch():
    bench = Bench(policy(batch=100, wait=2))
    trickle(bench, "abcabcabca", 0.1)
    bench.work(0.99)
    assert bench.handled == []
    bench.work(0.02)
    assert [sorted(each) for each in runs(bench)] == [list(range(10))]


def test_a_batch_that_is_full_does_not_wait_and_the_rest_does():
    bench = Bench(policy(batch=3, wait=2))
    trickle(bench, "aaab", 0.1)
    assert runs(bench) == [[0, 1, 2]]
    assert bench.engine.snapshot().partitions[0].oldest_lane.wait is Wait.BATCH
    bench.work(1.91)
    assert runs(bench) == [[0, 1, 2], [3]]


def test_a_large_batch_is_not_counted_again_for_each_event(monkeypatch):
    counted = Mock(wraps=dispatch._count_leading)
    monkeypatch.setattr(dispatch, "_count_leading", counted)
    bench = Bench(policy(batch=300, wait=60))
    trickle(bench, [f"o{number}" for number in range(300)], 0.01)
    assert (runs(bench), counted.call_count < 3000) == ([list(range(300))], True)


def test_an_event_that_has_waited_behind_its_aggregate_s_batch_does_not_wait_anew():
    bench = Bench(policy(batch=100, wait=2))
    bench.feed("a")
    bench.wait(2)
    bench.feed("a")
    bench.wait(1.5)
    bench.feed("b")
    bench.succeed(0)
    bench.wait(0.5)
    assert bench.running == [1, 2]


def test_each_tenant_s_batch_fills_by_itself():
    bench = Bench(policy(batch=2, wait=2), tenants=True)
    trickle(bench, ["a:1", "b:1", "a:2"], 0.1)
    assert runs(bench) == [[0, 2]]


def test_a_batch_does_not_wait_for_events_that_a_full_partition_cannot_fetch():
    bench = Bench(policy(batch=100, wait=60), max_pending=4)
    trickle(bench, "abcd", 0.1)
    assert bench.handled == [0, 1, 2, 3]


def test_a_drain_leaves_a_waiting_batch_to_the_next_owner():
    bench = Bench(policy(batch=100, wait=60))
    bench.feed("ab")
    bench.engine.drain(P0)
    bench.step()
    assert (bench.engine.is_drained(P0), bench.runs, bench.level) == (True, [], 0)


def test_a_drain_does_not_wait_to_finish_an_event_that_has_begun():
    bench = Bench(policy("first"), policy("second", batch=100, wait=60))
    bench.feed("a")
    bench.succeed(0)
    assert bench.runs == []
    bench.engine.drain(P0)
    bench.work()
    assert (bench.engine.is_drained(P0), bench.level) == (True, 1)


def test_only_the_newest_event_runs_once_its_aggregate_is_quiet():
    bench = Bench(policy(debounce=5))
    trickle(bench, "aaba", 1)
    bench.work(2.9)
    assert bench.handled == []
    bench.work(0.2)
    assert bench.handled == [2]
    bench.work(1)
    assert (bench.handled, bench.level) == ([2, 3], 4)
    assert [offsets(each) for each in bench.said[ReportSuperseded]] == [[0, 1]]


def test_an_aggregate_that_is_never_quiet_runs_after_ten_times_as_long():
    bench = Bench(policy(debounce=1))
    trickle(bench, "a" * 30, 0.75)
    assert bench.handled == [13, 27]


def test_the_superseded_are_unfinished_until_the_newest_has_succeeded():
    bench = Bench(policy(debounce=1))
    bench.feed("aaa")
    bench.wait(1)
    assert (bench.running, bench.checkpoint().level, bench.checkpoint().metadata) == ([2], 0, "")
    bench.fail(2)
    assert (bench.checkpoint().level, bench.checkpoint().metadata) == (0, "")
    bench.work(2)
    assert (bench.handled, bench.level) == ([2], 3)


def test_new_events_do_not_give_a_failing_aggregate_new_attempts():
    bench = Bench(policy(debounce=1, retry=RetryPolicy(attempts=3, delay=0.1)))
    for _ in range(3):
        bench.feed("a")
        bench.wait(1.5)
        bench.fail(*bench.running)
    assert (runs(bench), bench.rows) == ([[0], [1], [2]], {0: "held", 1: "held", 2: "failed"})


def test_a_replay_runs_only_the_newest_and_a_discard_the_one_before():
    bench = Bench(policy(debounce=1))
    bench.feed("aaabbb")
    bench.wait(1)
    bench.fail(2, 5, failure=GIVE_UP)
    bench.replay("a")
    bench.discard("b")
    bench.work()
    assert (bench.handled, bench.rows, bench.level) == ([2, 4], {}, 6)


def test_a_debounced_batch_has_each_aggregate_s_newest():
    bench = Bench(policy(debounce=1, batch=10))
    bench.feed("ababc")
    bench.work(1)
    assert (runs(bench), bench.level) == ([[2, 3, 4]], 5)


def test_a_full_partition_does_not_wait_for_quiet_and_leaves_no_timers():
    bench = Bench(policy(debounce=3600), max_pending=8)
    for number in range(1000):
        trickle(bench, [f"o{number}"], 0.001)
    assert (len(bench.handled) > 990, len(bench.engine._timers._heap) < 100) == (True, True)


def test_a_deferred_event_uses_no_attempt_opens_no_breaker_and_keeps_its_order():
    bench = Bench(policy(retry=RetryPolicy(attempts=1)))
    bench.feed("abcda")
    for _ in range(20):
        assert bench.running == [0, 1, 2, 3]
        bench.fail(0, 1, 2, 3, failure=DEFER)
        bench.wait(29)
        assert bench.running == []
        bench.wait(1)
    bench.work()
    assert (bench.handled, bench.rows, bench.said[ReportOutage]) == ([0, 1, 2, 3, 4], {}, [])
    assert {each.attempt for each in bench.said[ReportFailure]} == {1}


def test_the_snapshot_says_for_how_long_an_event_has_been_deferred():
    bench = Bench()
    bench.feed("a")
    for seconds in (30, 10):
        bench.fail(0, failure=DEFER)
        bench.wait(seconds)
    snapshot = bench.engine.snapshot()
    ((lane,), handler) = snapshot.deferred_lanes, snapshot.handlers["h"]
    assert (lane.deferred_for, lane.retry_in, snapshot.stuck_lanes) == (40, 20, [])
    assert (handler.deferred_lanes, handler.failed) == (1, 0)


def test_a_batch_that_one_aggregate_keeps_deferring_lets_the_others_go():
    bench = Bench(policy(batch=4))
    bench.feed("abcd")
    for _ in range(6):
        for run in list(bench.runs):
            bench.end(run, *((0, DEFER) if 0 in offsets(run) else (len(run.deliveries),)))
        bench.wait(30)
    assert (runs(bench)[:3], sorted(bench.handled)) == ([[0, 1, 2, 3]] * 3, [1, 2, 3])


def test_an_aggregate_that_keeps_deferring_ends_up_alone_although_new_events_join_it():
    bench = Bench(policy(batch=100), slots=1)
    bench.feed(["closed"])
    for number in range(10):
        while bench.runs:
            run = bench.runs[0]
            bench.end(run, *((0, DEFER) if 0 in offsets(run) else (len(run.deliveries),)))
        bench.feed([f"busy{number}"])
        bench.feed([f"ahead{number}"])
        bench.wait(30)
        bench.succeed(*bench.running)
    assert [each for each in runs(bench) if 0 in each][-1] == [0]
