"""What is written, where, and what is reported."""

import sys
import threading
import time

from eventbus.brokers.base import BrokerError, OffsetRange, OutgoingRecord
from eventbus.core.records import Partition
from tests.brokers.brokers import everywhere, supporting, with_partitions

# Of 12 partitions. kafka/test_consumer.py shows that Kafka's console producer agrees.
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


@everywhere
def test_a_closed_producer_has_reported_everything_once_and_refuses_more(world):
    partition, producer, reports = world.partition(), world.producer(), []
    for _ in range(50):
        producer.send(OutgoingRecord(partition.topic, b"k", b"v"), reports.append)
    producer.close()
    assert len(reports) == 50
    producer.send(OutgoingRecord(partition.topic, b"k", b"v"), reports.append)
    assert [str(error) for error in reports[50:]] == ["The producer is closed."]


FORKING = """
import django, gc, os, sys
django.setup()
from eventbus.brokers.base import Membership, OutgoingRecord
from tests.brokers.brokers import world_on
from tests.brokers.world import Member

world, topic = world_on(sys.argv[1], sys.argv[2]), sys.argv[3]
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


@supporting(across_processes=True)
def test_a_forked_child_sends_and_exits_without_harming_its_parents_clients(world, request, spawn):
    name, topic = request.node.callspec.params["world"], world.partition().topic
    assert spawn([sys.executable, "-c", FORKING, name, world.url, topic]).wait() == 0
    records = world.admin.read({Partition(topic, 0): OffsetRange(0, 10)}, 60)
    assert [each.value for each in records] == [b"before", b"child", b"after"]
