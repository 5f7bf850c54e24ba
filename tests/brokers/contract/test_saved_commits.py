"""F35: the broker has lost a group's commits, and we have a record of our own."""

import threading

import pytest

from eventbus.brokers.base import BrokerUnavailable, SavedCommit
from tests.brokers.brokers import supporting

where_commits_can_be_lost = supporting("loses_commits", each_protocol=True)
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
    if world.is_built_in:
        assert said() == [
            f"{world.group} had reached offset 3 of {partition}, but the broker has no commit "
            "there. The commit has expired or was deleted. It goes on from its own record of it, "
            f"at 3. {HOW_TO_MOVE}"
        ]


@where_commits_can_be_lost
@pytest.mark.parametrize(("log_id", "cause"), [("another", "has been"), ("", "may have been")])
def test_a_commit_saved_for_another_log_means_its_start_despite_latest(world, said, log_id, cause):
    partition = world.partition(3)
    saved = {partition: SavedCommit(2, log_id)}

    member = world.join(partition, start="latest", saved_commits=saving(saved))

    assert world.reaches(member, partition, 3) == [0, 1, 2]
    if world.is_built_in:
        (line,) = said()
        ending = f"{cause} recreated. It goes on from the log's start, at 0. {HOW_TO_MOVE}"
        assert line.endswith(ending)


@where_commits_can_be_lost
def test_the_brokers_own_commit_comes_first(world, said):
    partition = world.partition(5)
    saved = {partition: SavedCommit(3, log_id_of(world, partition))}
    world.admin.set_offsets(world.group, {partition: 1}, 60)

    member = world.join(partition, saved_commits=lambda partitions: saved)

    assert world.reaches(member, partition, 5) == [1, 2, 3, 4]
    assert said() == []


@supporting("loses_commits", "partitions", each_protocol=True)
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
    world.until(lambda: len(refusals) > seen + 1 and (said() or not world.is_built_in))
    assert member.owned == {}
    is_back.set()

    assert world.reaches(member, partition, 4) == [2, 3]
    if world.is_built_in:
        assert "The database is away. Retrying." in said()[0]
