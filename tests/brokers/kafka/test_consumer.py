"""What only Kafka does: holes, retention, and other clients."""

import itertools
from unittest import mock

import pytest
from confluent_kafka import OFFSET_BEGINNING, Producer, TopicPartition

from eventbus.brokers.base import BrokerUnavailable, OffsetRange, OutgoingRecord, TopicSpec
from eventbus.brokers.kafka import admin as kafka_admin
from eventbus.brokers.kafka import topic_watcher
from eventbus.brokers.kafka.messages import group_by_partition
from eventbus.brokers.shortcuts import Shortcuts
from eventbus.core import metadata
from eventbus.core.records import Partition
from tests.brokers.brokers import on, on_both_kafka_protocols
from tests.brokers.contract.test_producing import JAVA_PARTITIONS
from tests.brokers.raw_kafka import write_with_headers
from tests.brokers.world import unique
from tests.waiting import wait_until

on_kafka = on("kafka")


def transactional_producer(kafka):
    producer = Producer({"bootstrap.servers": kafka.bootstrap, "transactional.id": unique("tx")})
    producer.init_transactions(60)
    return producer


def write_in_transaction(producer, partition, *values):
    producer.begin_transaction()
    for value in values:
        producer.produce(partition.topic, value)
    assert producer.flush(60) == 0


def delete_below(kafka, partition, offset):
    admin = kafka.admin()
    for future in admin.delete_records([TopicPartition(*partition, offset)]).values():
        future.result(60)


def delete_topic(world, kafka, topic):
    admin = kafka.admin()
    admin.delete_topics([topic])[topic].result(60)
    wait_until(lambda: not world.admin.offset_ranges([topic], 60))


@on_kafka
def test_aborted_records_are_not_read_and_the_end_is_past_the_last_marker(world, kafka, said):
    partition, producer = world.partition(), transactional_producer(kafka)
    write_in_transaction(producer, partition, b"kept", b"kept")
    producer.commit_transaction(60)
    write_in_transaction(producer, partition, b"aborted")
    producer.abort_transaction(60)
    write_in_transaction(producer, partition, b"kept")
    producer.commit_transaction(60)
    member = world.join(partition)
    assert world.reaches(member, partition, 7) == [0, 1, 5]
    member.commit(partition, 7)
    assert world.position(partition).lag == 0
    assert [each.offset for each in world.admin.read({partition: OffsetRange(0, 7)}, 60)] == [
        0,
        1,
        5,
    ]
    assert said() == []


@on_kafka
def test_an_open_transaction_is_not_lag_and_a_commit_inside_it_is_no_reset(world, kafka):
    partition, producer = world.partition(2), transactional_producer(kafka)
    write_in_transaction(producer, partition, b"open", b"open")
    assert world.admin.offset_ranges([partition.topic], 60) == {partition: OffsetRange(0, 2)}
    world.admin.set_offsets(world.group, {partition: 3}, 60)
    assert world.position(partition).lag == 0
    member = world.join(partition)
    world.until(lambda: member.owned)
    producer.commit_transaction(60)
    assert world.reaches(member, partition, 5) == [3]


@on_kafka
def test_a_compacted_log_is_read_to_its_end_without_alarm(world, said):
    partition = world.partition(
        cleanup_policy="compact", min_cleanable_dirty_ratio=0, max_compaction_lag_ms=100
    )
    keys = [b"a", b"b", b"c", b"c", b"c", b"c", b"d", b"d", b"d", b"d"]
    world.send(*(OutgoingRecord(partition.topic, key, b"v") for key in keys))
    written = itertools.count(11)

    def compacted():
        # Only a write closes the segment that is to be cleaned.
        world.write(partition, 1)
        end = next(written)
        return len(world.admin.read({partition: OffsetRange(0, 10)}, 60)) == 4 and end

    end = wait_until(compacted, interval=0.3)
    assert world.reaches(world.join(partition), partition, end)[:4] == [0, 1, 5, 9]
    assert said() == []


@on_kafka
def test_a_commit_below_the_logs_start_resumes_there_and_counts_the_loss(world, kafka, said):
    partition = world.partition(10)
    first = world.join(partition)
    world.until(lambda: first.owned)
    first.commit(partition, 2, "stale")
    world.leave(first)
    delete_below(kafka, partition, 7)
    assert world.position(partition).lag == 3
    second = world.join(partition)
    assert world.reaches(second, partition, 10) == [7, 8, 9]
    assert (second.owned[partition].offset, second.owned[partition].metadata) == (7, "")
    (line,) = said()
    assert line.startswith(f"{world.group} missed 5 offsets of {partition}: 2 to 6 were deleted")


@on_kafka
@pytest.mark.parametrize(("start", "rest"), [(7, [7, 8, 9]), (10, [])])
def test_retention_overtaking_a_running_member_is_counted(world, kafka, said, start, rest):
    partition = world.partition(2)
    member = world.join(partition)
    world.reaches(member, partition, 2)
    member.consumer.pause(partition)
    world.write(partition, 8)
    delete_below(kafka, partition, start)
    member.consumer.resume(partition)
    assert world.reaches(member, partition, 10) == [0, 1, *rest]
    (line,) = said()
    assert line.startswith(f"{world.group} missed {start - 2} offsets of {partition}")


@on_both_kafka_protocols
def test_a_topic_recreated_under_a_member_is_read_from_its_beginning(world, kafka):
    partition = world.partition(5)
    member = world.join(partition)
    world.reaches(member, partition, 5)
    member.commit(partition, 5)
    admin = kafka.admin()
    admin.delete_topics([partition.topic])[partition.topic].result(60)
    wait_until(lambda: not world.admin.describe_topics([partition.topic], 60))
    world.topic(name=partition.topic)
    world.write(partition, 2)
    assert world.reaches(member, partition, 2) == [0, 1, 2, 3, 4, 0, 1]


@on_both_kafka_protocols
def test_a_topic_recreated_and_filled_behind_a_members_back_is_read_from_its_beginning(
    world, kafka, monkeypatch
):
    """F15. The member's repeated commit lands on the new topic, where it looks valid."""
    monkeypatch.setattr(topic_watcher, "_CHECK_INTERVAL", 0.2)
    partition = world.partition(5)
    member = world.join(partition)
    world.reaches(member, partition, 5)
    member.commit(partition, 5)
    old_id = member.owned[partition].log_id
    # A fetch that found the new log still empty would give the change away.
    member.consumer.pause(partition)
    member.poll()
    delete_topic(world, kafka, partition.topic)
    world.topic(name=partition.topic)
    world.writer = world.producer()
    world.write(partition, 8)
    member.commit(partition, 5)

    world.until(lambda: any(each.log_id != old_id for each in member.owned.values()))

    assert member.owned[partition].offset == 0
    assert world.reaches(member, partition, 8)[-8:] == [0, 1, 2, 3, 4, 5, 6, 7]


@on_kafka
@pytest.mark.parametrize("question", ["describe_topics", "offset_ranges"])
def test_a_topic_deleted_between_two_requests_is_left_out(world, kafka, monkeypatch, question):
    doomed, kept = world.partition().topic, world.partition().topic
    list_topics = kafka_admin.list_topics

    def list_and_delete(call, names):
        listed = list_topics(call, names)
        monkeypatch.undo()
        delete_topic(world, kafka, doomed)
        return listed

    monkeypatch.setattr(kafka_admin, "list_topics", list_and_delete)

    answer = getattr(world.admin, question)([doomed, kept], 60)

    assert list(answer) in ([kept], [Partition(kept, 0)])


@on_both_kafka_protocols
def test_partitions_added_to_a_begun_topic_are_one_warning_that_keys_have_moved(world, said):
    """F50"""
    old = world.partition(2)
    first = world.join(old)
    world.reaches(first, old, 2)
    assert said() == []

    world.admin.alter_topic(TopicSpec(name=old.topic, partitions=3), 60)
    world.until(lambda: len(first.owned) == 3)
    world.leave(first)
    second = world.join(old)
    world.until(lambda: len(second.owned) == 3)

    assert said() == [
        f'"{old.topic}" has gained partitions since {world.group} began it: {old.topic}[1], '
        f"{old.topic}[2]. Keys have moved, so an aggregate's new events may overtake its older "
        "ones until the older partitions have caught up."
    ]


@on_both_kafka_protocols
def test_commits_carry_the_leader_epoch_and_so_do_repeated_ones(world, kafka):
    """F37. The group begins with a commit that has none."""
    partition = world.partition(5)
    world.admin.set_offsets(world.group, {partition: 1}, 60)

    def stored():
        return [(each.offset, each.leader_epoch) for each in kafka.commits(world.group)]

    assert stored() == [(1, None)]
    member = world.join(partition)
    assert world.reaches(member, partition, 5) == [1, 2, 3, 4]
    member.commit(partition, 3)
    assert stored() == [(3, 0)]
    for _ in range(2):
        world.until(member.consumer.confirm_ownership)
    assert stored() == [(3, 0)]


@on_both_kafka_protocols
def test_nothing_is_fetched_until_the_look_ups_succeed(world, monkeypatch, said):
    partition = world.partition(5)
    world.admin.set_offsets(world.group, {partition: 3}, 60)
    failures = []

    def refuse(*arguments):
        failures.append(arguments)
        raise BrokerUnavailable("The coordinator is loading.")

    with monkeypatch.context() as patch:
        patch.setattr(world.admin, "commits", refuse)
        member = world.join(partition)
        world.until(lambda: len(failures) >= 3)
        assert member.owned == {}
    assert world.reaches(member, partition, 5) == [3, 4]
    assert said() == [
        f"{world.group} cannot start yet. The coordinator is loading. Retrying.",
        f"{world.group} is consuming now.",
    ]


@on_both_kafka_protocols
def test_a_missing_topic_is_one_line_for_all_members_and_one_when_it_comes(world, said):
    partition = Partition(unique("late"), 0)
    members = [world.join(partition, group=unique("group")) for _ in range(2)]
    world.until(said)
    world.topic(name=partition.topic)
    world.write(partition, 1)
    world.until(lambda: all(each.offsets(partition) == [0] for each in members) and said()[1:])
    assert said() == [
        f'The topic "{partition.topic}" does not exist yet. Waiting for it. To create it, declare '
        'it in the "TOPICS" of EVENTBUS and run "manage.py eventbus topics apply".',
        f'The topic "{partition.topic}" is there now.',
    ]


def test_a_member_that_stops_polling_loses_its_partitions_and_gets_them_back(open_world, kafka):
    world = open_world(kafka.url, **{"max.poll.interval.ms": 1500})
    partition = world.partition(3)
    member = world.join(partition)
    world.reaches(member, partition, 3)
    admin = kafka.admin()
    wait_until(
        lambda: not admin.describe_consumer_groups([world.group])[world.group].result(60).members
    )
    world.until(lambda: member.revocations)
    assert member.revocations[0] == ([partition], True)
    assert world.reaches(member, partition, 3)[:6] == [0, 1, 2, 0, 1, 2]


def test_an_eager_strategy_works_for_a_group_that_already_uses_one(open_world, kafka):
    options = {"partition.assignment.strategy": "range", "heartbeat.interval.ms": 100}
    world = open_world(kafka.url, **options)
    partitions = world.topic(2)
    first = world.join(*partitions)
    world.until(lambda: first.owned)
    second = world.join(*partitions)
    world.until(lambda: len(first.owned) == len(second.owned) == 1)
    for member in (first, second):
        (partition,) = member.owned
        world.write(partition, 2)
        assert world.reaches(member, partition, 2) == [0, 1]


@on_kafka
def test_the_java_producer_picks_the_partitions_that_the_contract_expects(world, kafka):
    partitions = world.topic(12)
    kafka.run_tool(
        "org.apache.kafka.tools.ConsoleProducer",
        *("--bootstrap-server", kafka.bootstrap, "--topic", partitions[0].topic),
        *("--property", "parse.key=true"),
        input="".join(f"{key.decode()}\tv\n" for key in JAVA_PARTITIONS),
    )
    records = world.admin.read(dict.fromkeys(partitions, OffsetRange(0, 100)), 60)
    assert {each.key: each.partition for each in records} == JAVA_PARTITIONS


@on_kafka
def test_a_header_name_that_is_not_utf_8_does_not_stop_the_partition(world, kafka):
    partition = world.partition(100)
    write_with_headers(kafka, partition.topic, [(b"a", b"1"), (b"\xff", b"2"), (b"c", b"3")])
    write_with_headers(kafka, partition.topic, [(b"\xff", b"4")])
    member = world.join(partition)
    world.reaches(member, partition, 102)
    headers = [list(each.headers) for each in member.records[partition][100:]]
    assert headers == [[("a", b"1"), ("c", b"3")], []]


@on_kafka
def test_nothing_is_left_out_where_the_commit_lists_finished_offsets(world):
    """The engine trusts that list only if it sees the record at the level, and no rewind."""
    partition = world.partition()
    headers = [("ce_type", b"other"), ("content-type", b"application/json")]
    unwanted = OutgoingRecord(partition.topic, b"key", b"{}", headers)
    shortcuts = Shortcuts({partition.topic: {(b"other", b"application/json")}})

    def finished(level, *ranges):
        return metadata.encode(level, metadata.FinishedOffsets(ranges, 1), 1000)

    world.send(*[unwanted] * 3)
    first = world.join(partition)
    world.reaches(first, partition, 3)
    first.commit(partition, 0, finished(0, range(1, 3)))
    world.leave(first)

    member = world.join(partition)
    member.consumer.take_shortcuts(shortcuts)
    assert world.reaches(member, partition, 3) == [0, 1, 2]
    world.send(*[unwanted] * 3)
    assert world.reaches(member, partition, 6) == [0, 1, 2]

    member.commit(partition, 3, finished(3, range(4, 6)))
    member.consumer.seek(partition, 3)
    member.ends.clear()
    assert world.reaches(member, partition, 6) == [0, 1, 2, 3, 4, 5]


def test_a_needed_record_is_kept_although_its_type_is_found_unwanted_during_the_poll():
    partition, unwanted = Partition("orders", 0), {}

    def headers():
        unwanted[b"other", b"application/json"] = "other"
        return [("ce_type", b"other"), ("content-type", b"application/json")]

    answers = {"error": None, "topic": "orders", "partition": 0, "offset": 0, "key": None}
    message = mock.MagicMock(**{f"{name}.return_value": each for name, each in answers.items()})
    message.headers = headers
    shortcuts = Shortcuts({"orders": unwanted})
    batch = group_by_partition([message], pytest.fail, shortcuts, lambda _: True)[partition]
    assert (len(batch.records), batch.left_out) == (1, [])


@on_both_kafka_protocols
def test_a_reset_that_librdkafka_makes_late_after_a_rebalance_repeats_nothing(world, caplog):
    partitions = world.topic(2)
    for partition in partitions:
        world.write(partition, 3)
    first = world.join(*partitions)
    world.until(lambda: len(first.ends) == 2)
    second = world.join(*partitions)
    world.until(lambda: len(second.ends) == 1)
    (kept,) = first.owned
    world.write(kept, 1)
    world.reaches(first, kept, 4)

    # What its answer to the question of the log's start does, if it comes after our seek.
    first.consumer._client.seek(TopicPartition(*kept, OFFSET_BEGINNING))
    world.write(kept, 1)

    assert world.reaches(first, kept, 5) == [0, 1, 2, 3, 4]
    assert "past the log's end" not in caplog.text
