"""What the relay and an operator do about rows that the broker does not take."""

from datetime import timedelta

import pytest

from eventbus import publish, publish_many
from eventbus.brokers.base import BrokerError
from eventbus.brokers.memory import MemoryProducer
from eventbus.models import OutboxRow
from eventbus.outbox import relay as relay_module
from eventbus.outbox import sender, table
from eventbus.outbox.relay import Relay
from eventbus.outbox.status import discard_row, outbox_statuses, retry_row, stuck_rows
from eventbus.processes.supervisor import ServiceGaveUp
from tests.outbox.events import Hop, Step

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _one_database(memory):
    memory.configure(OUTBOX_DATABASES=["default"])


@pytest.fixture
def faults(monkeypatch):
    """Records holding a word of `refused` are refused, and those of `ignored` get no report."""
    send = MemoryProducer.send

    class Faults:
        refused, ignored, reports = {b"poison"}, set(), []

    def faulty(self, record, report):
        if any(word in record.value for word in Faults.refused):
            report(BrokerError("No, \0thanks \ud800."))
        elif any(word in record.value for word in Faults.ignored):
            Faults.reports.append(lambda: send(self, record, report))
        else:
            send(self, record, report)

    monkeypatch.setattr(MemoryProducer, "send", faulty)
    return Faults


@pytest.fixture
def window(monkeypatch):
    for module in (table, sender):
        monkeypatch.setattr(module, "WINDOW", 100)
    return 100


@pytest.fixture
def stuck(memory, faults, fake_clock):
    """Ann's event 2 is refused, with 3 and 4 behind it."""
    publish_many(Step(walker="ann", number=n, padding="poison" * (n == 2)) for n in (1, 2, 3))
    memory.drain()
    publish_many([Step(walker="ann", number=4), Step(walker="bob", number=1)])
    memory.drain()
    (row,) = stuck_rows(memory.connection)
    return row


def test_a_refused_row_keeps_its_error_and_holds_only_its_aggregate(memory, stuck, fake_clock):
    assert memory.numbers() == {"ann": [1], "bob": [1]}
    assert (stuck.aggregate_id, stuck.error, stuck.held) == ("ann", r"No, \x00thanks \ud800.", 2)
    fake_clock.advance(timedelta(minutes=5))
    (status,) = outbox_statuses(memory.connection)
    assert (status.depth, status.failed, status.held) == (3, 1, 2)
    assert status.oldest_age == timedelta(minutes=5)


def test_once_it_is_accepted_the_rest_follow_in_order(memory, stuck, faults):
    faults.refused.clear()
    memory.drain()
    assert memory.numbers()["ann"] == [1, 2, 3, 4]


def test_discarding_it_lets_the_rest_go_in_order(memory, stuck):
    assert discard_row(memory.connection, "default", stuck.id)
    publish(Step(walker="ann", number=5))
    assert stuck_rows(memory.connection) == []
    memory.drain()
    assert memory.numbers()["ann"] == [1, 3, 4, 5]
    assert not OutboxRow.objects.exists()


def test_the_wait_for_idleness_names_the_stuck_row_and_then_gives_up(memory, stuck, caplog):
    relay = Relay(memory.connection)
    assert not relay.is_idle()
    assert f"is not idle. Row {stuck.id}," in caplog.text
    for _ in range(5):
        memory.drain()
    with pytest.raises(ServiceGaveUp, match=f"Row {stuck.id}, .* is stuck: No, "):
        relay.is_idle()
    publish(Step(walker="bob", number=2))
    assert not relay.is_idle()


def test_only_a_stuck_row_can_be_discarded(memory, stuck):
    assert not discard_row(memory.connection, "default", stuck.id + 1)
    assert not discard_row(memory.connection, "no such database", stuck.id)


def test_deleting_it_by_hand_strands_nothing(memory, stuck):
    OutboxRow.objects.filter(id=stuck.id).delete()
    publish(Step(walker="ann", number=5))
    memory.drain()
    assert memory.numbers()["ann"] == [1, 3, 4, 5]


def test_retries_back_off_until_an_operator_asks(memory, faults, fake_clock, monkeypatch):
    monkeypatch.setattr(relay_module, "_FAILED_CHECK_INTERVAL", 0)
    publish(Step(walker="ann", padding="poison"))
    relay = Relay(memory.connection)
    for _ in range(5):
        relay.run_once()
    (row,) = stuck_rows(memory.connection)
    assert (row.attempts, row.retry_at) == (2, fake_clock.time + timedelta(seconds=1))

    faults.refused.clear()
    assert relay.run_once() == 0
    assert retry_row(memory.connection, "default", row.id)
    assert relay.run_once() == 1


def test_more_held_rows_than_one_read_takes_do_not_hide_other_aggregates(memory, faults, window):
    publish_many(Step(walker="ann", padding="poison" * (n == 0)) for n in range(window + 10))
    publish(Step(walker="bob", number=1))
    memory.drain()
    assert memory.numbers() == {"bob": [1]}


def test_a_long_backlog_of_one_aggregate_does_not_delay_another(memory, window):
    publish_many(Step(walker="ann", number=n) for n in range(window + 10))
    publish(Step(walker="bob", number=1))
    Relay(memory.connection).run_once()
    assert memory.numbers()["bob"] == [1]


def test_large_events_are_read_a_few_at_a_time_and_arrive_whole(memory):
    publish_many(Step(walker=str(n % 4), number=n, padding="x" * 900_000) for n in range(24))
    relay = Relay(memory.connection)
    assert 0 < relay.run_once() < 24
    relay.drain()
    assert memory.numbers() == {str(first): list(range(first, 24, 4)) for first in range(4)}


def test_a_row_from_a_newer_version_waits_for_a_newer_relay(memory):
    publish(Step(walker="ann"))
    OutboxRow.objects.update(version=2)
    assert memory.drain() == 0
    assert "version 2" in stuck_rows(memory.connection)[0].error


def test_an_unanswered_row_shows_an_error_and_is_not_sent_twice(memory, faults, monkeypatch):
    monkeypatch.setattr(relay_module, "OVERDUE_AFTER", 0)
    faults.ignored.add(b"slow")
    publish_many([Step(walker="ann", number=1, padding="slow"), Step(walker="ann", number=2)])
    relay = Relay(memory.connection)
    relay.run_once()
    publish(Step(walker="bob", number=1))
    relay.run_once()
    assert memory.numbers() == {"bob": [1]}
    assert [row.error[:14] for row in stuck_rows(memory.connection)] == ["No answer from"]

    (arrive,) = faults.reports
    arrive()
    relay.drain()
    assert memory.numbers() == {"ann": [1, 2], "bob": [1]}


def test_a_topic_that_never_answers_does_not_stop_another(memory, faults, window):
    faults.ignored.add(b"slow")
    publish_many(Step(walker=f"slow {n}") for n in range(1000))
    relay = Relay(memory.connection)
    assert relay.run_once() == 0
    publish(Hop(walker="ann", number=1))
    assert relay.run_once() == 1
    assert len(faults.reports) == 100


def test_only_one_relay_sends_and_another_follows_when_it_closes(memory):
    first, second = Relay(memory.connection), Relay(memory.connection)
    first.run_once()
    assert outbox_statuses(memory.connection)[0].relay is not None
    publish(Step(walker="ann"))
    assert second.run_once() == 0
    first.close()
    assert outbox_statuses(memory.connection)[0].relay is None
    assert second.run_once() == 1
