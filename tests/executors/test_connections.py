import asyncio

import pytest
from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.db import connection, connections

from eventbus import RetryPolicy
from eventbus.core.records import Partition
from eventbus.executors import thread_pool
from eventbus.models import DeadLetter, Ownership
from eventbus.store.claims import Claim, take
from tests.consumer.conftest import Tick
from tests.waiting import wait_until


def ask(query, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(query, parameters or None)
        return cursor.fetchone()[0]


@pytest.mark.postgres
@pytest.mark.parametrize("kind", ["thread", "coroutine"])
def test_a_connection_dropped_while_idle_costs_no_attempt(rig, monkeypatch, kind):
    """F21"""
    monkeypatch.setitem(connections.settings["default"], "CONN_MAX_AGE", None)
    monkeypatch.setattr(thread_pool, "_LONGEST_SERIES", 0)
    monkeypatch.setattr(thread_pool, "_CHECK_AFTER_IDLE", 0)
    backends = []

    def work(event: Tick):
        backends.append(ask("SELECT pg_backend_pid()"))

    async def work_later(event: Tick):
        await sync_to_async(work)(event)

    declare = rig.handler(subscriber={"concurrency": 1}, retry=RetryPolicy(attempts=1))
    declare(work if kind == "thread" else work_later)
    rig.send("a")
    rig.settle()
    assert ask("SELECT pg_terminate_backend(%s, 30000)", backends[0])

    rig.send("a")
    rig.settle()

    assert (len(backends), DeadLetter.objects.count()) == (2, 0)


@pytest.mark.postgres
def test_a_connection_that_asyncios_own_threads_open_is_closed_like_any_other(rig):
    """F21: else it would stay broken for good after a restart of the database."""
    backends = []

    @rig.handler()
    async def work(event: Tick):
        backends.append(await asyncio.to_thread(ask, "SELECT pg_backend_pid()"))

    rig.send("a")
    rig.settle()

    is_open = "SELECT count(*) FROM pg_stat_activity WHERE pid = %s"
    wait_until(lambda: not ask(is_open, backends[0]), 10)


@pytest.mark.row_locks
@pytest.mark.parametrize("pooled", [False, pytest.param(True, marks=pytest.mark.postgres)])
def test_a_connection_that_a_failover_has_left_read_only_is_replaced(rig, monkeypatch, pooled):
    """F44, with the database in the place of Redis."""
    kept = {"OPTIONS": {"pool": {"min_size": 1}}} if pooled else {"CONN_MAX_AGE": None}
    monkeypatch.setitem(connections.settings, "default", {**connection.settings_dict, **kept})
    scope = "CHARACTERISTICS AS" if connection.vendor == "postgresql" else ""
    done = []

    @rig.handler(subscriber={"concurrency": 1}, retry=RetryPolicy(attempts=2, delay=0))
    def work(event: Tick):
        if event.number == 0:
            connection.cursor().execute(f"SET SESSION {scope} TRANSACTION READ ONLY")
        else:
            Group.objects.create(name="written")
        done.append(event.number)

    rig.send("a", 0)
    rig.send("a", 1)
    rig.start()
    try:
        wait_until(lambda: len(done) == 2, 20)
    finally:
        rig.stop()
        if pooled:
            connections.create_connection("default").close_pool()


def test_the_query_log_does_not_grow_with_debug_on(rig, settings, monkeypatch):
    """F21"""
    settings.DEBUG = True
    monkeypatch.setattr(thread_pool, "_LONGEST_SERIES", 0)
    logged = []

    @rig.handler(subscriber={"concurrency": 1})
    def work(event: Tick):
        ask("SELECT 1")
        logged.append([query["sql"] for query in connection.queries].count("SELECT 1"))

    for _ in range(3):
        rig.send("a")
        rig.settle()

    assert logged == [1, 1, 1]


class EverythingToDefault:
    def db_for_write(self, model, **hints):
        return "default"


@pytest.mark.django_db(databases=["default", "other"])
def test_a_claim_stays_in_our_database_whatever_the_routers_say(settings):
    settings.DATABASE_ROUTERS = [EverythingToDefault()]
    claim = Claim("s", "t.s", Partition("clock", 0), "other")

    take({claim: 0})

    assert Ownership.objects.using("other").get().token == claim.token
    assert not Ownership.objects.using("default").exists()
