"""Tenants, hot aggregates, debounce and shared rates, on real servers."""

import pytest

from tests.acceptance.brokers import broker
from tests.acceptance.site import assert_at_least_once_in_order, cloud_event, interleaved

__all__ = ["broker"]


@pytest.fixture
def topic(site, broker):
    broker.create_topic(site.topic)


def produce_as(site, tenant, steps):
    events = (cloud_event(*each) for each in steps)
    site.produce_raw(
        [(key, value, [*headers, ("tenant", tenant)]) for key, value, headers in events]
    )


def test_a_small_tenant_gets_past_a_backlog_which_survives_a_kill(site, topic):
    site.install(
        """
        @Subscriber("shop", max_pending=100, concurrency=4).handler("order")
        def work(envelope: Envelope[Stepped]):
            time.sleep(0 if is_open("quick") else 0.2)
            note(envelope.tenant, envelope.event)
        """,
        TENANT_HEADER="tenant",
    )
    produce_as(site, b"big", interleaved(300, 5))
    produce_as(site, b"small", [("s-1", 0)])
    consumer = site.consume()
    consumer.wait_until(lambda: site.seen("small"))
    assert len(site.seen("big")) < 750
    assert site.sql("SELECT DISTINCT tenant, state FROM eventbus_deadletter") == [("big", "held")]

    consumer.kill()
    site.open("quick")
    site.run("consume", "--until-idle")

    assert_at_least_once_in_order(site.steps("big"), 300, 5)
    assert site.stored() == []


def test_a_hot_aggregate_steps_aside_and_drains_in_order(site, topic):
    site.install(
        """
        @Subscriber("shop", max_pending=100).handler("order")
        def work(event: Stepped):
            time.sleep(0.2 if event.order_id == "hot" and not is_open("quick") else 0)
            note("done", event)
        """
    )
    site.produce(("hot", n // 2) if n % 2 else (f"o-{n}", 0) for n in range(1200))
    consumer = site.consume()
    consumer.wait_until(lambda: sum(key != "hot" for key, _ in site.seen("done")) == 600)
    assert len(site.steps("done")["hot"]) < 300
    assert {key for key, _, _ in site.stored()} == {"hot"}

    site.open("quick")
    consumer.wait_until(lambda: len(site.seen("done")) == 1200 and not site.stored())
    assert site.steps("done")["hot"] == list(range(600))


def test_a_stop_does_not_wait_for_a_batch_or_for_quiet_and_loses_nothing(site, topic):
    handlers = """
        @Subscriber("export").handler("order", batch=100, wait={seconds})
        def export(events: list[Stepped]):
            note("exported", *events)

        @Subscriber("search").handler("order", debounce={seconds})
        def reindex(event: Stepped):
            note("indexed", event)

        @handler("order")
        def work(event: Stepped):
            note("done", event)
    """
    site.install(handlers.format(seconds=3600), DRAIN_TIMEOUT=3600)
    site.produce(interleaved(2, 3))
    consumer = site.consume()
    consumer.wait_until(lambda: len(site.seen("done")) == 6)
    assert consumer.stop() == 0
    assert site.seen("exported") == site.seen("indexed") == []

    site.install(handlers.format(seconds=0.5))
    site.run("consume", "--until-idle")
    assert site.steps("exported") == {"o-0": [0, 1, 2], "o-1": [0, 1, 2]}
    assert site.steps("indexed") == {"o-0": [2], "o-1": [2]}


@pytest.mark.slow
def test_processes_share_one_allowance(site, broker):
    """At one event an hour, a second process, or a restarted one, must not get another."""
    broker.create_topic(site.topic, partitions=2)
    site.install(
        """
        from eventbus import Rate

        @handler("order", rate=Rate("1/h", per="tenant", shared=True))
        def call(envelope: Envelope[Stepped]):
            note(envelope.tenant, envelope.event)
        """,
        TENANT_HEADER="tenant",
    )
    produce_as(site, b"acme", interleaved(20, 1))
    first = site.consume()
    first.wait_until(lambda: site.seen("acme"))
    second = site.consume()
    first.kill()
    produce_as(site, b"bijou", [("b-1", 0)])
    second.wait_until(lambda: site.seen("bijou"))
    assert len(site.seen("acme")) == 1
