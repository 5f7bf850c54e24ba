"""Members joining and leaving."""

import math

from eventbus.brokers.base import TopicSpec
from eventbus.clock import uptime
from eventbus.core.records import Partition
from tests.brokers.brokers import in_every_kind_of_group, in_partitioned_groups, supporting


@in_every_kind_of_group
def test_a_spare_member_is_told_that_it_has_nothing_and_takes_over_at_the_commit(world):
    partition = world.partition(4)
    owner = world.join(partition)
    world.reaches(owner, partition, 4)
    spare = world.join(partition)
    world.until(lambda: spare.assignments)
    assert (spare.owned, owner.revocations) == ({}, [])
    owner.on_revoked = lambda _: owner.commit(partition, 3)
    world.leave(owner)
    assert world.reaches(spare, partition, 4) == [3]


@supporting("partitions", "commit_metadata", each_protocol=True)
def test_a_second_member_takes_half_from_the_commit_made_in_the_revoke(world):
    partitions = world.topic(4)
    for partition in partitions:
        world.write(partition, 3)
    first = world.join(*partitions)
    world.until(lambda: len(first.ends) == 4)
    first.on_revoked = lambda taken: [first.commit(each, 2, "note") for each in taken]
    second = world.join(*partitions)
    world.until(lambda: len(second.ends) == 2)
    assert first.revocations == [(sorted(second.owned), False)]
    assert [second.offsets(each) for each in second.owned] == [[2], [2]]
    assert [each.metadata for each in second.owned.values()] == ["note", "note"]
    assert [first.offsets(each) for each in first.owned] == [[0, 1, 2], [0, 1, 2]]


@in_partitioned_groups
def test_a_partition_paused_when_it_was_revoked_is_fetched_when_it_comes_back(world):
    partitions = world.topic(2)
    first = world.join(*partitions)
    world.until(lambda: len(first.owned) == 2)
    for partition in partitions:
        first.consumer.pause(partition)
        world.write(partition, 2)
    second = world.join(*partitions)
    (moved,) = world.until(lambda: list(second.owned))
    world.leave(second)
    assert world.reaches(first, moved, 2) == [0, 1]
    (kept,) = set(partitions) - {moved}
    assert first.offsets(kept) == []


@supporting("partitions", each_protocol=True, heavy=True)
def test_rebalances_in_the_middle_of_a_backlog_lose_and_repeat_nothing(world):
    partitions = world.topic(4)
    read = {partition: [] for partition in partitions}

    def join():
        def hand_over(taken):
            for each in taken:
                read[each] += member.offsets(each)
                member.records.pop(each)
                member.commit(each, len(read[each]))

        member = world.join(*partitions)
        member.on_revoked = hand_over
        return member

    def write_more():
        for partition in partitions:
            world.write(partition, 3000)

    write_more()
    first = join()
    world.until(lambda: first.owned)
    for _ in range(2):
        write_more()
        second = join()
        world.until(lambda second=second: second.owned)
        write_more()
        world.leave(second)
    world.until(lambda: list(first.ends.values()) == [15_000] * 4)
    world.leave(first)
    assert all(offsets == list(range(15_000)) for offsets in read.values())


@in_partitioned_groups
def test_latest_holds_for_both_of_two_members_that_start_together(world):
    partitions = world.topic(4)
    for partition in partitions:
        world.write(partition, 2)
    first, second = (world.join(*partitions, start="latest") for _ in range(2))
    world.until(lambda: len(first.ends) == len(second.ends) == 2)
    assert not any(member.offsets(each) for member in (first, second) for each in partitions)
    assert [world.position(each).committed for each in partitions] == [2, 2, 2, 2]


@in_partitioned_groups
def test_a_partition_added_later_is_read_from_its_beginning_despite_latest(world):
    old = world.partition(2)
    member = world.join(old, start="latest")
    world.reaches(member, old, 2)
    world.admin.alter_topic(TopicSpec(name=old.topic, partitions=2), 60)
    added = Partition(old.topic, 1)
    world.writer = world.producer()  # An older one would not know of it yet.
    world.write(added, 3)
    assert world.reaches(member, added, 3) == [0, 1, 2]


@in_every_kind_of_group
def test_an_owner_is_given_proof_that_is_renewed_and_a_spare_member_gets_none(world):
    partition = world.partition(1)
    owner = world.join(partition)
    first = world.until(owner.consumer.confirm_ownership)
    assert first.keys() == {partition}
    assert first[partition] > uptime()

    spare = world.join(partition)
    world.until(lambda: spare.assignments)
    assert spare.consumer.confirm_ownership() == {}
    if first[partition] < math.inf:
        assert world.until(owner.consumer.confirm_ownership)[partition] > first[partition]


@supporting("commit_metadata", each_protocol=True)
def test_confirming_ownership_moves_no_commit(world):
    partition = world.partition(3)
    owner = world.join(partition)
    world.reaches(owner, partition, 3)
    owner.commit(partition, 2, "note")
    if world.until(owner.consumer.confirm_ownership)[partition] < math.inf:
        world.until(owner.consumer.confirm_ownership)
    world.leave(owner)

    successor = world.join(partition)

    assignment = world.until(lambda: successor.owned)[partition]
    assert (assignment.offset, assignment.metadata) == (2, "note")
