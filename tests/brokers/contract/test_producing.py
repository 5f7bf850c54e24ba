"""What is written, where, and what is reported."""

import sys
import threading
import time

import pytest
from confluent_kafka import KafkaException, Producer

from eventbus.brokers.base import BrokerError, OffsetRange, OutgoingRecord
from eventbus.core.records import Partition
from tests.brokers.brokers import everywhere, on, with_partitions
from tests.waiting import wait_until

# Of 12 partitions. test_kafka.py shows that Kafka's console producer agrees.
JAVA_PARTITIONS = {
    b"a": 4,
    b"o7": 9,
    b"o-1": 6,
    b"o-17": 11,
    b"o-170": 1,
    b"order-123456": 4,
    b"Z\xc3\xbcrich": 1,
    b"3f2b8c1e-7a41-4d0e-9c55-0b6e1d2a9f33": 5,
}
AWKWARD = [
    (b"o-17", b"{}", [("ce_type", b"order.placed"), ("content-type", b"application/json")]),
    (None, b"no key", []),
    (b"", b"", []),
    (b"tombstone", None, []),
    (b"a.b *>%\r\n\x00\xff", b"\x00\xff\r\n", []),
    (b"%", b"v", []),
    (b"k" * 5000, b"v", []),
    (b"k", b"v", [("twice", b"1"), ("twice", b"2"), ("null", None), ("empty", b"")]),
    (b"k", b"v", [("binary", b"\xff\x00"), ("lines", b"a\r\nb: c"), ("edges", b" x ")]),
    (b"k", b"v", [("Nats-Rollup", b"all"), ("Status", b"408"), ("naïve name", "é".encode())]),
]


@everywhere
def test_keys_values_and_headers_come_back_exactly(world):
    partition = world.partition()
    before = time.time()
    reports = world.send(*(OutgoingRecord(partition.topic, *each) for each in AWKWARD))
    assert reports == [None] * len(AWKWARD)
    member = world.join(partition)
    world.reaches(member, partition, len(AWKWARD))
    records = member.records[partition]
    assert [(each.key, each.value, list(each.headers)) for each in records] == AWKWARD
    assert [each.size for each in records[:4]] == [6, 6, 0, 9]
    assert before - 1 < records[0].timestamp / 1000 <= time.time()
    assert world.admin.read({partition: OffsetRange(0, 100)}, 60) == records


@with_partitions
def test_a_key_goes_where_the_java_client_sends_it(world):
    partitions = world.topic(12)
    world.send(*(OutgoingRecord(partitions[0].topic, key, b"v") for key in JAVA_PARTITIONS))
    records = world.admin.read(dict.fromkeys(partitions, OffsetRange(0, 100)), 60)
    assert {each.key: each.partition for each in records} == JAVA_PARTITIONS


@everywhere
def test_threads_share_a_producer_and_each_keeps_its_order(world):
    partition, producer, reports = world.partition(), world.producer(), []

    def send(key):
        for number in range(200):
            producer.send(OutgoingRecord(partition.topic, key, b"%d" % number), reports.append)
            producer.poll(0)

    threads = [threading.Thread(target=send, args=[key]) for key in (b"a", b"b", b"c")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert producer.flush(60) == 0
    assert reports == [None] * 600
    records = world.admin.read({partition: OffsetRange(0, 600)}, 60)
    for key in (b"a", b"b", b"c"):
        assert [int(each.value) for each in records if each.key == key] == list(range(200))


@everywhere
def test_a_record_that_is_too_large_fails_alone(world):
    topic = world.partition().topic
    small, large = OutgoingRecord(topic, b"k", b"v"), OutgoingRecord(topic, b"k", b"x" * 2_000_000)
    before, refused, after = world.send(small, large, small)
    assert (before, after) == (None, None)
    assert "too large" in str(refused)


@everywhere
def test_a_partition_that_does_not_exist_is_an_error(world):
    (error,) = world.send(OutgoingRecord(world.partition().topic, b"k", b"v", partition=7))
    assert isinstance(error, BrokerError)


@on("kafka", "nats")
def test_a_topic_that_does_not_exist_is_named(world):
    (error,) = world.send(OutgoingRecord("no-such-topic", b"k", b"v"))
    assert str(error) == 'The topic "no-such-topic" does not exist.'


@everywhere
def test_a_closed_producer_has_reported_everything_once_and_refuses_more(world):
    partition, producer, reports = world.partition(), world.producer(), []
    for _ in range(50):
        producer.send(OutgoingRecord(partition.topic, b"k", b"v"), reports.append)
    producer.close()
    assert len(reports) == 50
    producer.send(OutgoingRecord(partition.topic, b"k", b"v"), reports.append)
    assert [str(error) for error in reports[50:]] == ["The producer is closed."]


@pytest.fixture
def spoilt(kafka, open_world, monkeypatch):
    """A world, a producer with a fatal error and 21 delivery reports queued, and its reports."""
    clients, reports = [], []

    def watched(settings):
        # With this setting, any record that the broker refuses is a fatal error.
        clients.append(Producer({**settings, "enable.gapless.guarantee": True}))
        return clients[-1]

    def has_failed():
        try:
            clients[0].produce("no-such-topic", b"probe")
        except KafkaException:
            return True

    world = open_world(kafka.url)
    small, producer = world.partition(max_message_bytes=2000).topic, world.producer()
    monkeypatch.setattr("eventbus.brokers.kafka.producer.Producer", watched)
    for _ in range(20):
        producer.send(OutgoingRecord("no-such-topic", b"k", b"v"), reports.append)
    producer.send(OutgoingRecord(small, b"k", b"x" * 5000), reports.append)
    wait_until(has_failed)
    return world, producer, reports


@pytest.mark.parametrize("call", ["flush", "poll", "close"])
def test_a_fatal_error_among_delivery_reports_loses_no_report(spoilt, call):
    """F36"""
    _, producer, reports = spoilt
    if call == "close":
        producer.close()
    else:
        wait_until(lambda: not getattr(producer, call)(1) and len(reports) >= 21, 20)
    assert [isinstance(report, BrokerError) for report in reports] == [True] * 21


@pytest.mark.parametrize("flushed", [True, False])
def test_the_next_record_after_a_fatal_error_is_sent(spoilt, flushed):
    """F36"""
    (world, producer, reports), later = spoilt, []
    if flushed:
        assert producer.flush(60) == 0
    producer.send(OutgoingRecord(world.partition().topic, b"k", b"v"), later.append)
    assert producer.flush(60) == 0
    assert (len(reports), later) == (21, [None])


@on("kafka")
def test_a_report_that_raises_costs_no_other_report(world):
    """F36"""
    topic, producer, reports = world.partition().topic, world.producer(), []
    producer.send(OutgoingRecord(topic, b"k", b"v"), lambda error: 1 / 0)
    for _ in range(20):
        producer.send(OutgoingRecord(topic, b"k", b"v"), reports.append)
    with pytest.raises(ZeroDivisionError):
        producer.flush(60)
    assert (producer.flush(60), reports) == (0, [None] * 20)


FORKING = """
import gc, os, sys
from eventbus.brokers.base import Membership, OutgoingRecord
from tests.brokers.world import Member, World

world, topic = World(sys.argv[1]), sys.argv[2]
producer = world.broker.producer()
member = Member(world.broker, Membership(group=world.group, topics=[topic]))

def send(value):
    reports = []
    producer.send(OutgoingRecord(topic, b"k", value), reports.append)
    assert (producer.flush(60), reports) == (0, [None])
    assert world.admin.offset_ranges([topic], 60)

send(b"before")
if (child := os.fork()) == 0:
    send(b"child")
    member.consumer.close()
    del member, producer, world
    gc.collect()
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
send(b"after")
while sum(map(len, member.records.values())) < 3:
    member.poll()
member.consumer.close()
"""


@pytest.mark.parametrize("service", ["kafka", "nats"])
def test_a_forked_child_sends_and_exits_without_harming_its_parents_clients(
    service, request, open_world, spawn
):
    url = request.getfixturevalue(service).url
    world = open_world(url)
    topic = world.partition().topic
    assert spawn([sys.executable, "-c", FORKING, url, topic]).wait() == 0
    records = world.admin.read({Partition(topic, 0): OffsetRange(0, 10)}, 60)
    assert [each.value for each in records] == [b"before", b"child", b"after"]
