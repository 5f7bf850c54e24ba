"""How many clients a process makes, and how much each of them fetches."""

import gc
import os
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from eventbus.brokers.kafka import commit_readers, fetch_turns, settings
from eventbus.brokers.kafka.messages import PartitionBatch, PollSizer
from eventbus.core.records import Partition
from tests.brokers.brokers import on, on_both_kafka_protocols
from tests.brokers.world import unique
from tests.waiting import wait_until


@pytest.fixture
def clients(monkeypatch):
    """The kind of each client that has been made, and a weak reference to it."""
    made, build = [], settings.ClientSettings.build

    def note(self, kind, *arguments):
        client = build(self, type(kind.__name__, (kind,), {}), *arguments)
        made.append((kind.__name__, weakref.ref(client)))
        return client

    monkeypatch.setattr(settings.ClientSettings, "build", note)
    return made


def living(clients, kind):
    gc.collect()
    return sum(name == kind and client() is not None for name, client in clients)


@on_both_kafka_protocols
def test_ten_members_and_their_lag_take_ten_consumers_and_one_admin_client(clients, world):
    partition = world.partition(3)
    groups = [unique("group") for _ in range(10)]
    members = [world.run(partition, group=group) for group in groups]
    wait_until(lambda: all(each.has_proof(partition) for each in members))

    positions = world.admin.positions({group: [partition.topic] for group in groups}, 60)

    assert [(each.committed, each.lag) for each in positions] == [(0, 3)] * 10
    wait_until(lambda: living(clients, "Consumer") == 10, 5, lambda: living(clients, "Consumer"))
    assert living(clients, "AdminClient") == 1


@on("kafka")
def test_lag_is_read_by_a_passing_client_while_the_member_gives_no_answer(
    clients, world, monkeypatch
):
    partition = world.partition(3)
    member = world.join(partition)
    world.reaches(member, partition, 3)
    member.commit(partition, 2)
    monkeypatch.setattr(commit_readers, "member_epoch", lambda client: -1)

    assert world.position(partition).committed == 2
    wait_until(lambda: living(clients, "Consumer") == 1, 5)


@on("kafka")
def test_the_reader_of_a_group_without_a_member_here_is_kept_only_while_it_is_used(
    clients, world, monkeypatch
):
    partition = world.partition(3)
    assert [world.position(partition).lag for _ in range(2)] == [3, 3]
    assert [name for name, _ in clients].count("Consumer") == 1

    monkeypatch.setattr(commit_readers, "_OUTSIDER_KEPT_FOR", 0)
    world.admin.positions({unique("group"): [partition.topic]}, 60)

    first = next(client for name, client in clients if name == "Consumer")
    wait_until(lambda: first() is None, 5)


def write(kafka, partition, count, value, **options):
    producer = Producer(
        {"bootstrap.servers": kafka.bootstrap, "enable.idempotence": True} | options
    )
    for _ in range(count):
        producer.produce(partition.topic, value, partition=partition.number)
    assert producer.flush(60) == 0


def test_a_fetch_holds_few_events_that_are_large_once_decompressed(open_world, kafka):
    """librdkafka queues a fetch only when it has decompressed all of it."""
    world = open_world(kafka.url)
    partition = world.partition()
    write(kafka, partition, 60, b"x" * 900_000, **{"compression.type": "gzip"})
    client = Consumer(world.broker._settings.consumer(world.group))
    client.assign([TopicPartition(*partition, 0)])

    first = client.poll(60)
    queued = client.consume(100, 0)
    client.close()

    assert len(first) == 900_000
    assert 1 < len(queued) < 45


def test_a_poll_takes_about_8_mb_of_large_messages():
    sizer = PollSizer(settings._CONSUMER)
    assert sizer.next_size(900_000) == 9
    sizer.took([b"x" * 900_000] * 9)
    assert sizer.next_size(0) == 9
    sizer.took([b"x" * 400] * 9)
    assert sizer.next_size(400) >= 500


def test_backlogs_take_turns_but_nobody_waits_for_a_turn_that_has_stalled(monkeypatch):
    monkeypatch.setattr(fetch_turns, "_LONGEST_WAIT", 600)
    turns, order = fetch_turns.BacklogTurns(), []

    def poll(name):
        with turns.take():
            order.append(name)

    def polling(name):
        thread = threading.Thread(target=poll, args=[name], daemon=True)
        thread.start()
        return thread

    monkeypatch.setattr(fetch_turns, "_STALLED_AFTER", 600)
    with turns.take():
        second = polling("second")
        second.join(0.05)
        order.append("first")
    second.join(20)
    monkeypatch.setattr(fetch_turns, "_STALLED_AFTER", 0)
    with turns.take():
        polling("beside a stalled one").join(20)
        assert order == ["first", "second", "beside a stalled one"]


def test_the_fetch_limits_make_room_for_options_that_raise_them(open_world, kafka):
    def limits(**options):
        found = open_world(kafka.url, **options).broker._settings.consumer("group")
        Consumer(found).close()
        return found.get("max.partition.fetch.bytes"), found.get("fetch.max.bytes")

    assert limits() == (32_768, 1_048_576)
    assert limits(**{"message.max.bytes": 5_000_000}) == (32_768, 5_000_000)
    assert limits(**{"max.partition.fetch.bytes": 2_000_000}) == (2_000_000, None)
    assert limits(**{"fetch.message.max.bytes": 2_000_000}) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("poll", "options"),
    [
        (10, {"queued.min.messages": 100}),
        # In these, each poll empties the queue that one fetch has filled.
        (500, {"queued.min.messages": 20}),
        (500, {"queued.max.messages.kbytes": 20}),
    ],
    ids=str,
)
def test_a_backlog_that_is_read_slowly_does_not_keep_the_other_partitions_waiting(
    open_world, kafka, monkeypatch, poll, options
):
    monkeypatch.setattr(fetch_turns, "_TURN", 0.1)
    monkeypatch.setattr(PollSizer, "next_size", lambda self, first_bytes: poll)
    world = open_world(kafka.url, **options)
    partitions = world.topic(3)
    for partition in partitions:
        write(kafka, partition, 2000, os.urandom(1000), **{"batch.size": 50_000, "linger.ms": 500})
    member = world.join(*partitions)

    def read():
        # A slow reader, so that the queue is full after each fetch.
        time.sleep(0.005 if poll == 10 else 0.025)
        return sorted(len(member.records[each]) for each in partitions)

    world.until(lambda: read()[-1] >= 1500)
    assert read()[0] > 100

    for partition in partitions:
        assert world.reaches(member, partition, 2000) == list(range(2000))


def test_a_rest_outlasts_a_poll_that_takes_only_the_end_of_a_fetch(monkeypatch):
    now, (first, second, third) = 0, (Partition("orders", number) for number in range(3))
    monkeypatch.setattr(fetch_turns, "time", SimpleNamespace(monotonic=lambda: now))
    turns = fetch_turns.FetchTurns(lambda: {first, second, third})
    for now, served, is_full in [  # noqa: B007
        (0, first, True),
        (1, first, True),
        (1.5, second, True),
        (1.6, second, False),
        (2, second, True),
    ]:
        turns.polled({served: PartitionBatch(records=[None])}, is_full=is_full)
    assert turns.resting == {first, second}
