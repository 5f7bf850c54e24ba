"""What the database broker does beyond the contract."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import OperationalError

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, OffsetRange, OutgoingRecord, TopicSpec
from eventbus.brokers.database import cleaner, pool
from eventbus.brokers.database.cleaner import Cleaner, holds
from eventbus.brokers.database.log import change_log
from eventbus.brokers.database.poller import Poller
from eventbus.brokers.database.records import Appender
from eventbus.conf import Connection, Topic
from eventbus.core.records import Checkpoint, Partition
from eventbus.declare.errors import ConfigurationError
from tests.brokers.brokers import on, on_each_database
from tests.brokers.databases import log_database
from tests.brokers.world import World, connection_to, unique
from tests.waiting import wait_until

DAY = 24 * 3_600_000
on_postgres = on("database-postgres")


def sql(world, statement):
    return world.broker.pool.write(lambda db: db.change(statement))


def age(world, days):
    """Makes all that the log holds so much older."""
    sql(world, f"UPDATE eventbus_logrecord SET written_at = written_at - {days * DAY}")
    sql(
        world,
        f"UPDATE eventbus_logpartition SET tombstones_since = tombstones_since - {days * DAY}",
    )


def clean(world, readers=None):
    Cleaner(world.broker.pool, readers or {}, threading.Event()).clean()


def stored(world, partition):
    return world.admin.read({partition: OffsetRange(0, 10**6)}, 60)


def span(world, partition):
    return world.admin.offset_ranges([partition.topic], 60)[partition]


def holders(world, partition, readers=None):
    found = world.broker.pool.read(lambda db: holds(db, readers or {}))
    return [(each.group, each.lag) for each in found if each.topic == partition.topic]


@pytest.mark.parametrize(
    ("url", "options", "culprit"),
    [
        ("database://nowhere", {}, '["URL"] does not name an alias'),
        ("database://me:secret@default", {}, '["URL"] does not name an alias'),
        ("database://", {"session.timeout.ms": 10}, '["session.timeout.ms"] has a wrong value'),
    ],
)
def test_wrong_settings_are_named(url, options, culprit):
    with pytest.raises(ConfigurationError) as raised:
        broker_for(connection_to(url, **options))
    assert culprit in str(raised.value)
    assert "secret" not in str(raised.value)


@on_each_database
def test_a_topic_appears_on_first_use_as_declared_or_with_8_partitions(world):
    plain, declared = unique("plain"), unique("declared")
    topics = {declared: Topic(partitions=2, config={"retention.ms": 5})}
    broker = broker_for(Connection(alias="default", url=world.url, service="s", topics=topics))
    with contextlib.closing(broker.producer()) as world.writer:
        names = [plain, plain.upper(), declared]
        assert world.send(*(OutgoingRecord(name, b"k", b"v") for name in names)) == [None] * 3

    specs = world.admin.describe_topics(names, 60)

    found = [(specs[name].partitions, specs[name].config["retention.ms"]) for name in names]
    assert found == [(8, "604800000"), (8, "604800000"), (2, "5")]
    assert sum(each.end for each in world.admin.offset_ranges([plain], 60).values()) == 1


@on_postgres
def test_a_retention_that_is_no_number_is_refused(world):
    with pytest.raises(BrokerError, match=r"cannot have retention\.ms=a week"):
        world.topic(retention_ms="a week")


@on_each_database
def test_a_later_append_waits_for_an_earlier_one_to_commit(world):
    """F3: a reader that saw offset 1 first would never go back for offset 0."""
    partition, appended, may_commit = world.partition(), threading.Event(), threading.Event()
    member, reports = world.join(partition), []
    world.reaches(member, partition, 0)

    def slowly(log):
        Appender(connection_to(world.url)).append(
            log, [OutgoingRecord(partition.topic, None, b"A")]
        )
        appended.set()
        assert may_commit.wait(60)

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(change_log, world.broker.pool, slowly)
        assert appended.wait(60)
        producer = world.producer()
        producer.send(OutgoingRecord(partition.topic, None, b"B"), reports.append)
        assert producer.flush(0.5) == 1
        may_commit.set()
        first.result()

    assert (producer.flush(60), reports) == (0, [None])
    world.reaches(member, partition, 2)
    assert [record.value for record in member.records[partition]] == [b"A", b"B"]


@on_each_database
def test_an_append_whose_commit_went_unanswered_is_not_repeated(world, monkeypatch):
    partition, call, lost = world.partition(), pool.LogConnection.call, []

    def lose_the_answer(self, work):
        result = call(self, work)
        if threading.current_thread().name == "log-producer" and not lost:
            lost.append(work)
            raise OperationalError("server closed the connection unexpectedly")
        return result

    monkeypatch.setattr(pool.LogConnection, "call", lose_the_answer)

    assert world.send(OutgoingRecord(partition.topic, b"k", b"v")) == [None]
    assert (len(lost), span(world, partition).end) == (1, 1)


@on_each_database
def test_large_values_are_fetched_a_few_at_a_time_and_all_arrive(world, monkeypatch):
    monkeypatch.setattr("eventbus.brokers.database.records._LARGE_VALUES_BUDGET", 100_000)
    partition = world.partition()
    values = [bytes([number]) * (60_000 if number % 2 else 1) for number in range(12)]
    world.send(*(OutgoingRecord(partition.topic, None, value) for value in values))
    member = world.join(partition)

    assert len(world.until(lambda: member.records[partition])) == 5
    world.reaches(member, partition, 12)
    assert [record.value for record in member.records[partition]] == values
    assert [record.value for record in stored(world, partition)] == values


@pytest.mark.slow
@on_each_database
def test_an_expired_members_partition_moves_and_its_commit_is_refused(world):
    partition = world.partition(5)
    frozen = world.join(partition)
    world.reaches(frozen, partition, 5)
    frozen.commit(partition, 1)
    frozen.consumer._session.used_at -= 1000  # So long unused, it gets no more heartbeats.
    world.members.remove(frozen)

    successor = world.run(partition)
    wait_until(lambda: successor.offsets(partition) == [1, 2, 3, 4])

    assert frozen.consumer.confirm_ownership()[partition] < successor.assigned_at[partition]
    assert list(frozen.consumer.commit({partition: Checkpoint(5)})) == [partition]
    assert world.position(partition).committed == 1
    world.members.append(frozen)
    assert world.until(lambda: frozen.revocations) == [([partition], True)]


@on_each_database
def test_records_that_a_failover_lost_do_not_hide_those_that_take_their_offsets(world, said):
    partition = world.partition(2)
    member = world.join(partition)
    world.reaches(member, partition, 2)
    member.commit(partition, 2)
    world.write(partition, 2)
    world.reaches(member, partition, 4)
    id = member.consumer._cursors[partition].id
    sql(world, f"DELETE FROM eventbus_logrecord WHERE partition_id = {id} AND log_offset >= 2")
    sql(world, f"UPDATE eventbus_logpartition SET end_offset = 2 WHERE id = {id}")
    world.broker.pool._close_idle(unless_used=False)
    world.write(partition, 3)

    assert list(member.consumer.commit({partition: Checkpoint(4)})) == [partition]

    assert world.reaches(member, partition, 5) == [0, 1, 2, 3, 2, 3, 4]
    assert [line for line in said() if f"has lost records that {world.group} had read" in line]


@on_postgres
def test_idle_consumers_make_no_queries_and_a_notification_wakes_one(world, monkeypatch):
    partitions = [world.partition() for _ in range(3)]
    members = [world.run(each, group=unique("group")) for each in partitions]
    wait_until(lambda: all(member.ends for member in members))
    wait_until(lambda: not any(each.consumer._session.must_rebalance for each in members))
    calls, call, beats, beat = [], pool.LogConnection.call, [], Poller._heartbeat
    monkeypatch.setattr(Poller, "_heartbeat", lambda *given: beats.append(beat(*given)))
    wait_until(lambda: beats)
    monkeypatch.setattr(pool.LogConnection, "call", lambda *given: calls.append(1) or call(*given))

    wait_until(lambda: len(beats) >= 3)
    assert calls == []

    monkeypatch.setattr("eventbus.brokers.database.poller._interval", lambda sessions: 600)
    count = len(beats)
    wait_until(lambda: len(beats) > count)
    world.write(partitions[0], 1)
    wait_until(lambda: members[0].records[partitions[0]])


@on_each_database
def test_retention_deletes_what_is_old_and_handled_by_every_group(world, monkeypatch):
    monkeypatch.setattr(cleaner, "_ROWS_A_STATEMENT", 2)
    partition, for_ever = world.partition(10), world.partition(3, retention_ms=-1)
    world.admin.set_offsets("quick", {partition: 10}, 60)
    world.admin.set_offsets(world.group, {partition: 5}, 60)
    age(world, 6)
    clean(world)
    assert (span(world, partition).start, holders(world, partition)) == (0, [])

    age(world, 2)
    world.write(partition, 2)
    clean(world)
    assert span(world, partition) == OffsetRange(5, 12)
    assert holders(world, partition) == [(world.group, 7)]

    assert world.admin.forget(world.group, [], 60) == [partition.topic]
    world.admin.set_offsets("quick", {partition: 12}, 60)
    clean(world)
    assert (span(world, partition), span(world, for_ever)) == (
        OffsetRange(10, 12),
        OffsetRange(0, 3),
    )
    id = cleaner.records.partition_id(partition)
    query = f"SELECT log_offset FROM eventbus_logrecord WHERE partition_id = {id} ORDER BY 1"
    assert list(world.broker.pool.read(lambda db: db.rows(query))) == [(10,), (11,)]


@on_postgres
def test_retention_spares_a_topic_for_a_subscriber_that_has_never_run(world):
    partition = world.partition(3)
    readers = {partition.topic: ["new"]}
    age(world, 8)

    clean(world, readers)
    assert (span(world, partition).start, holders(world, partition, readers)) == (0, [("new", 3)])
    clean(world)
    assert span(world, partition).start == 3


@on_postgres
def test_retention_spares_a_partition_that_was_added_while_a_group_was_stopped(world):
    first = world.partition()
    world.admin.set_offsets(world.group, {first: 0}, 60)
    world.admin.alter_topic(TopicSpec(name=first.topic, partitions=2), 60)
    added = Partition(first.topic, 1)
    world.write(added, 3)
    age(world, 8)

    clean(world)

    assert span(world, added) == OffsetRange(0, 3)


@on_postgres
def test_a_running_member_cannot_be_forgotten(world):
    partition = world.partition(1)
    world.reaches(world.join(partition), partition, 1)

    assert world.admin.forget(world.group, [], 60) == []
    assert world.position(partition).committed == 0


@on_postgres
def test_a_reader_that_goes_back_below_the_start_says_what_it_missed(world, said):
    partition = world.partition(4)
    member = world.join(partition)
    world.reaches(member, partition, 4)
    member.commit(partition, 3)
    age(world, 8)
    clean(world)

    member.ends.clear()
    member.consumer.seek(partition, 1)

    assert world.reaches(member, partition, 4) == [0, 1, 2, 3, 3]
    assert [line for line in said() if f"missed 2 offsets of {partition}" in line]


@on_each_database
def test_compaction_keeps_each_keys_last_record_and_its_tombstone_for_a_while(world, said):
    partition = world.partition(cleanup_policy="compact")
    pairs = [(b"a", b"1"), (b"b", b"1"), (b"c", b"1"), (b"a", b"2"), (b"b", None), (b"c", b"2")]
    world.send(*(OutgoingRecord(partition.topic, *pair) for pair in pairs))
    world.admin.set_offsets(world.group, {partition: 5}, 60)

    def offsets_after_cleaning(days):
        age(world, days)
        clean(world)
        return [record.offset for record in stored(world, partition)]

    assert offsets_after_cleaning(30) == [2, 3, 4, 5]
    world.admin.set_offsets(world.group, {partition: 6}, 60)
    assert offsets_after_cleaning(0) == offsets_after_cleaning(0) == [3, 4, 5]
    assert offsets_after_cleaning(2) == [3, 5]
    assert world.reaches(world.join(partition, group="new"), partition, 6) == [3, 5]
    assert said() == []


@on_each_database
def test_a_log_that_has_moved_refuses_producers_and_consumers_and_says_where(world, request):
    partition = world.partition(2)
    member = world.join(partition)
    world.reaches(member, partition, 2)
    with pytest.raises(BrokerError, match=f"{world.group} is being consumed by"):
        world.admin.mark_moved("kafka://new:9092", 60)
    world.leave(member)

    world.admin.mark_moved("kafka://me:secret@new:9092", 60)
    request.addfinalizer(lambda: world.admin.mark_moved("", 60))

    (error,) = world.send(OutgoingRecord(partition.topic, b"k", b"v"))
    assert "has moved to kafka://new:9092, so" in str(error)
    with pytest.raises(BrokerError, match="has moved to kafka://new:9092, so"):
        world.join(partition).poll()
    assert (world.admin.moved_to(60), len(stored(world, partition))) == ("kafka://new:9092", 2)


@on_postgres
def test_a_log_of_a_newer_version_stops_a_running_consumer(world, request):
    partition = world.partition()
    world.reaches(world.join(partition), partition, 0)

    sql(world, "UPDATE eventbus_log SET version = 2")
    request.addfinalizer(lambda: sql(world, "UPDATE eventbus_log SET version = 1"))

    with pytest.raises(BrokerError, match="has version 2, and this release"):
        world.until(lambda: False)


@on_each_database
def test_rows_of_version_1_are_read(world):
    """The stored format, in literals."""

    topic, part = 332072237205005282, -6682810513257374434
    group, commit = -4464731872731712006, 4292557985141439303

    def store(db):
        db.change(
            f"INSERT INTO eventbus_logtopic (id, name, config) VALUES ({topic}, 'v1', '{{}}')"
        )
        db.change(
            "INSERT INTO eventbus_logpartition (id, topic_id, number, start_offset, end_offset, "
            "sequence, compacted_below, tombstones_below, tombstones_since) "
            f"VALUES ({part}, {topic}, 0, 7, 9, 1, 0, 0, 0)"
        )
        db.change(
            "INSERT INTO eventbus_logrecord (partition_id, log_offset, written_at, record_key, "
            f"value, headers) VALUES ({part}, 7, 5, %s, %s, %s), ({part}, 8, 6, NULL, NULL, %s)",
            [b"k", b"v", b"\x81\xa1h\xc4\x011", b"\x92\x92\xa1h\xc0\x92\xa1h\xc4\x012"],
        )
        db.change(
            "INSERT INTO eventbus_logcommit (id, group_id, group_name, partition_id, log_offset, "
            f"metadata) VALUES ({commit}, {group}, 'g', {part}, 7, 'note')"
        )

    world.broker.pool.write(store)
    partition = Partition("v1", 0)
    member = world.join(partition, group="g", start="latest")

    world.reaches(member, partition, 9)
    assert [(r.timestamp, r.key, r.value, list(r.headers)) for r in member.records[partition]] == [
        (5, b"k", b"v", [("h", b"1")]),
        (6, None, None, [("h", None), ("h", b"2")]),
    ]
    member.commit(partition, 8)
    assert (member.owned[partition].metadata, world.admin.commits(60)["g"]) == (
        "note",
        {partition: Checkpoint(8)},
    )


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "strand"])
def test_a_member_keeps_its_partition_when_its_connections_die(
    postgres, postgres_url, proxy_to, django_db_blocker, fault
):
    """F21, F44"""
    proxy = proxy_to(postgres)
    with (
        django_db_blocker.unblock(),
        log_database(f"proxied_{fault}", proxy.through(postgres_url)) as url,
        contextlib.closing(World(url)) as world,
    ):
        partition = world.partition(1)
        member = world.run(partition)
        wait_until(lambda: member.has_proof(partition))

        getattr(proxy, fault)()
        world.write(partition, 2)

        wait_until(lambda: member.offsets(partition) == [0, 1, 2] and member.has_proof(partition))
        assert member.revocations == []
