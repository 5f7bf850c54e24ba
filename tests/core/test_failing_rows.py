"""An operator can always discard a stored event that keeps failing."""

from eventbus.core.commands import RecordFailure
from eventbus.core.retry import RetryPolicy
from eventbus.core.work import Failure
from tests.core.bench import Bench, policy

GIVE_UP = Failure("GiveUp", "no", retry=False)


def successors_of_discards(keys):
    """Each key's first event is discarded, so that its second and third run from their rows."""
    bench = Bench(policy(retry=RetryPolicy(attempts=3, delay=100, max_delay=100)))
    bench.feed(keys * 3)
    bench.fail(*range(len(keys)), failure=GIVE_UP)
    for key in keys:
        bench.discard(key)
    return bench


def test_only_a_stored_event_s_failures_are_recorded():
    bench = successors_of_discards("a")
    bench.fail(1)
    assert [(c.delivery.record.offset, c.failures) for c in bench.said[RecordFailure]] == [(1, 1)]


def test_a_row_that_waits_for_its_next_attempt_is_dropped_at_once():
    bench = successors_of_discards("a")
    bench.fail(1)
    bench.discard_row("a", 1)
    assert bench.running == [2]
    bench.work(1000)
    assert (bench.handled, bench.rows) == ([2], {})


def test_a_row_that_is_discarded_during_an_attempt_gets_no_other():
    bench = successors_of_discards("a")
    bench.discard_row("a", 1)
    assert bench.running == [1]
    bench.fail(1)
    bench.work(1000)
    assert (bench.handled, bench.rows) == ([2], {})


def test_a_row_that_is_discarded_behind_a_running_one_never_runs():
    bench = successors_of_discards("a")
    bench.discard_row("a", 2)
    bench.work(1000)
    assert (bench.handled, bench.rows) == ([1], {})


def test_discarding_the_rows_that_looked_like_an_outage_ends_it():
    bench = successors_of_discards("abc")
    bench.work(1000, bad=lambda offset: True)
    assert len(bench.rows) == 6

    for key, offset in zip("abc", (3, 4, 5), strict=True):
        bench.discard_row(key, offset)

    assert bench.running == [6, 7, 8]
