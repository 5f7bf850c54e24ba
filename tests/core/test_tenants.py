"""Tenants take turns at the workers, and each has its own circuit breaker."""

import pytest

from eventbus.core.commands import ReportOutage, Run
from eventbus.core.retry import RetryPolicy
from eventbus.core.work import HandlerPolicy
from tests.core.bench import Bench, offsets, policy

TWO_TRIES = RetryPolicy(attempts=2, delay=0.1)


def of(tenant, count, first=0):
    return [f"{tenant}:{number}" for number in range(first, first + count)]


def test_one_tenant_alone_gets_every_worker():
    bench = Bench(tenants=True, slots=8)
    bench.feed(of("big", 100))
    assert bench.running == list(range(8))


def test_a_small_tenant_gets_the_next_free_worker():
    bench = Bench(tenants=True, slots=4)
    bench.feed([*of("big", 100), "small:1"])
    assert 100 in bench.running


def test_a_tenant_that_comes_later_waits_for_no_more_than_a_round_of_calls():
    bench = Bench(tenants=True, slots=4)
    bench.serve(of("big", 2000), 1)
    assert bench.serve(["small:1"], 1)[2000] <= 1.07


@pytest.mark.parametrize("slots", [1, 8])
def test_tenants_get_equal_handler_time(slots):
    bench = Bench(tenants=True, slots=slots)
    keys = [*of("slow", 1000), *of("quick", 5000)]
    done = bench.serve(keys, 40 / slots, lambda key: 0.1 if "slow" in key else 0.01)
    slow = sum(offset < 1000 for offset in done)
    assert (slow, len(done) - slow) == pytest.approx((200, 2000), rel=0.06)


def test_time_is_shared_across_handlers():
    """The slow tenant's events are all for one handler, and the quick one's for another."""
    bench = Bench(policy("a"), policy("b"), tenants=True, slots=1)
    both = bench.route
    bench.engine._intake._route = lambda record: both(record)[b"quick" in record.key :][:1]
    keys = [*of("slow", 500), *of("quick", 3000)]
    done = bench.serve(keys, 20, lambda key: 0.1 if "slow" in key else 0.01)
    assert sum(offset < 500 for offset in done) == pytest.approx(100, rel=0.05)


def test_a_tenant_saves_up_no_credit_while_it_is_idle():
    bench = Bench(tenants=True, slots=1)
    bench.serve(["idle:0", *of("busy", 2000)], 10)
    bench.succeed(*bench.running, seconds=0.02)
    done = bench.serve(of("idle", 500, 1), 2)
    assert sum(offset > 2000 for offset in done) == pytest.approx(50, abs=3)


def test_a_stream_of_new_tenants_starves_no_old_one():
    bench = Bench(tenants=True, slots=1)
    bench.feed(of("old", 50))
    for number in range(200):
        bench.feed([f"new{number}:1", f"newer{number}:1"][: 2 if number < 3 else 1])
        bench.succeed(*bench.running, seconds=0.02)
    assert sum(offset < 50 for offset in bench.handled) >= 10


def test_a_call_that_hung_for_an_hour_does_not_cost_an_hour():
    bench = Bench(tenants=True, slots=1)
    bench.feed([*of("a", 2), *of("b", 500)])
    bench.succeed(0, seconds=3600)
    assert bench.serve([], 100, lambda key: 1)[1] < 65


def test_a_batch_never_mixes_tenants():
    bench = Bench(policy(batch=10), tenants=True)
    bench.feed(["a:1", "b:1", "none", "a:2", "b:2"])
    assert sorted(map(offsets, bench.runs)) == [[0, 3], [1, 4], [2]]


def test_one_tenant_s_failures_open_only_its_own_breaker():
    bench = Bench(policy(retry=TWO_TRIES), tenants=True)
    bench.feed(of("down", 20))
    bench.work(60, bad=lambda offset: True)
    assert ([each.tenant for each in bench.said[ReportOutage]], bench.rows) == (["down"], {})

    bench.feed(of("up", 8))
    assert bench.running == list(range(20, 28))

    bench.work(60, bad=lambda offset: offset < 20)
    handler = bench.engine.snapshot().handlers["h"]
    assert (bench.rows, handler.in_outage) == ({}, False)
    assert [each.tenant for each in handler.tenant_outages] == ["down"]

    bench.work(2)
    assert (sorted(bench.handled), bench.said[ReportOutage][-1].failure) == (list(range(28)), None)


def test_an_outage_of_many_small_tenants_uses_up_no_attempts():
    bench = Bench(policy(retry=TWO_TRIES), tenants=True)
    bench.feed([f"t{number}:1" for number in range(50)])
    bench.work(600, bad=lambda offset: True)
    assert ([each.tenant for each in bench.said[ReportOutage]], bench.rows) == ([None], {})

    bench.work(61)
    assert len(bench.handled) == 50


def test_a_small_tenant_uses_no_attempts_in_an_outage_that_a_big_one_met_first():
    bench = Bench(policy(retry=TWO_TRIES), tenants=True)
    bench.feed(of("big", 20))
    bench.work(10, bad=lambda offset: True)
    bench.feed(["small:1"])
    bench.work(600, bad=lambda offset: True)
    assert bench.rows == {}

    bench.work(61)
    assert len(bench.handled) == 21


def test_a_healthy_tenant_gets_past_many_that_are_broken():
    bench = Bench(policy(retry=TWO_TRIES), tenants=True)
    bench.feed([f"t{number}:1" for number in range(300)])
    bench.work(10, bad=lambda offset: True)
    bench.feed(["healthy:1"])
    bench.work(2.1, bad=lambda offset: offset < 300)
    assert bench.handled == [300]


def test_a_bad_event_of_a_healthy_tenant_becomes_a_dead_letter():
    bench = Bench(policy(retry=TWO_TRIES), tenants=True)
    bench.feed([*of("down", 5), *of("up", 5)])
    for number in range(5, 10):
        bench.work(10, bad=lambda offset: offset <= 5)
        bench.feed([f"up:{number}"])
    assert bench.rows == {5: "failed"}


def test_the_snapshot_names_the_tenants_with_most_waiting():
    bench = Bench(tenants=True, slots=1)
    bench.feed([*of("a", 3), *of("b", 7), "none"])
    bench.succeed(0)
    assert bench.engine.snapshot().largest_tenants == (("b", 7), ("a", 2), (None, 1))


def test_tenants_that_have_gone_are_forgotten():
    rated = HandlerPolicy(name="h", pool="thread", rate=10, rate_per="tenant")
    bench = Bench(rated, tenants=True, slots=100)
    for first in range(0, 10_000, 100):
        bench.feed([f"t{number}:1" for number in range(first, first + 100)])
        bench.work(1)
    queue = bench.engine._dispatcher.queues["h"]
    kept = (queue.by_tenant, queue.slots.shares, queue.limiter._allows_at, queue._turns)
    assert (len(bench.said[Run]), max(map(len, kept)) < 1500) == (10_000, True)
