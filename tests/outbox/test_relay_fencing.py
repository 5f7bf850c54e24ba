"""`RELAY_TRANSACTIONS`, on real Kafka."""

from datetime import timedelta

import pytest
from confluent_kafka import KafkaError, KafkaException

from eventbus import cancel, publish, publish_many, schedule
from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerUnavailable, OutgoingRecord
from eventbus.brokers.kafka import fenced
from eventbus.outbox.relay import Relay
from eventbus.outbox.status import stuck_rows
from eventbus.scheduler.service import Scheduler
from tests.outbox.events import Hop, Step
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def _transactions(site):
    site.configure(RELAY_TRANSACTIONS=True, OUTBOX_DATABASES=["default"])


def test_a_record_handed_over_before_a_takeover_cannot_follow_the_successors(site, monkeypatch):
    produce, successor = fenced.produce, Relay(site.connection)
    old = broker_for(site.connection).fenced_producer(
        site.topic("shop.relay.default.default"), lambda: True
    )
    frozen, reports = [], []

    def freeze_once(*arguments):
        if not frozen:
            frozen.append(True)
            wait_until(lambda: len(frozen) == 2)
        produce(*arguments)

    monkeypatch.setattr(fenced, "produce", freeze_once)
    old.send(
        OutgoingRecord(site.topic("walk"), b"ann", b'{"walker":"ann","number":1}'), reports.append
    )
    old.flush(0)
    wait_until(lambda: frozen)
    publish_many([Step(walker="ann", number=1), Step(walker="ann", number=2)])
    assert successor.drain() == 2

    frozen.append(True)
    assert old.flush(60) == 0
    old.close()
    assert [type(report) for report in reports] == [BrokerUnavailable]
    site.await_numbers({"ann": [1, 2]})


class Garbling(fenced.Producer):
    """As confluent-kafka now and then is, when a delivery report follows a fatal error."""

    def flush(self, timeout):
        raise SystemError("a callback returned a result with an exception set")


class RaisingBareErrors(fenced.Producer):
    """The same on Python 3.11, where what it raises may be no exception at all (F36)."""

    def commit_transaction(self, timeout):
        try:
            super().commit_transaction(timeout)
        except KafkaException as error:
            raise error.args[0] from None

    def flush(self, timeout):
        raise KafkaError(KafkaError._FATAL)


@pytest.mark.parametrize("client", [fenced.Producer, Garbling, RaisingBareErrors])
def test_a_relay_that_was_shut_out_but_holds_the_lease_goes_on(site, serve, monkeypatch, client):
    monkeypatch.setattr(fenced, "Producer", client)
    publish(Step(walker="ann", number=1))
    serve(Relay(site.connection))
    site.await_numbers({"ann": [1]})
    answers = [True, False]
    woken = broker_for(site.connection).fenced_producer(
        site.topic("shop.relay.default.default"), lambda: answers.pop(0)
    )
    woken.send(
        OutgoingRecord(site.topic("walk"), b"ann", b'{"walker":"ann","number":0}'), lambda _: None
    )
    assert woken.flush(60) == 0
    woken.close()
    publish(Step(walker="ann", number=2))
    site.await_numbers({"ann": [1, 2]})


def test_a_missing_topic_does_not_fail_the_rest_of_its_transaction(site):
    publish_many([Hop(walker="ann"), Step(walker="ann", number=1), Step(walker="ann", number=2)])
    assert site.drain() == 2
    site.await_numbers({"ann": [1, 2]})
    missing = f'The topic "{site.topic("hop")}" does not exist.'
    assert [row.error for row in stuck_rows(site.connection)] == [missing]


def test_the_scheduler_reads_past_transaction_markers(site, serve):
    schedule(Step(walker="ann", number=1), delay=timedelta(0), id="kept")
    schedule(Step(walker="bob", number=1), delay=timedelta(0), id="cancelled")
    cancel("cancelled")
    assert site.drain() == 3
    wait_until(serve(Scheduler(site.connection)).is_idle)
    assert site.numbers() == {"ann": [1]}
