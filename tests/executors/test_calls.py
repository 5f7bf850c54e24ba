"""A call counts as a success only when its work has run, and has been committed."""

import asyncio
import contextlib
import contextvars
import os
import sys
import threading
from concurrent.futures import Future

import pytest
from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.core.cache import caches
from django.db import DatabaseError, close_old_connections, connection, connections, transaction
from django.utils import timezone, translation

from eventbus import Envelope, RetryPolicy
from eventbus.models import InboxEntry
from tests.consumer.conftest import Tick
from tests.executors.test_dedupe import effect, effects
from tests.executors.test_in_process import ONCE, TWICE, errors
from tests.waiting import wait_until

ONE_THREAD = {"concurrency": 1}
tenant = contextvars.ContextVar("tenant", default=None)
seen_by_middleware = []


def execute(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)


def as_kind(kind, function):
    async def coroutine(event: Tick):
        await sync_to_async(function)(event)

    async def to_thread(event: Tick):
        await asyncio.to_thread(function, event)

    return {"coroutine": coroutine, "to_thread": to_thread}.get(kind, function)


both_kinds = pytest.mark.parametrize("kind", ["thread", "coroutine"])


@pytest.mark.postgres
@pytest.mark.parametrize("dedupe", [True, False])
def test_a_caught_error_of_a_read_is_a_failed_attempt(rig, dedupe):
    """F27, in our transaction and in the handler's own."""

    @rig.handler(dedupe=dedupe, retry=ONCE)
    def work(event: Tick):
        with contextlib.nullcontext() if dedupe else transaction.atomic():
            effect("written")
            with contextlib.suppress(DatabaseError):
                execute("SELECT * FROM nowhere")

    rig.send("a")
    rig.settle()

    (error,) = errors()
    assert "Put transaction.atomic() around the query whose error" in error
    assert (effects(), InboxEntry.objects.count()) == ([], 0)


def create_a_duplicate():
    with contextlib.suppress(DatabaseError):
        Group.objects.create(name="taken")


def save_an_invalid_value():
    with contextlib.suppress(ValueError):
        Group(pk="not a number").save()


def create_duplicates_in_bulk():
    with contextlib.suppress(DatabaseError):
        Group.objects.bulk_create([Group(name="free"), Group(name="taken")], batch_size=1)


@pytest.mark.parametrize("kind", ["thread", "coroutine", "dedupe"])
@pytest.mark.parametrize(
    "carelessness",
    [create_a_duplicate, save_an_invalid_value, create_duplicates_in_bulk, close_old_connections],
)
def test_writes_that_an_atomic_block_drops_without_an_error_are_a_failed_attempt(
    rig, kind, carelessness
):
    """F27: here it is Django that rolls back in silence."""
    Group.objects.create(name="taken")

    def work(event: Tick):
        with transaction.atomic():
            effect(event.clock)
            if event.clock == "careless":
                carelessness()

    rig.handler(subscriber=ONE_THREAD, dedupe=kind == "dedupe", retry=ONCE)(as_kind(kind, work))
    rig.send("careless")
    rig.send("next")
    rig.settle()

    (error,) = errors()
    assert "returned from a broken transaction" in error
    assert (effects()[1:], InboxEntry.objects.count()) == (["next"], kind == "dedupe")


@pytest.mark.parametrize("dedupe", [True, False])
def test_a_rollback_that_is_asked_for_or_undoes_nothing_is_a_success(rig, dedupe):
    Group.objects.create(name="taken")

    @rig.handler(dedupe=dedupe, retry=ONCE)
    def work(event: Tick):
        effect("kept")
        with transaction.atomic():
            Group.objects.exists()
            create_a_duplicate()
        with transaction.atomic():
            effect("asked")
            create_a_duplicate()
            transaction.set_rollback(True)
        with contextlib.suppress(DatabaseError), transaction.atomic():
            effect("raised")
            Group.objects.create(name="taken")

    rig.send("a")
    rig.settle()

    assert (effects()[1:], errors()) == (["kept"], [])


def test_closing_a_connection_whose_writes_were_committed_by_hand_is_a_success(rig):
    @rig.handler(retry=ONCE)
    def work(event: Tick):
        transaction.set_autocommit(False)
        effect("written")
        connection.connection.commit()
        transaction.set_autocommit(True)
        connection.close()

    rig.send("a")
    rig.settle()

    assert (effects(), errors()) == (["written"], [])


@pytest.mark.django_db(databases=["default", "other"], transaction=True)
def test_the_inbox_skips_no_retry_of_writes_that_another_database_has_lost(rig):
    """F28"""

    @rig.handler(dedupe=True, retry=TWICE)
    def work(envelope: Envelope[Tick]):
        if envelope.attempt == 1:
            transaction.atomic("other").__enter__()
        Group.objects.using("other").create(name=f"attempt {envelope.attempt}")

    rig.send("a")
    rig.settle()

    assert list(Group.objects.using("other").values_list("name", flat=True)) == ["attempt 2"]


def test_an_error_caught_outside_a_savepoint_leaves_the_rest_committed(rig):
    @rig.handler(dedupe=True, retry=ONCE)
    def work(event: Tick):
        effect("written")
        with contextlib.suppress(DatabaseError), transaction.atomic():
            execute("SELECT * FROM nowhere")

    rig.send("a")
    rig.settle()

    assert (effects(), errors()) == (["written"], [])


@pytest.mark.parametrize("kind", ["thread", "coroutine", "to_thread"])
@pytest.mark.parametrize(
    "carelessness",
    [
        lambda: transaction.set_autocommit(False),
        lambda: transaction.atomic().__enter__(),
        lambda: execute("BEGIN"),
    ],
    ids=["autocommit", "atomic", "begin"],
)
def test_a_transaction_left_open_fails_its_own_call_and_no_other(rig, kind, carelessness):
    """F28"""

    def work(event: Tick):
        if event.clock == "careless":
            carelessness()
            if connection.vendor == "sqlite" and not connection.connection.in_transaction:
                execute("BEGIN")
        effect(event.clock)

    rig.handler(subscriber=ONE_THREAD, retry=ONCE)(as_kind(kind, work))
    for clock in ["a", "careless", "b", "c"]:
        rig.send(clock)
    rig.settle()

    (error,) = errors()
    assert 'left a transaction open on the database "default"' in error
    assert sorted(effects()) == ["a", "b", "c"]


def test_a_deduplicated_handler_that_leaves_a_block_open_has_failed(rig):
    """F28"""

    @rig.handler(dedupe=True, retry=ONCE)
    def work(event: Tick):
        transaction.atomic().__enter__()
        effect("written")

    rig.send("a")
    rig.settle()

    assert (len(errors()), effects(), InboxEntry.objects.count()) == (1, [], 0)


def test_a_coroutine_may_keep_a_transaction_open_between_its_queries(rig):
    @rig.handler(subscriber={"concurrency": 2}, retry=ONCE)
    async def work(event: Tick):
        block = transaction.atomic()
        await sync_to_async(block.__enter__)()
        await sync_to_async(effect)(event.clock)
        await asyncio.sleep(0.01)
        await sync_to_async(transaction.set_rollback)(event.number == 1)
        await sync_to_async(block.__exit__)(None, None, None)

    for clock in range(10):
        rig.send(str(clock), clock % 2)
    rig.settle()

    assert (sorted(effects()), errors()) == (["0", "2", "4", "6", "8"], [])


@pytest.mark.django_db(databases=["default", "other"], transaction=True)
def test_a_database_without_autocommit_is_committed_after_a_success_only(rig, monkeypatch):
    """F29"""
    monkeypatch.setitem(connections.settings["other"], "AUTOCOMMIT", False)

    @rig.handler(subscriber=ONE_THREAD, retry=ONCE)
    def work(event: Tick):
        Group.objects.using("other").create(name=event.clock)
        assert event.clock != "bad"

    for clock in ["a", "bad", "b"]:
        rig.send(clock)
    rig.settle()
    monkeypatch.undo()

    assert sorted(Group.objects.using("other").values_list("name", flat=True)) == ["a", "b"]


def test_a_failing_commit_hook_stops_no_other_and_promises_no_retry(rig, caplog):
    """F31"""
    ran = []

    @rig.handler(dedupe=True, name="h")
    def work(event: Tick):
        transaction.on_commit(lambda: 1 / 0)
        transaction.on_commit(lambda: ran.append("second"))

    rig.send("a")
    rig.settle()

    (line,) = [each for each in caplog.records if each.levelname in ("WARNING", "ERROR")]
    assert (ran, line.levelname, line.exc_info[0]) == (["second"], "ERROR", ZeroDivisionError)
    assert "so there will be no retry" in line.getMessage()


def _generator():
    yield


async def _async_generator():
    yield


def _future_of(value):
    future = Future()
    future.set_result(value)
    return future


@pytest.mark.parametrize("kind", ["thread", "coroutine", "future"])
@pytest.mark.parametrize("lazy", [_generator, _async_generator])
def test_a_returned_generator_is_a_failure(rig, kind, lazy):
    """F32"""

    def plain(event: Tick):
        return _future_of(lazy()) if kind == "future" else lazy()

    async def coroutine(event: Tick):
        return lazy()

    rig.handler()(coroutine if kind == "coroutine" else plain)
    rig.send("a")
    rig.settle()

    (error,) = errors()
    assert "none of its code has run" in error


@pytest.mark.parametrize("lazy", ["map", "coroutines"])
def test_a_batch_that_returns_its_work_undone_is_a_failure(rig, lazy):
    """F32"""

    coroutine = asyncio.sleep(0)

    @rig.handler(batch=10)
    def work(events: list[Tick]):
        return map(print, events) if lazy == "map" else [coroutine]

    rig.send("a")
    rig.settle()
    coroutine.close()

    (error,) = errors()
    assert "none of its code has run" in error


def test_the_futures_that_a_batch_returns_in_a_list_are_waited_for(rig):
    """F32"""

    @rig.handler(batch=10, retry=ONCE)
    def work(events: list[Tick]):
        (failed := Future()).set_exception(ValueError("no"))
        return [_future_of(None), failed]

    rig.send("a")
    rig.settle()

    assert errors() == ["ValueError: no"]


def returns_a_status(get_response):
    def middleware(call):
        get_response(call)
        return "ok"

    return middleware


def test_a_future_is_waited_for_whatever_middleware_returns(rig):
    rig.configure(MIDDLEWARE=[f"{__name__}.returns_a_status"])

    @rig.handler(retry=ONCE)
    def work(event: Tick):
        (failed := Future()).set_exception(ValueError("no"))
        return failed

    rig.send("a")
    rig.settle()

    assert errors() == ["ValueError: no"]


def test_a_coroutine_that_a_coroutine_returns_is_run(rig):
    """F32"""
    ran = []

    async def inner():
        ran.append("inner")

    async def middle():
        return inner()

    @rig.handler()
    async def work(event: Tick):
        return middle()

    rig.send("a")
    rig.settle()

    assert ran == ["inner"]


def test_no_coroutine_waits_for_a_slow_query_while_a_thread_is_free(rig):
    """F53"""
    began, release, done = threading.Event(), threading.Event(), []

    def slow_query():
        began.set()
        release.wait(60)

    @rig.handler(subscriber={"concurrency": 4})
    async def work(event: Tick):
        await sync_to_async(slow_query if event.clock == "slow" else began.wait)()
        await asyncio.sleep(0.01)
        await Group.objects.aexists()
        done.append(event.clock)

    for clock in ["slow", *map(str, range(40))]:
        rig.send(clock)
    rig.start()
    try:
        wait_until(lambda: len(done) == 40, 20)
    finally:
        release.set()


def test_a_coroutine_iterates_over_a_cursor_while_others_use_the_threads(rig):
    Group.objects.bulk_create(Group(name=str(number)) for number in range(20))
    counts = []

    @rig.handler(subscriber={"concurrency": 2}, retry=ONCE)
    async def work(event: Tick):
        count = 0
        async for _ in Group.objects.aiterator(chunk_size=3):
            count += 1
            # A failure elsewhere recycles the connection of the thread that it happened on.
            with contextlib.suppress(ZeroDivisionError):
                await sync_to_async(lambda: 1 / 0)()
        counts.append(count)

    for clock in range(6):
        rig.send(str(clock))
    rig.settle()

    assert (counts, errors()) == ([20] * 6, [])


@both_kinds
def test_each_call_starts_with_a_clean_context(rig, kind):
    """F55"""
    found = set()

    def work(event: Tick):
        found.add((translation.get_language(), timezone.get_current_timezone_name(), tenant.get()))
        if event.number % 10 == 0:
            translation.activate("de")
            timezone.activate("Asia/Tokyo")
            tenant.set("acme")

    async def coroutine(event: Tick):
        work(event)

    rig.handler(subscriber=ONE_THREAD)(coroutine if kind == "coroutine" else work)
    for number in range(300):
        rig.send("a", number)
    rig.settle()

    assert found == {("en-us", "UTC", None)}


def test_a_thread_keeps_its_cache_client_from_call_to_call(rig):
    clients = []

    @rig.handler(subscriber=ONE_THREAD)
    def work(event: Tick):
        clients.append(caches["default"])

    rig.send("a")
    rig.send("a")
    rig.settle()

    assert clients[0] is clients[1]


def does_nothing(get_response):
    return get_response


def reads_envelopes(get_response):
    def middleware(call):
        seen_by_middleware.extend(call.envelopes)
        return get_response(call)

    return middleware


@pytest.mark.parametrize("middleware", ["does_nothing", "reads_envelopes"])
def test_middleware_fails_no_event_that_its_handler_can_read(rig, middleware):
    """F59"""
    rig.configure(MIDDLEWARE=[f"{__name__}.{middleware}"])
    seen_by_middleware.clear()
    events = []

    @rig.handler()
    def work(event: Tick):
        events.append(event)

    rig.send("a", time="2026-01-02T03:04:05")
    rig.settle()

    assert (events, errors()) == ([Tick(clock="a")], [])
    for envelope in seen_by_middleware:
        assert envelope.time is None
        assert envelope.event is events[0], "the payload was decoded twice"


def test_a_handler_of_envelopes_is_still_refused_a_time_without_an_offset(rig):
    rig.configure(MIDDLEWARE=[f"{__name__}.reads_envelopes"])

    @rig.handler()
    def work(envelope: Envelope[Tick]): ...

    rig.send("a", time="2026-01-02T03:04:05")
    rig.settle()

    assert "is ambiguous" in errors()[0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("dedupe", [False, True])
@pytest.mark.parametrize(
    ("ending", "status"), [(lambda: sys.exit(7), 7), (lambda: None, 0), (lambda: 1 / 0, 1)]
)
def test_a_forked_child_exits_when_it_leaves_the_handler(rig, dedupe, ending, status):
    """F60"""
    statuses = []

    @rig.handler(dedupe=dedupe, retry=ONCE)
    def work(event: Tick):
        effect("before")
        if (child := os.fork()) == 0:
            return ending()
        try:
            ended = wait_until(lambda: (found := os.waitpid(child, os.WNOHANG))[0] and found, 10)
        except AssertionError:
            os.kill(child, 9)
            raise
        statuses.append(os.waitstatus_to_exitcode(ended[1]))
        return effect("after")

    rig.send("a")
    rig.settle()

    assert (statuses, effects(), errors()) == ([status], ["before", "after"], [])


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_coroutine_that_cancels_every_task_strands_no_other(rig):
    done = set()

    @rig.handler(retry=RetryPolicy(delay=0))
    async def work(event: Tick):
        if not done:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        done.add(event.clock)

    for clock in "abc":
        rig.send(clock)
    rig.settle()

    assert done == {"a", "b", "c"}
