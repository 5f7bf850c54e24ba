"""F35: the broker has lost a group's commits, and we have a record of our own."""

import threading

import pytest

from eventbus.brokers.base import BrokerUnavailable, SavedCommit
from tests.brokers.brokers import on, on_both_kafka_protocols
from tests.brokers.kafka.test_adapter import delete_below

where_commits_can_be_lost = on("kafka", "kafka-consumer", "nats")
HOW_TO_MOVE = 'To begin elsewhere, use "manage.py eventbus seek".'


def log_id_of(world, partition):
    """As another group is told it."""
    member = world.join(partition, group=f"{world.group}-other")
    log_id = world.until(lambda: member.owned.get(partition)).log_id
    world.leave(member)
    return log_id


def saving(commits):
    return lambda partitions: {each: commits[each] for each in partitions if each in commits}


@where_commits_can_be_lost
@pytest.mark.parametrize("start", ["earliest", "latest"])
def test_a_group_goes_on_at_its_saved_commit_and_says_so(world, said, start):
    partition = world.partition(5)
    saved = {partition: SavedCommit(3, log_id_of(world, partition))}

    member = world.join(partition, start=start, saved_commits=saving(saved))

    assert world.reaches(member, partition, 5) == [3, 4]
    assert not member.owned[partition].fresh
    assert world.position(partition).committed == 3
    assert said() == [
        f"{world.group} had reached offset 3 of {partition}, but the broker has no commit there. "
        "The commit has expired or was deleted. It goes on from its own record of it, at 3. "
        + HOW_TO_MOVE
    ]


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


@where_commits_can_be_lost
@pytest.mark.parametrize(("log_id", "cause"), [("another", "has been"), ("", "may have been")])
def test_a_commit_saved_for_another_log_means_its_start_despite_latest(world, said, log_id, cause):
    partition = world.partition(3)
    saved = {partition: SavedCommit(2, log_id)}

    member = world.join(partition, start="latest", saved_commits=saving(saved))

    assert world.reaches(member, partition, 3) == [0, 1, 2]
    (line,) = said()
    assert line.endswith(f"{cause} recreated. It goes on from the log's start, at 0. {HOW_TO_MOVE}")


@on("kafka")
@pytest.mark.parametrize(("offset", "jump"), [(1, "missed 2 offsets"), (9, "past the log's end")])
def test_a_saved_commit_outside_the_log_means_its_start(world, kafka, said, offset, jump):
    partition = world.partition(5)
    delete_below(kafka, partition, 3)
    saved = {partition: SavedCommit(offset, log_id_of(world, partition))}

    member = world.join(partition, start="latest", saved_commits=saving(saved))

    assert world.reaches(member, partition, 5) == [3, 4]
    assert jump in said()[1]


@where_commits_can_be_lost
def test_the_brokers_own_commit_comes_first(world, said):
    partition = world.partition(5)
    saved = {partition: SavedCommit(3, log_id_of(world, partition))}
    world.admin.set_offsets(world.group, {partition: 1}, 60)

    member = world.join(partition, saved_commits=lambda partitions: saved)

    assert world.reaches(member, partition, 5) == [1, 2, 3, 4]
    assert said() == []


@on_both_kafka_protocols
def test_a_topic_with_any_saved_commit_counts_as_begun(world):
    known, other = world.topic(2)
    world.write(other, 2)
    saved = {known: SavedCommit(0, log_id_of(world, known))}

    member = world.join(known, start="latest", saved_commits=saving(saved))

    assert world.reaches(member, other, 2) == [0, 1]


@where_commits_can_be_lost
def test_without_the_database_a_new_topic_waits_and_latest_stays_where_it_was(world, said):
    partition, refusals, is_back = world.partition(2), [], threading.Event()

    def saved_commits(partitions):
        if is_back.is_set():
            return {}
        refusals.append(partitions)
        raise BrokerUnavailable("The database is away.")

    member = world.join(partition, start="latest", saved_commits=saved_commits)
    world.until(lambda: refusals)
    world.write(partition, 2)
    seen = len(refusals)
    world.until(lambda: len(refusals) > seen + 1 and said())
    assert member.owned == {}
    is_back.set()

    assert world.reaches(member, partition, 4) == [2, 3]
    assert "The database is away. Retrying." in said()[0]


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
