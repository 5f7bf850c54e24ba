import signal

import pytest

from tests.acceptance.brokers import broker
from tests.acceptance.site import in_sequence, interleaved

__all__ = ["broker"]

PROTOCOLS = {
    "cooperative-sticky": {"session.timeout.ms": 6000, "heartbeat.interval.ms": 200},
    "consumer": {"group.protocol": "consumer"},
}
HANGS_ON_FIRST_STEPS = """
    shop = Subscriber("shop", max_pending=20)

    @handler("order")
    def work(event: Stepped):
        note("began", event)
        if event.order_id.startswith("slow") and event.step == 0:
            wait_for(f"slow-{os.getpid()}" if "OWN_GATE" in os.environ else "slow")
        note("done", event)
"""


def handled_by(site, process, label="done"):
    return [note for note in site.notes(label) if note.pid == process.pid]


@pytest.mark.parametrize(
    ("broker", "protocol"),
    [
        *(("kafka", protocol) for protocol in PROTOCOLS),
        pytest.param("database", "cooperative-sticky", marks=pytest.mark.slow),
    ],
    indirect=["broker"],
)
def test_a_member_joining_and_leaving_keeps_order_and_repeats_nothing(site, broker, protocol):
    broker.create_topic(site.topic, partitions=4)
    site.install(
        """
        @handler("order")
        def work(event: Stepped):
            time.sleep(0 if is_open("hurry") else 0.05)
            note("done", event)
        """,
        OPTIONS=PROTOCOLS[protocol],
    )
    site.produce(interleaved(100, 200))
    first = site.consume("--until-idle")
    first.wait_until(lambda: handled_by(site, first))

    second = site.consume()
    second.wait_until(lambda: len(handled_by(site, second)) > 100)
    assert second.stop() == 0
    site.open("hurry")

    assert first.wait() == 0
    assert site.steps("done") == in_sequence(100, 200)


def test_a_handler_that_outlives_a_revoke_keeps_only_its_own_lane_waiting(site, broker):
    """F13, and F11 across processes."""
    broker.create_topic(site.topic, partitions=2)
    site.install(HANGS_ON_FIRST_STEPS, DRAIN_TIMEOUT=0.5)
    for partition in (0, 1):
        site.produce([(f"slow-{partition}", 0), (f"slow-{partition}", 1)], partition=partition)
    first = site.consume(env={"OWN_GATE": "1"})
    first.wait_until(lambda: len(site.seen("began")) == 2)

    site.open("slow")
    second = site.consume()
    first.wait_for_line("go with 1 aggregates still being handled")
    for partition in (0, 1):
        site.produce([(f"quick-{partition}", 0)], partition=partition)
    second.wait_until(lambda: len(site.seen("done")) == 2)

    (taken_over,) = handled_by(site, second, "began")
    assert taken_over.order_id.startswith("quick")
    site.open(f"slow-{first.pid}")
    second.wait_until(lambda: broker.committed(site.group(), site.topic) == {0: 3, 1: 3})
    moved = taken_over.order_id.replace("quick", "slow")
    assert [(n.label, n.step, n.pid) for n in site.notes() if n.order_id == moved] == [
        ("began", 0, first.pid),
        ("done", 0, first.pid),
        *((label, step, second.pid) for step in (0, 1) for label in ("began", "done")),
    ]


def test_a_paused_partition_that_leaves_and_comes_back_is_fetched_again(site, broker):
    """F12; and F11, since its handler is still running when it comes back."""
    broker.create_topic(site.topic, partitions=2)
    site.install(HANGS_ON_FIRST_STEPS, DRAIN_TIMEOUT=0.2)
    for partition in (0, 1):
        site.produce([(f"slow-{partition}", step) for step in range(100)], partition=partition)
    first = site.consume()
    first.wait_until(lambda: len(site.seen("began")) == 2)
    second = site.consume()
    first.wait_for_line("go with 1 aggregates still being handled")
    second.wait_until(lambda: site.sql("SELECT count(token) FROM eventbus_ownership") == [(2,)])
    assert second.stop() == 0
    first.wait_until(lambda: site.sql("SELECT count(token) FROM eventbus_ownership") == [(2,)])

    site.open("slow")

    first.wait_until(lambda: len(site.seen("done")) >= 201)
    assert sorted(site.steps("done").values()) == [[0, *range(100)], list(range(100))]
    for order in ("slow-0", "slow-1"):
        labels = [note.label for note in site.notes() if note.order_id == order]
        assert labels == ["began", "done"] * (len(labels) // 2)


def test_a_handler_may_outlast_the_poll_interval(site, broker):
    """F9, with its partition paused by back-pressure."""
    broker.create_topic(site.topic)
    limits = {"session.timeout.ms": 2000, "heartbeat.interval.ms": 200}
    site.install(
        """
        shop = Subscriber("shop", max_pending=5)

        @handler("order")
        def work(event: Stepped):
            time.sleep(5 if event.step == 0 else 0)
            note("done", event)
        """,
        OPTIONS={**limits, "max.poll.interval.ms": 3000},
    )
    site.produce(interleaved(1, 20))

    output = site.run("consume", "--until-idle")

    assert site.steps("done") == in_sequence(1, 20)
    assert "has lost" not in output


def test_a_frozen_consumer_that_wakes_commits_nothing_over_its_successor(site, broker):
    broker.create_topic(site.topic)
    site.install(
        HANGS_ON_FIRST_STEPS, OPTIONS={"session.timeout.ms": 2000, "heartbeat.interval.ms": 200}
    )
    site.produce([("slow", 0), ("slow", 1)])
    first = site.consume(env={"OWN_GATE": "1"})
    first.wait_until(lambda: site.seen("began"))
    first.signal(signal.SIGSTOP)
    site.open("slow")
    site.run("consume", "--until-idle")

    first.signal(signal.SIGCONT)
    first.wait_for_line("has lost")
    site.open(f"slow-{first.pid}")
    site.produce([("slow", 2)])

    first.wait_until(lambda: broker.committed(site.group(), site.topic) == {0: 3})
    assert [note.step for note in handled_by(site, first)] == [0, 2]
