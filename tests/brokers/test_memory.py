"""What only the in-memory broker does."""

from eventbus.brokers.base import OutgoingRecord
from eventbus.core.records import Partition
from tests.brokers.world import unique


def test_connections_share_a_cluster_by_url_and_a_topic_is_made_by_writing(open_world):
    url = f"memory://{unique('cluster')}"
    open_world(url).send(OutgoingRecord("orders", b"k", b"v"))
    assert len(open_world(url).admin.offset_ranges(["orders"], 0)) == 4
    assert open_world(f"{url}-other").admin.offset_ranges(["orders"], 0) == {}


def test_one_poll_that_does_not_wait_joins_and_reads(open_world):
    world = open_world(f"memory://{unique('cluster')}")
    partition = world.partition(2)
    member = world.join(partition)
    member.poll(0)
    assert (member.offsets(partition), member.ends) == ([0, 1], {partition: 2})


def test_a_reset_forgets_everything_and_an_open_consumer_starts_again(open_world):
    world = open_world(f"memory://{unique('cluster')}")
    partition = world.partition(2)
    member = world.join(partition)
    world.reaches(member, partition, 2)
    member.commit(partition, 2)
    world.broker.reset()
    assert world.admin.offset_ranges([partition.topic], 0) == {}
    world.write(Partition(partition.topic, 0), 1)
    assert world.reaches(member, partition, 1) == [0, 1, 0]
    assert member.revocations == [([partition], True)]
