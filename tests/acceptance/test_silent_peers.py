"""Consumers that are cut off, slow or frozen, but not dead."""

import signal

import pytest

from tests.acceptance.site import assert_at_least_once_in_order, in_sequence, interleaved
from tests.acceptance.test_rebalancing import HANGS_ON_FIRST_STEPS, handled_by

PROTOCOLS = [
    pytest.param({"session.timeout.ms": 3000, "heartbeat.interval.ms": 200}, id="classic"),
    pytest.param({"group.protocol": "consumer"}, id="consumer", marks=pytest.mark.slow),
]
STEADY = """
    shop = Subscriber("shop", concurrency=8)

    @handler("order")
    def work(event: Stepped):
        note("began", event)
        if event.order_id == "slow" and event.step == 0:
            wait_for(f"slow-{os.getpid()}" if "FIRST" in os.environ else "slow")
        time.sleep(0.1 if "FIRST" in os.environ else 0)
        note("done", event)
"""


def began_after_the_successor(site, first, second):
    began = site.notes("began")
    taken_over = next(place for place, note in enumerate(began) if note.pid == second.pid)
    return [note for note in began[taken_over:] if note.pid == first.pid]


def is_committed(site, kafka):
    return kafka.committed(site.group(), site.topic) == kafka.end_offsets(site.topic)


@pytest.mark.parametrize("options", PROTOCOLS)
def test_a_consumer_cut_off_from_kafka_stops_and_hands_over_by_itself(
    site, kafka, proxy_to, options
):
    """F38"""
    kafka.create_topic(site.topic)
    site.install(STEADY, OPTIONS=options)
    site.produce([("slow", 0), ("slow", 1), *interleaved(40, 100)])
    site.open("slow")
    link = proxy_to(kafka)
    first = site.consume(env={"SITE_BROKER": link.url, "FIRST": "1"})
    first.wait_until(lambda: len(site.notes("done")) > 40)

    link.silent = True
    second = site.consume()
    second.wait_until(lambda: len(set(site.seen("done"))) == 4000)

    assert "has no recent proof that it still owns its partitions" in first.output
    assert site.steps("began")["slow"] == [0]
    site.open(f"slow-{first.pid}")
    second.wait_until(lambda: is_committed(site, kafka))
    assert began_after_the_successor(site, first, second) == []
    assert site.steps("done")["slow"] == [0, 0, 1]

    link.silent = False
    assert second.stop() == 0
    site.produce([("later", 0)])
    first.wait_until(lambda: ("later", 0) in site.seen("done"))


@pytest.mark.parametrize("options", PROTOCOLS)
def test_a_consumer_that_thaws_after_its_eviction_begins_nothing(site, kafka, options):
    """F39"""
    kafka.create_topic(site.topic)
    site.install(STEADY.replace("time.sleep(0.1", 'wait_for("go"); time.sleep(0'), OPTIONS=options)
    site.produce(interleaved(200, 5))
    first = site.consume(env={"FIRST": "1"})
    first.wait_until(lambda: len(site.notes("began")) == 8)

    first.signal(signal.SIGSTOP)
    site.open("go")
    second = site.consume()
    second.wait_until(lambda: is_committed(site, kafka))
    first.signal(signal.SIGCONT)
    first.wait_for_line("has lost")
    first.wait_until(lambda: len(handled_by(site, first)) >= 8)
    assert first.stop() == 0

    assert began_after_the_successor(site, first, second) == []
    assert_at_least_once_in_order(site.steps("began"), 200, 5)


@pytest.mark.parametrize(
    "fault", ["locked table", pytest.param("slow queries", marks=pytest.mark.slow)]
)
def test_a_handover_reaches_the_next_owner_however_slow_the_database(
    site, kafka, postgres, proxy_to, fault
):
    """F40"""
    kafka.create_topic(site.topic, partitions=2)
    breaks = """
    @handler("order")
    def breaks(event: Stepped):
        if event.order_id == "bad":
            raise GiveUp("no")
    """
    site.install(HANGS_ON_FIRST_STEPS + breaks, DRAIN_TIMEOUT=0.5)
    for partition in (0, 1):
        site.produce([(f"slow-{partition}", 0), (f"slow-{partition}", 1)], partition=partition)
    link = proxy_to(postgres)
    first = site.consume(env={"OWN_GATE": "1", "SITE_DATABASE": link.through(site.database_url)})
    first.wait_until(lambda: len(site.seen("began")) == 2)
    site.open("slow")

    with site.connect() as locker:
        if fault == "locked table":
            locker.execute("BEGIN; LOCK eventbus_deadletter IN EXCLUSIVE MODE")
        else:
            link.delay = 0.5
        for partition in (0, 1):
            site.produce([("bad", 0)], partition=partition)
        first.wait_for_line("failed on 'bad'", count=2)
        second = site.consume()
        first.wait_for_line("go with 1 aggregates still being handled")
        for partition in (0, 1):
            site.produce([(f"quick-{partition}", 0)], partition=partition)
        second.wait_until(lambda: any("quick" in n.order_id for n in handled_by(site, second)))

    assert [n for n in handled_by(site, second, "began") if "slow" in n.order_id] == []
    link.delay = 0
    site.open(f"slow-{first.pid}")
    second.wait_until(lambda: is_committed(site, kafka))
    for order in ("slow-0", "slow-1"):
        labels = [note.label for note in site.notes() if note.order_id == order]
        assert labels == ["began", "done"] * (len(labels) // 2)


def test_a_stop_that_outlasts_the_poll_interval_keeps_order(site, kafka):
    """F41"""
    kafka.create_topic(site.topic)
    site.install(
        """
        @handler("order")
        def work(event: Stepped):
            note("began", event)
            time.sleep(8 if event.step == 0 and "FIRST" in os.environ else 0)
            note("done", event)
        """,
        DRAIN_TIMEOUT=60,
        OPTIONS={
            "session.timeout.ms": 2000,
            "heartbeat.interval.ms": 200,
            "max.poll.interval.ms": 2000,
        },
    )
    site.produce(interleaved(1, 4))
    first = site.consume(env={"FIRST": "1"})
    first.wait_until(lambda: site.seen("began"))

    first.signal(signal.SIGTERM)
    second = site.consume()

    assert first.wait() == 0
    second.wait_until(lambda: is_committed(site, kafka))
    assert [note.label for note in site.notes()] == ["began", "done"] * 4
    assert site.steps("done") == in_sequence(1, 4)


@pytest.mark.slow
def test_a_consumer_gives_up_on_database_connections_that_carry_nothing(
    site, kafka, postgres, proxy_to
):
    kafka.create_topic(site.topic)
    site.install(
        """
        @handler("order", dedupe=True, retry=RetryPolicy(attempts=1))
        def work(event: Stepped):
            if event.order_id == "bad":
                raise GiveUp("no")
            note("done", event)
        """,
        settings='DATABASES["default"]["CONN_MAX_AGE"] = 600',
    )
    link = proxy_to(postgres)
    consumer = site.consume(env={"SITE_DATABASE": link.through(site.database_url)})
    site.produce([("bad", 0), *interleaved(20, 1)])
    consumer.wait_until(lambda: is_committed(site, kafka))

    link.strand()
    site.produce([("bad", 1), *((order, 1) for order, _ in interleaved(20, 1))])

    consumer.wait_until(lambda: is_committed(site, kafka))
    assert site.steps("done") == in_sequence(20, 2)
    assert [state for *_, state in site.stored()] == ["failed", "held"]


@pytest.mark.slow
def test_500_partitions_are_claimed_and_released_over_a_slow_link(site, kafka, postgres, proxy_to):
    """F46"""
    kafka.create_topic(site.topic, partitions=500)
    site.install(STEADY)
    link = proxy_to(postgres, delay=0.003)
    consumer = site.consume(env={"SITE_DATABASE": link.through(site.database_url)})
    claimed = "SELECT count(token) FROM eventbus_ownership"
    consumer.wait_until(lambda: site.sql(claimed) == [(500,)])

    assert consumer.stop() == 0

    assert site.sql(claimed) == [(0,)]


def test_handlers_have_the_whole_of_djangos_pool(site, kafka):
    """F51"""
    kafka.create_topic(site.topic)
    site.install(
        """
        import threading
        together = threading.Barrier(2, timeout=20)

        @handler("order", dedupe=True, retry=RetryPolicy(attempts=1))
        def work(event: Stepped):
            if event.order_id == "bad":
                raise GiveUp("no")
            if event.order_id.startswith("pair"):
                together.wait()
            note("done", event)
        """,
        settings='DATABASES["default"]["OPTIONS"] = {"pool": {"min_size": 2, "timeout": 5}}',
    )
    site.produce([("bad", 0), *interleaved(50, 2)])
    consumer = site.consume()
    consumer.wait_until(lambda: is_committed(site, kafka), 40)

    site.produce([("pair-1", 0), ("pair-2", 0)])

    consumer.wait_until(lambda: is_committed(site, kafka), 40)
    assert (len(site.seen("done")), site.stored()) == (102, [("bad", 0, "failed")])


@pytest.mark.parametrize("start", ["latest", "earliest"])
def test_a_group_whose_offsets_have_expired_goes_on_where_it_was(site, kafka, start):
    """F35"""
    kafka.create_topic(site.topic)
    site.install(STEADY.replace("concurrency=8", f"start={start!r}"))
    site.run("consume", "--until-idle")
    site.produce([("a", 0), ("a", 1)])
    site.run("consume", "--until-idle")
    admin = kafka.admin()
    admin.delete_consumer_groups([site.group()])[site.group()].result(60)
    site.produce([("a", 2), ("a", 3)])

    output = site.run("consume", "--until-idle")

    assert site.steps("done") == {"a": [0, 1, 2, 3]}
    assert "eventbus seek" in output
