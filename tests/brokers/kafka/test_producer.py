"""A missing topic, and librdkafka's fatal errors."""

import pytest
from confluent_kafka import KafkaException, Producer

from eventbus.brokers.base import BrokerError, OutgoingRecord
from tests.brokers.brokers import on
from tests.waiting import wait_until


@on("kafka")
def test_a_topic_that_does_not_exist_is_named(world):
    (error,) = world.send(OutgoingRecord("no-such-topic", b"k", b"v"))
    assert str(error) == 'The topic "no-such-topic" does not exist.'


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


def test_a_refused_record_is_not_confirmed_by_the_success_of_the_next(kafka, open_world, proxy_to):
    """Kafka takes any sequence number from a producer that is new to a partition.

    If it refuses the first request, as a leader that is still starting does, and takes the second,
    librdkafka concludes that the first has arrived too.
    """
    proxy, world = proxy_to(kafka, delay=0.1), open_world(kafka.url)
    warm, partition = world.topic(2)
    producer, reports, refused = open_world(proxy.url).producer(), {}, []

    def send(value, to=partition):
        record = OutgoingRecord(to.topic, b"k", value, partition=to.number)
        producer.send(record, lambda error: reports.update({value: error}))

    def misaddress_once(data):
        if refused or b"the first" not in data:
            return data
        refused.append(data)
        return data.replace(partition.topic.encode(), b"x" * len(partition.topic), 1)

    send(b"warm-up", warm)
    assert producer.flush(60) == 0
    proxy.rewrite = misaddress_once
    send(b"the first")
    wait_until(lambda: refused)
    send(b"the second")
    assert producer.flush(60) == 0

    confirmed = [value for value in (b"the first", b"the second") if reports[value] is None]
    assert len(confirmed) == world.admin.offset_ranges([partition.topic], 60)[partition].end > 0
