import math
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus.core.commands import Park, ReportFailure
from eventbus.core.retry import RetryAfter, RetryPolicy, retry_delay
from eventbus.core.work import Failure, Run
from tests.core.bench import Bench, offsets, policy

ONCE = RetryPolicy(attempts=1, detect_outages=False)


@pytest.mark.parametrize(("failures", "wait"), [(1, 1), (2, 2), (6, 32), (7, 60), (100_000, 60)])
def test_waits_double_up_to_the_limit_less_some_jitter(failures, wait):
    waits = {retry_delay(RetryPolicy(), failures, Random(seed)) for seed in range(20)}
    assert len(waits) == 20
    assert 0.8 * wait <= min(waits) <= max(waits) <= wait


@pytest.mark.parametrize(
    "mistake",
    [{"attempts": 0}, {"attempts": 1.5}, {"delay": -1}, {"max_delay": math.nan}, {"on": "OSError"}],
)
def test_a_policy_names_its_bad_option(mistake):
    with pytest.raises(ValueError, match=rf"RetryPolicy\({next(iter(mistake))}="):
        RetryPolicy(**mistake)


@pytest.mark.parametrize("seconds", [-1, math.inf, math.nan, "5", None])
def test_retry_after_takes_only_seconds(seconds):
    with pytest.raises(ValueError, match="RetryAfter takes a number of seconds"):
        RetryAfter(seconds)


def test_a_retry_waits_in_its_lane_and_takes_no_worker():
    bench = Bench(slots=1)
    bench.feed("aab")
    bench.fail(0)
    bench.work(0.79)
    assert (bench.handled, bench.level) == ([2], 0)
    bench.work(0.22)
    assert (bench.handled, bench.level) == ([2, 0, 1], 3)


def test_the_default_is_ten_attempts_in_about_four_minutes():
    bench = Bench()
    bench.feed("a")
    bench.work(190, bad=lambda offset: True)
    assert bench.rows == {}
    bench.work(55, bad=lambda offset: True)
    assert bench.rows == {0: "failed"}
    assert [each.attempt for each in bench.said[ReportFailure]] == [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    assert bench.said[ReportFailure][-1].wait is None


def test_a_retry_runs_only_the_handler_that_failed():
    bench = Bench(policy("first"), policy("second"))
    bench.feed("a")
    bench.succeed(0)
    bench.fail(0)
    bench.work(1)
    assert [run.handler for run in bench.said[Run]] == ["first", "second", "second"]


def test_giving_up_skips_the_retries():
    bench = Bench()
    bench.feed("a")
    bench.fail(0, failure=Failure("GiveUp", "no such customer", retry=False))
    assert (bench.rows, bench.said[Park][0].failed.attempts) == ({0: "failed"}, 1)


@pytest.mark.parametrize("batch", [None, 2])
def test_retry_after_sets_the_wait(batch):
    bench = Bench(policy(batch=batch))
    bench.feed("aa")
    bench.fail(0, failure=Failure("RetryAfter", "", retry_after=300))
    bench.wait(299)
    assert bench.running == []
    bench.wait(1)
    assert bench.running == [0]


def test_a_failure_in_a_chunk_acks_what_came_before_and_gives_back_the_rest():
    bench = Bench(slots=1, chunks=True)
    bench.feed("a")
    bench.succeed(0, seconds=0)
    bench.feed("bbbc")
    bench.end(bench.run_of(1), 1, Failure("ValueError", ""))
    assert (bench.level, bench.running) == (2, [4])


def test_a_failed_batch_is_split_earlier_half_first_until_the_bad_event_is_alone():
    bench = Bench(policy(batch=8, retry=ONCE), slots=1)
    bench.feed("abcdefgh")
    bench.work(bad=lambda offset: offset == 2)
    assert [offsets(run) for run in bench.said[Run]] == [
        [0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3], [0, 1], [2, 3], [2], [3], [4, 5, 6, 7],
    ]  # fmt: skip
    assert (bench.rows, bench.level) == ({2: "failed"}, 8)


def test_an_event_that_has_failed_is_retried_in_a_batch_of_its_own():
    bench = Bench(policy(batch=8))
    bench.feed("a")
    bench.fail(0)
    bench.feed("aa")
    bench.work(1)
    assert [offsets(run) for run in bench.said[Run]] == [[0], [0], [1, 2]]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.text("abc", max_size=20),
    st.sets(st.integers(0, 19), max_size=4),
    st.sampled_from([None, 1, 3, 20]),
    st.sampled_from(["hold", "skip"]),
    st.sampled_from([2, 100]),
)
def test_the_result_is_that_of_a_plain_loop(keys, bad, batch, on_failure, max_pending):
    retry = RetryPolicy(attempts=2, detect_outages=False)
    bench = Bench(policy(batch=batch, retry=retry, on_failure=on_failure), max_pending=max_pending)
    bench.feed(keys)
    bench.work(10, bad=bad.__contains__)

    handled, rows, held = [], {}, set()
    for offset, key in enumerate(keys):
        if key in held:
            rows[offset] = "held"
        elif offset not in bad:
            handled.append(offset)
        elif on_failure == "skip":
            rows[offset] = "skipped"
        else:
            rows[offset] = "failed"
            held.add(key)
    assert sorted(bench.handled, key=keys.__getitem__) == sorted(handled, key=keys.__getitem__)
    assert (bench.rows, bench.level) == (rows, len(keys))


def test_a_deferred_delivery_uses_no_attempt_and_opens_no_outage():
    bench = Bench(policy(retry=RetryPolicy(attempts=1)))
    bench.feed("abcd")
    for _ in range(3):
        bench.fail(0, 1, 2, 3, failure=Failure("InboxLocked", "", deferred=True))
        assert bench.running == []
        bench.wait(5)

    assert [run.deliveries[0].attempt for run in bench.runs] == [1, 1, 1, 1]
    assert bench.rows == {}
