"""Holds, replays, skips and stuck lanes: all that moves to the database and back."""

from eventbus.core.commands import LoadRows, Park, Stop
from eventbus.core.retry import RetryPolicy
from eventbus.core.work import Failure
from tests.core.bench import ERROR, P0, Bench, offsets, policy

ONCE = RetryPolicy(attempts=1, detect_outages=False)
PATIENT = RetryPolicy(attempts=3, delay=10_000, max_delay=10_000, detect_outages=False)


def holding(keys, **options):
    """The first record has failed for good."""
    bench = Bench(policy(retry=ONCE, **options))
    bench.feed(keys)
    bench.fail(0)
    return bench


def test_a_dead_letter_holds_its_lane_and_the_commit_moves_on():
    bench = holding("aab")
    bench.feed("ab")
    bench.work()
    assert bench.rows == {0: "failed", 1: "held", 3: "held"}
    assert (bench.handled, bench.level, bench.engine.is_idle(P0)) == ([2, 4], 5, True)


def test_the_commit_waits_until_the_dead_letter_is_durable():
    bench = Bench(policy(retry=ONCE))
    bench.database_is_up = False
    bench.feed("ab")
    bench.work(60, bad=lambda offset: offset == 0)
    assert (bench.handled, bench.level) == ([1], 0)
    bench.database_is_up = True
    bench.step()
    assert bench.level == 2


def test_a_live_event_does_not_overtake_a_replay():
    bench = holding("aaa")
    bench.replay("a")
    bench.feed("a")
    bench.work()
    assert (bench.handled, bench.rows, bench.level) == ([0, 1, 2, 3], {}, 4)


def test_a_replayed_lane_is_live_again():
    bench = holding("aa")
    bench.replay("a")
    bench.work()
    bench.database_is_up = False
    bench.feed("a")
    assert bench.running == [2]


def test_a_replay_that_fails_holds_the_lane_again():
    bench = holding("aa")
    bench.replay("a")
    bench.feed("a")
    bench.work(bad=lambda offset: offset == 1)
    assert (bench.handled, bench.rows) == ([0], {1: "failed", 2: "held"})


def test_a_discard_releases_the_rest():
    bench = holding("aaa")
    bench.discard("a")
    bench.work()
    assert (bench.handled, bench.rows) == ([1, 2], {})


def test_a_hold_survives_a_new_assignment():
    bench = holding("aa")
    bench.engine.revoke(P0)
    bench.assign(offset=2, held=["a"], stored_below=2)
    bench.feed("ab")
    assert (bench.running, bench.rows) == ([3], {0: "failed", 1: "held", 2: "held"})


def test_records_that_come_again_merge_with_their_rows():
    bench = holding("aaa")
    bench.engine.revoke(P0)
    bench.replay("a")
    bench.assign(offset=0, released={"a": None}, stored_below=3)
    assert bench.running == []
    bench.feed("aaaa")
    bench.work()
    assert bench.handled == [0, 1, 2, 3]


def test_skip_stores_the_dead_letter_and_goes_on():
    bench = holding("aaa", on_failure="skip")
    bench.work()
    assert (bench.handled, bench.rows, bench.level) == ([1, 2], {0: "skipped"}, 3)


def test_skip_goes_on_only_once_the_dead_letter_is_durable():
    bench = Bench(policy(retry=ONCE, on_failure="skip"))
    bench.feed("aa")
    bench.database_is_up = False
    bench.fail(0)
    assert bench.running == []


def test_skip_waits_for_the_dead_letter_in_a_lane_that_runs_from_rows_too():
    bench = Bench(policy(retry=ONCE, on_failure="skip"), max_pending=3)
    bench.feed("aaa")
    bench.progress(0, hung=True)
    bench.wait(1)
    bench.succeed(0)
    bench.database_is_up = False
    bench.fail(1)
    assert bench.running == []
    bench.database_is_up = True
    bench.step()
    assert (bench.running, bench.rows) == ([2], {1: "skipped", 2: "held"})


def test_stop_leaves_the_offset_open_and_stores_nothing():
    bench = Bench(policy(retry=ONCE, on_failure="stop"), max_stuck_seconds=1)
    bench.feed("abb")
    bench.work(5, bad=lambda offset: offset == 1)
    ((delivery, failure),) = [(stop.delivery, stop.failure) for stop in bench.said[Stop]]
    assert (delivery.record.offset, failure) == (1, ERROR)
    assert (bench.handled, bench.level, bench.rows) == ([0], 1, {})


def test_a_failing_lane_that_fills_the_partition_moves_to_the_database():
    bench = Bench(policy(retry=PATIENT), max_pending=4)
    bench.feed("a")
    bench.fail(0)
    bench.feed("aaab")
    assert (bench.running, bench.paused, bench.level) == ([4], set(), 4)
    assert bench.rows == dict.fromkeys(range(4), "held")


def test_a_hung_lane_moves_to_the_database_and_drains_from_there():
    bench = Bench(max_pending=4)
    bench.feed("aaaaab")
    bench.progress(0, hung=True)
    bench.wait(1)
    assert bench.running == [0, 5]
    bench.work()
    assert (bench.handled, bench.rows, bench.level) == ([0, 5, 1, 2, 3, 4], {}, 6)


def test_a_lane_that_fills_the_bytes_moves_too():
    bench = Bench(policy(retry=PATIENT), max_pending_bytes=100)
    bench.feed("a", size=60)
    bench.fail(0)
    bench.feed("a", size=60)
    assert (bench.rows, bench.paused) == ({0: "held", 1: "held"}, set())


def test_a_lane_that_is_merely_busy_gets_back_pressure():
    bench = Bench(max_pending=4)
    bench.feed("aaaaab")
    bench.wait(7_200)
    assert (bench.running, bench.paused, bench.said[Park]) == ([0], {P0}, [])


def test_a_moved_lane_keeps_its_count_of_attempts():
    bench = Bench(policy(retry=RetryPolicy(attempts=2)), max_pending=2)
    bench.feed("aa")
    bench.work(2, bad=lambda offset: True)
    assert (bench.rows, bench.said[Park][-1].failed.attempts) == ({0: "failed", 1: "held"}, 2)


def test_a_stuck_lane_pins_the_commit_for_an_hour_at_most():
    bench = Bench(policy(retry=PATIENT))
    bench.feed("ab")
    bench.work(3_599, bad=lambda offset: offset == 0)
    assert (bench.level, bench.rows) == (0, {})
    bench.wait(2)
    assert (bench.level, bench.rows) == (2, {0: "held"})


def test_failing_lanes_beyond_max_pending_wait_in_the_database_alone():
    bench = Bench(policy(retry=PATIENT), max_pending=10)
    bench.feed([f"order-{number}" for number in range(200)])
    bench.work(60, bad=lambda offset: offset < 199)
    assert bench.handled == [199]
    assert len(bench.engine._partitions[P0].lanes) <= 20
    bench.work(10_000)
    assert (sorted(bench.handled), bench.rows) == (list(range(200)), {})


def test_large_failing_events_beyond_the_bytes_wait_in_the_database_alone():
    bench = Bench(policy(retry=PATIENT), max_pending_bytes=1_000)
    for number in range(50):
        bench.feed([f"order-{number}"], size=500)
        bench.work(1, bad=lambda offset: True)
    assert (len(bench.engine._partitions[P0].lanes), bench.level) == (3, 49)


def test_a_replay_of_many_large_events_loads_a_few_at_a_time():
    keys = [f"order-{number}" for number in range(1_000)]
    bench = Bench(policy(retry=ONCE), slots=1_000, max_pending_bytes=1_000)
    bench.feed(keys, size=500)
    bench.work(bad=lambda offset: True)
    bench.database_is_up = False
    for key in keys:
        bench.replay(key)
    bench.database_is_up = True
    bench.step()
    assert len(bench.said[LoadRows]) < 100
    bench.work()
    assert (len(bench.handled), bench.rows) == (1_000, {})


def test_a_batch_from_rows_keeps_its_lane_in_order():
    bench = Bench(policy(retry=ONCE, batch=3))
    bench.feed("a")
    bench.fail(0)
    bench.feed("aaaa")
    bench.replay("a")
    assert [offsets(run) for run in bench.runs] == [[0, 1, 2]]


def test_a_lane_that_waits_for_a_skip_to_be_stored_takes_no_room_from_the_bound():
    bench = Bench(policy(retry=RetryPolicy(attempts=1), on_failure="skip"), max_pending=2)
    for number in range(20):
        bench.database_is_up = False
        bench.feed([f"order-{number}"] * 2)
        if 2 * number in bench.running:
            bench.progress(2 * number, hung=True)
            bench.fail(2 * number, failure=Failure("GiveUp", "", retry=False))
        bench.wait(1)
        bench.database_is_up = True
        bench.step()
    assert len(bench.engine._partitions[P0].lanes) <= 4
