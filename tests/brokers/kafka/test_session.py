"""A member's proof of ownership, against Kafka's real evictions."""

import time

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from eventbus.brokers.base import BrokerUnavailable, OffsetRange
from eventbus.brokers.kafka import commits
from eventbus.clock import uptime
from eventbus.core.records import Checkpoint
from tests.brokers.brokers import on_both_kafka_protocols
from tests.brokers.world import unique
from tests.waiting import wait_until

SESSION_MS = 3000


@pytest.fixture(params=["classic", "consumer"])
def open_in_group(request, open_world, kafka):
    """`open_in_group(url, **options)` gives worlds that share a group with a short session."""
    group = unique("group")
    if request.param == "classic":
        protocol = {"session.timeout.ms": SESSION_MS, "heartbeat.interval.ms": 200}
    else:
        protocol = {"group.protocol": "consumer"}
        set_session(kafka, group)

    def open_with(url, **options):
        world = open_world(url, **protocol, **options)
        world.group = group
        return world

    return open_with


def set_session(kafka, group):
    name, admin = "consumer.session.timeout.ms", kafka.admin()
    entry = ConfigEntry(name, str(SESSION_MS), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ResourceType.GROUP, group, incremental_configs=[entry])
    admin.incremental_alter_configs([resource])[resource].result(60)
    wait_until(
        lambda: admin.describe_configs([resource])[resource].result(60)[name].value == entry.value
    )


def owner_and_spare(owners_world, spares_world, partition):
    owner = owners_world.run(partition)
    wait_until(lambda: owner.has_proof(partition))
    spare = spares_world.run(partition)
    wait_until(lambda: spare.assignments and owner.has_proof(partition))
    assert not spare.owned
    return owner, spare


def test_a_member_in_a_black_hole_has_no_proof_beside_its_successor_and_recovers(
    open_in_group, kafka, proxy_to
):
    """F38"""
    proxy, world = proxy_to(kafka), open_in_group(kafka.url)
    partition = world.partition(2)
    owner, spare = owner_and_spare(open_in_group(proxy.url), world, partition)

    proxy.silent = True
    wait_until(lambda: spare.has_proof(partition))
    proxy.silent = False
    wait_until(lambda: owner.revocations)

    assert owner.revocations[0] == ([partition], True)
    assert owner.proofs[partition] < spare.assigned_at[partition]
    spare.stop()
    world.write(partition, 1)
    wait_until(lambda: owner.has_proof(partition) and owner.ends.get(partition) == 3)


def test_a_member_that_stops_polling_has_no_proof_beside_its_successor_and_recovers(
    open_in_group, kafka
):
    """F41. Kafka accepts its commits up to the moment that it leaves."""
    world = open_in_group(kafka.url, **{"max.poll.interval.ms": SESSION_MS})
    partition = world.partition(2)
    owner, spare = owner_and_spare(world, world, partition)

    owner.polls = False
    wait_until(lambda: spare.has_proof(partition))
    assert owner.proofs[partition] < spare.assigned_at[partition]

    spare.stop()
    owner.polls = True
    wait_until(lambda: owner.revocations)
    assert owner.revocations[0] == ([partition], True)
    wait_until(lambda: len(owner.assignments[-1]) == 1 and owner.has_proof(partition))


def test_a_member_that_has_left_cannot_commit_in_the_empty_group(open_in_group, kafka):
    world = open_in_group(kafka.url, **{"max.poll.interval.ms": SESSION_MS})
    partition = world.partition(2)
    member = world.join(partition)
    world.reaches(member, partition, 2)
    admin = kafka.admin()
    wait_until(
        lambda: not admin.describe_consumer_groups([world.group])[world.group].result(60).members
    )

    for _ in range(3):
        assert member.consumer.commit({partition: Checkpoint(2)}).keys() == {partition}

    assert all(until < uptime() for until in member.consumer.confirm_ownership().values())
    assert world.position(partition).committed == 0


def test_constant_commits_lose_no_assignment_while_members_come_and_go(open_in_group, kafka):
    world = open_in_group(kafka.url)
    partitions = world.topic(6)

    def start():
        member = world.run(*partitions)
        member.commits_reads = True
        wait_until(lambda: any(map(member.has_proof, partitions)))
        return member

    members = [start(), start()]
    for _ in range(3):
        members.append(start())
        members[-3].stop()
    wait_until(lambda: all(any(m.has_proof(p) for m in members[-2:]) for p in partitions))

    assert [taken for member in members for taken, lost in member.revocations if lost] == []


@pytest.mark.slow
@on_both_kafka_protocols
def test_a_rebalance_that_waits_long_for_a_draining_member_loses_no_assignment(world):
    """Their commits wait behind the rebalance, for longer than any timeout of the client's."""
    partitions = world.topic(12)
    draining, bystander = world.run(*partitions), world.run(*partitions)
    wait_until(lambda: len(draining.owned) == len(bystander.owned) == 6)
    began = []

    def drain(_):
        began.append(uptime())
        while uptime() < began[0] + 40:
            draining.consumer.confirm_ownership()
            time.sleep(0.1)

    draining.on_revoked = drain
    members = [draining, bystander, world.run(*partitions)]
    wait_until(lambda: began)
    members.append(world.run(*partitions))

    wait_until(lambda: all(sum(map(m.has_proof, partitions)) == 3 for m in members), 120)
    assert [taken for member in members for taken, lost in member.revocations if lost] == []


def test_a_commit_inside_a_revoke_returns_while_the_broker_is_silent(
    open_in_group, kafka, proxy_to, monkeypatch
):
    monkeypatch.setattr(commits, "_TIMEOUT", 2)
    proxy, direct = proxy_to(kafka), open_in_group(kafka.url)
    world, partitions, refusals = open_in_group(proxy.url), direct.topic(2), []
    member = world.join(*partitions)
    world.until(lambda: len(member.owned) == 2)

    def commit_in_silence(taken):
        if not refusals:
            proxy.silent = True
            refusals.extend(member.consumer.commit({taken[0]: Checkpoint(0)}).values())

    member.on_revoked = commit_in_silence
    other = direct.run(*partitions)
    world.until(lambda: refusals)

    assert [type(each) for each in refusals] == [BrokerUnavailable]
    world.until(lambda: len(other.owned) == 2)
    other.stop()
    proxy.silent = False
    world.until(lambda: len(member.owned) == 2 and member.consumer.confirm_ownership())


def test_every_call_returns_while_the_broker_is_silent(open_in_group, kafka, proxy_to, monkeypatch):
    """The client's own commit and close would block for as long as the silence lasts."""
    monkeypatch.setattr(commits, "_TIMEOUT", 2)
    proxy = proxy_to(kafka)
    partition = open_in_group(kafka.url).partition(2)
    world = open_in_group(proxy.url, **{"socket.timeout.ms": 300_000})
    member = world.join(partition)
    world.reaches(member, partition, 2)
    world.position(partition)
    consumer, admin = member.consumer, world.admin

    proxy.silent = True

    for _ in range(2):
        assert isinstance(consumer.commit({partition: Checkpoint(2)})[partition], BrokerUnavailable)
        consumer.confirm_ownership()
        consumer.pause(partition)
        consumer.seek(partition, 0)
        consumer.resume(partition)
        assert consumer.poll(0.01) == []
    for call in (
        lambda: admin.offset_ranges([partition.topic], 0.2),
        lambda: admin.positions({world.group: [partition.topic]}, 0.2),
        lambda: admin.read({partition: OffsetRange(0, 2)}, 0.2),
        lambda: admin.describe_topics([partition.topic], 0.2),
        lambda: admin.set_offsets(world.group, {partition: 0}, 0.2),
    ):
        with pytest.raises(BrokerUnavailable):
            call()
    world.leave(member)
    assert member.revocations == [([partition], False)]
