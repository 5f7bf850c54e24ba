"""Commits, rebalances, resets and suspects."""

from eventbus.core.commands import CancelRun, Park, ReportProof
from eventbus.core.engine import RecoveredState
from eventbus.core.retry import RetryPolicy
from eventbus.core.work import Run
from tests.core.bench import P0, P1, Bench, offsets, policy, record

ONCE = RetryPolicy(attempts=1, detect_outages=False)


def test_after_a_kill_only_the_unfinished_record_runs_again():
    bench = Bench(slots=10)
    bench.feed("abcdefghij")
    bench.succeed(0, 1, 2, 4, 5, 6, 7, 8, 9)
    commit = bench.checkpoint()
    restarted = Bench(assign=False)
    restarted.assign(offset=commit.level, metadata=commit.metadata)
    restarted.feed("defghij")
    restarted.work()
    assert (commit.level, restarted.handled, restarted.level) == (3, [3], 10)


def test_a_commit_between_fetch_and_dispatch_passes_nothing():
    bench = Bench()
    bench.engine.fetched(P0, [record(0), record(1)], 2)
    assert bench.level == 0
    bench.step()
    assert bench.level == 0


def test_nothing_runs_until_the_holds_are_known():
    bench = Bench(assign=False)
    bench.engine.assign(P0, 1, 0)
    bench.engine.confirm({P0: 10})
    bench.fetch([record(0)], end=1)
    assert (bench.running, bench.level, bench.engine.is_idle(P0)) == ([], 0, False)
    assert bench.engine.has_pending
    bench.engine.claimed(P0, 1, RecoveredState())
    bench.step()
    assert bench.running == [0]


def test_the_level_crosses_holes_and_a_last_marker():
    bench = Bench()
    bench.fetch([record(0), record(1), record(5), record(9)], end=11)
    bench.succeed(0, 1)
    assert bench.level == 5
    bench.work()
    assert (bench.level, bench.engine.snapshot().acks.skipped) == (11, 7)


def test_a_late_outcome_moves_no_offset_and_its_lane_does_not_run_twice():
    bench = Bench()
    bench.feed("aab")
    bench.succeed(2)
    old = bench.run_of(0)
    assert bench.engine.running_lanes(P0) == {"a": old}
    bench.engine.revoke(P0)
    bench.assign(running_elsewhere=["a"])
    bench.feed("aa")
    assert bench.runs == [old]
    bench.succeed(0)
    assert (bench.level, bench.runs, bench.engine.snapshot().stale_outcomes) == (0, [], 1)
    bench.engine.ended_elsewhere(P0, 2, "a")
    bench.step()
    assert bench.running == [0]


def test_a_late_failure_makes_no_dead_letter():
    bench = Bench(policy(retry=ONCE))
    bench.feed("a")
    bench.engine.revoke(P0)
    bench.fail(0)
    assert (bench.said[Park], bench.engine.snapshot().stale_outcomes) == ([], 1)


def test_a_late_answer_from_the_database_moves_no_offset():
    bench = Bench(policy(retry=ONCE))
    bench.feed("a")
    bench.database_is_up = False
    bench.fail(0)
    bench.engine.revoke(P0)
    bench.assign()
    bench.feed("a")
    bench.engine.parked(bench.said[Park][0])
    assert bench.level == 0


def test_a_second_outcome_for_a_run_changes_nothing():
    bench = Bench(slots=1)
    bench.feed("aaa")
    first = bench.run_of(0)
    bench.succeed(0)
    bench.runs.append(first)
    bench.succeed(0)
    assert (bench.level, bench.running) == (1, [1])


def test_a_partition_that_left_while_paused_starts_afresh():
    bench = Bench(max_pending=2)
    bench.feed("abc")
    assert bench.paused == {P0}
    bench.engine.revoke(P0)
    bench.work()
    bench.assign()
    bench.feed("a")
    assert (bench.paused, bench.running) == (set(), [0])


def test_a_drain_begins_no_event_but_finishes_those_begun():
    bench = Bench(policy("first"), policy("second"))
    bench.feed("aa")
    bench.engine.drain(P0)
    bench.succeed(0)
    assert not bench.engine.is_drained(P0)
    bench.succeed(0)
    assert (bench.engine.is_drained(P0), bench.running, bench.level) == (True, [], 1)


def test_a_drain_does_not_wait_for_a_retry():
    bench = Bench(policy("first"), policy("second"))
    bench.feed("a")
    bench.succeed(0)
    bench.fail(0)
    bench.engine.drain(P0)
    assert bench.engine.is_drained(P0)


def test_a_recalled_batch_gives_other_partitions_their_events_back():
    bench = Bench(policy(batch=10))
    bench.assign(P1, offset=7)
    bench.engine.fetched(P0, [record(0)], None)
    bench.feed("b", partition=P1)
    (mixed,) = bench.runs
    bench.engine.drain(P0)
    bench.end(mixed, 0)
    assert (offsets(mixed), bench.said[CancelRun], bench.running) == (
        [0, 7],
        [CancelRun(mixed)],
        [7],
    )


def test_a_suspended_partition_goes_on_where_it_stopped():
    bench = Bench()
    bench.feed("aa")
    bench.engine.suspend(P0, True)
    bench.work(5)
    assert (bench.handled, bench.paused) == ([0], {P0})
    bench.engine.suspend(P0, False)
    bench.work()
    assert (bench.handled, bench.paused) == ([0, 1], set())


def test_a_recreated_topic_is_read_from_its_start_once_the_old_records_are_done():
    bench = Bench(assign=False)
    bench.assign(offset=50)
    bench.feed("a")
    bench.fetch([record(0, "b"), record(1, "c")], end=2)
    assert bench.running == [50]
    bench.succeed(50)
    assert (bench.running, bench.level, bench.paused) == ([0, 1], 0, set())


def test_a_recreated_topic_that_is_empty_takes_the_level_back():
    bench = Bench(assign=False)
    bench.assign(offset=50)
    bench.fetch([], end=0)
    assert bench.level == 0


def test_a_replay_runs_after_the_topic_was_recreated():
    bench = Bench(policy(retry=ONCE), assign=False)
    bench.assign(offset=50)
    bench.feed("a")
    bench.fail(50)
    bench.engine.revoke(P0)
    bench.assign(offset=51, held=["a"], stored_below=51)
    bench.fetch([], end=0)
    bench.replay("a")
    assert bench.running == [50]


def test_suspects_run_singly_and_later_events_as_usual():
    bench = Bench(policy(batch=10), assign=False)
    bench.assign(suspects_below=2)
    bench.feed("abcd")
    runs = [(offsets(run), run.suspect) for run in bench.said[Run]]
    assert runs == [([0], True), ([1], True), ([2, 3], False)]


def test_isolation_ends():
    bench = Bench(policy(batch=10), assign=False, isolation_seconds=30)
    bench.assign(suspects_below=3)
    bench.wait(30)
    bench.feed("abc")
    assert [(offsets(run), run.suspect) for run in bench.runs] == [([0, 1, 2], False)]


def test_a_suspect_that_waits_behind_a_replay_is_still_run_singly():
    bench = Bench(policy(batch=10, retry=ONCE))
    bench.feed("a")
    bench.fail(0)
    bench.feed("a")
    bench.engine.revoke(P0)
    bench.assign(offset=2, held=["a"], stored_below=2, suspects_below=2)
    bench.replay("a")
    assert [(offsets(run), run.suspect) for run in bench.runs] == [([0], True)]


def test_nothing_runs_before_the_first_proof_of_ownership():
    bench = Bench(assign=False)
    bench.assign(owned_until=0)
    bench.feed("a")
    bench.wait(6)
    assert (bench.running, [each.lapsed for each in bench.said[ReportProof]]) == ([], [True])

    bench.engine.confirm({P0: 10})
    bench.step()

    assert [(offsets(run), run.begin_by) for run in bench.runs] == [([0], 10)]


def test_when_the_proof_runs_out_not_even_an_events_second_handler_begins():
    """F38, F39"""
    bench = Bench(policy("first"), policy("second"), assign=False)
    bench.assign(owned_until=5)
    bench.feed("ab")
    running, queued = bench.runs

    bench.wait(5)
    assert max(running.begin_by, queued.begin_by) < bench.now
    bench.end(running, 1)
    bench.end(queued, 0)
    assert (bench.runs, bench.engine.is_drained(P0)) == ([], True)

    bench.engine.confirm({P0: 20})
    bench.step()
    assert sorted((run.handler, *offsets(run)) for run in bench.runs) == [
        ("first", 1),
        ("second", 0),
    ]
    assert [each.lapsed for each in bench.said[ReportProof]] == [True, False]


def test_a_new_proof_extends_open_runs_but_not_those_of_an_ended_assignment():
    bench = Bench(assign=False)
    for partition in (P0, P1):
        bench.assign(partition, owned_until=5)
        bench.feed("a", partition=partition)
    kept, lost = bench.runs
    bench.engine.revoke(P1)

    bench.engine.confirm({P0: 9, P1: 9})

    assert (kept.begin_by, lost.begin_by) == (9, float("-inf"))
