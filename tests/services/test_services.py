"""The fixtures keep the promises that other tests rest on."""

import signal
import socket
import sys

import psycopg
import pytest
from confluent_kafka import Consumer, TopicPartition
from django.contrib.auth.models import User
from django.db import connection

from tests.services.service import is_free
from tests.waiting import wait_until


def test_kafka_reports_what_its_own_tool_wrote_and_a_group_committed(kafka):
    topic = kafka.create_topic()
    arguments = ["--bootstrap-server", kafka.bootstrap, "--topic", topic]
    kafka.run_tool("org.apache.kafka.tools.ConsoleProducer", *arguments, input="a\nb\nc\n")
    assert kafka.end_offsets(topic) == {0: 3}
    assert kafka.committed(topic, topic) == {}
    consumer = Consumer({"bootstrap.servers": kafka.bootstrap, "group.id": topic})
    consumer.commit(offsets=[TopicPartition(topic, 0, 2)], asynchronous=False)
    consumer.close()
    assert kafka.committed(topic, topic) == {0: 2}


def test_a_shared_service_cannot_be_killed(redis_server):
    with pytest.raises(RuntimeError, match="private_redis"):
        redis_server.kill()


def test_redis_keeps_its_port_and_data_across_a_crash(private_redis):
    private_redis.client().set("key", "value")
    private_redis.kill()
    assert is_free(private_redis.port)
    private_redis.start()
    assert private_redis.client().get("key") == b"value"


def test_postgres_keeps_its_port_and_data_across_a_crash(private_postgres):
    url = private_postgres.create_database()
    with psycopg.connect(url) as database:
        database.execute("CREATE TABLE kept AS SELECT 7")
    private_postgres.kill()
    assert is_free(private_postgres.port)
    private_postgres.start()
    with psycopg.connect(url) as database:
        assert database.execute("SELECT * FROM kept").fetchall() == [(7,)]


def test_nats_has_jetstream(nats):
    with socket.create_connection((nats.host, nats.port)) as client:
        assert '"jetstream":true' in client.makefile().readline()


@pytest.mark.postgres
@pytest.mark.django_db(databases=["default", "other"])
def test_django_has_two_separate_postgres_databases():
    User.objects.using("other").create(username="ada")
    assert connection.vendor == "postgresql"
    assert (User.objects.count(), User.objects.using("other").count()) == (0, 1)


def test_waiting_for_a_line_fails_with_the_output_once_the_process_exits(spawn):
    process = spawn(["sh", "-c", "echo boom; exit 3"])
    with pytest.raises(AssertionError, match=r"exit status 3\)\nboom"):
        process.wait_for_line("ready")


def test_a_server_does_not_outlive_a_killed_test_run(spawn, tmp_path):
    script = """
import signal, sys
from tests.spawning import Process
serve = "import socket, signal; s = socket.create_server(('127.0.0.1', 0)); "
serve += "print('port', s.getsockname()[1]); signal.pause()"
server = Process([sys.executable, "-c", serve], sys.argv[1])
print(server.wait_for_line("port"))
signal.pause()
"""
    run = spawn([sys.executable, "-c", script, tmp_path / "server.log"])
    port = int(run.wait_for_line("port").split()[1])
    assert not is_free(port)
    run.signal(signal.SIGKILL)
    wait_until(lambda: is_free(port), message="the server still listens")
