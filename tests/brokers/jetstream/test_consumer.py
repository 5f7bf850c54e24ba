"""What only JetStream does: single acks, leases, redelivery, and bad links."""

import asyncio
import base64
import contextlib
import json
import random
import shutil
import threading

import nats as nats_py
import pytest

from eventbus.brokers.base import BrokerUnavailable, OutgoingRecord
from eventbus.brokers.jetstream.wire import name_of
from eventbus.core.records import Checkpoint, Partition
from tests.brokers.world import unique
from tests.services import Nats
from tests.services.proxy import Proxy
from tests.waiting import wait_until


@pytest.fixture
def direct(open_world, nats):
    return open_world(nats.url)


@pytest.fixture
def proxied(nats):
    """`proxied(**options)` gives a Proxy. Ask for it first, so that it is closed last."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Proxy(nats, **options)))


def ask(service, subject, body=b"", headers=None):
    """One request from a plain nats-py client."""

    async def request():
        async with await nats_py.connect(service.url) as client:
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            return json.loads((await client.request(subject, data, 60, headers=headers)).data)

    answer = asyncio.run(request())
    assert "error" not in answer
    return answer


def durable(service, world, partition):
    path = f"{name_of(partition.topic)}.{name_of(world.group)}"
    return ask(service, f"$JS.API.CONSUMER.INFO.{path}")


def stream_call(service, verb, partition, body=b""):
    return ask(service, f"$JS.API.STREAM.{verb}.{name_of(partition.topic)}", body)


def test_the_next_owner_gets_only_what_was_unfinished_before_anything_new(direct):
    partition = direct.partition(10)
    first = direct.join(partition)
    direct.reaches(first, partition, 10)
    first.commit(partition, 3, finished=[9, 4, 5, 8])
    direct.leave(first)
    direct.write(partition, 2)
    assert (direct.position(partition).committed, direct.position(partition).lag) == (3, 5)
    second = direct.join(partition)
    assert direct.reaches(second, partition, 12) == [3, 6, 7, 10, 11]
    second.commit(partition, 12)
    wait_until(lambda: direct.position(partition).lag == 0)


def test_more_is_inherited_than_the_buffer_holds(open_world, nats):
    world = open_world(nats.url, buffer_size=50)
    partition = world.partition(1000)
    first = world.join(partition)
    world.reaches(first, partition, 1000)
    first.commit(partition, 0, finished=range(1, 1000, 2))
    world.leave(first)
    world.write(partition, 1)
    assert world.reaches(world.join(partition), partition, 1001) == list(range(0, 1001, 2))


def test_an_owner_that_is_cut_off_is_replaced_and_knows_it_first(proxied, open_world, nats, direct):
    proxy = proxied()
    world = open_world(proxy.url, lease=2)
    partition = direct.partition(4)
    owner = world.join(partition, group=direct.group)
    world.reaches(owner, partition, 4)
    proxy.refusing = True
    proxy.cut()
    direct.write(partition, 1)
    assert direct.reaches(direct.join(partition), partition, 5) == [0, 1, 2, 3, 4]
    assert list(owner.consumer.commit({partition: Checkpoint(4)})) == [partition]
    proxy.refusing = False
    world.until(lambda: owner.revocations)
    assert (owner.revocations, owner.offsets(partition)) == ([([partition], True)], [0, 1, 2, 3])


def test_slow_and_buffered_messages_are_kept_alive(proxied, open_world, nats, direct):
    proxy = proxied()
    world = open_world(proxy.url, ack_wait=2)
    partition = direct.partition(1)
    member = world.join(partition)
    world.reaches(member, partition, 1)
    member.consumer.pause(partition)
    direct.write(partition, 1)
    world.until(lambda: proxy.from_clients.count(b"+WPI") >= 12)
    assert durable(nats, world, partition)["delivered"]["consumer_seq"] == 2


def test_max_pending_bounds_the_unacked_and_one_slow_message_stalls_no_other(direct, nats):
    partition = direct.partition(500)
    member = direct.join(partition, max_pending=20)
    direct.until(lambda: len(member.records[partition]) >= 20)
    info = durable(nats, direct, partition)
    assert (info["config"]["max_ack_pending"], info["num_ack_pending"]) == (20, 20)

    def finish_all_but_the_first():
        member.commit(partition, 0, finished=member.offsets(partition)[1:])
        return direct.position(partition).lag == 1

    direct.until(finish_all_but_the_first)
    assert member.offsets(partition) == list(range(500))


def test_steady_acks_ask_for_the_next_message(proxied, open_world, direct):
    proxy = proxied()
    world = open_world(proxy.url, buffer_size=100)
    partition = direct.partition(1000)
    member = world.join(partition, max_pending=20)

    def finish():
        if member.owned:
            member.commit(partition, len(member.records[partition]))
        return len(member.records[partition]) == 1000

    world.until(finish)
    # A stall of two seconds would let the requests expire, and cost a pull.
    assert proxy.from_clients.count(b"+NXT") > 800
    assert proxy.from_clients.count(b"CONSUMER.MSG.NEXT") < 6


def test_a_pull_that_is_lost_on_a_live_connection_is_replaced(proxied, open_world, direct):
    proxy, dropped = proxied(), []
    proxy.drop = lambda data: b"MSG.NEXT" in data and not dropped and not dropped.append(data)
    world = open_world(proxy.url)
    partition = direct.partition(2)
    assert world.reaches(world.join(partition), partition, 2) == [0, 1]
    assert dropped


def test_an_expired_pull_is_followed_by_a_longer_one_that_delivers(proxied, open_world, direct):
    proxy = proxied()
    world = open_world(proxy.url)
    partition = direct.partition()
    member = world.join(partition)
    world.until(lambda: b'{"batch":1000,"expires":2500000000' in proxy.from_clients)
    direct.write(partition, 1)
    assert world.reaches(member, partition, 1) == [0]


@pytest.mark.slow
def test_20_000_events_cross_a_slow_link_that_keeps_being_cut(proxied, open_world, direct):
    chance = random.Random(7)
    proxy = proxied(delay=0.005, cut_after=lambda: chance.randint(2_000, 600_000))
    world = open_world(proxy.url, lease=60, delivery_timeout=120)
    (partition,) = direct.topic()
    member, producer, reports = world.join(partition, group=direct.group), world.producer(), []
    for number in range(20_000):
        record = OutgoingRecord(partition.topic, b"o-%d" % (number % 500), b"%d" % number)
        producer.send(record, reports.append)
    done = 0

    def finish_out_of_order():
        nonlocal done
        fresh = list(range(done, len(member.records[partition])))
        chance.shuffle(fresh)
        member.consumer.commit({partition: Checkpoint(done, finished=fresh)})
        done += len(fresh)
        return done >= 20_000

    world.until(finish_out_of_order, timeout=240)
    assert [int(each.value) for each in member.records[partition]] == list(range(20_000))
    assert (producer.flush(60), reports) == (0, [None] * 20_000)
    wait_until(lambda: direct.position(partition).lag == 0)
    assert direct.position(partition).offset_range.end == 20_000
    assert member.revocations == []
    assert proxy.cuts >= 20


def test_a_server_that_is_killed_is_one_line_each_way_and_nothing_is_repeated(
    private_nats, open_world, said
):
    world = open_world(private_nats.url, lease=120)
    world.writer = world.producer()
    partition = world.partition(3)
    member = world.join(partition)
    world.reaches(member, partition, 3)

    private_nats.kill()
    member.commit(partition, 2)
    world.until(said)
    with pytest.raises(BrokerUnavailable, match="is unreachable"):
        world.admin.offset_ranges([partition.topic], 60)
    private_nats.start()

    world.write(partition, 2)
    assert world.reaches(member, partition, 5) == [0, 1, 2, 3, 4]
    wait_until(lambda: world.position(partition).lag == 3)
    down, up = said()
    assert down.startswith(f"NATS at {private_nats.address} is unreachable: ")
    assert up == f"NATS at {private_nats.address} is reachable again."


def test_the_first_owner_after_a_restart_keeps_its_place(private_nats, open_world, said):
    world = open_world(private_nats.url)
    world.writer = world.producer()
    partition = world.partition(2)
    first = world.join(partition)
    world.reaches(first, partition, 2)
    first.commit(partition, 2)
    world.leave(first)
    private_nats.restart()
    world.write(partition, 1)

    second = world.join(partition)
    assert world.reaches(second, partition, 3) == [2]
    assert (second.revocations, [line for line in said() if world.group in line]) == ([], [])


def test_a_server_without_jetstream_is_one_line_each_way(private_nats, open_world, said):
    world = open_world(private_nats.url, lease=120)
    world.writer = world.producer()
    partition = world.partition(1)
    member = world.join(partition)
    world.reaches(member, partition, 1)

    def about_the_group():
        return [line for line in said() if line.startswith(world.group)]

    private_nats.arguments = ["-js=false"]
    private_nats.restart()
    world.until(about_the_group)
    private_nats.arguments = []
    private_nats.restart()

    world.write(partition, 1)
    assert world.reaches(member, partition, 2) == [0, 1]
    down, *_, up = about_the_group()
    assert "JetStream is not running" in down
    assert up == f'{world.group} can consume "{partition.topic}" now.'


@contextlib.contextmanager
def forgetting(server, pattern, copy):
    """The server stops, and loses what was written meanwhile to the folder of that pattern."""
    server.stop()
    (folder,) = server.folder.glob(f"jetstream/*/streams/{pattern}")
    shutil.copytree(folder, copy)
    server.start()
    yield
    server.stop()
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)
    server.start()


def test_acks_that_a_server_forgot_are_not_left_to_be_repeated_after_later_events(
    private_nats, open_world, tmp_path
):
    world = open_world(private_nats.url, lease=120, ack_wait=600)
    world.writer = world.producer()
    partition = world.partition(3)
    member = world.join(partition)
    world.reaches(member, partition, 3)
    with forgetting(private_nats, "topic*/obs", tmp_path / "copy"):
        member.commit(partition, 2)
        wait_until(lambda: not member.consumer._topics[partition].owes_acks)
    member.commit(partition, 3)
    world.leave(member)

    assert world.reaches(world.join(partition), partition, 3) == []


@pytest.mark.parametrize("written", [1, 4])
@pytest.mark.parametrize("lost", ["topic*", "topic*/msgs"], ids=["restored", "cut-short"])
def test_new_events_in_the_place_of_those_that_a_server_lost_are_handled(
    private_nats, open_world, tmp_path, said, lost, written
):
    direct = open_world(private_nats.url)
    direct.writer = direct.producer()
    partition = direct.partition(2)
    with contextlib.closing(Proxy(private_nats)) as proxy:
        world = open_world(proxy.url, lease=120)
        member = world.join(partition)
        world.reaches(member, partition, 2)
        with forgetting(private_nats, lost, tmp_path / "copy"):
            direct.write(partition, 3)
            world.reaches(member, partition, 5)
            member.commit(partition, 5)
            wait_until(lambda: world.position(partition).lag == 0)
            proxy.refusing = True
        direct.write(partition, written)
        proxy.refusing = False

        offsets = world.reaches(member, partition, 2 + written)
        assert offsets == [0, 1, 2, 3, 4, *range(2, 2 + written)]
        assert [line for line in said() if "has lost events" in line]
        world.leave(member)


def test_a_durable_past_the_end_of_its_stream_goes_on_at_the_start(
    private_nats, open_world, tmp_path, said
):
    world = open_world(private_nats.url)
    world.writer = world.producer()
    partition = world.partition(2)
    with forgetting(private_nats, "topic*/msgs", tmp_path / "copy"):
        world.write(partition, 3)
        first = world.join(partition)
        world.reaches(first, partition, 5)
        first.commit(partition, 5)
        world.leave(first)
    world.write(partition, 1)

    member = world.join(partition)
    world.until(lambda: member.ends)
    assert member.offsets(partition) == [0, 1, 2]
    assert [line for line in said() if "past the log's end" in line]


def test_deleted_messages_are_passed_over_without_alarm(direct, nats, said):
    partition = direct.partition(10)
    for offset in (2, 3, 4, 6, 7, 9):
        stream_call(nats, "MSG.DELETE", partition, {"seq": offset + 1})
    assert direct.reaches(direct.join(partition), partition, 10) == [0, 1, 5, 8]
    assert said() == []


def test_retention_overtaking_a_stopped_group_is_counted(direct, said):
    partition = direct.partition(2, retention_bytes=1000)
    first = direct.join(partition)
    direct.reaches(first, partition, 2)
    first.commit(partition, 2)
    direct.leave(first)
    direct.write(partition, 50)
    start = direct.position(partition).offset_range.start
    assert start > 2
    assert direct.reaches(direct.join(partition), partition, 52) == list(range(start, 52))
    (line,) = said()
    assert line.startswith(f"{direct.group} missed {start - 2} offsets of {partition}")


def test_retention_overtaking_a_running_member_is_counted(direct, said):
    partition = direct.partition(2, retention_bytes=1000)
    member = direct.join(partition, max_pending=2)
    direct.reaches(member, partition, 2)
    member.consumer.pause(partition)
    direct.write(partition, 200)
    member.consumer.resume(partition)

    def finish():
        member.commit(partition, member.offsets(partition)[-1] + 1)
        return member.ends[partition] == 202

    direct.until(finish)
    direct.until(said)
    assert said()[0].startswith(f"{direct.group} missed ")
    assert member.offsets(partition) == sorted(set(member.offsets(partition)))


def test_a_stream_recreated_under_a_member_is_read_from_its_beginning(direct, nats):
    partition = direct.partition(5)
    member = direct.join(partition)
    direct.reaches(member, partition, 5)
    stream_call(nats, "DELETE", partition)
    direct.topic(name=partition.topic)
    direct.write(partition, 2)
    assert direct.reaches(member, partition, 2) == [0, 1, 2, 3, 4, 0, 1]
    assert member.revocations == [([partition], True)]


def test_an_event_sent_twice_is_stored_once(direct):
    partition = direct.partition()
    records = [OutgoingRecord(partition.topic, b"k", b"v", id=id) for id in ("e 1", "e 1", "e 2")]
    assert direct.send(*records) == [None, None, None]
    assert direct.position(partition).offset_range.end == 2


def test_the_wire_format_is_what_other_clients_write_and_read(direct, nats):
    partition = direct.partition()
    ask(nats, f"{partition.topic}.o-17", b"{}", {"ce_type": "order.placed"})
    extra = "hKd2ZXJzaW9uAaNrZXnEAKdoZWFkZXJzkZKhYcCpdG9tYnN0b25lww=="
    ask(nats, f"{partition.topic}.%", b"", {"Eventbus-Extra": extra})
    direct.send(OutgoingRecord(partition.topic, b"a.b c", b"v", [("ce_id", b"e-1")], id="e-1"))
    member = direct.join(partition)
    direct.reaches(member, partition, 3)
    assert [(r.key, r.value, r.headers) for r in member.records[partition][:2]] == [
        (b"o-17", b"{}", [("ce_type", b"order.placed")]),
        (b"", None, [("a", None)]),
    ]
    stored = stream_call(nats, "MSG.GET", partition, {"seq": 3})["message"]
    assert stored["subject"] == f"{partition.topic}.a%2Eb%20c"
    assert base64.b64decode(stored["hdrs"]) == b"NATS/1.0\r\nce_id: e-1\r\nNats-Msg-Id: e-1\r\n\r\n"


def test_a_move_that_a_dead_owner_began_is_finished_by_the_next(direct, nats):
    other = direct.partition()
    direct.reaches(direct.join(other), other, 0)
    partition = direct.partition(5)
    key = f"{partition.topic}/{direct.group}".replace(".", "=")
    claim = b'{"version":1,"owner":"dead","seconds":0.1,"restart_at":3}'
    ask(nats, f"$KV.eventbus-owners.{key}", claim)
    assert direct.reaches(direct.join(partition, start="latest"), partition, 5) == [3, 4]


def test_a_foreign_durable_that_could_lose_events_is_refused_with_the_reason(direct, nats, said):
    partition = direct.partition(1)
    stream, name = name_of(partition.topic), name_of(direct.group)
    config = {"durable_name": name, "ack_policy": "explicit", "max_deliver": 3}
    body = {"stream_name": stream, "config": config}
    ask(nats, f"$JS.API.CONSUMER.DURABLE.CREATE.{stream}.{name}", body)
    member = direct.join(partition)
    (line,) = direct.until(said)
    assert "its max_deliver could lose events" in line
    assert member.owned == {}


def test_closing_frees_the_threads_and_connections(proxied, open_world, direct):
    proxy = proxied()
    partition = direct.partition(3000)
    threads = set(threading.enumerate())
    world = open_world(proxy.url)
    world.writer = world.producer()
    world.write(partition, 1)
    member = world.join(partition)
    world.until(lambda: member.records[partition])
    assert proxy.connections == 3
    world.close()
    assert set(threading.enumerate()) <= threads
    wait_until(lambda: proxy.connections == 0)


def test_a_login_comes_from_the_url_and_a_wrong_one_is_one_line(start_service, open_world, said):
    server = start_service(Nats(arguments=["--user", "ada", "--pass", "p@ss"]))
    world = open_world(f"nats://ada:p%40ss@{server.address}")
    partition = world.partition(1)
    assert world.reaches(world.join(partition), partition, 1) == [0]

    wrong = open_world(f"nats://ada:hunter2@{server.address}", delivery_timeout=0.5)
    wrong.writer = wrong.producer()
    wrong.join(Partition(unique("topic"), 0))
    (error,) = wrong.send(OutgoingRecord(partition.topic, b"k", b"v"))
    assert str(error) == f"NATS at {server.address} refused the login: Authorization Violation."
    assert said() == [f"{error} Retrying."]


def test_a_topic_that_does_not_exist_is_named(direct):
    (error,) = direct.send(OutgoingRecord("no-such-topic", b"k", b"v"))
    assert str(error) == 'The topic "no-such-topic" does not exist.'
