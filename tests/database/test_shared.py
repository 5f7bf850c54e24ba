"""Store threads share two connections, and one that is stuck stops no other."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import OperationalError, connection

from eventbus import GiveUp
from eventbus.consumer import store_thread
from eventbus.database import shared
from eventbus.database.shared import SharedConnections
from eventbus.models import DeadLetter
from eventbus.operations.actions import dead_letters as actions
from eventbus.operations.health import dead_letters
from tests.consumer.conftest import Tick
from tests.waiting import wait_until

pytestmark = pytest.mark.postgres


def select(expression, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {expression}", parameters)
        return cursor.fetchone()[0]


def are_open(sessions):
    return select("count(*) FROM pg_stat_activity WHERE pid = ANY(%s)", list(sessions))


@pytest.fixture
def pool(transactional_db):
    made = SharedConnections("default")
    yield made
    made.close_idle()


def session_from(pool, then=lambda: None):
    with pool.borrowed():
        then()
        return select("pg_backend_pid()")


def test_ten_threads_use_two_connections_which_close_when_idle(pool, monkeypatch):
    monkeypatch.setattr(shared, "_LONGEST_WAIT", 60)
    with ThreadPoolExecutor(10) as threads:
        slowly = [lambda: select("pg_sleep(0.01)")] * 30
        sessions = set(threads.map(session_from, [pool] * 30, slowly))

    assert len(sessions) == are_open(sessions) == 2
    pool.close_idle(60)
    assert are_open(sessions) == 2
    pool.close_idle()
    wait_until(lambda: not are_open(sessions))


def test_a_thread_gets_a_connection_while_both_are_stuck_and_does_not_keep_it(pool):
    all_in, ended = threading.Barrier(3), threading.Event()

    def stick():
        all_in.wait(60)
        ended.wait(60)

    with ThreadPoolExecutor(2) as threads, contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        stuck = [threads.submit(session_from, pool, stick) for _ in range(2)]
        all_in.wait(60)

        extra = session_from(pool)

        assert not any(each.done() for each in stuck)
        wait_until(lambda: not are_open([extra]))


def test_a_connection_that_the_server_has_ended_fails_once(pool):
    first = session_from(pool)
    select("pg_terminate_backend(%s, 5000)", first)

    with pytest.raises(OperationalError):
        session_from(pool)
    assert session_from(pool) != first


def test_a_subscriber_whose_last_row_is_gone_stops_polling_and_closes_its_connection(
    rig, monkeypatch
):
    monkeypatch.setattr(store_thread, "_POLL_EVERY", 0.01)
    monkeypatch.setattr(store_thread, "_LOOK_FOR_EMPTIED_EVERY", 0)
    monkeypatch.setattr(store_thread, "_SAVE_COMMITS_EVERY", 0)
    monkeypatch.setattr(store_thread, "KEPT_FOR", 0.2)
    lender, failing, done = shared.shared_connections("default"), {"a", "b"}, []

    @rig.handler()
    def work(event: Tick):
        if event.clock in failing:
            raise GiveUp
        done.append(event.clock)

    for clock in "ab":
        rig.send(clock)
        wait_until(lambda: rig.settle() or DeadLetter.objects.exists())
        failing.remove(clock)
        actions.replay(dead_letters.stored())
        wait_until(lambda: not DeadLetter.objects.exists())
        wait_until(lambda: not (lender._idle or lender._lent_at), 5)

    assert done == ["a", "b"]
