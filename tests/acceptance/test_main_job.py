import signal

from eventbus.core.metadata import decode
from tests.acceptance.brokers import broker, only_on_kafka
from tests.acceptance.site import assert_at_least_once_in_order, in_sequence, interleaved

__all__ = ["broker"]

ONE_SLOW_STEP = """
    @handler("order")
    def work(event: Stepped):
        note("began", event)
        if event.step == 3:
            wait_for("slow")
        note("done", event)
"""
BUSY = """
    @handler("order")
    def work(event: Stepped):
        time.sleep(0.005)
        note("thread", event)

    @handler("order")
    async def follow(event: Stepped):
        await asyncio.sleep(0.001)
        note("async", event)
"""


def test_every_kind_of_handler_gets_every_event_in_order(site, broker):
    broker.create_topic(site.topic, partitions=4)
    site.install("""
        pool = ThreadPoolExecutor(4)

        @handler("order")
        def plain(event: Stepped):
            note("thread", event)

        @Subscriber("async").handler("order")
        async def coroutine(envelope: Envelope[Stepped]):
            await asyncio.sleep(0)
            note("async", envelope.event)

        @Subscriber("future").handler("order")
        def future(event: OrderEvent) -> Future:
            return pool.submit(note, "future", event)

        @Subscriber("batch").handler("order", batch=200)
        def batch(events: list[Stepped]):
            note("batch", *events)

        @Subscriber("celery").handler("order", batch=50)
        @shared_task
        def task(events: list[Stepped]):
            note("celery", *events)
    """)
    site.produce(interleaved(500, 40))
    site.worker()

    output = site.run("consume", "--until-idle", timeout=240)

    for label in ("thread", "async", "future", "batch", "celery"):
        assert site.steps(label) == in_sequence(500, 40), label
    for subscriber in ("shop", "async", "future", "batch", "celery"):
        assert broker.committed(site.group(subscriber), site.topic) == broker.end_offsets(
            site.topic
        )
    assert f"batch {site.topic} shop.handlers.batch order.stepped thread, batch of 200" in [
        " ".join(line.split()) for line in output.splitlines()
    ]
    assert "shop has no commits yet, so it starts with 20,000 records of history." in output


def test_a_lane_keeps_its_order_across_kinds_of_handler(site, broker):
    broker.create_topic(site.topic)
    site.install("""
        @handler("order")
        def first(event: Stepped):
            note("a", event)

        @handler("order")
        @shared_task
        def second(event: Stepped):
            note("b", event)

        @handler("order")
        async def third(event: Stepped):
            note("c", event)

        @handler("order", batch=10)
        def fourth(events: list[Stepped]):
            note("d", *events)
    """)
    site.produce(interleaved(10, 5))
    site.worker()

    site.run("consume", "--until-idle")

    for order in range(10):
        calls = [(n.step, n.label) for n in site.notes() if n.order_id == f"o-{order}"]
        assert calls == [(step, label) for step in range(5) for label in "abcd"]


def test_kill_9_redoes_only_what_was_unfinished(site, broker):
    """F1"""
    broker.create_topic(site.topic)
    site.install(
        ONE_SLOW_STEP
        + """
    from eventbus import signals

    def tell(sender, offsets, **kwargs):
        print("committed", list(offsets.values()))

    signals.post_commit.connect(tell)
    """
    )
    site.produce((f"o-{step}", step) for step in range(10))
    consumer = site.consume()

    def recorded():
        found = [decode(c.offset, c.metadata or "").ranges for c in broker.commits(site.group())]
        return found == [[range(4, 10)]]

    consumer.wait_until(recorded)
    consumer.wait_for_line("committed [3]")
    consumer.kill()
    site.open("slow")
    site.run("consume", "--until-idle")

    assert sorted(step for _, step in site.seen("began")) == [0, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9]
    assert broker.committed(site.group(), site.topic) == {0: 10}


def test_kill_9_in_mid_run_loses_nothing(site, broker):
    broker.create_topic(site.topic, partitions=4)
    site.install(BUSY)
    site.produce(interleaved(200, 40))
    consumer = site.consume()
    consumer.wait_until(lambda: len(site.notes()) > 3000)

    consumer.kill()
    assert len(site.notes()) < 16_000
    site.run("consume", "--until-idle")

    assert_at_least_once_in_order(site.steps("thread"), 200, 40)
    assert_at_least_once_in_order(site.steps("async"), 200, 40)


def test_sigterm_and_a_restart_repeat_nothing(site, broker):
    broker.create_topic(site.topic, partitions=4)
    site.install(BUSY)
    site.produce(interleaved(200, 40))
    consumer = site.consume()
    consumer.wait_until(lambda: len(site.notes()) > 3000)

    assert consumer.stop() == 0
    assert len(site.notes()) < 16_000
    site.run("consume", "--until-idle")

    assert site.steps("thread") == site.steps("async") == in_sequence(200, 40)


def test_a_second_signal_forces_the_exit(site, broker):
    broker.create_topic(site.topic)
    site.install(ONE_SLOW_STEP, DRAIN_TIMEOUT=600)
    site.produce([("o-1", 3)])
    consumer = site.consume()
    consumer.wait_until(lambda: site.seen("began"))

    consumer.signal(signal.SIGTERM)
    consumer.wait_for_line("Send the signal again to exit at once.")

    assert consumer.stop() == 143
    assert broker.committed(site.group(), site.topic) == {0: 0}


@only_on_kafka
def test_it_waits_for_a_topic_that_does_not_exist_yet(site, broker):
    site.install(ONE_SLOW_STEP)
    consumer = site.consume("--until-idle")
    consumer.wait_for_line("does not exist")

    broker.create_topic(site.topic)

    assert consumer.wait() == 0
    assert consumer.output.count("does not exist") == 1
