"""Rates for each tenant, for each aggregate, and for all processes together."""

import pytest

from eventbus.core.commands import Booking, BookRate
from eventbus.core.rates import book
from tests.core.bench import Bench, policy


class Processes:
    """Benches on one clock, which book their rate in one table."""

    def __init__(self, count, slots=8, **options):
        rated = policy(rate_is_shared=True, **options)
        self.benches = [Bench(rated, tenants=True, slots=slots) for _ in range(count)]
        self.booked_until, self.queries = {}, 0

    def run(self, seconds, every=0.005):
        """Returns how many events were handled. A call takes `every`."""
        before = self.handled
        for _ in range(round(seconds / every)):
            for bench in self.benches:
                self._answer(bench)
                bench.wait(every)
                bench.succeed(*{run.deliveries[0].record.offset for run in bench.runs})
        return self.handled - before

    @property
    def handled(self):
        return sum(len(bench.handled) for bench in self.benches)

    def _answer(self, bench):
        while bench.said[BookRate]:
            request, answers = bench.said[BookRate].pop(), {}
            self.queries += 1
            for tenant, events in request.events.items():
                booked_for = self.booked_until.get(tenant, 0) - bench.now
                answers[tenant], booked_for = book(request.rate, events, booked_for)
                self.booked_until[tenant] = bench.now + booked_for
            bench.engine.rate_booked(request, answers)


def backlog(bench, count, tenant="t"):
    bench.feed([f"{tenant}:{number}" for number in range(count)])


def test_each_tenant_has_the_rate_and_waiting_occupies_no_worker():
    bench = Bench(policy(rate=1, rate_per="tenant"), tenants=True, slots=1)
    bench.feed(["a:1", "a:2", "a:3", "b:1", "b:2"])
    bench.work(0.9)
    assert sorted(bench.handled) == [0, 3]
    bench.work(0.2)
    assert sorted(bench.handled) == [0, 1, 3, 4]


def test_each_aggregate_has_the_rate():
    bench = Bench(policy(rate=1, rate_per="aggregate"), slots=1, chunks=True)
    bench.feed("aaab")
    bench.work(0.9)
    bench.feed("bc")
    bench.work()
    assert bench.handled == [0, 3, 5]
    bench.work(0.2)
    assert sorted(bench.handled) == [0, 1, 3, 4, 5]


def test_tenants_take_turns_at_a_rate_for_the_whole_handler():
    bench = Bench(policy(rate=10), tenants=True)
    backlog(bench, 100, "big")
    bench.work(1)
    bench.feed(["small:1"])
    bench.work(0.25)
    assert 100 in bench.handled


@pytest.mark.parametrize("rate", [2, 10, 100])
def test_three_processes_keep_a_shared_rate_through_the_death_of_one(rate):
    processes = Processes(3, rate=rate)
    for bench in processes.benches:
        backlog(bench, 15 * rate)
    assert processes.run(10) == pytest.approx(10 * rate, rel=0.06)
    assert all(len(bench.handled) > 2 * rate for bench in processes.benches)
    processes.benches.pop()
    assert processes.run(20) == pytest.approx(20 * rate, rel=0.1)
    assert processes.queries < 70


def test_the_process_that_is_quickest_to_ask_does_not_get_all_of_a_slow_rate():
    processes = Processes(2, rate=1 / 30)
    for seed, bench in enumerate(processes.benches):
        bench.random.seed(seed)
        backlog(bench, 50)
    assert processes.run(890, every=0.5) == 30
    assert min(len(bench.handled) for bench in processes.benches) >= 8


def test_processes_that_are_each_too_slow_for_the_rate_reach_it_together():
    processes = Processes(3, slots=1, rate=100)
    for bench in processes.benches:
        backlog(bench, 1000)
    assert processes.run(20, every=0.02) == pytest.approx(2000, rel=0.05)


def test_a_trickle_costs_no_query_for_each_event_and_leaves_the_rest_to_others():
    processes = Processes(2, rate=100)
    quiet, busy = processes.benches
    backlog(busy, 2000)
    for number in range(200):
        quiet.feed([f"t:{number}"])
        processes.run(0.05)
    assert len(quiet.handled) > 180
    assert (processes.handled, processes.queries < 60) == (pytest.approx(1000, rel=0.1), True)


def test_a_shared_rate_for_each_tenant_books_many_tenants_at_once():
    processes = Processes(2, slots=200, rate=1, rate_per="tenant")
    for bench in processes.benches:
        bench.feed([f"t{number % 100}:{number}" for number in range(1000)])
    assert processes.run(4.9, every=0.1) == 500
    assert processes.queries < 20


def test_nothing_runs_until_the_database_has_answered():
    bench = Bench(policy(rate=100, rate_is_shared=True))
    bench.feed("abc")
    bench.work(60)
    assert (bench.handled, bench.said[BookRate]) == ([], [BookRate("h", 100, {None: 3})])


def test_a_slow_rate_is_not_booked_far_ahead_so_restarts_cannot_use_it_up():
    assert book(1 / 3600, 1, booked_for=3000) == (Booking(2990, 0), 3000)
    assert book(1 / 3600, 1, booked_for=5) == (Booking(5, 1), 3605)


def test_what_was_booked_under_a_lower_rate_is_cut_short():
    assert book(100, 50, booked_for=3600) == (Booking(1, 0), 11)
