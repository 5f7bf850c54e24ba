"""Looking at a broker, and changing its topics and groups."""

from datetime import UTC, datetime

import pytest

from eventbus.brokers.base import BrokerError, GroupPosition, OffsetRange, TopicSpec
from eventbus.core.records import Partition
from tests.brokers.brokers import everywhere, in_every_kind_of_group, supporting, with_partitions
from tests.brokers.contract.test_consuming import moment_between_writes
from tests.brokers.world import unique
from tests.waiting import wait_until


@everywhere
def test_a_missing_topic_is_left_out_and_not_created_by_asking(world):
    partition, missing = world.partition(3), Partition(unique("missing"), 0)
    admin, topics = world.admin, [missing.topic, partition.topic]
    assert admin.read({missing: OffsetRange(0, 5)}, 60) == []
    if world.broker.capabilities.seek_by_time:
        assert admin.offsets_at([missing], datetime.now(UTC), 60) == {}
    assert [each.partition for each in admin.positions({world.group: topics}, 60)] == [partition]
    assert list(admin.describe_topics(topics, 60)) == [partition.topic]
    assert admin.offset_ranges(topics, 60) == {partition: OffsetRange(0, 3)}


@everywhere
def test_lag_is_known_with_no_commit_and_with_no_member(world):
    partition = world.partition(10)
    member = world.join(partition)
    world.reaches(member, partition, 10)
    member.commit(partition, 4)
    world.leave(member)
    groups = {world.group: [partition.topic], "never-started": [partition.topic]}
    assert world.admin.positions(groups, 60) == [
        GroupPosition(
            group=world.group,
            partition=partition,
            offset_range=OffsetRange(0, 10),
            committed=4,
            lag=6,
        ),
        GroupPosition(
            group="never-started",
            partition=partition,
            offset_range=OffsetRange(0, 10),
            committed=None,
            lag=10,
        ),
    ]


@supporting("seek_by_time")
def test_offsets_are_found_by_time(world):
    partition = world.partition(3)
    moment = moment_between_writes()
    world.write(partition, 4)
    times = [datetime(1960, 1, 1, tzinfo=UTC), moment, datetime(2200, 1, 1, tzinfo=UTC)]
    assert [world.admin.offsets_at([partition], each, 60)[partition] for each in times] == [0, 3, 7]


@everywhere
def test_read_returns_the_ranges_and_stops_at_the_end_of_the_log(world):
    one, two, empty = world.partition(700), world.partition(3), world.partition()
    records = world.admin.read(
        {one: OffsetRange(2, 650), two: OffsetRange(1, 99), empty: OffsetRange(0, 9)}, 60
    )
    assert [each.offset for each in records if each.topic == one.topic] == list(range(2, 650))
    assert [each.offset for each in records if each.topic != one.topic] == [1, 2]


@in_every_kind_of_group
def test_a_group_can_be_moved_only_when_it_has_no_members(world):
    partition = world.partition(5)
    member = world.join(partition)
    world.reaches(member, partition, 5)
    member.commit(partition, 5, "note" if world.broker.capabilities.commit_metadata else "")
    with pytest.raises(BrokerError, match="has members"):
        world.admin.set_offsets(world.group, {partition: 1}, 60)
    world.leave(member)
    world.admin.set_offsets(world.group, {partition: 1}, 60)
    assert (world.position(partition).committed, world.position(partition).lag) == (1, 4)
    again = world.join(partition)
    assert world.reaches(again, partition, 5) == [1, 2, 3, 4]
    assert again.owned[partition].metadata == ""


@supporting("retention")
def test_altering_a_topic_changes_only_the_settings_it_names(world):
    topic = world.partition(retention_ms=60_000, retention_bytes=5_000_000).topic
    change = TopicSpec(name=topic, partitions=1, config={"retention.ms": "3600000"})
    world.admin.alter_topic(change, 60)

    def described():
        return world.admin.describe_topics([topic], 60)[topic]

    wait_until(lambda: described().config["retention.ms"] == "3600000")
    spec = described()
    assert (spec.partitions, spec.replication) == (1, 1)
    assert (spec.config["retention.bytes"], spec.config["cleanup.policy"]) == ("5000000", "delete")


@with_partitions
def test_partitions_are_added_and_never_removed(world):
    topic = world.topic(2)[0].topic
    for count in (3, 1):
        world.admin.alter_topic(TopicSpec(name=topic, partitions=count), 60)
        assert len(world.admin.offset_ranges([topic], 60)) == 3


@everywhere
def test_creating_a_topic_twice_and_altering_a_missing_one_are_errors(world):
    topic = world.partition().topic
    with pytest.raises(BrokerError, match="already exists"):
        world.topic(name=topic)
    with pytest.raises(BrokerError, match='"nowhere" does not exist'):
        world.admin.alter_topic(TopicSpec(name="nowhere", partitions=1), 60)
