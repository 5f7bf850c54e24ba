"""F35: Kafka has lost a group's commits. The contract suite has the common cases."""

import pytest

from eventbus.brokers.base import SavedCommit
from tests.brokers.brokers import on, on_both_kafka_protocols
from tests.brokers.contract.test_saved_commits import log_id_of, saving
from tests.brokers.kafka.test_consumer import delete_below


@on_both_kafka_protocols
def test_a_deleted_group_does_not_skip_its_backlog(world, kafka):
    partition, saved = world.partition(2), {}
    first = world.join(partition, start="latest", saved_commits=saving(saved))
    world.reaches(first, partition, 2)
    saved[partition] = SavedCommit(2, first.owned[partition].log_id)
    world.leave(first)
    world.write(partition, 3)
    admin = kafka.admin()
    admin.delete_consumer_groups([world.group])[world.group].result(60)
    assert kafka.committed(world.group) == {}

    second = world.join(partition, start="latest", saved_commits=saving(saved))

    assert world.reaches(second, partition, 5) == [2, 3, 4]


@on("kafka")
@pytest.mark.parametrize(("offset", "jump"), [(1, "missed 2 offsets"), (9, "past the log's end")])
def test_a_saved_commit_outside_the_log_means_its_start(world, kafka, said, offset, jump):
    partition = world.partition(5)
    delete_below(kafka, partition, 3)
    saved = {partition: SavedCommit(offset, log_id_of(world, partition))}

    member = world.join(partition, start="latest", saved_commits=saving(saved))

    assert world.reaches(member, partition, 5) == [3, 4]
    assert jump in said()[1]


@on_both_kafka_protocols
@pytest.mark.parametrize(("cluster", "read"), [("same", [0, 1, 2, 3, 4]), ("another", [3, 4])])
def test_a_commit_that_a_former_owner_made_for_a_deleted_topic_skips_nothing(world, cluster, read):
    """F15. A mirror of a topic in another cluster has another id too, but keeps its offsets."""
    partition = world.partition(5)
    this_cluster = log_id_of(world, partition).partition(" ")[0]
    saved = {partition: SavedCommit(3, f"{this_cluster if cluster == 'same' else 'x'} deleted")}
    former = world.join(partition)
    world.reaches(former, partition, 5)
    former.commit(partition, 3)
    world.leave(former)

    member = world.join(partition, saved_commits=lambda partitions: saved)

    assert world.reaches(member, partition, 5) == read
