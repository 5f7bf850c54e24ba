"""The relay, with the log in the outbox's database or in another."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from django.db import OperationalError, connections, transaction

from eventbus import publish, publish_many
from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerUnavailable
from eventbus.brokers.database import DatabaseBroker, outbox_writer
from eventbus.models import OutboxRow, RelayLease
from eventbus.outbox import PublishFailed, direct
from eventbus.outbox.lease import LeaseLost
from eventbus.outbox.relay import Relay
from eventbus.outbox.table import OutboxTable
from eventbus.processes.supervisor import ServiceGaveUp
from tests.outbox.conftest import Site
from tests.outbox.events import Step

pytestmark = pytest.mark.django_db(transaction=True, databases=["default", "other"])


@pytest.fixture(params=["database://", pytest.param("database://other", marks=pytest.mark.slow)])
def site(request, settings, spawn):
    yield Site(settings, spawn, request.param)
    # Django cannot drop its database while the producer of `outbox=False` is connected.
    for key in [key for key in direct._producers if isinstance(key[1], DatabaseBroker)]:
        direct._producers.pop(key).close()


def publish_steps(*numbers, walker="ann"):
    publish_many([Step(walker=walker, number=number) for number in numbers])


def test_a_running_relay_appends_each_aggregates_rows_in_order(site, serve):
    """F22"""
    serve(Relay(site.connection))
    serve(Relay(site.connection))

    publish_steps(*range(1000))
    publish_steps(0, 1, walker="bob")

    site.await_numbers({"ann": list(range(1000)), "bob": [0, 1]})


def test_rows_that_a_dead_relay_had_appended_are_not_appended_again(site, monkeypatch):
    publish_steps(0, 1)
    dead, remove = Relay(site.connection), OutboxTable.remove
    with monkeypatch.context() as patch, pytest.raises(OperationalError):

        def die(table, rows):
            if rows:
                raise OperationalError
            return remove(table, rows)

        patch.setattr(OutboxTable, "remove", die)
        dead.run_once()
    assert (site.numbers(), OutboxRow.objects.count()) == ({"ann": [0, 1]}, 2)
    RelayLease.objects.update(token=None)
    publish_steps(2)

    site.drain()

    assert (site.numbers(), OutboxRow.objects.count()) == ({"ann": [0, 1, 2]}, 0)
    with pytest.raises(LeaseLost):
        dead.close()


def test_a_relay_that_freezes_with_rows_in_hand_appends_nothing_after_its_successor(
    site, monkeypatch
):
    publish_steps(0, 1)
    frozen, ready = Relay(site.connection), OutboxTable.ready

    def freeze(table, topics):
        rows = ready(table, topics)
        monkeypatch.undo()
        RelayLease.objects.update(token=None)
        site.drain()
        return rows

    monkeypatch.setattr(OutboxTable, "ready", freeze)
    frozen.run_once()
    frozen.close()

    assert site.numbers() == {"ann": [0, 1]}


@pytest.mark.parametrize("has_committed", [True, False])
def test_an_append_that_went_unanswered_enters_the_log_once(site, monkeypatch, has_committed):
    relay, change_log = Relay(site.connection), outbox_writer.change_log
    relay.run_once()
    publish_steps(0, 1)

    def no_answer(pool, work):
        monkeypatch.undo()
        if has_committed:
            change_log(pool, work)
        raise BrokerUnavailable("No answer.")

    monkeypatch.setattr(outbox_writer, "change_log", no_answer)
    relay.run_once()
    assert list(OutboxRow.objects.order_by("id").values_list("error", flat=True)) == [
        "No answer.",
        "",
    ]
    publish_steps(2)
    relay.drain()

    assert (site.numbers(), OutboxRow.objects.count()) == ({"ann": [0, 1, 2]}, 0)


def test_a_refused_row_holds_only_its_own_aggregate(site):
    """F4"""
    publish_steps(0, 1, 2)
    publish_steps(0, walker="bob")
    refused = OutboxRow.objects.order_by("id")[1]
    OutboxRow.objects.filter(id=refused.id).update(value=b"x" * 1_100_000)

    site.drain()
    assert site.numbers() == {"ann": [0], "bob": [0]}
    assert "too large" in OutboxRow.objects.get(id=refused.id).error

    OutboxRow.objects.filter(id=refused.id).update(value=refused.value)
    site.drain()
    assert site.numbers() == {"ann": [0, 1, 2], "bob": [0]}


def test_a_refused_row_is_not_retried_ahead_of_rows_that_were_not_appended(site, monkeypatch):
    publish_steps(0, 1)
    relay, refused = Relay(site.connection), OutboxRow.objects.latest("id")
    OutboxRow.objects.filter(id=refused.id).update(value=b"x" * 1_100_000)
    with monkeypatch.context() as patch:
        patch.setattr(outbox_writer.OutboxWriter, "append", lambda *arguments: False)
        relay.run_once()

    OutboxRow.objects.filter(id=refused.id).update(value=refused.value)
    relay.drain()

    assert site.numbers() == {"ann": [0, 1]}


def test_without_the_outbox_an_event_is_in_the_log_when_the_transaction_ends(site):
    with transaction.atomic():
        publish(Step(walker="ann", number=1), outbox=False)
        assert site.numbers() == {}

    assert (site.numbers(), OutboxRow.objects.count()) == ({"ann": [1]}, 0)


def test_once_the_log_has_moved_the_relay_gives_up_and_leaves_the_rows_to_another(site):
    relay = Relay(site.connection)
    relay.run_once()
    broker_for(site.connection).admin().mark_moved("kafka://new:9092", 30)
    publish_steps(0)

    with pytest.raises(ServiceGaveUp, match="has moved to kafka://new:9092"):
        run_on_a_thread(relay)

    assert site.numbers() == {}
    assert list(OutboxRow.objects.values_list("state", flat=True)) == [OutboxRow.State.READY]
    assert RelayLease.objects.get().token is None


def test_once_the_log_has_moved_events_without_the_outbox_wait_in_it(site):
    broker_for(site.connection).admin().mark_moved("kafka://new:9092", 30)

    first = publish(Step(walker="ann", number=1), outbox=False)
    with transaction.atomic():
        second = publish(Step(walker="ann", number=2), outbox=False)

    assert site.numbers() == {}
    assert list(OutboxRow.objects.order_by("id").values_list("event_id", flat=True)) == [
        first,
        second,
    ]


def test_if_that_outbox_fails_too_the_error_says_where_the_log_has_gone(site, monkeypatch):
    broker_for(site.connection).admin().mark_moved("kafka://new:9092", 30)
    monkeypatch.setattr(OutboxRow, "save", Mock(side_effect=OperationalError))

    with pytest.raises(PublishFailed, match="has moved to kafka://new:9092"):
        publish(Step(walker="ann"), outbox=False)


def run_on_a_thread(relay):
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(relay.run).result(60)
        finally:
            relay.stop()
            thread.submit(connections.close_all)
