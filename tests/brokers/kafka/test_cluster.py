"""A member of a three-broker cluster, of which some part is down, silent or out of date."""

import signal

import pytest

from eventbus.brokers.base import BrokerUnavailable, OffsetRange, PartialAnswer
from eventbus.clock import uptime
from eventbus.core import metadata
from eventbus.core.records import Partition
from tests.brokers.world import unique
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

PROTOCOLS = {"classic": {"heartbeat.interval.ms": 200}, "consumer": {"group.protocol": "consumer"}}
UNCLEAN = {"unclean.leader.election.enable": "true"}


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return PROTOCOLS[request.param]


@pytest.fixture
def world(kafka_cluster, open_world, protocol):
    return open_world(kafka_cluster.url, **protocol)


def create(cluster, replicas, config=None):
    topic = cluster.create_topic(replicas, config=config)
    return [Partition(topic, number) for number in range(len(replicas))]


def write(world, partitions, count):
    world.writer = world.producer()  # An older one may wait for a leader that has gone.
    for partition in partitions:
        world.write(partition, count)


def keeps_working(world, member, partitions, end):
    """It reads and commits `partitions`, and its proof of them is renewed."""
    for partition in partitions:
        world.reaches(member, partition, end)
        member.commit(partition, end)
    for _ in range(2):
        assert world.until(member.consumer.confirm_ownership).keys() >= set(partitions)


@pytest.mark.parametrize(("start", "read"), [("earliest", [0, 1, 2]), ("latest", [2])])
def test_a_partition_without_a_leader_at_the_start_waits_alone(
    world, kafka_cluster, said, start, read
):
    """F45. `start` still applies to it, as of the start, for whichever member it then has."""
    *led, leaderless = partitions = create(kafka_cluster, [[1], [2], [1], [3]])
    write(world, partitions, 2)
    kafka_cluster.brokers[3].stop()

    first = world.join(*partitions, start=start)

    keeps_working(world, first, led, 2)
    assert first.owned.keys() == set(led)
    waiting = f"{world.group} cannot start {leaderless} yet. {leaderless} has no leader. Retrying."
    world.until(lambda: waiting in said())
    world.leave(first)
    kafka_cluster.heal()
    write(world, [leaderless], 1)
    assert world.reaches(world.join(*partitions, start=start), leaderless, 3) == read
    assert not [line for line in said() if "Keys have moved" in line or "missed" in line]


def test_a_partition_that_loses_its_leader_later_waits_alone(world, kafka_cluster):
    """F45"""
    led, leaderless = partitions = create(kafka_cluster, [[1], [3]])
    member = world.join(*partitions)
    keeps_working(world, member, partitions, 0)

    kafka_cluster.brokers[3].stop()
    write(world, [led], 2)

    keeps_working(world, member, [led], 2)
    with pytest.raises(PartialAnswer, match="has no leader") as partial:
        world.admin.positions({world.group: [led.topic]}, 4)
    assert [(each.partition, each.committed) for each in partial.value.positions] == [(led, 2)]
    assert partial.value.missing == [leaderless]
    with pytest.raises(PartialAnswer) as partial:
        world.admin.offset_ranges([led.topic], 4)
    assert partial.value.offset_ranges == {led: OffsetRange(0, 2)}
    assert len(world.admin.read({led: OffsetRange(0, 2)}, 60)) == 2
    kafka_cluster.heal()
    write(world, [leaderless], 1)
    assert world.reaches(member, leaderless, 1) == [0]


@pytest.mark.parametrize("was_connected", [False, True])
def test_a_silent_broker_holds_up_only_its_own_partitions(
    world, kafka_cluster, open_world, protocol, was_connected
):
    """F45. The cluster can reach the broker, so it stays their leader."""
    partitions = create(kafka_cluster, [[1], [2], [3]])
    write(world, partitions, 2)
    proxied = open_world(kafka_cluster.proxied_url, **protocol)
    silent = kafka_cluster.coordinator(proxied.group) % 3 + 1
    cut_off = partitions.pop(silent - 1)
    if was_connected:
        proxied.admin.positions({proxied.group: [cut_off.topic]}, 60)
        proxied.admin.read({cut_off: OffsetRange(0, 1)}, 60)
    kafka_cluster.proxies[silent].silent = True

    member = proxied.join(cut_off)

    keeps_working(proxied, member, partitions, 2)
    assert member.owned.keys() == set(partitions)

    def partial_lag():
        """For some seconds, a connection that was open before may still be chosen for metadata."""
        with pytest.raises(BrokerUnavailable) as failure:
            proxied.admin.positions({proxied.group: [cut_off.topic]}, 5)
        return isinstance(failure.value, PartialAnswer) and failure.value

    partial = proxied.until(partial_lag, timeout=40)
    assert str(partial) == f"Broker {silent}, the leader of {cut_off}, does not answer."
    assert [each.lag for each in partial.positions] == [0, 0]
    kafka_cluster.proxies[silent].silent = False
    assert proxied.reaches(member, cut_off, 2) == [0, 1]


def test_a_member_follows_its_group_away_from_a_frozen_coordinator(world, kafka_cluster):
    """F38. Its commit to that broker is never answered."""
    (partition,) = create(kafka_cluster, [[1, 2, 3]])
    member = world.run(partition)
    wait_until(lambda: member.has_proof(partition))
    coordinator = kafka_cluster.brokers[kafka_cluster.coordinator(world.group)].process

    coordinator.signal(signal.SIGSTOP)
    try:
        frozen_at = uptime()
        last_proof = wait_until(lambda: uptime() > frozen_at + 1 and member.proofs[partition])
        wait_until(lambda: member.has_proof(partition) and member.proofs[partition] > last_proof)
    finally:
        coordinator.signal(signal.SIGCONT)


class Diverging:
    """A partition whose second replica has only its first five records."""

    def __init__(self, world, cluster):
        self._world, self._cluster = world, cluster
        # The group's coordinator stays up, so that no member loses the partition.
        self._leader, self._follower = sorted({1, 2, 3} - {cluster.coordinator(world.group)})
        (self.partition,) = create(cluster, [[self._leader, self._follower]], UNCLEAN)
        write(world, [self.partition], 5)
        cluster.brokers[self._follower].stop()
        write(world, [self.partition], 5)

    def elect_the_follower(self, then_write):
        self._cluster.brokers[self._leader].stop()
        self._cluster.brokers[self._follower].start()
        wait_until(lambda: self._cluster.leaders(self.partition.topic) == [self._follower])
        write(self._world, [self.partition], then_write)


def finished(level, *ranges):
    return metadata.encode(level, metadata.FinishedOffsets(ranges), 4000)


def test_truncation_while_the_group_was_stopped_is_noticed_and_skips_nothing(
    world, kafka_cluster, said
):
    """F37. In one group the commit is past the cut; in the other, only its metadata is."""
    log = Diverging(world, kafka_cluster)
    partition, other = log.partition, unique("group")
    for group, level, text in [(world.group, 10, ""), (other, 3, finished(3, range(4, 10)))]:
        member = world.join(partition, group=group)
        world.reaches(member, partition, 10)
        member.commit(partition, level, text)
        world.leave(member)

    log.elect_the_follower(then_write=7)

    for group, offset in [(world.group, 5), (other, 3)]:
        member = world.join(partition, group=group)
        assert world.reaches(member, partition, 12) == list(range(offset, 12))
        assert member.owned[partition].metadata == ""
        assert (
            f"{group} had read {partition} up to offset 10, but Kafka has since cut that log short "
            f"at 5, as an unclean leader election does. It goes on at {offset}, so that no new "
            "record is skipped."
        ) in said()


def test_truncation_under_a_paused_member_skips_nothing_though_it_commits_the_lost_log(
    world, kafka_cluster
):
    """F37. The runtime finishes and commits the records that it holds before it goes back."""
    log = Diverging(world, kafka_cluster)
    partition = log.partition
    first = world.join(partition)
    world.reaches(first, partition, 10)
    first.consumer.pause(partition)
    first.poll()

    log.elect_the_follower(then_write=7)
    first.consumer.resume(partition)

    assert world.reaches(first, partition, 12) == [*range(10), *range(5, 12)]
    first.commit(partition, 10)
    world.leave(first)
    assert world.reaches(world.join(partition), partition, 12) == list(range(5, 12))


def test_truncation_after_the_assignment_voids_its_metadata(world, kafka_cluster):
    """F37"""
    log = Diverging(world, kafka_cluster)
    partition = log.partition
    first = world.join(partition)
    world.reaches(first, partition, 10)
    first.commit(partition, 3, finished(3, range(4, 10)))
    world.leave(first)
    second = world.join(partition)
    second.on_assigned = lambda _: second.consumer.pause(partition)
    assert world.until(lambda: second.owned)[partition].metadata
    second.on_assigned = lambda _: None

    log.elect_the_follower(then_write=7)
    second.consumer.resume(partition)

    assert world.reaches(second, partition, 12)[-9:] == list(range(3, 12))
    assert second.owned[partition].metadata == ""


def test_a_clean_change_of_leader_keeps_the_commit_and_its_metadata(world, kafka_cluster, said):
    (partition,) = create(kafka_cluster, [[1, 2]])
    write(world, [partition], 10)
    first = world.join(partition)
    world.reaches(first, partition, 10)
    first.commit(partition, 3, finished(3, range(4, 10)))
    world.leave(first)

    kafka_cluster.brokers[1].stop()
    write(world, [partition], 2)

    second = world.join(partition)
    assert world.reaches(second, partition, 12) == list(range(3, 12))
    assert second.owned[partition].metadata == finished(3, range(4, 10))
    assert not [line for line in said() if "cut that log short" in line]
