"""Several subscribers of one process, on the real runtime."""

import asyncio
import copy
import dataclasses
import pickle
import threading

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import Group
from django.db import connection, connections

from eventbus import RetryPolicy, Subscriber
from eventbus.conf import configuration_errors, shared_threads
from eventbus.declare.subscribers import SubscriberOptions, shares_threads
from eventbus.executors import thread_pool
from eventbus.models import DeadLetter
from tests.consumer.conftest import Tick
from tests.waiting import wait_until

ONCE = RetryPolicy(attempts=1)


@pytest.fixture
def release(rig, monkeypatch):
    monkeypatch.setattr(thread_pool, "_OVERDUE_AFTER", 0.05)
    event = threading.Event()
    yield event
    event.set()


def declare(name, function, kind="function", **options):
    """A subscriber whose handler calls `function` on a thread."""

    def plain(event: Tick):
        function(event)

    async def coroutine(event: Tick):
        await sync_to_async(function)(event)

    subscriber = Subscriber(name, retry=ONCE, **options)
    subscriber.handler("clock", name=name)(plain if kind == "function" else coroutine)


def send(rig, name, count):
    for number in range(count):
        rig.send(f"{name}-{number}", number)


@pytest.mark.parametrize(("settings_given", "size"), [({}, 32), ({"THREADS": 5}, 5)])
def test_a_subscriber_that_is_busy_alone_gets_every_thread(rig, settings_given, size):
    rig.configure(**settings_given)
    meeting, threads = threading.Barrier(size, timeout=30), set()

    @rig.handler(retry=ONCE)
    def work(event: Tick):
        threads.add(threading.current_thread())
        meeting.wait()

    send(rig, "a", 3 * size)
    rig.settle()

    assert (len(threads), DeadLetter.objects.count()) == (size, 0)


def test_functions_and_coroutines_of_all_subscribers_share_the_threads(rig, monkeypatch):
    monkeypatch.setattr(thread_pool, "_OVERDUE_AFTER", 60)
    rig.configure(THREADS=2)
    threads = []
    for number, kind in enumerate(["function", "coroutine"] * 3):
        declare(f"s{number}", lambda event: threads.append(threading.current_thread()), kind)

    send(rig, "a", 20)
    rig.start()

    wait_until(lambda: len(threads) == 120)
    assert len(set(threads)) <= 2


@pytest.mark.parametrize("kind", ["function", "coroutine"])
def test_hung_subscribers_stop_no_other_although_they_outnumber_the_threads(rig, release, kind):
    rig.configure(THREADS=2)
    hung, done = [], []

    def hang(event):
        hung.append(event)
        release.wait(60)

    def work(event):
        if event.clock == "early-0":
            release.wait(60)
        done.append(event.clock)

    for number in range(4):
        declare(f"hung{number}", hang, kind)
    declare("well", work, kind)
    send(rig, "early", 10)
    rig.start()
    wait_until(lambda: len(hung) == 8)
    send(rig, "late", 10)

    wait_until(lambda: len(done) == 19)
    assert len(hung) == 8


def test_a_subscriber_that_sets_its_concurrency_has_that_many_threads_of_its_own(rig, release):
    rig.configure(THREADS=2)
    meeting, threads = threading.Barrier(16, timeout=30), []

    def work(event):
        meeting.wait()
        threads.append(threading.current_thread())

    declare("hung", lambda event: release.wait(60))
    declare("own", work, concurrency=16)
    send(rig, "a", 48)
    rig.start()

    wait_until(lambda: len(threads) == 48)
    assert len(set(threads)) == 16


def test_runs_that_wait_for_a_thread_neither_delay_a_stop_nor_run_after_it(
    rig, release, monkeypatch
):
    monkeypatch.setattr(thread_pool, "_OVERDUE_AFTER", 60)
    rig.configure(THREADS=2, DRAIN_TIMEOUT=60)
    hung, waiting = [], []

    def hang(event):
        if event.clock.startswith("early"):
            hung.append(event)
            release.wait(60)

    declare("hung", hang)
    declare("waiting", waiting.append)
    send(rig, "early", 2)
    rig.start("hung")
    first = rig.service
    wait_until(lambda: len(hung) == 2)
    rig.start("waiting")
    wait_until(lambda: rig.service.loop._engine.has_active_runs)

    rig.service.stop()
    wait_until(lambda: rig.service.loop.state.name == "STOPPED", 20)
    release.set()
    wait_until(first.is_idle)
    assert waiting == []

    rig.start("waiting")
    wait_until(lambda: len(waiting) == 2)


def test_a_function_does_not_inherit_the_event_loop_from_its_threads_last_user(rig):
    rig.configure(THREADS=1)
    loops = {}

    async def running_loop():
        return asyncio.get_running_loop()

    @rig.handler()
    async def first(event: Tick):
        loops["ours"] = await running_loop()
        await sync_to_async(int)()

    @rig.handler()
    def second(event: Tick):
        loops["its own"] = async_to_sync(running_loop)()

    rig.send("a")
    rig.settle()

    assert loops["ours"] is not loops["its own"]


def test_a_cursor_keeps_a_thread_whose_connection_a_function_has_opened(rig):
    rig.configure(THREADS=1)
    cursors, order = [], []

    def open_cursor():
        cursors.append(connection.cursor())
        cursors[0].execute("SELECT 1")

    def read_cursor():
        assert connection.connection is not None
        return cursors.pop().fetchone()[0]

    @rig.handler()
    def first(event: Tick):
        order.append(Group.objects.count())

    @rig.handler()
    async def second(event: Tick):
        await sync_to_async(open_cursor)()
        await asyncio.sleep(0.3)  # Long enough for a thread that was let go to close it.
        order.append(await sync_to_async(read_cursor)())

    rig.send("a")
    rig.start()

    wait_until(lambda: order == [0, 1], 10)
    assert not DeadLetter.objects.exists()


@pytest.mark.postgres
def test_an_idle_thread_closes_even_a_persistent_connection(rig, monkeypatch):
    monkeypatch.setitem(connections.settings["default"], "CONN_MAX_AGE", None)
    monkeypatch.setattr(thread_pool, "_LONGEST_IDLE", 0.05)
    opened = []

    @rig.handler()
    def work(event: Tick):
        Group.objects.exists()
        opened.append(connection.connection)

    rig.send("a")
    rig.settle()

    wait_until(lambda: opened[0].closed, 5)


def test_an_unset_concurrency_still_reads_as_a_number():
    unset = SubscriberOptions("a")
    copies = [dataclasses.replace(unset), copy.deepcopy(unset), pickle.loads(pickle.dumps(unset))]

    assert (unset.concurrency, f"{unset.concurrency}", 2 * unset.concurrency) == (16, "16", 32)
    assert [shares_threads(each) for each in copies] == [True, True, True]
    assert not shares_threads(SubscriberOptions("a", concurrency=16))


def test_the_largest_setting_of_any_connection_counts(settings):
    base = {"URL": "memory://", "SERVICE": "t"}
    given = {"default": {}, "b": {"THREADS": 4}, "c": {"THREADS": 8}, "broken": {"THREADS": 0}}
    settings.EVENTBUS = {alias: base | more for alias, more in given.items()}

    assert shared_threads() == 8
    assert [each.problem for each in configuration_errors()] == [
        'EVENTBUS["broken"]["THREADS"] has a wrong value.'
    ]


def test_a_coroutines_timeout_leaves_out_its_wait_for_another_subscribers_threads(
    rig, release, monkeypatch
):
    monkeypatch.setattr(thread_pool, "_OVERDUE_AFTER", 1.5)
    rig.configure(THREADS=2)
    hung, done = [], []

    def hang(event):
        hung.append(event)
        release.wait(60)

    @rig.handler(timeout=0.5, retry=ONCE)
    async def work(event: Tick):
        if event.clock == "late-0":
            await sync_to_async(done.append)(event.clock)

    declare("hung", hang)
    send(rig, "early", 2)
    rig.start("hung", "s")
    wait_until(lambda: len(hung) == 2)
    send(rig, "late", 1)

    wait_until(lambda: done or DeadLetter.objects.exists())
    assert (done, DeadLetter.objects.count()) == (["late-0"], 0)
