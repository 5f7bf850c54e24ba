"""`consume` on a three-broker cluster, while brokers die and leaders change."""

import pytest

from tests.acceptance.site import Site, assert_at_least_once_in_order, interleaved
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

PROTOCOLS = {"classic": {}, "consumer": {"group.protocol": "consumer"}}
HANDLERS = """
    @handler("order")
    def work(event: Stepped):
        if event.order_id == "slow":
            wait_for("slow")
        time.sleep(0 if is_open("hurry") else 0.1)
        note("done", event)
"""


@pytest.fixture(params=PROTOCOLS)
def site(request, tmp_path, kafka_cluster, postgres_url, spawn):
    site = Site(tmp_path / "site", spawn, kafka_cluster.url, postgres_url)
    site.install(HANDLERS, OPTIONS=PROTOCOLS[request.param], DRAIN_TIMEOUT=1)
    return site


def committed(site, cluster):
    return cluster.any.committed(site.group(), site.topic)


def test_killing_a_leader_and_then_the_coordinator_loses_and_reorders_nothing(site, kafka_cluster):
    replicas = [[1, 2, 3], [2, 3, 1], [3, 1, 2]] * 2
    kafka_cluster.create_topic(replicas, site.topic, {"min.insync.replicas": "2"})
    steps = interleaved(40, 150)
    site.produce(steps[:2000])
    consumers = [site.consume(), site.consume()]
    wait_until(lambda: len({note.pid for note in site.notes()}) == 2)

    def kill_and_write(broker, more):
        kafka_cluster.brokers[broker].kill()
        site.produce(more)
        wait_until(lambda: more[0] in site.seen("done"), 120)
        kafka_cluster.heal()
        kafka_cluster.wait_until_in_sync(site.topic)

    kill_and_write(kafka_cluster.coordinator(site.group()) % 3 + 1, steps[2000:4000])
    kill_and_write(kafka_cluster.coordinator(site.group()), steps[4000:])
    site.open("hurry")

    ends = kafka_cluster.any.end_offsets(site.topic)
    wait_until(lambda: committed(site, kafka_cluster) == ends, 120)
    assert [each.stop() for each in consumers] == [0, 0]
    assert_at_least_once_in_order(site.steps("done"), 40, 150)
    assert site.stored() == []


def test_three_partitions_are_handled_while_the_fourth_has_no_leader(site, kafka_cluster):
    """F45"""
    kafka_cluster.create_topic([[1], [2], [1], [3]], site.topic)
    for partition in range(4):
        site.produce([(f"o-{partition}", 0), (f"o-{partition}", 1)], partition=partition)
    kafka_cluster.brokers[3].stop()

    consumer = site.consume("--until-idle")

    consumer.wait_until(lambda: committed(site, kafka_cluster) == {0: 2, 1: 2, 2: 2, 3: 0})
    assert site.steps("done") == {"o-0": [0, 1], "o-1": [0, 1], "o-2": [0, 1]}
    consumer.wait_for_line(f"{site.topic}[3] has no leader")
    kafka_cluster.heal()
    assert consumer.wait() == 0
    assert site.steps("done")["o-3"] == [0, 1]


@pytest.mark.parametrize("first", ["quick", "slow"])
def test_an_unclean_election_between_two_runs_skips_no_new_event(site, kafka_cluster, first):
    """F37. With a slow first event, the lost offsets are only in the commit's metadata."""
    kafka_cluster.create_topic([[1, 2]], site.topic, {"unclean.leader.election.enable": "true"})
    site.produce([(first, 0)])
    kafka_cluster.brokers[2].stop()
    site.produce(("lost", step) for step in range(5))
    consumer = site.consume()
    consumer.wait_until(lambda: ("lost", 4) in site.seen("done"))
    assert consumer.stop() == 0
    assert committed(site, kafka_cluster) == {0: 0 if first == "slow" else 6}

    kafka_cluster.brokers[1].stop()
    kafka_cluster.brokers[2].start()
    wait_until(lambda: kafka_cluster.leaders(site.topic) == [2])
    site.produce(("new", step) for step in range(8))
    site.open("slow")
    output = site.run("consume", "--until-idle")

    assert site.steps("done")["new"] == list(range(8))
    assert site.steps("done")[first] == [0]
    assert "up to offset 6, but Kafka has since cut that log short at 1" in output
