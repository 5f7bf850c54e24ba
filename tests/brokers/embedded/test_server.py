"""`manage.py eventbus broker`, as a process with real clients."""

import contextlib
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Consumer, Producer
from django.core.management import CommandError, call_command

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, Membership, OutgoingRecord
from eventbus.conf import Connection
from eventbus.core.records import Checkpoint, Partition
from tests.services import free_port
from tests.services.service import is_free
from tests.waiting import wait_until

# Well inside the broker's 30 s session, so that waiting one out fails the test.
PROMPTLY = 20


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def run_broker(spawn, tmp_path, port):
    connection = {"URL": f"embedded://127.0.0.1:{port}", "SERVICE": "shop"}
    (tmp_path / "site_settings.py").write_text(
        f"INSTALLED_APPS = ['eventbus']\nEVENTBUS = {{'default': {connection}}}\n"
    )
    command = [sys.executable, "-m", "django", "eventbus", "broker"]
    return lambda: spawn(command, cwd=tmp_path, env={"DJANGO_SETTINGS_MODULE": "site_settings"})


@pytest.fixture
def server(run_broker):
    process = run_broker()
    process.wait_for_line("is listening")
    return process


def member_settings(port):
    return {
        "bootstrap.servers": f"127.0.0.1:{port}",
        "group.id": "billing",
        "group.protocol": "consumer",
        "auto.offset.reset": "earliest",
        "fetch.wait.max.ms": 20,
    }


@contextlib.contextmanager
def member(port, topic="order"):
    with contextlib.closing(Consumer(member_settings(port))) as consumer:
        consumer.subscribe([topic])
        yield consumer


def write(port, value, topic="order"):
    producer = Producer({"bootstrap.servers": f"127.0.0.1:{port}"})
    producer.produce(topic, value, key=b"o-1")
    assert producer.flush(PROMPTLY) == 0


def next_value(consumer):
    return wait_until(lambda: consumer.poll(0.05), PROMPTLY, "no record came").value()


def wait_for_every_partition(consumer):
    def owns_all():
        consumer.poll(0.02)
        return len(consumer.assignment()) == 4

    wait_until(owns_all, PROMPTLY, "the member did not get all four partitions")


def test_it_says_what_it_does_not_keep_and_stops_on_ctrl_c(server, port):
    assert f"listening on 127.0.0.1:{port}" in server.output
    assert "for development only" in server.output
    assert "Nothing is saved" in server.output
    with socket.create_connection(("127.0.0.1", port)):
        server.signal(signal.SIGINT)
        assert server.wait() == 0
    assert server.output.endswith("The embedded broker has stopped, and its events are gone.\n")
    assert is_free(port)


def test_a_consumer_that_starts_before_any_producer_gets_the_first_event(server, port):
    topic = "long-" * 40  # Its length takes two bytes on the wire.
    with member(port, topic) as consumer:
        wait_for_every_partition(consumer)
        write(port, b"first", topic)
        assert next_value(consumer) == b"first"


@pytest.mark.parametrize("ending", ["consumer.close()", "os.kill(os.getpid(), 9)"])
def test_a_restarted_consumer_gets_every_partition_back_at_once(server, port, spawn, ending):
    write(port, b"handled")
    script = f"""
import os, confluent_kafka
consumer = confluent_kafka.Consumer({member_settings(port)})
consumer.subscribe(["order"])
consumer.commit(consumer.poll(60), asynchronous=False)
print("committed")
{ending}
"""
    first = spawn([sys.executable, "-c", script])
    first.wait_for_line("committed")
    first.wait()
    with member(port) as consumer:
        wait_for_every_partition(consumer)
        write(port, b"next")
        assert next_value(consumer) == b"next"


@pytest.mark.parametrize(
    "garbage",
    [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\0", b"\0\0\0\x0b\0\x44\0\x01\0\0\0\0\0\0\0"],
    ids=["a browser", "an empty request", "a cut-off heartbeat"],
)
def test_a_client_of_another_protocol_is_dropped_and_the_rest_are_served(server, port, garbage):
    with socket.create_connection(("127.0.0.1", port), timeout=PROMPTLY) as client:
        client.sendall(garbage)
        assert client.recv(1) == b""
    write(port, b"still here")
    assert "Traceback" not in server.output


def test_a_port_in_use_is_named(run_broker, port):
    with socket.create_server(("127.0.0.1", port)):
        process = run_broker()
        assert process.wait() == 1
    assert f"127.0.0.1:{port} is in use" in process.output


def test_the_command_needs_an_embedded_url():
    with pytest.raises(CommandError, match="is a memory:// URL"):
        call_command("eventbus", "broker")


class Billing:
    """A member of the group "billing", through the adapter."""

    def __init__(self, broker):
        self.starts = {}
        self.consumer = broker.consumer(Membership(group="billing", topics=["order"]), self)

    def assigned(self, assignments):
        self.starts |= {each.partition: (each.offset, each.metadata) for each in assignments}

    def revoked(self, partitions, *, lost):
        for partition in partitions:
            del self.starts[partition]

    def values(self):
        return [record.value for run in self.consumer.poll(0.02) for record in run.records]

    def poll_until(self, condition):
        wait_until(lambda: (self.values(), condition())[1], PROMPTLY)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.consumer.close()


ORDER_0 = Partition("order", 0)


def connect(port, **options):
    url = f"embedded://localhost:{port}"
    return broker_for(Connection(alias="default", url=url, service="shop", options=options))


def send(broker, *values):
    reports = []
    with contextlib.closing(broker.producer()) as producer:
        for value in values:
            producer.send(OutgoingRecord("order", b"o-1", value, partition=0), reports.append)
        producer.flush(PROMPTLY)
    assert reports == [None] * len(values)


def test_the_adapter_commits_and_measures_lag_despite_production_options(server, port):
    broker = connect(port, **{"security.protocol": "SASL_SSL", "session.timeout.ms": 45_000})
    assert broker.admin().offset_ranges(["order"], PROMPTLY) == {}
    send(broker, b"a", b"b", b"c")
    with Billing(broker) as billing:
        assert wait_until(billing.values, PROMPTLY)[0] == b"a"
        assert billing.consumer.commit({ORDER_0: Checkpoint(1, "kept")}) == {}
    positions = broker.admin().positions({"billing": ["order"]}, PROMPTLY)
    assert [each.lag for each in positions] == [2, 0, 0, 0]
    with Billing(broker) as billing:
        assert wait_until(billing.values, PROMPTLY)[0] == b"b"
        assert billing.starts[ORDER_0] == (1, "kept")


def test_a_first_start_on_an_empty_broker_warns_of_nothing(server, port, caplog):
    with Billing(connect(port)) as billing:
        billing.poll_until(lambda: len(billing.starts) == 4)
    assert caplog.messages == []


def test_a_group_can_be_moved_once_its_consumers_have_stopped(server, port):
    broker = connect(port)
    send(broker, b"a", b"b", b"c")
    with Billing(broker) as billing, ThreadPoolExecutor() as pool:
        billing.poll_until(lambda: billing.starts)
        move = pool.submit(broker.admin().set_offsets, "billing", {ORDER_0: 1}, PROMPTLY)
        billing.poll_until(move.done)
        with pytest.raises(BrokerError, match="billing has members"):
            move.result()
    broker.admin().set_offsets("billing", {ORDER_0: 2}, PROMPTLY)
    with Billing(broker) as billing:
        assert wait_until(billing.values, PROMPTLY) == [b"c"]


def test_a_consumer_outlives_the_broker_and_says_how_to_start_it(server, run_broker, port, caplog):
    broker = connect(port)
    send(broker, b"old")
    with Billing(broker) as billing:
        assert wait_until(billing.values, PROMPTLY) == [b"old"]
        assert server.stop() == 0
        billing.poll_until(lambda: 'Is "manage.py eventbus broker" running?' in caplog.text)
        run_broker().wait_for_line("is listening")
        send(broker, b"new")
        assert wait_until(billing.values, PROMPTLY) == [b"new"]
