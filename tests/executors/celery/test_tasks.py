"""What a task is given, and the outcome of each way in which it can end."""

import os

import pytest

from eventbus.core.records import Partition
from tests.executors.celery.conftest import SITE, delivery
from tests.waiting import wait_until


@pytest.fixture
def consumer(with_worker):
    # So long that no outcome here can be the work of a lapsed lease or a resend.
    return with_worker.consumer(lease=120)


def test_a_task_gets_its_typed_event_inside_the_middleware(with_worker, consumer):
    run = consumer.send("plain", "typed", 7, price="19.90")
    assert consumer.result(run) == (1, None)
    start = with_worker.started("typed")
    assert (start["price"], start["around"]) == ("Decimal('19.90')", ["depot", [7]])


def test_a_task_gets_its_envelope_and_the_handling_context(with_worker, consumer):
    assert consumer.result(consumer.send("enveloped", "env", 5, attempt=3)) == (1, None)
    start = with_worker.started("env")
    assert (start["facts"], start["handling"]) == (["env-5", 5, 3, "acme"], 5)


def test_a_task_gets_its_record_whole(with_worker, consumer):
    sent = delivery("raw", "raw")
    sent.message = None
    sent.record = type(sent.record)("job", 0, 2**40, b"raw", b"\xff\0", [("a", None)], 12, 5)
    assert consumer.result(consumer.submit(sent)) == (1, None)
    assert with_worker.journal.entries("raw")[0]["record"] == repr(sent.record)


def test_a_batch_spans_lanes_and_partitions(with_worker, consumer):
    consumer.claim(Partition("job", 1))
    run = consumer.submit(
        delivery("batched", "b1", 1),
        delivery("batched", "b2", 2, partition=1),
        delivery("batched", "b1", 3),
    )
    assert consumer.result(run) == (3, None)
    assert with_worker.journal.story("b1") == ["start 1", "end 1", "start 3", "end 3"]
    assert with_worker.started("b2")["around"] == ["depot", [1, 2, 3]]


def test_outside_eventbus_it_is_an_ordinary_task(with_worker):
    with_worker.celery.send_task(f"{SITE}.handlers.plain", [{"key": "direct"}])
    (entry,) = wait_until(lambda: with_worker.journal.entries("direct"))
    assert (entry["what"], entry["handling"]) == ("ordinary", None)


def test_routing_and_bind_work_and_the_task_id_is_known(with_worker, consumer):
    run = consumer.send("routed", "routed", do="wait")
    start = with_worker.started("routed")
    assert (start["queue"], start["id"]) == ("side", consumer.executor.task_id(run))
    with_worker.journal.open_gate("routed")
    assert consumer.result(run) == (1, None)
    assert consumer.executor.task_id(run) is None


def test_an_exception_comes_back_with_its_traceback(consumer):
    failure = consumer.outcome(consumer.send("plain", "raises", do="raise")).failure
    assert (str(failure), failure.retry) == ("ValueError: no such \\x00 shelf", True)
    assert "in perform" in failure.traceback


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"do": "give up"}, ("GiveUp", False, None)),
        ({"do": "later"}, ("RetryAfter", True, 7)),
        ({"do": "reject"}, ("Reject", True, None)),
        ({"price": "dear"}, ("DecodeError", False, None)),
    ],
)
def test_a_failure_says_whether_and_when_to_retry(consumer, fields, expected):
    failure = consumer.outcome(consumer.send("plain", "fails", **fields)).failure
    assert (failure.kind, failure.retry, failure.retry_after) == expected


def test_ignore_finishes_the_delivery(consumer):
    assert consumer.result(consumer.send("plain", "ignored", do="ignore")) == (1, None)


def test_celerys_retries_keep_the_delivery_open(with_worker, consumer):
    assert consumer.result(consumer.send("retrying", "retried", do="in a moment")) == (1, None)
    assert with_worker.journal.story("retried") == ["try 1", "try 1", "start 1", "end 1"]


def test_a_retry_waits_for_the_try_that_sent_it(with_worker, consumer):
    run = consumer.send("retrying", "early")
    with_worker.main_worker.wait_for_line(f"[{consumer.task_id(run)}] received", count=2)
    with_worker.journal.open_gate("early")
    assert consumer.result(run) == (1, None)
    assert with_worker.journal.story("early") == [
        "try 1",
        "returned 1",
        "try 1",
        "start 1",
        "end 1",
    ]
    assert with_worker.journal.entries("early", "try")[1]["hint"] == "again"


def test_the_last_of_celerys_automatic_retries_is_one_failed_attempt(with_worker, consumer):
    assert consumer.result(consumer.send("autoretrying", "auto", do="raise")) == (0, "ValueError")
    assert with_worker.journal.story("auto") == ["start 1"] * 3


@pytest.mark.parametrize("name", ["plain", "autoretrying"])
def test_defer_comes_back_as_a_wait_and_celery_logs_no_error(with_worker, consumer, name):
    run = consumer.send(name, f"deferred-{name}", do="defer")
    failure = consumer.outcome(run).failure
    assert (failure.requested, failure.deferred, failure.retry_after) == (True, True, 30)
    assert with_worker.journal.story(f"deferred-{name}") == ["start 1"]
    assert "raised unexpected: Defer" not in with_worker.main_worker.output


def test_payloads_stay_out_of_celerys_logs_and_errors(with_worker, consumer):
    failure = consumer.outcome(consumer.send("retrying", "secret", 41, do="for ever")).failure
    assert failure.kind == "MaxRetriesExceededError"
    assert "<events>" in failure.text
    assert [entry["shown"] for entry in with_worker.journal.entries("secret")] == [
        "(<job[0]@41>,)"
    ] * 3
    with_worker.main_worker.wait_for_line("raised unexpected: MaxRetriesExceededError")
    assert "'deliveries'" not in failure.traceback + with_worker.main_worker.output


def test_a_base_class_gets_the_event_and_its_hooks_end_before_the_lane_moves(with_worker, consumer):
    run = consumer.send("based", "based")
    wait_until(lambda: with_worker.journal.entries("based", "end"))
    assert consumer.result(consumer.send("plain", "meanwhile")) == (1, None)
    assert consumer.outcomes(run) == []
    with_worker.journal.open_gate("based")
    assert consumer.result(run) == (1, None)
    assert with_worker.journal.story("based") == ["before 1", "start 1", "end 1", "on_success 1"]


def test_a_base_class_that_fails_after_the_body_fails_the_delivery(consumer):
    assert consumer.result(consumer.send("based", "late", do="fail to commit")) == (0, "OSError")


def test_timeout_is_a_soft_limit(consumer):
    run = consumer.send("timed", "soft", do="wait")
    assert consumer.result(run) == (0, "SoftTimeLimitExceeded")


def test_f6_a_hard_limit_is_a_failed_attempt_once_the_child_is_dead(with_worker, consumer):
    run = consumer.send("timed", "hard", do="wait past the soft limit")
    assert consumer.result(run) == (0, "TimeLimitExceeded")
    with pytest.raises(ProcessLookupError):
        os.kill(with_worker.started("hard")["pid"], 0)


def test_f6_a_killed_child_is_a_failed_attempt(consumer):
    assert consumer.result(consumer.send("plain", "dies", do="die")) == (0, "WorkerLostError")


def test_f6_a_task_that_celery_requeues_after_each_death_still_fails(with_worker):
    consumer = with_worker.consumer()
    assert consumer.result(consumer.send("late", "poison", do="die")) == (0, "WorkerLostError")
    assert with_worker.journal.story("poison") == ["start 1"]


def test_f6_a_terminated_task_is_a_failed_attempt(with_worker, consumer):
    run = consumer.send("plain", "terminated", do="wait")
    with_worker.started("terminated")
    with_worker.celery.control.revoke(consumer.task_id(run), terminate=True)
    assert consumer.result(run) == (0, "TaskRevokedError")


def test_f6_an_expired_task_is_a_failed_attempt(consumer):
    failure = consumer.outcome(consumer.send("expiring", "expired")).failure
    assert str(failure) == "TaskRevokedError: The task expired before it started."


def test_f6_a_name_that_the_worker_does_not_know_is_a_failed_attempt(consumer):
    assert consumer.result(consumer.send("new", "unknown")) == (0, "NotRegistered")


def test_a_task_that_the_worker_does_not_know_as_a_handler_never_runs(with_worker, consumer):
    failure = consumer.outcome(consumer.send("promoted", "promoted")).failure
    assert 'no handler promoted in the subscriber "depot"' in failure.text
    assert with_worker.journal.entries("promoted") == []
