"""F44: Redis fails over, or connections stay open and carry nothing."""

import logging

import kombu
import pytest
from redis import ReadOnlyError

from eventbus.executors.celery.redis_connection import RedisConnection
from tests.executors.celery.conftest import JOBS, logged
from tests.services import Redis
from tests.waiting import wait_until

ROLES = ["state", "broker"]


@pytest.fixture(autouse=True)
def _quick_broker_checks(monkeypatch, caplog):
    monkeypatch.setattr("eventbus.executors.celery.sender._CHECK_EVERY", 0.2)
    caplog.set_level(logging.INFO, "eventbus.celery")


@pytest.fixture
def proxied(redis, start_service, proxy_to, make_site):
    """`proxied(role)` is a site that reaches `redis`, in that role, through `site.proxy`."""

    def make(role):
        proxy, other = proxy_to(redis), start_service(Redis(persistent=False))
        site = (
            make_site(proxy.url, other.url) if role == "broker" else make_site(other.url, proxy.url)
        )
        site.proxy = proxy
        return site

    return make


def demote(redis, start_service):
    """Makes it the replica of a port where nothing listens, so that it keeps its old state."""
    gone = start_service(Redis(persistent=False))
    gone.kill()
    redis.client().replicaof(gone.host, gone.port)


@pytest.mark.parametrize("role", ROLES)
def test_f44_the_former_primary_answers_readonly(proxied, redis, start_service, role):
    """F44: the address moves to a new server, and the open connections stay with the old."""
    site = proxied(role)
    worker = site.worker("-c", "1")
    consumer = site.consumer()
    consumer.handle("plain", "moved", 1)
    site.proxy.move_to(start_service(Redis(persistent=False)))
    demote(redis, start_service)
    consumer.handle("plain", "moved", 2)
    assert site.journal.story("moved") == ["start 1", "end 1", "start 2", "end 2"]
    assert worker.running
    wait_until(lambda: consumer.trouble() is None)


def test_f44_the_former_primary_goes_on_taking_writes(proxied, start_service):
    """F44: no error tells the consumer or the worker that the address has moved."""
    site = proxied("state")
    site.worker("-c", "1")
    consumer = site.consumer()
    consumer.handle("plain", "moved", 1)
    successor = start_service(Redis(persistent=False))
    site.proxy.move_to(successor)
    wait_until(lambda: consumer.executor.fence.fenced_out() == {JOBS})
    consumer.handle("plain", "moved", 2)
    assert successor.client().keys("*:news:*")


@pytest.mark.parametrize("role", ROLES)
def test_f44_a_replica_is_not_back_until_it_is_promoted(
    proxied, redis, start_service, caplog, role
):
    """F44: an idle consumer notices too, and no new connection passes for a recovery."""
    site = proxied(role)
    consumer = site.consumer()
    demote(redis, start_service)
    wait_until(lambda: "read only replica" in (consumer.trouble() or ""))
    client = redis.client()
    client.config_resetstat()
    wait_until(lambda: client.info("stats")["total_connections_received"] >= 4)
    assert logged(caplog, "is back") == []
    client.replicaof("NO", "ONE")
    wait_until(lambda: consumer.trouble() is None)
    assert (len(logged(caplog, "is unavailable")), len(logged(caplog, "is back"))) == (1, 1)


def test_f44_redis_is_not_back_while_it_refuses_tickets(site, redis, caplog):
    """F44: the consumer's other calls work all along."""
    consumer = site.consumer()
    client = redis.client()
    client.execute_command("ACL", "SETUSER", "default", "-hset")
    run = consumer.send("plain", "refused")
    wait_until(lambda: client.info("commandstats")["cmdstat_hset"]["rejected_calls"] >= 4)
    assert "hset" in consumer.trouble()
    assert logged(caplog, "is back") == []
    client.execute_command("ACL", "SETUSER", "default", "+hset")
    consumer.task_id(run)
    wait_until(lambda: len(logged(caplog, "is back")) == 1)


def test_f44_a_replica_is_not_asked_which_lanes_are_running(site, redis, start_service):
    """F44: its leases may be old, and a missing one would free a lane whose task is running."""
    consumer = site.consumer(lease=120)
    consumer.executor.close()
    demote(redis, start_service)
    with pytest.raises(ReadOnlyError):
        consumer.still_running("lane")
    with pytest.raises(ReadOnlyError), RedisConnection(redis.url).client():
        pass


def test_f44_stranded_connections_to_redis_cost_a_running_task_nothing(site, redis, proxy_to):
    """F44: the worker reconnects within the lease, so the task is not given up for dead."""
    proxy = proxy_to(redis)
    worker = site.worker("-c", "1", FENCE_URL=proxy.url)
    consumer = site.consumer(lease=4)
    running = consumer.send("plain", "running", do="wait")
    site.started("running")
    proxy.strand()
    worker.wait_for_line("Redis is back")
    site.journal.open_gate("running")
    assert consumer.result(running) == (1, None)
    assert site.journal.story("running") == ["start 1", "end 1"]


@pytest.mark.slow
@pytest.mark.xfail(kombu.VERSION < (5, 7), reason="its worker never gives a silent BRPOP up")
def test_f44_stranded_connections_to_the_broker_are_replaced(proxied):
    """F44: the consumer's, the one that the worker reads, and the one that a retry is sent on."""
    site = proxied("broker")
    site.worker("-c", "1")
    consumer = site.consumer()
    assert consumer.result(consumer.send("retrying", "before", do="in a moment")) == (1, None)
    site.proxy.strand()
    assert consumer.result(consumer.send("retrying", "after", do="in a moment")) == (1, None)
    assert site.journal.story("after") == ["try 1", "try 1", "start 1", "end 1"]


@pytest.mark.parametrize("role", ROLES)
def test_f44_a_black_hole_is_shown_and_its_end_is_noticed(proxied, caplog, role):
    """F44: new connections carry nothing either."""
    site = proxied(role)
    consumer = site.consumer()
    consumer.task_id(consumer.send("plain", "before"))
    site.proxy.silent = True
    run = consumer.send("plain", "during")
    trouble = wait_until(consumer.trouble)
    assert trouble.startswith("Celery's broker" if role == "broker" else "Redis at")
    assert trouble.isprintable()
    site.proxy.strand()
    site.proxy.silent = False
    site.worker("-c", "1")
    assert consumer.result(run) == (1, None)
    assert site.journal.story("during") == ["start 1", "end 1"]
    wait_until(lambda: logged(caplog, "is back"))


def test_a_retry_that_finds_the_broker_down_uses_no_attempt(proxied):
    site = proxied("broker")
    worker = site.worker("-c", "1")
    consumer = site.consumer()
    run = consumer.send("retrying", "unsent", do="at the gate")
    wait_until(lambda: site.journal.entries("unsent"))
    site.proxy.refusing = True
    site.proxy.cut()
    site.journal.open_gate("unsent")
    worker.wait_for_line(f"[{consumer.task_id(run)}] retry")
    site.proxy.refusing = False
    assert consumer.result(run) == (1, None)
    assert site.journal.story("unsent") == ["try 1", "try 1", "start 1", "end 1"]
