"""A lane runs one task at a time, in order, whoever sent it."""

import json
import re
import signal
import threading
import time

import pytest
from redis.connection import AbstractConnection

from eventbus.core.records import Partition
from tests.executors.celery.conftest import JOBS, delivery
from tests.waiting import wait_until


def fill_the_worker(site, consumer, key):
    runs = [consumer.send("plain", key, number, do="wait") for number in (1, 2)]
    site.started(key, count=2)
    return runs


def test_f23_a_queued_task_of_the_previous_owner_never_starts(with_worker):
    old = with_worker.consumer(lease=120)
    fill_the_worker(with_worker, old, "queued-plug")
    stale = old.send("plain", "queued", 1)
    with_worker.main_worker.wait_for_line(f"[{old.task_id(stale)}] received")
    new = with_worker.consumer(claim=False)
    assert new.claim() == {"queued-plug"}
    with_worker.journal.open_gate("queued-plug")
    for number in (1, 2):
        assert new.result(new.send("plain", "queued", number)) == (1, None)
    assert old.result(stale) == (0, None)
    assert with_worker.journal.story("queued") == ["start 1", "end 1", "start 2", "end 2"]


def test_f23_the_fence_holds_with_no_help_from_the_previous_owner(with_worker, monkeypatch):
    old = with_worker.consumer(lease=120)
    fill_the_worker(with_worker, old, "dead-plug")
    task_id = old.task_id(old.send("plain", "dead"))
    with_worker.main_worker.wait_for_line(f"[{task_id}] received")
    monkeypatch.setattr(
        "eventbus.executors.celery.redis_state.RedisState.delete_sender", lambda *_: None
    )
    old.executor.close()
    with_worker.consumer()
    with_worker.journal.open_gate("dead-plug")
    with_worker.main_worker.wait_for_line(f"[{task_id}] ignored")
    assert with_worker.journal.story("dead") == []


def test_f23_a_new_owner_is_told_of_each_running_lane_until_it_ends(with_worker):
    other = Partition("job", 1)
    old = with_worker.consumer()
    old.claim(other)
    keyless = delivery("batched", "keyless", partition=1)
    keyless.lane = 17
    old.submit(delivery("batched", "running", do="wait"), keyless)
    with_worker.started("running")
    old.executor.close()
    new = with_worker.consumer(claim=False)
    assert (new.claim(), new.claim(other)) == ({"running"}, {17})
    assert new.still_running("running", "idle") == {"running"}
    with_worker.journal.open_gate("running")
    wait_until(lambda: not new.still_running("running"))
    assert with_worker.journal.story("running") == ["start 1", "end 1"]


def test_f46_500_partitions_take_as_many_round_trips_as_one(with_worker, monkeypatch):
    """F46: partitions are claimed and watched in bulk."""
    partitions = [Partition("job", number) for number in range(500)]
    old = with_worker.consumer(lease=120)
    old.claim(partitions[499])
    old.submit(delivery("plain", "bulk", partition=499, do="wait"))
    with_worker.started("bulk")
    new = with_worker.consumer(lease=120)
    senders, send = [], AbstractConnection.send_packed_command

    def counted(connection, command, *arguments, **options):
        # A new connection's greeting is not a cost of the call.
        if not re.search(b"CLIENT|INFO|PING", command[0]):
            senders.append(threading.current_thread())
        return send(connection, command, *arguments, **options)

    monkeypatch.setattr(AbstractConnection, "send_packed_command", counted)
    running = {partition: set() for partition in partitions} | {partitions[499]: {"bulk"}}
    assert new.executor.fence.claim_all(partitions) == running
    assert (
        new.executor.fence.still_running({each: {"bulk", "idle"} for each in partitions}) == running
    )
    assert senders.count(threading.current_thread()) == 3
    with_worker.journal.open_gate("bulk")
    assert new.result(new.submit(delivery("plain", "bulk", 2, partition=250))) == (1, None)
    wait_until(lambda: old.executor.fence.fenced_out() == {JOBS, partitions[499]})


def test_a_recalled_task_that_has_not_started_never_does(with_worker):
    consumer = with_worker.consumer(lease=120)
    running = fill_the_worker(with_worker, consumer, "recall-plug")
    queued = consumer.send("plain", "recalled")
    task_id = consumer.task_id(queued)
    with_worker.main_worker.wait_for_line(f"[{task_id}] received")
    for run in (*running, queued):
        consumer.executor.cancel(run)
    assert consumer.result(queued) == (0, None)
    assert consumer.outcomes(running[0]) == []
    with_worker.journal.open_gate("recall-plug")
    assert [consumer.result(run) for run in running] == [(1, None), (1, None)]
    with_worker.main_worker.wait_for_line(f"[{task_id}] ignored")
    assert with_worker.journal.story("recalled") == []


def test_a_recall_ends_a_wait_for_celerys_retry(with_worker):
    consumer = with_worker.consumer(lease=120)
    run = consumer.send("retrying", "countdown", do="in an hour")
    with_worker.main_worker.wait_for_line(f"[{consumer.task_id(run)}] retry")
    consumer.executor.cancel(run)
    assert consumer.result(run) == (0, None)


def test_a_task_recalled_while_running_cannot_retry(with_worker):
    consumer = with_worker.consumer(lease=120)
    run = consumer.send("retrying", "no-retry")
    task_id = consumer.task_id(run)
    with_worker.main_worker.wait_for_line(f"[{task_id}] received", count=2)
    consumer.executor.cancel(run)
    client = with_worker.redis.client()
    wait_until(lambda: not client.keys(f"*:{with_worker.group}:tickets:*"))
    with_worker.journal.open_gate("no-retry")
    assert consumer.result(run) == (0, None)
    with_worker.main_worker.wait_for_line(f"[{task_id}] ignored")
    assert with_worker.journal.story("no-retry") == ["try 1", "returned 1"]


def test_an_owner_overwritten_by_a_zombie_says_so_and_goes_on_after_a_new_claim(with_worker):
    owner = with_worker.consumer()
    zombie = with_worker.consumer()
    wait_until(lambda: owner.executor.fence.fenced_out() == {JOBS})
    began = time.monotonic()
    assert owner.result(owner.send("plain", "stolen")) == (0, None)
    assert time.monotonic() - began >= 1, "a refusal at once would make the engine spin"
    owner.claim()
    assert owner.executor.fence.fenced_out() == set()
    assert zombie.result(zombie.send("plain", "stolen", 1)) == (0, None)
    assert owner.result(owner.send("plain", "stolen", 2)) == (1, None)
    assert zombie.executor.fence.fenced_out() == {JOBS}
    assert with_worker.journal.story("stolen") == ["start 2", "end 2"]


def test_only_a_task_that_has_started_is_reported_as_hung(with_worker, monkeypatch):
    monkeypatch.setattr("eventbus.executors.celery.result_reader.HUNG_AFTER", 0.3)
    consumer = with_worker.consumer()
    running = fill_the_worker(with_worker, consumer, "hung")
    queued = consumer.send("plain", "not-hung")
    task_id = consumer.task_id(queued)
    # It has waited for a lease, and been sent again.
    with_worker.main_worker.wait_for_line(f"[{task_id}] received", count=2)
    wait_until(lambda: len(consumer.hung()) >= 2)
    assert sorted(consumer.hung(), key=lambda run: run.number) == running
    with_worker.journal.open_gate("hung")
    assert [consumer.result(run) for run in (*running, queued)] == [(1, None)] * 3
    with_worker.main_worker.wait_for_line(f"[{task_id}] ignored")
    assert with_worker.journal.story("not-hung") == ["start 1", "end 1"]


def test_f7_a_redelivered_task_runs_once(with_worker):
    consumer = with_worker.consumer(lease=120)
    client = with_worker.redis.client()
    run = consumer.send("late", "redelivered", do="wait")
    with_worker.started("redelivered")
    task_id = consumer.task_id(run)
    # What Celery does when the visibility timeout passes, during the task and after it.
    (unacked,) = (value for value in client.hvals("unacked") if task_id.encode() in value)
    message = json.dumps(json.loads(unacked)[0])
    client.lpush("celery", message)
    with_worker.main_worker.wait_for_line(f"[{task_id}] ignored")
    with_worker.journal.open_gate("redelivered")
    assert consumer.result(run) == (1, None)
    client.lpush("celery", message)
    with_worker.main_worker.wait_for_line(f"[{task_id}] ignored", count=2)
    assert with_worker.journal.story("redelivered") == ["start 1", "end 1"]


@pytest.mark.parametrize("place", ["start", "middleware"])
def test_f39_a_worker_frozen_past_its_lease_does_not_begin_the_task(site, place):
    """F39 in a worker: it stops after Redis has let the task start, and before the task's body."""
    frozen = site.worker("-c", "1", FREEZABLE=1)
    consumer = site.consumer()
    site.journal.freeze("frozen", place)
    run = consumer.send("plain", "frozen", 1)
    task_id = consumer.task_id(run)
    assert consumer.result(run) == (0, "WorkerLostError")
    frozen.signal(signal.SIGSTOP)
    site.worker("-c", "1")
    for number in (1, 2):
        assert consumer.result(consumer.send("plain", "frozen", number)) == (1, None)
    frozen.signal(signal.SIGCONT, group=True)
    frozen.wait_for_line(re.compile(rf"\[{task_id}\] (ignored|succeeded)"))
    assert site.journal.story("frozen") == ["start 1", "end 1", "start 2", "end 2"]


def test_a_task_that_is_held_up_before_its_body_begins_if_its_lease_was_kept(with_worker):
    consumer = with_worker.consumer()
    run = consumer.send("plain", "slow middleware")
    client = with_worker.redis.client()
    leases = f"{with_worker.namespace}.eventbus:1:default:{with_worker.group}:leases"
    # Beats are at least a tenth of a lease apart.
    wait_until(lambda: any(json.loads(lease)[1] > 10 for lease in client.hvals(leases)))
    with_worker.journal.open_gate("slow middleware")
    assert consumer.result(run) == (1, None)
    assert with_worker.journal.story("slow middleware") == ["start 1", "end 1"]
