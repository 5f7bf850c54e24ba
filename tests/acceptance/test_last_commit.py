"""A stop in the middle of a rebalance, as when a whole fleet is stopped at once."""

import contextlib
import signal

from confluent_kafka import Consumer, ConsumerGroupState


def test_a_commit_that_waited_out_a_rebalance_is_made_again(site, kafka):
    def group():
        admin = kafka.admin()
        return admin.describe_consumer_groups([site.group()])[site.group()].result(30)

    def has(members, state):
        found = group()
        return (len(found.members), found.state) == (members, state)

    kafka.create_topic(site.topic, partitions=1)
    site.install(
        """
        @handler("order")
        def work(event: Stepped):
            note("began", event)
            wait_for("slow")
        """,
        DRAIN_TIMEOUT=120,
    )
    site.produce([("slow", 0)])
    busy = site.consume()
    busy.wait_until(lambda: site.seen("began"))
    doomed = site.consume()
    busy.wait_until(lambda: has(2, ConsumerGroupState.STABLE))

    # The newcomer's rebalance waits for the dead member's session, and commits wait behind it.
    doomed.kill()
    settings = {"bootstrap.servers": kafka.bootstrap, "group.id": site.group(), "log_level": 2}
    settings |= {"partition.assignment.strategy": "cooperative-sticky"}
    with contextlib.closing(Consumer(settings | {"enable.auto.commit": False})) as newcomer:
        newcomer.subscribe([site.topic])
        busy.wait_until(lambda: not has(2, ConsumerGroupState.STABLE))
        busy.signal(signal.SIGTERM)
        busy.wait_for_line("Finishing what is running.")
        # Long enough for its heartbeat to learn of the rebalance.
        newcomer.poll(0.6)
        site.open("slow")
        assert busy.wait() == 0
    assert kafka.committed(site.group(), site.topic) == {0: 1}
