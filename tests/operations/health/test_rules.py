"""Health from made-up histories: a sample every ten seconds."""

import pytest

from eventbus.brokers.base import OffsetRange
from eventbus.brokers.offsets import position
from eventbus.conf import get_connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.models import Control
from eventbus.operations.health.dead_letters import DeadLetterCounts
from eventbus.operations.health.rules import catches_up_in, health_of, other_findings
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.reporting.controls import SubscriberControls
from eventbus.operations.reporting.lag_samples import count_stored, next_sample
from eventbus.operations.reporting.reports import (
    Blocker,
    HandlerStats,
    PartitionReport,
    ProcessReport,
)
from eventbus.text import duration

ORDER = Partition("order", 0)


def after(
    *history, active_for=999, owned=True, blockers=(), handlers=(), report=None, owners=None, **more
):
    """`history` is (commit, end) pairs, each with the number of stored rows if there are any."""
    config, sample = (
        SubscriberConfig(SubscriberOptions("shop"), get_connection(), {"order": []}),
        None,
    )
    for step, (commit, end, *rows) in enumerate(history):
        now, before = 1000.0 + 10 * step, sample
        positions = [position("g", ORDER, OffsetRange(0, end), commit)]
        sample = next_sample(before, config, positions, owners or {}, now)
        count_stored(sample, before, sum(rows))
    reported = PartitionReport(*ORDER, commit, 0, commit, None, active_for, 0, False, False)
    report = ProcessReport(
        group="g",
        process="host:1",
        at=now,
        uptime=999,
        partitions=[reported] if owned else [],
        blockers=list(blockers),
        handlers=list(handlers),
        **report or {},
    )
    return SubscriberSnapshot(
        **{"config": config, "now": now, "sample": sample, "reports": [report]} | more
    )


def blocker(**fields):
    entry = {"topic": "order", "partition": 0, "offset": 5, "age": 20, "pins_commit": True}
    return Blocker(**entry | fields, aggregate_id="o-7", handler="bill", attempts=10)


@pytest.mark.parametrize(
    ("history", "status"),
    [
        ([(5, 5), (5, 5), (5, 5), (5, 5)], "ok"),
        ([(0, 10**6), (500, 10**6 + 500), (1000, 10**6 + 1000), (1500, 10**6 + 1500)], "ok"),
        ([(0, 10), (995, 1020), (1990, 2030), (2985, 3040)], "ok"),
        ([(0, 0), (10, 500), (990, 1000), (1000, 1500), (1990, 2000)], "ok"),
        ([(5, 5), (5, 5), (5, 5), (5, 6)], "ok"),
        ([(0, 1), (1, 4), (2, 7), (3, 10)], "falling_behind"),
        ([(5, 6), (5, 6), (5, 6)], "stalled"),
        ([(5, 6), (5, 6), (5, 6), (6, 7)], "ok"),
        ([(90, 90), (10, 90), (50, 90)], "rewound"),
        ([(90, 90), (10, 90), (90, 95)], "ok"),
        ([(90, 90), (10, 90), (10, 90), (10, 90)], "stalled"),
    ],
    ids=[
        "idle",
        "a huge lag that holds steady",
        "a rise within a commit's worth",
        "bursts",
        "a first event after a long rest",
        "a tiny lag that keeps rising",
        "one event that never finishes",
        "a stall that is over",
        "a commit that went back",
        "back where it was",
        "a stall after a rewind",
    ],
)
def test_the_trend_decides(history, status):
    assert health_of(after(*history)).status == status


def test_falling_behind_gives_both_rates():
    assert health_of(after((0, 100), (100, 400), (200, 700), (300, 1000))).reason == (
        "The lag has grown from 100 to 700 in 30 s: events arrive at 30/s and are handled at 10/s."
    )


def test_the_time_to_catch_up_allows_for_what_arrives():
    snapshot = after((0, 1000), (300, 1100), (600, 1200))
    assert (snapshot.rate, snapshot.arrival_rate, snapshot.catch_up) == (30, 10, 30)


def test_a_rewind_is_not_counted_as_work():
    assert after((100, 100), (0, 100), (40, 100)).rate == 2


def test_a_partition_that_was_just_resumed_or_assigned_is_not_stalled():
    assert health_of(after((5, 9), (5, 9), (5, 9), active_for=3)).status == "ok"


@pytest.mark.parametrize(("paused", "status"), [(False, "stalled"), (True, "ok")])
def test_a_commit_that_one_owner_after_another_leaves_unmoved_is_stalled(paused, status):
    owners = {ORDER: PartitionReport(*ORDER, 5, 0, 5, None, 3, 0, paused, False)}
    assert health_of(after(*[(5, 9)] * 8, active_for=3, owners=owners)).status == status


def test_a_partition_that_nobody_owns_is_stalled():
    assert health_of(after((5, 9), (5, 9), (5, 9), owned=False)).reason == (
        "The commit of order[0] has not moved for 20 s, and no process owns it."
    )


def test_a_stall_names_its_aggregate():
    task = blocker(activity="running", task_id="t-1")
    assert health_of(after((5, 9), (5, 9), (5, 9), blockers=[task])).reason == (
        "o-7 has blocked the commit of order[0] for 20 s: its Celery task bill has not finished."
    )


def test_a_blocker_that_the_commit_has_passed_is_not_shown():
    assert after((6, 9), blockers=[blocker(activity="running")]).blockers == []


def test_waiting_for_a_retry_is_backing_off_however_long_it_lasts():
    waiting = blocker(activity="retrying", attempt=4, retry_in=8, error="KeyError: 'vat'")
    assert health_of(after((5, 9), (5, 9), (5, 9), blockers=[waiting]))[:2] == (
        "backing_off",
        "o-7 has failed in bill. Attempt 4 of 10 is due in 8 s. KeyError: 'vat'.",
    )


def test_a_retry_that_hangs_is_a_stall():
    hung = blocker(activity="running", attempt=2, running_for=19, error="KeyError")
    assert health_of(after((5, 9), (5, 9), (5, 9), blockers=[hung])).status == "stalled"


def test_an_outage_is_backing_off():
    counts = {"rate": 0, "error_rate": 1, "busy": 0, "running": 0, "succeeded": 0, "failed": 9}
    figures = HandlerStats(name="bill", outage="OSError: down", **counts)
    assert health_of(after((5, 9), (5, 9), (5, 9), handlers=[figures]))[:2] == (
        "backing_off",
        "bill fails for every aggregate. OSError: down",
    )


@pytest.mark.parametrize(
    ("letters", "more", "status"),
    [
        (DeadLetterCounts(failed=1), {}, "dead_letters"),
        (DeadLetterCounts(failed=1), {"reports": []}, "dead_letters"),
        (DeadLetterCounts(draining=3), {}, "draining"),
        (DeadLetterCounts(draining=3), {"reports": []}, "stopped"),
    ],
)
def test_rows_in_the_database_are_never_plain_ok(letters, more, status):
    assert health_of(after((9, 9), stored=letters, **more)).status == status


A_MINUTES_PAUSE = [(0, 500 * step) for step in range(1, 7)]


@pytest.mark.parametrize(
    "cause", [{"active_for": 8}, {"report": {"pauses_changed_at": 1052.0}}], ids=["start", "resume"]
)
def test_the_lag_of_a_pause_is_not_falling_behind(cause):
    assert health_of(after(*A_MINUTES_PAUSE, (400, 3500), **cause))[:2] == (
        "ok",
        "Catching up on 3,100 events. It is too early to tell how fast.",
    )


def test_after_a_resume_the_rates_leave_the_pause_out():
    snapshot = after(*A_MINUTES_PAUSE, (400, 3500), (1400, 4000), active_for=18)
    assert (snapshot.rate, health_of(snapshot).reason) == (100, "Catching up, in about 52 s.")


def test_a_subscriber_that_is_too_slow_after_a_resume_is_falling_behind():
    too_slow = [(100 * step, 3000 + 500 * step) for step in range(1, 5)]
    assert health_of(after(*A_MINUTES_PAUSE, *too_slow, active_for=38)).status == "falling_behind"


def test_a_lag_that_has_begun_to_fall_after_an_outage_is_not_falling_behind():
    assert health_of(after(*A_MINUTES_PAUSE, (800, 3500))).status == "ok"


@pytest.mark.parametrize("paused", [None, ORDER])
def test_what_is_paused_handles_nothing_and_never_catches_up(paused):
    controls = SubscriberControls({paused: Control(asked_by="ann", asked_at=1015.0)})
    snapshot = after((0, 1000), (300, 1000), (600, 1000), controls=controls)
    assert (snapshot.rate, snapshot.catch_up) == (0, None)


def test_what_is_backing_off_is_given_no_time_to_catch_up():
    failing = blocker(activity="retrying", error="KeyError", offset=600)
    snapshot = after((0, 1000), (300, 1000), (600, 1000), blockers=[failing])
    assert catches_up_in(snapshot, health_of(snapshot)) is None


def test_dead_letters_are_shown_beside_a_worse_verdict():
    snapshot = after((5, 6), (5, 6), (5, 6), stored=DeadLetterCounts(failed=1))
    health = health_of(snapshot)
    others = [each.status for each in other_findings(snapshot, health)]
    assert (health.status, others) == ("stalled", ["dead_letters"])


def test_a_backlog_that_grows_in_the_database_is_falling_behind():
    history = [(1000 * step, 1000 * step, 900 * step) for step in range(1, 5)]
    snapshot = after(*history, stored=DeadLetterCounts(draining=3600))
    assert (snapshot.lag, snapshot.waiting, snapshot.rate) == (0, 3600, 10)
    assert health_of(snapshot).status == "falling_behind"


def test_a_backlog_that_drains_from_the_database_counts_as_handled():
    snapshot = after((9, 9, 900), (9, 9, 600), stored=DeadLetterCounts(draining=600))
    assert (snapshot.rate, snapshot.catch_up, health_of(snapshot).status) == (30, 20, "draining")


def test_old_figures_get_no_verdict():
    assert health_of(after((9, 9), now=1090.0, broker_error="down"))[:2] == (
        "unknown",
        "The broker does not answer. These figures are 1 min 30 s old.",
    )


def test_durations():
    assert list(map(duration, [-3, 59.6, 61, 754, 3660, 90_000, 10**8])) == [
        *("0 s", "1 min", "1 min 1 s", "12 min", "1 h 1 min", "1 d 1 h", "1,157 d"),
    ]
