"""F44: Redis behind three Sentinels, with passwords, for the state and as Celery's broker."""

import signal
from types import SimpleNamespace

import pytest

from tests.executors.celery.conftest import JOBS
from tests.services import Redis, Sentinel
from tests.services.sentinel import MASTER_NAME
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

PASSWORD, SENTINEL_PASSWORD = "redis-secret", "sentinel-secret"


@pytest.fixture
def servers(start_service):
    common = ["--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0]
    primary = start_service(Redis(persistent=False, arguments=common))
    following = [*common, "--replicaof", primary.host, primary.port]
    replica = start_service(Redis(persistent=False, arguments=following))
    replica.process.wait_for_line("Finished with success")
    sentinels = [
        start_service(Sentinel(primary, password=SENTINEL_PASSWORD, primary_password=PASSWORD))
        for _ in range(3)
    ]
    for sentinel in sentinels:
        sentinel.process.wait_for_line("+slave slave")
        sentinel.process.wait_for_line("+sentinel sentinel", count=2)
    url = ";".join(f"sentinel://:{PASSWORD}@{each.address}/1" for each in sentinels)
    return SimpleNamespace(primary=primary, replica=replica, sentinels=sentinels, url=url)


@pytest.fixture(params=["REDIS_URL", "broker_url"])
def site(request, servers, redis, make_site):
    """The setting that names the Sentinels. With `broker_url`, there is no `REDIS_URL`."""
    if request.param == "REDIS_URL":
        options = f"?master_name={MASTER_NAME}&sentinel_password={SENTINEL_PASSWORD}"
        return make_site(redis.url, servers.url + options)
    options = {"master_name": MASTER_NAME, "sentinel_kwargs": {"password": SENTINEL_PASSWORD}}
    return make_site(servers.url, transport_options=options)


@pytest.mark.parametrize("fault", ["killed", "frozen", "demoted"])
def test_f44_a_failover_loses_no_task_and_runs_none_twice(site, servers, caplog, fault):
    """F44: one task runs all through the failover, and its lane stays taken."""
    worker = site.worker()
    consumer = site.consumer(lease=10)
    consumer.handle("plain", "other", 1)
    running = consumer.send("plain", "running", do="wait")
    site.started("running")
    if fault == "demoted":
        servers.sentinels[0].client().execute_command("SENTINEL", "FAILOVER", MASTER_NAME)
    else:
        servers.primary.process.signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    wait_until(lambda: consumer.executor.fence.fenced_out() == {JOBS})
    assert consumer.claim() == {"running"}
    consumer.handle("plain", "other", 2)
    site.journal.open_gate("running")
    assert consumer.result(running) == (1, None)
    assert site.journal.story("running") == ["start 1", "end 1"]
    assert site.journal.story("other") == ["start 1", "end 1", "start 2", "end 2"]
    assert servers.replica.client(password=PASSWORD).info("replication")["role"] == "master"
    assert "-secret" not in caplog.text
    assert worker.running


def test_f44_a_silent_sentinel_is_passed_over(site, servers):
    """F44: it is the first in the URL."""
    servers.sentinels[0].process.signal(signal.SIGSTOP)
    site.worker("-c", "1")
    consumer = site.consumer(lease=10)
    assert consumer.result(consumer.send("plain", "passed")) == (1, None)


def test_tasks_go_on_while_every_sentinel_is_down(servers, redis, make_site):
    options = f"?master_name={MASTER_NAME}&sentinel_password={SENTINEL_PASSWORD}"
    site = make_site(redis.url, servers.url + options)
    site.worker("-c", "1")
    consumer = site.consumer()
    running = consumer.send("plain", "running", do="wait")
    site.started("running")
    for sentinel in servers.sentinels:
        sentinel.kill()
    client = servers.primary.client(password=PASSWORD)
    client.config_resetstat()
    # The consumer looks five times a lease, and has by then tried to replace its connections.
    wait_until(lambda: client.info("commandstats").get("cmdstat_xtrim", {"calls": 0})["calls"] > 6)
    site.journal.open_gate("running")
    assert consumer.result(running) == (1, None)
    assert consumer.trouble() is None


def test_a_wrong_master_name_is_shown_without_the_passwords(servers, redis, make_site):
    options = f"?master_name=wrong&sentinel_password={SENTINEL_PASSWORD}"
    consumer = make_site(redis.url, servers.url + options).consumer(claim=False)
    trouble = wait_until(consumer.trouble)
    assert '(Sentinel, master "wrong") is unavailable: No Sentinel names the primary' in trouble
    assert "-secret" not in trouble


def test_a_broker_whose_sentinels_are_down_is_shown_without_the_passwords(
    servers, redis, make_site
):
    options = {"master_name": MASTER_NAME, "sentinel_kwargs": {"password": SENTINEL_PASSWORD}}
    consumer = make_site(servers.url, redis.url, transport_options=options).consumer()
    for sentinel in servers.sentinels:
        sentinel.kill()
    consumer.send("plain", "waiting")
    trouble = wait_until(consumer.trouble)
    assert trouble == "Celery's broker is unavailable: No master found for 'main'."
