"""A hot aggregate's or a big tenant's backlog moves to the database. An even one never does."""

from collections import defaultdict
from itertools import pairwise
from random import Random

import pytest

from eventbus.core.commands import LoadRows, Park
from eventbus.core.work import Failure
from tests.core.bench import P0, Bench, policy

DEFER = Failure("Defer", "", retry_after=30, deferred=True, requested=True)


def mixed(hot, count):
    """A fifth of the traffic for each of the hot keys."""
    return [hot[n % 5] if n % 5 < len(hot) else f"o{n}" for n in range(count)]


def parked_lanes(bench):
    return {each.lane for park in bench.said[Park] for each in park.waiting}


def in_order(bench, keys):
    by_key = {}
    for offset in bench.handled:
        by_key.setdefault(keys[offset], []).append(offset)
    return all(each == sorted(set(each)) for each in by_key.values())


@pytest.mark.parametrize("hot", [["hot"], ["hot", "hotter"]])
def test_the_others_keep_their_rate_beside_hot_aggregates(hot):
    bench, keys = Bench(slots=16, max_pending=400), mixed(hot, 20_000)
    done = bench.serve(keys, 8)
    others = sum(keys[offset] not in hot for offset in done)
    assert others >= 0.9 * 8 * (16 - len(hot)) / 0.02
    assert (parked_lanes(bench), in_order(bench, keys)) == (set(hot), True)


def test_a_hot_aggregate_drains_in_order_and_comes_back_to_memory():
    bench, keys = Bench(max_pending=100), mixed(["hot"], 2000)
    bench.serve(keys, 30)
    assert (len(bench.handled), in_order(bench, keys), bench.rows) == (2000, True, {})
    assert bench.engine.is_idle(P0)


@pytest.mark.parametrize("aggregates", [2, 4, 12, 40, 1000])
def test_an_even_backlog_is_never_moved(aggregates):
    bench = Bench(slots=16, max_pending=400)
    bench.serve([f"o{n % aggregates}" for n in range(3000)], 10)
    assert (len(bench.handled) > 900, bench.said[Park]) == (True, [])


def test_a_random_backlog_with_idle_workers_is_not_moved():
    random, bench = Random(1), Bench(slots=200, max_pending=2000)
    bench.serve([f"o{random.randrange(50)}" for _ in range(10_000)], 4)
    assert (len(bench.handled) > 5000, bench.said[Park]) == (True, [])


def test_an_aggregate_that_drains_faster_than_rows_would_is_not_moved():
    bench = Bench(max_pending=4000, chunks=True)
    bench.serve(["hot"] * 12_000, 3, lambda key: 0.0002)
    assert (len(bench.handled), bench.said[Park]) == (12_000, [])


def test_a_partition_that_is_one_lane_is_not_moved():
    bench = Bench(max_pending=100, ordering="partition")
    bench.serve(["a"] * 500, 5)
    assert (len(bench.handled) > 200, bench.said[Park]) == (True, [])


def test_a_long_lane_is_not_moved_while_every_worker_is_busy():
    bench = Bench(slots=1, max_pending=100)
    bench.serve(["a"] * 500, 5)
    assert (len(bench.handled) > 200, bench.said[Park]) == (True, [])


@pytest.mark.parametrize("debounce", [None, 0.1])
def test_an_aggregate_that_waits_for_its_rate_stops_no_other(debounce):
    bench = Bench(policy(rate=1 / 60, rate_per="aggregate", debounce=debounce), max_pending=100)
    assert 500 in bench.serve(["hot"] * 500 + ["other"], 2)


@pytest.mark.parametrize("aggregates", [1, 50, 4000])
def test_a_small_tenant_gets_past_a_big_one_which_keeps_its_rate(aggregates):
    bench = Bench(tenants=True, slots=16, max_pending=400)
    keys = [*(f"big:{n % aggregates}" for n in range(4000)), "small:1"]
    done = bench.serve(keys, 100)
    assert done[4000] < 0.5
    assert max(done.values()) < 1.05 * 4000 * 0.02 / min(16, aggregates)
    assert (len(bench.handled), in_order(bench, keys), bench.rows) == (4001, True, {})


def test_a_tenant_that_waits_for_its_rate_stops_no_other():
    bench = Bench(policy(rate=1, rate_per="tenant"), tenants=True, max_pending=100)
    keys = [f"t{n % 10}:{n}" for n in range(1000)]
    assert 1000 in bench.serve([*keys, "small:1"], 1)


def test_an_even_backlog_of_tenants_is_not_moved():
    bench = Bench(tenants=True, max_pending=400)
    bench.serve([f"t{n % 5}:{n}" for n in range(3000)], 5)
    assert (len(bench.handled) > 1500, bench.said[Park]) == (True, [])


def test_a_tenant_that_drains_faster_than_rows_would_is_not_moved():
    bench = Bench(tenants=True, max_pending=2000, chunks=True)
    bench.serve([f"big:{n}" for n in range(8000)], 2, lambda key: 0.001)
    assert (len(bench.handled), bench.said[Park]) == (8000, [])


def test_nothing_is_moved_during_an_outage_of_all_tenants():
    bench = Bench(tenants=True, max_pending=100)
    bench.feed([f"t{n % 2}:{n}" for n in range(4)])
    bench.work(1, bad=lambda offset: True)
    bench.feed([f"t0:{n}" for n in range(10, 200)])
    bench.work(5, bad=lambda offset: True)
    assert bench.said[Park] == []


def test_past_the_limit_of_stored_lanes_the_partition_pauses():
    bench = Bench(tenants=True, slots=1, max_pending=10)
    bench.serve([f"big:{n}" for n in range(150)], 1, lambda key: 0.5)
    for first in range(150, 3000, 50):
        if P0 not in bench.paused:
            bench.feed([f"big:{n}" for n in range(first, first + 50)])
        bench.wait(0.2)
    assert (P0 in bench.paused, 200 <= len(bench.rows) < 300) == (True, True)


def test_a_tenant_that_defers_everything_leaves_room_for_another_s_rows():
    bench = Bench(tenants=True, max_pending=20)
    for first in range(0, 100, 10):
        bench.feed([f"closed:{n}" for n in range(first, first + 10)])
        while bench.runs:
            bench.fail(*bench.running, failure=DEFER)
        bench.wait(0.3)
    bench.feed([f"open:{n}" for n in range(100)])
    bench.wait(1)
    assert sum(offset >= 100 for offset in bench.rows) > 50

    for _ in range(100):
        bench.fail(*(offset for offset in bench.running if offset < 100), failure=DEFER)
        bench.succeed(*(offset for offset in bench.running if offset >= 100))
        bench.wait(0.3)
    assert sorted(bench.handled) == list(range(100, 200))


def defer(bench, seconds, which, every=0.25):
    """Defers the offsets for which `which` holds. Returns when each was called."""
    calls = defaultdict(list)
    for _ in range(round(seconds / every)):
        while bench.runs:
            calls[offset := bench.running[0]].append(bench.now)
            bench.fail(offset, failure=DEFER) if which(offset) else bench.succeed(offset)
        bench.wait(every)
    return calls


@pytest.mark.parametrize("tenants", [False, True])
@pytest.mark.parametrize("limit", [{"max_pending": 20}, {"max_pending_bytes": 20}])
def test_aggregates_that_are_deferred_for_good_keep_no_other_in_the_database(tenants, limit):
    bench = Bench(tenants=tenants, **limit)
    for first in range(0, 100, 10):
        bench.feed([f"{'t:' * tenants}{n}" for n in range(first, first + 10)])
        defer(bench, 1, lambda offset: True)
    assert (len(bench.rows) > 70, bench.engine.is_idle(P0)) == (True, False)
    assert bench.engine.snapshot().handlers["h"].deferred_lanes == 100

    calls = defer(bench, 100, lambda offset: offset < 60)
    assert sorted(bench.handled) == list(range(60, 100))
    assert all(len(calls[offset]) >= 2 for offset in range(60))
    assert min(b - a for times in calls.values() for a, b in pairwise(times)) >= 30

    bench.work(31)
    assert (len(bench.handled), bench.rows, bench.engine.is_idle(P0)) == (100, {}, True)


def test_aggregates_that_wait_for_their_rates_keep_no_other_in_the_database():
    bench = Bench(policy(rate=1 / 100, rate_per="aggregate"), max_pending=20)
    bench.serve([f"o{n // 10}" for n in range(600)], 150)
    assert len(bench.handled) == 120


def test_tenants_that_wait_for_their_rates_leave_room_for_another_s_rows():
    bench = Bench(policy(rate=1 / 3600, rate_per="tenant"), tenants=True, max_pending=64)
    for tenant in range(10):
        bench.serve([f"t{tenant}:{n}" for n in range(100)], 2)
    bench.feed(["new:1"])
    bench.fail(1000, failure=Failure("GiveUp", "no", retry=False))
    bench.replay("new:1")
    bench.wait(1)
    assert "new:1" in {load.lane for load in bench.said[LoadRows]}


@pytest.mark.parametrize(("tenants", "aggregates"), [(False, 1), (True, 3), (True, 50)])
def test_past_the_limit_of_rows_a_backlog_that_has_moved_grows_no_more(tenants, aggregates):
    bench = Bench(tenants=tenants, slots=2, max_pending=10)
    keys = [f"{'big:' * tenants}{n % aggregates}" for n in range(2000)]
    bench.serve(keys, 5, lambda key: 0.1)
    assert (P0 in bench.paused, 900 < len(bench.rows) < 1050) == (True, True)
    bench.serve(keys[bench.fed :], 30)
    bench.work(1)
    assert (len(bench.handled), in_order(bench, keys), bench.rows) == (2000, True, {})


def test_rows_behind_a_dead_letter_do_not_count_towards_the_limit():
    bench = Bench(max_pending=10)
    bench.feed(["a"])
    bench.fail(0, failure=Failure("GiveUp", "no", retry=False))
    bench.serve(["a"] * 2000, 1)
    bench.replay("a")
    assert 2101 in bench.serve(["a"] * 100 + ["other"], 1)


def test_a_partition_that_is_one_lane_is_not_moved_for_its_tenants():
    bench = Bench(max_pending=100, ordering="partition", tenants=True)
    bench.serve(["big:a"] * 500, 5)
    assert (len(bench.handled) > 200, bench.said[Park]) == (True, [])
