"""A wait for a lock or a connection has a bound, and stops only what it concerns."""

import contextlib
import threading
from unittest.mock import Mock
from uuid import UUID

import pytest
from django.contrib.auth.models import Group
from django.db import OperationalError, connection, connections, transaction
from django.utils import timezone
from psycopg_pool import PoolTimeout

from eventbus import GiveUp, RetryPolicy
from eventbus.brokers.base import TopicSpec
from eventbus.database.waits import Watchdog
from eventbus.declare.envelope import delivery_uuid
from eventbus.models import DeadLetter, InboxEntry, Ownership
from tests.consumer.conftest import Tick
from tests.executors.test_dedupe import effect, effects
from tests.waiting import wait_until

ONCE = RetryPolicy(attempts=1)
pytestmark = pytest.mark.row_locks


@contextlib.contextmanager
def frozen_peer(action):
    """Another connection does `action` in a transaction, and rolls it back only at the end."""
    began, thawed = threading.Event(), threading.Event()

    def hold():
        with contextlib.closing(connection), transaction.atomic():
            action()
            began.set()
            thawed.wait(120)
            transaction.set_rollback(True)

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        assert began.wait(60)
        yield
    finally:
        thawed.set()
        thread.join()


def enter_inbox(*ids):
    for id in ids:
        InboxEntry.objects.create(
            id=delivery_uuid("s", "h", "/here", id), handled_at=timezone.now()
        )


def swallows_errors(get_response):
    def middleware(call):
        with contextlib.suppress(Exception):
            return get_response(call)

    return middleware


@pytest.mark.parametrize("variant", ["single", "batch", "middleware"])
def test_inbox_rows_that_a_frozen_peer_has_locked_stop_only_their_lanes(rig, caplog, variant):
    """F42"""
    if variant == "middleware":
        rig.configure(MIDDLEWARE=[f"{__name__}.swallows_errors"])
    declare = {"subscriber": {"concurrency": 2}, "name": "h", "dedupe": True, "retry": ONCE}

    def single(event: Tick):
        effect(f"{event.clock}{event.number}")

    def batch(events: list[Tick]):
        for event in events:
            single(event)

    if variant == "batch":
        rig.handler(**declare, batch=10)(batch)
    else:
        rig.handler(**declare)(single)
    for clock in "abcxyz":
        for number in (0, 1):
            rig.send(clock, number, id=f"{clock}{number}")

    with frozen_peer(lambda: enter_inbox("a0", "b0", "c0")):
        rig.start()
        wait_until(lambda: len(effects()) == 6, 30)
        assert sorted(effects()) == ["x0", "x1", "y0", "y1", "z0", "z1"]
        wait_until(lambda: "Another transaction has locked its inbox row" in caplog.text)
    rig.settle()

    assert sorted(effects()[6:], key=lambda each: each[0]) == ["a0", "a1", "b0", "b1", "c0", "c1"]
    assert not DeadLetter.objects.exists()


@pytest.mark.postgres
def test_a_handler_keeps_its_own_lock_timeout(rig, monkeypatch):
    monkeypatch.setitem(
        connections.settings["default"], "OPTIONS", {"options": "-c lock_timeout=7s"}
    )
    found = []

    @rig.handler(dedupe=True)
    def work(event: Tick):
        with connection.cursor() as cursor:
            cursor.execute("SHOW lock_timeout")
            found.append(cursor.fetchone()[0])

    rig.send("a")
    rig.settle()

    assert found == ["7s"]


@pytest.mark.parametrize("locked", ["before the claim", "after it"])
def test_a_locked_claim_stops_only_its_partition_and_is_logged_and_shown(rig, caplog, locked):
    """F43"""
    rig.broker.admin().alter_topic(TopicSpec(name="clock", partitions=2), 5)

    @rig.handler()
    def work(event: Tick):
        if event.number:
            raise GiveUp("no")

    def stored():
        return sorted(DeadLetter.objects.values_list("partition", flat=True))

    rig.send("first", partition=0)
    rig.settle()
    rig.stop()
    rig.settle()
    if locked == "before the claim":
        rig.stop()
    first = Ownership.objects.filter(pk=Ownership.objects.get(level=1).pk)

    with frozen_peer(lambda: first.update(deaths=0)):
        rig.send("a", 1, partition=0)
        rig.send("b", 1, partition=1)
        if locked == "before the claim":
            rig.start()
        wait_until(lambda: stored() == [1], 30)
        wait_until(lambda: "clock[0]" in caplog.text and "lock" in caplog.text)
        (trouble,) = wait_until(lambda: rig.service.snapshot().result(5).troubles)
        assert "clock[0]" in trouble
    rig.settle()

    assert stored() == [0, 1]
    assert rig.service.snapshot().result(5).troubles == []


@pytest.mark.postgres
def test_claims_and_releases_take_as_many_queries_for_300_partitions_as_for_3(rig, monkeypatch):
    """F46"""
    from django.db.backends.utils import CursorWrapper

    execute, statements = CursorWrapper._execute, []

    def counted(self, sql, *arguments):
        if threading.current_thread().name.startswith("s-"):
            statements.append(sql)
        return execute(self, sql, *arguments)

    @rig.handler()
    def work(event: Tick): ...

    monkeypatch.setattr(CursorWrapper, "_execute", counted)
    rig.broker.admin().alter_topic(TopicSpec(name="clock", partitions=300), 5)
    rig.settle()
    assert Ownership.objects.exclude(token=None).count() == 300
    rig.stop()

    assert Ownership.objects.filter(token=None).count() == 300
    assert len(statements) < 40


@pytest.mark.postgres
def test_a_dead_letter_is_stored_when_handlers_have_taken_every_connection(
    rig, monkeypatch, postgres
):
    """F52"""
    role = f"limited_{UUID(int=id(rig)).hex}"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE ROLE {role} LOGIN CONNECTION LIMIT 3 IN ROLE postgres")
    monkeypatch.setitem(connections.settings["default"], "USER", role)
    monkeypatch.setitem(connections.settings["default"], "CONN_MAX_AGE", 600)
    all_are_taken = threading.Barrier(3, timeout=60)

    @rig.handler(subscriber={"concurrency": 6}, retry=ONCE)
    def work(event: Tick):
        if event.clock == "bad":
            raise GiveUp("no")
        effect(event.clock)
        if event.number:
            all_are_taken.wait()

    rig.start()
    wait_until(lambda: Ownership.objects.exclude(token=None))
    for clock in "abc":
        rig.send(clock, 1)
    wait_until(lambda: rig.committed() == 3)
    for clock in ["bad", *map(str, range(30))]:
        rig.send(clock)

    wait_until(lambda: rig.committed() == 34, 30)
    assert list(DeadLetter.objects.values_list("aggregate_id", flat=True)) == ["bad"]
    assert len(effects()) == 33
    rig.stop()
    monkeypatch.undo()
    with connection.cursor() as cursor:
        cursor.execute(f"DROP ROLE {role}")


@pytest.mark.postgres
def test_a_watchdog_whose_thread_could_not_start_tries_again(transactional_db, monkeypatch):
    watchdog, own = Watchdog(), connections["default"]
    with monkeypatch.context() as exhausted, pytest.raises(RuntimeError):
        exhausted.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError))
        watchdog.start(own, 60)

    with contextlib.closing(own), own.cursor() as cursor:
        watchdog.start(own, 0)
        with pytest.raises(OperationalError):
            cursor.execute("SELECT pg_sleep(5)")


def test_an_exhausted_pool_uses_no_attempt(rig):
    failures = [PoolTimeout("couldn't get a connection after 30.00 sec")]

    @rig.handler(retry=ONCE)
    def work(event: Tick):
        with connection.wrap_database_errors:
            if failures:
                raise failures.pop()
        effect("done")

    rig.send("a")
    rig.settle()

    assert effects() == ["done"]


@pytest.mark.parametrize("dedupe", [True, False])
def test_a_caught_deadlock_is_a_failed_attempt(rig, dedupe):
    """F27: MySQL ends the whole transaction, and lets the handler go on in a new one."""
    Group.objects.bulk_create([Group(pk=1, name="one"), Group(pk=2, name="two")])
    has_first, peer_has_second = threading.Event(), threading.Event()

    def lock(pk):
        list(Group.objects.select_for_update().filter(pk=pk))

    def peer():
        has_first.wait(60)
        with contextlib.closing(connection), transaction.atomic():
            # These make the other transaction the victim, on PostgreSQL and on MySQL.
            if connection.vendor == "postgresql":
                connection.cursor().execute("SET deadlock_timeout = '60s'")
            Group.objects.bulk_create(Group(pk=pk, name=str(pk)) for pk in range(100, 200))
            lock(2)
            peer_has_second.set()
            lock(1)
            transaction.set_rollback(True)

    @rig.handler(dedupe=dedupe, retry=ONCE)
    def work(event: Tick):
        with contextlib.nullcontext() if dedupe else transaction.atomic():
            Group.objects.filter(pk=1).update(name="changed")
            has_first.set()
            peer_has_second.wait(60)
            with contextlib.suppress(OperationalError):
                lock(2)

    (thread := threading.Thread(target=peer)).start()
    rig.send("a")
    rig.settle()
    thread.join()

    assert "returned from a broken transaction" in DeadLetter.objects.get().error
