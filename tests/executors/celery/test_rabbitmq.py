"""RabbitMQ as Celery's broker, with Redis for the state."""

import logging
import os

import pytest
from kombu import Queue

from eventbus.core.work import Run
from tests.executors.celery.conftest import delivery, logged
from tests.executors.celery.site.app import app
from tests.services import RabbitMQ
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _rabbitmq(start_module_service):
    return start_module_service(RabbitMQ(settings={"max_message_size": 100_000}))


@pytest.fixture
def rabbitmq(_rabbitmq, caplog):
    """Running, and with no queues."""
    caplog.set_level(logging.INFO, "eventbus.celery")
    with _rabbitmq.start().connect() as connection:
        for name in ("celery", "side"):
            connection.default_channel.queue_delete(name)
    return _rabbitmq


@pytest.fixture
def site(rabbitmq, redis, make_site):
    return make_site(rabbitmq.url, redis.url)


@pytest.fixture
def proxied(rabbitmq, redis, proxy_to, make_site):
    proxy = proxy_to(rabbitmq)
    site = make_site(proxy.url, redis.url)
    site.proxy = proxy
    return site


def test_f6_each_end_of_a_task_is_reported(site):
    site.worker()
    consumer = site.consumer(lease=120)
    expected = {
        consumer.send("plain", "ok"): (1, None),
        consumer.send("routed", "routed"): (1, None),
        consumer.send("retrying", "retried", do="in a moment"): (1, None),
        consumer.send("autoretrying", "bad", do="raise"): (0, "ValueError"),
        consumer.send("timed", "slow", do="wait"): (0, "SoftTimeLimitExceeded"),
        consumer.send("plain", "dies", do="die"): (0, "WorkerLostError"),
    }
    assert {run: consumer.result(run) for run in expected} == expected


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_f6_the_broker_restarts_under_running_queued_and_unsent_tasks(site, rabbitmq, caplog, end):
    site.worker("-c", "1")
    consumer = site.consumer()
    runs = {"running": consumer.send("late", "running", do="wait")}
    site.started("running")
    runs |= {f"queued {n}": consumer.send("plain", f"queued {n}") for n in range(10)}
    wait_until(lambda: rabbitmq.queued("celery"))
    getattr(rabbitmq, end)()
    runs["unsent"] = consumer.send("plain", "unsent")
    assert wait_until(consumer.trouble).startswith("Celery's broker is unavailable")
    rabbitmq.start()
    site.journal.open_gate("running")
    for key, run in runs.items():
        assert (consumer.result(run), site.journal.story(key)) == ((1, None), ["start 1", "end 1"])
    wait_until(lambda: consumer.trouble() is None)
    assert (len(logged(caplog, "is unavailable")), len(logged(caplog, "is back"))) == (1, 1)


@pytest.mark.parametrize("loss", ["queue_purge", "queue_delete"])
def test_f6_a_lost_task_is_sent_again(site, rabbitmq, loss):
    consumer = site.consumer()
    run = consumer.send("plain", "lost")
    wait_until(lambda: rabbitmq.queued("celery"))
    with rabbitmq.connect() as connection:
        assert getattr(connection.default_channel, loss)("celery") == 1
    assert wait_until(lambda: rabbitmq.queued("celery")) == 1
    site.worker("-c", "1")
    assert consumer.result(run) == (1, None)


def test_f44_a_publish_into_a_black_hole_does_not_pass_for_sent(proxied, rabbitmq, monkeypatch):
    """F44: only a missing confirm can tell, since neither a check nor a resend comes in time."""
    monkeypatch.setattr("eventbus.executors.celery.sender._CHECK_EVERY", 600)
    consumer = proxied.consumer(lease=600)
    consumer.send("plain", "before")
    wait_until(lambda: rabbitmq.queued("celery") == 1)
    proxied.proxy.silent = True
    consumer.send("plain", "during")
    wait_until(consumer.trouble)
    # The next connection gets no answer to its greeting.
    wait_until(lambda: proxied.proxy.connections >= 3)
    proxied.proxy.strand()
    proxied.proxy.silent = False
    wait_until(lambda: consumer.trouble() is None)
    assert rabbitmq.queued("celery") >= 2


def test_f44_an_idle_consumer_shows_a_black_hole(proxied):
    """F44: no task has to find it."""
    consumer = proxied.consumer()
    wait_until(lambda: proxied.proxy.connections)
    proxied.proxy.silent = True
    wait_until(consumer.trouble)
    proxied.proxy.silent = False
    wait_until(lambda: consumer.trouble() is None)


def test_f44_stranded_connections_are_replaced(proxied):
    """F44: the consumer's, the one that the worker reads, and the one that a retry is sent on."""
    proxied.worker("-c", "1", BROKER_HEARTBEAT=3)
    consumer = proxied.consumer()
    assert consumer.result(consumer.send("retrying", "before", do="in a moment")) == (1, None)
    proxied.proxy.strand()
    assert consumer.result(consumer.send("retrying", "after", do="in a moment")) == (1, None)
    assert proxied.journal.story("after") == ["try 1", "try 1", "start 1", "end 1"]


def test_the_next_of_several_urls_is_tried(rabbitmq, redis, proxy_to, make_site):
    silent = proxy_to(rabbitmq)
    silent.silent = True
    consumer = make_site(f"{silent.url};{rabbitmq.url}", redis.url).consumer(lease=120)
    consumer.send("plain", "second")
    assert wait_until(lambda: rabbitmq.queued("celery")) == 1


def test_a_full_queue_holds_up_only_its_own_handler(site, rabbitmq, monkeypatch, caplog):
    full = Queue("side", queue_arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    monkeypatch.setitem(app.amqp.router.queues, "side", full)
    consumer = site.consumer(lease=120)
    for number in range(200):
        consumer.send("routed", f"k{number}")
    assert "a queue is full" in wait_until(consumer.trouble)
    consumer.send("plain", "free")
    assert wait_until(lambda: rabbitmq.queued("celery")) == 1
    assert (consumer.reports, logged(caplog, "is back")) == ([], [])


def test_a_task_that_is_too_large_is_a_failed_attempt_and_those_beside_it_run(site):
    site.worker("-c", "1")
    consumer = site.consumer(lease=120)
    consumer.handle("plain", "first")
    fields = [{}, {"do": os.urandom(200_000).hex()}, {}]
    runs = [Run(n, "plain", [delivery("plain", f"k{n}", **each)]) for n, each in enumerate(fields)]
    consumer.executor.submit(runs)
    assert list(map(consumer.result, runs)) == [(1, None), (0, "PreconditionFailed"), (1, None)]
    assert site.journal.story("k0") == ["start 1", "end 1"]
