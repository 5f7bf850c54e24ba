"""What one member reads and commits."""

import time
from datetime import UTC, datetime

import pytest

from eventbus.brokers.base import Assignment, BrokerError, MetadataTooLarge
from eventbus.core.records import Checkpoint, Partition
from tests.brokers.brokers import everywhere, in_every_kind_of_group, supporting
from tests.waiting import wait_until


@in_every_kind_of_group
def test_a_new_group_reads_a_backlog_in_order_and_is_told_the_end(world):
    partition = world.partition(5000)
    member = world.join(partition)
    assert world.reaches(member, partition, 5000) == list(range(5000))
    assert member.owned[partition] == Assignment(
        partition=partition, offset=0, end=5000, fresh=True, log_id=member.owned[partition].log_id
    )


@everywhere
def test_an_empty_partition_reports_its_end_and_then_what_is_written(world):
    partition = world.partition()
    member = world.join(partition)
    assert world.reaches(member, partition, 0) == []
    world.write(partition, 2)
    assert world.reaches(member, partition, 2) == [0, 1]


@everywhere
def test_poll_returns_when_there_is_a_record_and_not_at_its_timeout(world):
    partition = world.partition()
    member = world.join(partition)
    world.reaches(member, partition, 0)
    world.write(partition, 1)
    began = time.monotonic()
    while not member.records[partition]:
        member.poll(timeout=120)
    assert time.monotonic() - began < 100


@in_every_kind_of_group
def test_the_next_member_begins_at_the_commit_however_far_the_last_had_read(world):
    partition = world.partition(10)
    first = world.join(partition)
    world.reaches(first, partition, 10)
    first.commit(partition, 3)
    log_id = first.owned[partition].log_id
    world.leave(first)
    second = world.join(partition)
    assert world.reaches(second, partition, 10) == [3, 4, 5, 6, 7, 8, 9]
    assert second.owned[partition] == Assignment(
        partition=partition, offset=3, end=10, log_id=log_id
    )


@in_every_kind_of_group
def test_closing_revokes_once_and_a_commit_made_then_counts(world):
    partition = world.partition(5)
    member = world.join(partition)
    world.reaches(member, partition, 5)
    member.on_revoked = lambda _: member.commit(partition, 4)
    world.leave(member)
    member.consumer.close()
    assert member.revocations == [([partition], False)]
    assert world.position(partition).committed == 4
    with pytest.raises(BrokerError, match="closed"):
        member.poll()


@supporting("partitions", "commit_metadata")
def test_metadata_of_the_declared_size_comes_back_and_a_longer_one_is_refused_alone(world):
    fits, overflows = world.topic(2)
    limit = world.broker.capabilities.commit_metadata
    first = world.join(fits)
    world.until(lambda: len(first.owned) == 2)
    too_long = {overflows: Checkpoint(0, "x" * (limit + 1))}
    assert type(first.consumer.commit(too_long)[overflows]) is MetadataTooLarge
    refused = first.consumer.commit({fits: Checkpoint(0, "x" * limit), **too_long})
    assert {each: type(error) for each, error in refused.items()} == {overflows: MetadataTooLarge}
    world.leave(first)
    second = world.join(fits)
    world.until(lambda: len(second.owned) == 2)
    assert (second.owned[fits].metadata, second.owned[overflows].metadata) == ("x" * limit, "")


@everywhere
def test_a_commit_for_a_partition_that_is_not_owned_is_refused(world):
    mine, other = world.partition(), world.partition(3)
    member = world.join(mine)
    world.reaches(member, mine, 0)
    refused = member.consumer.commit({mine: Checkpoint(0), other: Checkpoint(2)})
    assert list(refused) == [other]
    assert world.position(other).committed is None


@everywhere
def test_a_pause_holds_back_one_partition_and_resume_loses_and_repeats_nothing(world):
    paused, other = world.partition(3), world.partition()
    member = world.join(paused, other)
    world.reaches(member, paused, 3)
    member.consumer.pause(paused)
    world.write(paused, 3000)
    world.write(other, 1)
    world.reaches(member, other, 1)
    assert member.offsets(paused) == [0, 1, 2]
    member.consumer.resume(paused)
    assert world.reaches(member, paused, 3003) == list(range(3003))


@everywhere
def test_pausing_after_every_poll_loses_and_repeats_nothing(world):
    partition = world.partition(9000)
    member = world.join(partition)
    member.on_assigned = lambda _: member.consumer.pause(partition)
    seen = 0

    def flicker():
        nonlocal seen
        if len(member.records[partition]) > seen:
            seen = len(member.records[partition])
            member.consumer.pause(partition)
        member.consumer.resume(partition)
        return member.ends.get(partition) == 9000

    world.until(flicker)
    assert member.offsets(partition) == list(range(9000))


@everywhere
def test_seek_goes_back_and_the_end_is_told_again(world):
    partition = world.partition(5)
    member = world.join(partition)
    world.reaches(member, partition, 5)
    member.commit(partition, 5)
    member.ends.clear()
    member.consumer.seek(partition, 2)
    assert world.reaches(member, partition, 5) == [0, 1, 2, 3, 4, 2, 3, 4]


@everywhere
def test_a_listener_may_seek_as_it_is_assigned(world):
    partition = world.partition(5)
    member = world.join(partition)
    member.on_assigned = lambda _: member.consumer.seek(partition, 3)
    assert world.reaches(member, partition, 5) == [3, 4]


@in_every_kind_of_group
def test_latest_is_fixed_at_the_first_assignment_so_a_restart_skips_nothing(world):
    partition = world.partition(4)
    first = world.join(partition, start="latest")
    assert world.reaches(first, partition, 4) == []
    world.leave(first)
    world.write(partition, 2)
    assert world.reaches(world.join(partition, start="latest"), partition, 6) == [4, 5]


def moment_between_writes():
    def milliseconds():
        return time.time_ns() // 10**6

    before = milliseconds()
    wait_until(lambda: milliseconds() > before + 2, interval=0.001)
    return datetime.fromtimestamp((before + 2) / 1000, UTC)


@supporting("seek_by_time")
def test_a_group_can_start_at_a_time(world):
    partition = world.partition(3)
    moment = moment_between_writes()
    world.write(partition, 2)
    assert world.reaches(world.join(partition, start=moment), partition, 5) == [3, 4]


@everywhere
def test_start_applies_to_a_topic_that_is_new_to_an_old_group(world):
    old, new = world.partition(2), world.partition(3)
    first = world.join(old)
    world.reaches(first, old, 2)
    world.leave(first)
    second = world.join(old, new, start="latest")
    assert (world.reaches(second, old, 2), world.reaches(second, new, 3)) == ([0, 1], [])


@everywhere
def test_groups_do_not_share_progress(world):
    partition = world.partition(2)
    ours = world.join(partition)
    world.reaches(ours, partition, 2)
    ours.commit(partition, 2)
    theirs = world.join(partition, group=f"{world.group}-2")
    assert world.reaches(theirs, partition, 2) == [0, 1]


@supporting("offset_commits")
def test_a_commit_past_the_end_restarts_at_the_beginning_and_says_so(world, said):
    partition = world.partition(2)
    world.admin.set_offsets(world.group, {partition: 50}, 60)
    assert world.position(partition).lag == 2
    assert world.reaches(world.join(partition), partition, 2) == [0, 1]
    assert world.position(partition).committed == 0
    if world.is_built_in:
        assert [line for line in said() if f"offset 50 of {partition}, which is past" in line]


@everywhere
def test_a_topic_that_is_created_later_is_consumed(world):
    partition = Partition(f"{world.group}-late", 0)
    member = world.join(partition)
    member.poll(0.2)
    if not world.admin.offset_ranges([partition.topic], 60):
        world.topic(name=partition.topic)
    world.write(partition, 2)
    assert world.reaches(member, partition, 2) == [0, 1]
