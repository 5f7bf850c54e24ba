"""The relay among locks, frozen peers and a silent database."""

import contextlib
import signal

import pytest
from django.db import OperationalError, connection, connections, transaction

from eventbus import publish, publish_many
from eventbus.models import OutboxRow
from eventbus.outbox.relay import Relay
from eventbus.outbox.table import OutboxTable
from tests.outbox.conftest import with_a_database_server
from tests.outbox.events import Step
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)

FREEZE_WITH_THE_LEASE_LOCKED = """
import os, signal
from eventbus.conf import get_connection
from eventbus.outbox.lease import RelayLeaseHolder
from eventbus.outbox.channels import channel_of

lease = RelayLeaseHolder(channel_of(get_connection()), "default", 2)
assert lease.acquire()
with lease.fenced():
    print("frozen")
    os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture(autouse=True)
def _one_database(memory):
    memory.configure(OUTBOX_DATABASES=["default"])


@pytest.fixture
def rival():
    """`rival(sql)` runs in another connection's transaction, until `rival.end()`."""
    other = connections.create_connection("default")

    def execute(statement):
        other.set_autocommit(False)
        with other.cursor() as cursor:
            cursor.execute(statement)

    execute.end = other.close
    yield execute
    other.close()


def lock_table(name):
    return f"LOCK TABLES {name} WRITE" if connection.vendor == "mysql" else f"LOCK TABLE {name}"


def await_log(caplog, text):
    wait_until(lambda: text in caplog.text, 30, lambda: f"{text!r} is not in {caplog.text!r}")


def await_empty_outbox():
    wait_until(lambda: not OutboxRow.objects.exists(), 30, "the outbox is not empty")


@with_a_database_server
def test_a_relay_frozen_with_the_lease_locked_is_replaced(memory, serve):
    """F43"""
    frozen = memory.python("-m", "django", "shell", "-c", FREEZE_WITH_THE_LEASE_LOCKED)
    frozen.wait_for_line("frozen")
    publish(Step(walker="ann", number=1))
    serve(Relay(memory.connection))
    await_empty_outbox()
    frozen.signal(signal.SIGCONT)
    assert frozen.wait() != 0


@with_a_database_server
def test_a_lock_on_the_lease_is_logged_and_waited_out(memory, serve, rival, caplog):
    """F43"""
    memory.drain()
    rival("SELECT * FROM eventbus_relaylease FOR UPDATE")
    publish(Step(walker="ann", number=1))
    serve(Relay(memory.connection))
    await_log(caplog, "waiting for another transaction's lock")
    rival.end()
    await_empty_outbox()
    assert memory.numbers() == {"ann": [1]}


@with_a_database_server
@pytest.mark.parametrize("is_running", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_locked_outbox_is_logged_and_waited_out(memory, serve, rival, caplog, is_running):
    """F43"""
    if is_running:
        serve(Relay(memory.connection))
        publish(Step(walker="bob"))
        await_empty_outbox()
    rival(lock_table("eventbus_outboxrow"))
    if not is_running:
        serve(Relay(memory.connection))
    await_log(caplog, "waiting for another transaction's lock")
    rival.end()
    publish(Step(walker="ann", number=1))
    await_empty_outbox()
    assert memory.numbers()["ann"] == [1]


@with_a_database_server
@pytest.mark.parametrize("state", ["READY", "FAILED", "DISCARDED"])
def test_a_locked_row_holds_only_its_aggregate(memory, serve, rival, caplog, state):
    """F43"""
    publish_many(Step(walker="ann", number=n) for n in (1, 2, 3))
    first = OutboxRow.objects.earliest("id").id
    OutboxRow.objects.filter(id=first).update(state=OutboxRow.State[state])
    rival(f"SELECT id FROM eventbus_outboxrow WHERE id = {first} FOR UPDATE")
    serve(Relay(memory.connection))
    for number in (1, 2):
        publish(Step(walker="bob", number=number))
        wait_until(lambda: OutboxRow.objects.count() == 3, 20, "bob waits too")
    assert f"has locked row {first}" in caplog.text
    publish(Step(walker="ann", number=4))
    rival.end()
    await_empty_outbox()
    expected = [2, 3, 4] if state == "DISCARDED" else [1, 2, 3, 4]
    assert memory.numbers() == {"ann": expected, "bob": [1, 2]}


@with_a_database_server
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_publishers_open_transaction_delays_nobody(memory, serve, caplog, is_refused):
    """F3. On MySQL, a DELETE or an UPDATE that scans waits for every uncommitted row."""
    publish_many(Step(walker=f"walker {n}") for n in range(2000))
    publish_many(Step(walker="ann", number=n) for n in (1, 2))
    refused = OutboxRow.objects.filter(id=OutboxRow.objects.latest("id").id - 1)
    refused.update(version=2 if is_refused else 1)
    with transaction.atomic():
        publish(Step(walker="ann", number=3))
        serve(Relay(memory.connection))
        left = 3 if is_refused else 1
        wait_until(lambda: OutboxRow.objects.count() == left, 20, "the relay waits")
        held = OutboxRow.objects.filter(state=OutboxRow.State.HELD)
        wait_until(lambda: held.exists() == is_refused, 20, "the relay waits")
    assert "lock" not in caplog.text
    refused.update(version=1)
    await_empty_outbox()
    assert memory.numbers()["ann"] == [1, 2, 3]


@pytest.mark.slow
@with_a_database_server
@pytest.mark.parametrize("fault", ["stranded", "silent"])
def test_a_silent_database_is_logged_and_outlived(site, database_proxy, fault):
    """F43"""
    relay = site.command("relay", database=database_proxy)
    publish(Step(walker="ann", number=1))
    await_empty_outbox()
    if fault == "stranded":
        database_proxy.strand()
    else:
        database_proxy.silent = True
    publish(Step(walker="ann", number=2))
    relay.wait_for_line("could not renew its lease in time", 30)
    relay.wait_for_line("cannot use its database")
    database_proxy.silent = False
    await_empty_outbox()
    assert site.numbers() == {"ann": [1, 2]}


@pytest.mark.slow
@with_a_database_server
def test_a_relay_stops_cleanly_while_its_database_is_silent(site, database_proxy):
    relay = site.command("relay", database=database_proxy)
    publish(Step(walker="ann", number=1))
    await_empty_outbox()
    database_proxy.silent = True
    assert relay.stop() == 0


@pytest.mark.postgres
def test_a_delete_that_deletes_nothing_is_noticed_and_repeats_no_event(memory, serve, caplog):
    with connection.cursor() as cursor, contextlib.ExitStack() as stack:
        cursor.execute("CREATE RULE keep AS ON DELETE TO eventbus_outboxrow DO INSTEAD NOTHING")
        stack.callback(cursor.execute, "DROP RULE keep ON eventbus_outboxrow")
        publish(Step(walker="ann", number=1))
        serve(Relay(memory.connection))
        await_log(caplog, "Only 0 of 1 outbox rows were deleted")
    await_empty_outbox()
    assert memory.numbers() == {"ann": [1]}


def test_after_a_failover_a_sent_rows_id_may_be_another_events(memory, serve, monkeypatch):
    remove = OutboxTable.remove

    def fail_over(self, delivered):
        if not delivered:
            return remove(self, delivered)
        monkeypatch.setattr(OutboxTable, "remove", remove)
        # The new primary never had the row, and gives its id to a new one.
        OutboxRow.objects.update(event_id="new", value=b'{"walker": "bob", "number": 1}')
        raise OperationalError("server closed the connection unexpectedly")

    monkeypatch.setattr(OutboxTable, "remove", fail_over)
    publish(Step(walker="ann", number=1))
    serve(Relay(memory.connection))
    await_empty_outbox()
    assert memory.numbers() == {"ann": [1], "bob": [1]}
