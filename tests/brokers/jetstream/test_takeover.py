"""F35: JetStream has lost a group's commits. The contract suite has the common cases."""

import threading

from tests.brokers.brokers import on
from tests.brokers.contract.test_saved_commits import log_id_of


@on("nats")
def test_a_slow_database_holds_up_only_the_partitions_without_a_commit(world):
    begun, new, is_back = world.partition(2), world.partition(1), threading.Event()
    world.admin.set_offsets(world.group, {begun: 0}, 60)

    def saved_commits(partitions):
        assert is_back.wait(120)
        return {}

    member = world.join(begun, new, saved_commits=saved_commits)

    assert world.reaches(member, begun, 2) == [0, 1]
    assert world.until(member.consumer.confirm_ownership).keys() == {begun}
    is_back.set()
    assert world.reaches(member, new, 1) == [0]


def test_a_streams_log_id_outlasts_a_restart_of_nats(open_world, private_nats):
    world = open_world(private_nats.url)
    (partition,) = world.topic()
    before = log_id_of(world, partition)

    private_nats.restart()

    assert log_id_of(world, partition) == before != ""
