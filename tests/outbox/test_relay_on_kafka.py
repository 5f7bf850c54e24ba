"""The relay on real Kafka."""

import signal
import threading
from collections import Counter

import pytest
from django.db import connection, connections, transaction

from eventbus import publish, publish_many
from eventbus.brokers.kafka.producer import KafkaProducer
from eventbus.models import OutboxRow, RelayLease
from eventbus.outbox.relay import Relay
from eventbus.outbox.status import outbox_statuses, stuck_rows
from tests.outbox.conftest import Site, with_a_database_server
from tests.outbox.events import Hop, Step
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def first_arrivals(site):
    return {walker: list(dict.fromkeys(found)) for walker, found in site.numbers().items()}


def await_empty_outbox():
    wait_until(lambda: not OutboxRow.objects.exists(), 120, lambda: OutboxRow.objects.values()[:3])


@with_a_database_server
def test_f3_a_row_that_commits_after_a_later_one_is_sent(site, serve):
    written, may_commit = threading.Event(), threading.Event()

    def slow_transaction():
        with transaction.atomic():
            publish(Step(walker="ann", number=1))
            written.set()
            may_commit.wait(60)
        connections.close_all()

    thread = threading.Thread(target=slow_transaction)
    thread.start()
    assert written.wait(60)
    publish(Step(walker="bob", number=1))
    serve(Relay(site.connection))
    site.await_numbers({"bob": [1]})
    may_commit.set()
    thread.join()
    site.await_numbers({"ann": [1], "bob": [1]})


def test_a_rolled_back_transaction_publishes_nothing(site):
    with transaction.atomic():
        publish(Step(walker="ann", number=1))
        transaction.set_rollback(True)
    publish(Step(walker="ann", number=2))
    site.drain()
    assert site.numbers() == {"ann": [2]}


@pytest.mark.parametrize("transactions", [False, True])
def test_f4_a_record_too_large_for_the_broker_holds_only_its_aggregate(
    site, kafka, serve, transactions
):
    site.configure(RELAY_TRANSACTIONS=transactions)
    site.configure(AGGREGATES={"walk": {"TOPIC": "small"}}, OUTBOX_DATABASES=["default"])
    kafka.create_topic(site.topic("small"), config={"max.message.bytes": 20_000})
    others = [f"walker {n}" for n in range(20)]
    publish_many(
        Step(walker=walker, number=n, padding="x" * 30_000 * ((walker, n) == ("ann", 2)))
        for n in (1, 2, 3)
        for walker in ("ann", *others)
    )
    serve(Relay(site.connection))
    site.await_numbers({"ann": [1]} | {walker: [1, 2, 3] for walker in others}, "small")
    wait_until(lambda: OutboxRow.objects.count() == 2)
    (row,) = stuck_rows(site.connection)
    assert (row.aggregate_id, row.held) == ("ann", 1)
    assert "too large" in row.error

    site.configure(TOPICS={"small": {"PARTITIONS": 1, "CONFIG": {"max.message.bytes": 99_000}}})
    assert site.command("topics", "apply").wait() == 0
    wait_until(lambda: site.numbers("small")["ann"] == [1, 2, 3], interval=0.2)


def test_f4_rows_for_a_missing_topic_wait_until_it_exists(site, kafka, serve):
    site.configure(OUTBOX_DATABASES=["default"])
    publish_many([Hop(walker="ann", number=1), Hop(walker="ann", number=2)])
    publish(Step(walker="ann", number=1))
    serve(Relay(site.connection))
    site.await_numbers({"ann": [1]})
    missing = f'The topic "{site.topic("hop")}" does not exist.'
    wait_until(lambda: [row.error for row in stuck_rows(site.connection)] == [missing])
    kafka.create_topic(site.topic("hop"))
    site.await_numbers({"ann": [1, 2]}, "hop")


def test_f4_with_the_broker_down_publish_succeeds_and_all_arrives_in_order(
    settings, spawn, private_kafka, serve
):
    site = Site(settings, spawn, private_kafka.url)
    site.configure(OUTBOX_DATABASES=["default"])
    private_kafka.create_topic(site.topic("walk"), partitions=3)
    serve(Relay(site.connection))
    publish_many(Step(walker=walker, number=0) for walker in "abc")
    await_empty_outbox()

    private_kafka.kill()
    for number in range(1, 50):
        publish_many(Step(walker=walker, number=number) for walker in "abc")
    wait_until(lambda: len(stuck_rows(site.connection)) == 3)
    assert outbox_statuses(site.connection)[0].depth == 147

    private_kafka.start()
    await_empty_outbox()
    assert first_arrivals(site) == {walker: list(range(50)) for walker in "abc"}


def test_f22_two_relays_keep_one_aggregates_order(site):
    relays = [site.command("relay"), site.command("relay")]
    for relay in relays:
        relay.wait_for_line("is running")
    for hundred in range(10):
        publish_many(Step(walker="ann", number=hundred * 100 + n) for n in range(100))
    await_empty_outbox()
    assert site.numbers() == {"ann": list(range(1000))}
    assert [relay.stop() for relay in relays] == [0, 0]
    assert RelayLease.objects.get().token is None


def test_kill_9_of_the_relay_loses_nothing(site):
    site.configure(RELAY_LEASE=2)
    publish_many(Step(walker=walker, number=n) for n in range(1500) for walker in "ab")
    relay = site.command("relay")
    relay.wait_until(lambda: OutboxRow.objects.count() < 3000)
    relay.kill()
    assert OutboxRow.objects.exists()
    assert site.command("relay", "--until-idle").wait(120) == 0
    assert first_arrivals(site) == {walker: list(range(1500)) for walker in "ab"}


@with_a_database_server
def test_a_frozen_relay_is_replaced_and_does_not_go_on_when_it_wakes(site):
    site.configure(RELAY_LEASE=2)
    publish_many(Step(walker="ann", number=n) for n in range(2000))
    frozen = site.command("relay")
    frozen.wait_until(lambda: OutboxRow.objects.count() < 2000)
    frozen.signal(signal.SIGSTOP)
    assert OutboxRow.objects.exists()
    successor = site.command("relay")
    await_empty_outbox()
    before = Counter(site.numbers()["ann"])

    frozen.signal(signal.SIGCONT)
    # Two relays that both sent would repeat these.
    publish_many(Step(walker="bob", number=n) for n in range(500))
    await_empty_outbox()
    assert (frozen.stop(), successor.stop()) == (0, 0)
    assert first_arrivals(site) == {"ann": list(range(2000)), "bob": list(range(500))}
    assert len(site.numbers()["bob"]) == 500
    # The one record that it may already have handed to its producer.
    assert (Counter(site.numbers()["ann"]) - before).total() <= 1


@pytest.mark.postgres
def test_a_relay_stuck_in_a_query_takes_back_its_unsent_records(site, serve, monkeypatch):
    site.configure(RELAY_LEASE=1, OPTIONS={"topic.metadata.propagation.max.ms": 600_000})
    reports, send = [], KafkaProducer.send

    def watched(self, record, report):
        reports.append("sent")
        send(self, record, lambda error: (reports.append(str(error)), report(error)))

    monkeypatch.setattr(KafkaProducer, "send", watched)
    publish(Hop(walker="ann"))
    serve(Relay(site.connection))
    wait_until(lambda: reports)
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("LOCK TABLE eventbus_outboxrow")
        wait_until(lambda: any("producer was closed" in report for report in reports), 20)


@pytest.mark.postgres
def test_a_commit_wakes_the_relay_without_polling(site, serve):
    site.configure(RELAY_POLL=3600, RELAY_LEASE=14_400)
    serve(Relay(site.connection))
    for number in (1, 2, 3):
        publish(Step(walker="ann", number=number))
        await_empty_outbox()


@pytest.mark.postgres
def test_polling_finds_a_row_whose_notification_was_dropped(site, serve, monkeypatch):
    monkeypatch.setattr("eventbus.outbox.wakeups.notify", lambda database: None)
    serve(Relay(site.connection))
    for number in (1, 2):
        publish(Step(walker="ann", number=number))
        await_empty_outbox()


@pytest.mark.postgres
def test_the_relay_outlives_its_database_connections(site, serve):
    serve(Relay(site.connection))
    publish(Step(walker="ann", number=1))
    await_empty_outbox()
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        assert cursor.fetchone()[0] >= 1
    publish(Step(walker="ann", number=2))
    site.await_numbers({"ann": [1, 2]})


def test_f24_a_key_goes_to_the_partition_that_java_picks(site, kafka):
    site.configure(AGGREGATES={"walk": {"TOPIC": "wide"}})
    topic = kafka.create_topic(site.topic("wide"), partitions=12)
    keys = [f"o-{n}" * (1 + n % 3) for n in range(60)] + ["é", "注文-17"]
    kafka.run_tool(
        "org.apache.kafka.tools.ConsoleProducer",
        *("--bootstrap-server", kafka.bootstrap, "--topic", topic),
        *("--property", "parse.key=true"),
        input="".join(f"{key}\tjava\n" for key in keys),
    )
    publish_many(Step(walker=key) for key in keys)
    site.drain()
    records = site.records("wide")
    java = {r.key: r.partition for r in records if r.value == b"java"}
    assert len(java) == 62
    assert {r.key: r.partition for r in records if r.value != b"java"} == java
