import pytest

from eventbus.core.commands import ReportFailure, ReportOutage
from eventbus.core.retry import RetryPolicy
from eventbus.core.work import Failure, Run
from tests.core.bench import ERROR, Bench, policy

BRIEF = RetryPolicy(attempts=3, delay=1)


def distinct(count):
    return [f"order-{number}" for number in range(count)]


def always(offset):
    return True


@pytest.mark.parametrize("batch", [None, 100])
@pytest.mark.parametrize("lanes", [5, 5_000])
def test_an_outage_that_outlasts_the_retries_leaves_no_dead_letter(lanes, batch):
    bench = Bench(policy(retry=BRIEF, batch=batch))
    bench.feed(distinct(lanes))
    bench.work(120, bad=always)
    assert (bench.rows, bench.level) == ({}, 0)
    bench.work(60)
    assert (bench.rows, bench.level) == ({}, lanes)
    assert bench.said[ReportOutage] == [ReportOutage("h", ERROR), ReportOutage("h", None)]


def test_an_outage_is_probed_once_a_second():
    bench = Bench(policy(retry=BRIEF))
    bench.feed(distinct(500))
    bench.work(10, bad=always)
    before = len(bench.said[Run])
    bench.work(60, bad=always)
    assert len(bench.said[Run]) - before == 60


def test_one_success_in_the_middle_of_an_outage_does_not_condemn_the_backlog():
    bench = Bench(policy(retry=BRIEF))
    bench.feed(distinct(500))
    bench.work(10, bad=always)
    bench.wait(1)
    bench.succeed(*bench.running)
    bench.work(120, bad=always)
    assert bench.rows == {}


def test_a_run_of_poison_does_not_delay_the_good_events_behind_it():
    bench = Bench(policy(retry=BRIEF), slots=32)
    bench.feed(distinct(1_200))
    bench.work(0.5, bad=lambda offset: 100 <= offset < 1_100)
    assert sorted(bench.handled) == [*range(100), *range(1_100, 1_200)]


def test_a_run_of_poison_among_good_events_becomes_dead_letters():
    bench = Bench(policy(retry=BRIEF), slots=32)
    bench.feed(distinct(1_110))
    bench.work(10, bad=lambda offset: 100 <= offset < 1_100)
    assert bench.rows == dict.fromkeys(range(100, 1_100), "failed")
    assert bench.level == 1_110


def test_poison_at_the_end_of_the_log_is_judged_once_an_event_succeeds():
    bench = Bench(policy(retry=BRIEF))
    bench.feed("abcde")
    bench.work(60, bad=always)
    assert bench.rows == {}
    bench.feed("f")
    bench.work(10, bad=lambda offset: offset < 5)
    assert bench.rows == dict.fromkeys(range(5), "failed")


def test_one_aggregate_that_fails_on_every_replay_is_no_outage():
    bench = Bench(policy(retry=BRIEF))
    bench.feed("a")
    for _ in range(5):
        bench.work(10, bad=always)
        assert bench.rows == {0: "failed"}
        bench.replay("a")
    assert len(bench.said[ReportFailure]) == 15


def test_one_aggregate_whose_events_are_all_skipped_is_no_outage():
    bench = Bench(policy(retry=BRIEF, on_failure="skip"))
    for _ in range(5):
        bench.feed("a")
        bench.work(10, bad=always)
    assert bench.rows == dict.fromkeys(range(5), "skipped")


def test_a_success_that_was_already_under_way_does_not_end_an_outage():
    bench = Bench(policy(retry=BRIEF))
    bench.feed("abcde")
    bench.fail(0, 1, 2)
    bench.succeed(3)
    bench.feed("fgh")
    assert bench.running == [4, 7]


def test_giving_up_is_never_excused():
    bench = Bench(policy(retry=BRIEF))
    bench.feed("abcd")
    bench.fail(0, 1, 2)
    bench.fail(3, failure=Failure("GiveUp", "", retry=False))
    assert bench.rows == {3: "failed"}


def test_with_detection_off_an_outage_uses_up_the_attempts():
    bench = Bench(policy(retry=RetryPolicy(attempts=3, detect_outages=False)))
    bench.feed("abcde")
    bench.work(4, bad=always)
    assert bench.rows == dict.fromkeys(range(5), "failed")
    assert (len(bench.said[Run]), bench.said[ReportOutage]) == (15, [])
