"""Other pools and servers, what is left in Redis, and what a task costs there."""

import os
import re
import sys

import pytest
from django.test import override_settings

from tests.executors.celery.site.app import app
from tests.services.service import free_port
from tests.waiting import wait_until

FAKE_REDIS = """
import socket, sys
from fakeredis import TcpFakeServer

class Server(TcpFakeServer):
    def get_request(self):
        client, address = super().get_request()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return client, address

server = Server(("127.0.0.1", int(sys.argv[1])))
print("listening")
server.serve_forever()
"""


def test_it_works_on_fakeredis(spawn, make_site):
    port = free_port()
    spawn([sys.executable, "-c", FAKE_REDIS, port]).wait_for_line("listening")
    site = make_site(f"redis://127.0.0.1:{port}/0")
    worker = site.worker()
    consumer = site.consumer()
    assert consumer.result(consumer.send("plain", "ok")) == (1, None)
    assert consumer.result(consumer.send("autoretrying", "bad", do="raise")) == (0, "ValueError")
    held = consumer.send("plain", "held", do="wait")
    site.started("held")
    assert consumer.claim() == {"held"}
    worker.kill()
    assert consumer.result(held) == (0, "WorkerLostError")
    assert consumer.still_running("held") == set()
    recalled = consumer.send("plain", "recalled")
    consumer.task_id(recalled)
    consumer.executor.cancel(recalled)
    assert consumer.result(recalled) == (0, None)


@pytest.mark.parametrize(
    ("pool", "start"), [("threads", None), ("solo", None), ("prefork", "spawn")]
)
def test_it_works_in_other_pools(site, pool, start):
    site.worker("-P", pool, "-c", "1", START_METHOD=start)
    consumer = site.consumer(lease=120)
    runs = [consumer.send("plain", "ok"), consumer.send("autoretrying", "bad", do="raise")]
    assert [consumer.result(run) for run in runs] == [(1, None), (0, "ValueError")]


def test_a_task_costs_two_scripts_and_leaves_only_keys_that_expire(site, redis):
    site.worker("-c", "1")
    consumer = site.consumer(lease=120)
    assert consumer.result(consumer.send("plain", "first")) == (1, None)
    client = redis.client(decode_responses=True)
    client.config_resetstat()
    runs = [consumer.send("plain", f"k{n}") for n in range(100)]
    assert [consumer.result(run) for run in runs] == [(1, None)] * 100
    # A few more are Celery's own, or renewals on a stalled machine.
    assert 200 <= client.info("commandstats")["cmdstat_evalsha"]["calls"] <= 210

    def keys():
        return {re.sub(r"-\w{16}$", "-*", key): key for key in client.keys("*eventbus*")}

    prefix = f"{site.namespace}.eventbus:1:default:depot:"
    assert set(keys()) == {f"{prefix}claims", f"{prefix}news:eventbus-*"}
    assert all(0 < client.ttl(key) <= 86_400 for key in keys().values())
    wait_until(lambda: client.xlen(keys()[f"{prefix}news:eventbus-*"]) <= 1)
    consumer.executor.close()
    wait_until(lambda: set(keys()) == {f"{prefix}claims"})


def test_with_task_always_eager_it_runs_in_the_consumer(site, monkeypatch):
    monkeypatch.setenv("JOURNAL", str(site.journal.folder))
    monkeypatch.setitem(app.conf, "task_always_eager", True)
    consumer = site.consumer(lease=120)
    connection = {"URL": "memory://", "SERVICE": "depot", "NAMESPACE": site.namespace}
    with override_settings(EVENTBUS={"default": connection}):
        runs = [consumer.send("plain", "ok"), consumer.send("autoretrying", "bad", do="raise")]
        assert [consumer.result(run) for run in runs] == [(1, None), (0, "ValueError")]
    assert site.started("ok")["pid"] == os.getpid()
    assert site.journal.story("bad") == ["start 1"] * 3
