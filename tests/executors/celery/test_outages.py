"""Workers, the broker and Redis die, and no run waits for ever."""

import json
import logging

import pytest

from tests.executors.celery.conftest import JOBS
from tests.executors.celery.site.app import app
from tests.services import Redis
from tests.waiting import wait_until


def queued(redis):
    return [json.loads(m)["headers"]["id"] for m in redis.client().lrange("celery", 0, -1)]


def warnings(caplog, text):
    return [r for r in caplog.records if r.levelno == logging.WARNING and text in r.getMessage()]


@pytest.fixture
def apart(redis, start_service, make_site):
    """A site whose broker is `redis`, and whose fences are in another server, `site.fences`."""
    fences = start_service(Redis(persistent=False))
    site = make_site(redis.url, fences.url)
    site.fences = fences
    return site


def test_f6_a_killed_worker_fails_its_running_task_and_its_prefetched_one_is_sent_again(site):
    worker = site.worker("-c", "1")
    consumer = site.consumer()
    running = consumer.send("plain", "running", do="wait")
    prefetched = consumer.send("plain", "prefetched")
    site.started("running")
    worker.wait_for_line(f"[{consumer.task_id(prefetched)}] received")
    worker.kill()
    assert consumer.result(running) == (0, "WorkerLostError")
    site.worker()
    assert consumer.result(prefetched) == (1, None)
    assert site.journal.story("running") == ["start 1"]


def test_a_lane_whose_worker_and_owner_both_died_is_freed(site):
    worker = site.worker("-c", "1")
    old = site.consumer()
    old.send("plain", "orphan", do="wait")
    site.started("orphan")
    old.executor.close()
    worker.kill()
    new = site.consumer(claim=False)
    assert new.claim() == {"orphan"}
    wait_until(lambda: not new.still_running("orphan"))


def test_f6_a_task_revoked_before_it_starts_is_a_failed_attempt(site, redis):
    worker = site.worker("-Q", "side")
    consumer = site.consumer(lease=120)
    run = consumer.send("plain", "revoked")
    site.celery.control.revoke(consumer.task_id(run))
    worker.wait_for_line("Tasks flagged as revoked")
    site.celery.control.add_consumer("celery")
    assert str(consumer.outcome(run).failure) == "TaskRevokedError: The task was revoked."


def test_f6_a_purged_task_is_sent_again_unless_it_was_recalled(site, redis):
    consumer = site.consumer(lease=0.5)
    recalled, kept = consumer.send("plain", "recalled"), consumer.send("plain", "kept")
    wait_until(lambda: len(queued(redis)) == 2)
    consumer.executor.cancel(recalled)
    redis.client().delete("celery")
    assert wait_until(lambda: queued(redis)) == [consumer.task_id(kept)]
    assert consumer.result(recalled) == (0, None)


def test_f7_copies_do_not_pile_up_in_a_full_queue(site, redis):
    consumer = site.consumer(lease=0.1)
    runs = [consumer.send("plain", f"k{n}") for n in range(200)]
    # The probes come after 10 leases, and 20 more.
    wait_until(lambda: len(queued(redis)) >= 202)
    assert len(queued(redis)) <= 204
    assert consumer.reports == []
    assert len(set(queued(redis))) == len(runs)


def test_f6_redis_restarts_empty_under_a_running_and_a_queued_task(apart, caplog):
    worker = apart.worker("-c", "1")
    consumer = apart.consumer()
    running = consumer.send("plain", "running", do="wait")
    waiting = consumer.send("plain", "waiting")
    apart.started("running")
    worker.wait_for_line(f"[{consumer.task_id(waiting)}] received")
    apart.fences.kill()
    apart.fences.start()
    wait_until(lambda: consumer.executor.fence.fenced_out() == {JOBS})
    assert consumer.claim() == {"running"}
    assert consumer.result(waiting) == (0, None)
    assert consumer.outcomes(running) == []
    apart.journal.open_gate("running")
    assert consumer.result(running) == (1, None)
    assert consumer.result(consumer.send("plain", "waiting")) == (1, None)
    assert apart.journal.story("waiting") == ["start 1", "end 1"]
    assert len(warnings(caplog, "lost its state")) == 1


def test_f23_redis_and_the_consumer_are_lost_together(site, redis, monkeypatch):
    site.worker("-c", "1")
    old = site.consumer()
    old.send("plain", "survivor", do="wait")
    site.started("survivor")
    old.executor.close()
    monkeypatch.setattr("eventbus.executors.celery.claims.RECOVERY_WAIT", 2.5)
    new = site.consumer(lease=30, claim=False)
    redis.client().flushall()
    assert new.claim() == {"survivor"}


def test_f23_redis_goes_back_to_a_snapshot_that_holds_a_finished_task(site, redis):
    consumer = site.consumer(lease=120)
    first = consumer.send("plain", "rewound", 1)
    wait_until(lambda: queued(redis))
    task_id = consumer.task_id(first)
    redis.client().save()
    worker = site.worker("-c", "1")
    assert consumer.result(first) == (1, None)
    assert consumer.result(consumer.send("plain", "rewound", 2)) == (1, None)
    consumer.executor.close()
    worker.kill()
    redis.kill()
    redis.start()
    site.worker("-c", "1").wait_for_line(f"[{task_id}] ignored")
    assert site.journal.story("rewound") == ["start 1", "end 1", "start 2", "end 2"]


def test_a_task_that_ends_while_redis_is_away_reports_later(
    redis, private_redis, make_site, caplog
):
    site = make_site(redis.url, private_redis.url)
    worker = site.worker("-c", "1")
    consumer = site.consumer()
    run = consumer.send("plain", "patient", do="wait")
    site.started("patient")
    private_redis.stop()
    site.journal.open_gate("patient")
    worker.wait_for_line("succeeded")
    unsent = consumer.send("plain", "unsent")
    wait_until(lambda: warnings(caplog, "is unavailable"))
    assert consumer.trouble().startswith(f"Redis at {private_redis.address} is unavail")
    private_redis.start()
    assert consumer.result(run) == (1, None)
    assert consumer.result(unsent) == (0, None)
    assert len(warnings(caplog, "is unavailable")) == 1


def test_tasks_wait_for_the_broker_and_can_be_recalled_meanwhile(apart, redis, caplog):
    consumer = apart.consumer(lease=120)
    redis.kill()
    kept, recalled = consumer.send("plain", "kept"), consumer.send("plain", "recalled")
    wait_until(lambda: warnings(caplog, "Celery's broker is unavailable"))
    assert consumer.trouble().startswith("Celery's broker is unavailable: ")
    consumer.executor.cancel(recalled)
    assert consumer.result(recalled) == (0, None)
    redis.start()
    assert wait_until(lambda: queued(redis)) == [consumer.task_id(kept)]
    assert len(warnings(caplog, "is unavailable")) == 1
    wait_until(lambda: consumer.trouble() is None)


def test_a_task_that_cannot_be_sent_is_a_failed_attempt(site, monkeypatch):
    monkeypatch.setattr(app.amqp, "router", app.amqp.Router(create_missing=False))
    monkeypatch.setattr(app.amqp.router.queues, "create_missing", False)
    monkeypatch.delitem(app.amqp.router.queues, "side", raising=False)
    consumer = site.consumer()
    assert consumer.result(consumer.send("routed", "nowhere")) == (0, "QueueNotFound")
