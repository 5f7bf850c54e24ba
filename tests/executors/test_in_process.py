import asyncio
import functools
import threading
import time
from concurrent.futures import Future
from datetime import UTC, datetime

import pytest
from asgiref.sync import sync_to_async

from eventbus import Envelope, Record, RetryPolicy
from eventbus.models import DeadLetter
from tests.consumer.conftest import Tick
from tests.waiting import wait_until

ONCE = RetryPolicy(attempts=1)
TWICE = RetryPolicy(attempts=2, delay=0)


def errors():
    return list(DeadLetter.objects.filter(state="failed").values_list("error", flat=True))


def test_an_envelope_tells_the_facts_and_keeps_its_key_across_retries(rig):
    seen = []

    @rig.handler(retry=TWICE, name="h")
    def work(envelope: Envelope[Tick]):
        seen.append(envelope)
        assert envelope.attempt == 2

    rig.send("a", 7, id="e-1", time="2026-01-02T03:04:05Z", correlationid="c", causationid="d")
    rig.settle()

    first, second = seen
    assert (first.event, first.id, first.source) == (Tick(clock="a", number=7), "e-1", "/here")
    assert (first.type, first.aggregate_type, first.aggregate_id) == ("clock.ticked", "clock", "a")
    assert (first.topic, first.partition, first.offset, first.attempt) == ("clock", 0, 0, 1)
    assert (first.correlation_id, first.causation_id) == ("c", "d")
    assert first.time == datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert first.idempotency_key == second.idempotency_key == "4156806f-fd8a-58c1-8ccd-5d3089bfab85"


def test_a_retry_runs_only_the_handler_that_failed(rig):
    calls = []

    @rig.handler()
    def raw(record: Record):
        calls.append(record.key)

    @rig.handler(retry=TWICE)
    def flaky(envelope: Envelope[dict]):
        calls.append(envelope.event)
        assert envelope.attempt == 2

    rig.send("a")
    rig.settle()

    assert calls == [b"a", {"clock": "a", "number": 0}, {"clock": "a", "number": 0}]


def test_events_in_a_chunk_with_a_slow_one_go_on_without_it(rig):
    release, done = threading.Event(), set()

    @rig.handler()
    def work(event: Tick):
        if event.clock == "slow":
            release.wait(60)
        done.add((event.clock, event.number))

    for clock in range(2000):
        rig.send(f"warm-{clock}")
    for number in range(2):
        for clock in [*map(str, range(50)), "slow", *map(str, range(50, 100))]:
            rig.send(clock, number)
    rig.start()

    wait_until(lambda: len(done) == 2200)
    wait_until(lambda: rig.committed() == 2050)
    release.set()
    wait_until(lambda: rig.committed() == 2202)


def test_a_lane_that_turns_slow_in_a_long_run_has_its_earlier_events_committed(rig):
    release = threading.Event()

    @rig.handler()
    def work(event: Tick):
        if event.number == 990:
            release.wait(60)

    for number in range(1000):
        rig.send("a", number)
    rig.start()

    wait_until(lambda: rig.committed() == 990)
    release.set()
    wait_until(lambda: rig.committed() == 1000)


def test_a_handler_of_records_gets_a_plain_list_of_headers(rig):
    seen = []

    @rig.handler()
    def raw(record: Record):
        seen.append(record.headers)

    rig.send("a", id="e-1")
    rig.settle()

    assert type(seen[0]) is list
    assert ("ce_id", b"e-1") in seen[0]


def test_no_more_calls_run_at_once_than_the_concurrency(rig):
    meeting, threads = threading.Barrier(3, timeout=60), set()

    @rig.handler(subscriber={"concurrency": 3})
    def work(event: Tick):
        threads.add(threading.current_thread())
        meeting.wait()

    for clock in range(30):
        rig.send(str(clock))
    rig.settle()

    assert (len(threads), errors()) == (3, [])


def test_a_future_keeps_its_lane_waiting_and_frees_its_thread(rig):
    futures = {}

    @rig.handler(subscriber={"concurrency": 1}, retry=ONCE)
    def work(event: Tick):
        return futures.setdefault((event.clock, event.number), Future())

    for clock, number in [("a", 0), ("a", 1), ("b", 0), ("c", 0), ("d", 0)]:
        rig.send(clock, number)
    rig.start()
    wait_until(lambda: len(futures) == 4)
    assert ("a", 1) not in futures

    futures["b", 0].set_exception(ValueError("no"))
    futures["c", 0].cancel()
    futures["d", 0].set_result(None)
    futures["a", 0].set_result(None)
    wait_until(lambda: futures.get(("a", 1))).set_result(None)
    rig.settle()

    assert sorted(errors()) == ["CancelledError", "ValueError: no"]


def test_a_thread_past_its_timeout_is_replaced_and_its_lane_waits(rig, caplog):
    release, calls = threading.Event(), []

    @rig.handler(subscriber={"concurrency": 1}, timeout=0.05)
    def work(event: Tick):
        if event == Tick(clock="hung"):
            release.wait(60)
        calls.append((event.clock, event.number))

    for clock, number in [("hung", 0), ("hung", 1), ("other", 0)]:
        rig.send(clock, number)
    rig.start()
    wait_until(lambda: calls == [("other", 0)])
    release.set()
    rig.settle()

    assert calls == [("other", 0), ("hung", 0), ("hung", 1)]
    assert "is past its timeout of 0.05 s on clock[0]@0" in caplog.text


def test_a_coroutine_past_its_timeout_is_a_failed_attempt(rig):
    @rig.handler(timeout=0.01, retry=TWICE)
    async def work(event: Tick):
        await asyncio.Event().wait()

    rig.send("a")
    rig.settle()

    assert errors() == ["TimeoutError: The attempt took more than 0.01 s."]
    assert DeadLetter.objects.get().attempts == 2


@pytest.mark.parametrize("in_thread", [lambda work: sync_to_async(work)(), asyncio.to_thread])
def test_a_retry_waits_for_the_thread_that_a_timed_out_coroutine_left_running(rig, in_thread):
    calls = []

    def query():
        calls.append("began")
        time.sleep(0.3)
        calls.append("ended")

    @rig.handler(timeout=0.1, retry=TWICE)
    async def work(event: Tick):
        await in_thread(query)

    rig.send("a")
    rig.settle()

    assert calls == ["began", "ended", "began", "ended"]


def test_a_slow_query_in_one_coroutine_stops_no_other(rig):
    others_done = threading.Event()

    @rig.handler(retry=ONCE)
    async def work(event: Tick):
        if event.clock == "slow":
            assert await sync_to_async(others_done.wait)(20)
        else:
            await DeadLetter.objects.aexists()
            others_done.set()

    rig.send("slow")
    rig.send("quick")
    rig.settle()

    assert errors() == []


def test_a_coroutine_behind_a_plain_decorator_is_still_awaited(rig):
    calls = []

    async def work(event: Tick):
        calls.append(event.clock)

    rig.handler()(functools.wraps(work)(lambda event: work(event)))
    rig.send("a")
    rig.settle()

    assert calls == ["a"]


def test_an_exit_in_a_handler_is_a_failure_like_any_other(rig):
    @rig.handler(retry=ONCE, on_failure="skip")
    def plain(event: Tick):
        raise SystemExit(3)

    @rig.handler(retry=ONCE, on_failure="skip")
    async def coroutine(event: Tick):
        raise asyncio.CancelledError

    rig.send("a")
    rig.settle()

    assert sorted(errors()) == ["CancelledError", "SystemExit: 3"]


def test_an_exit_in_a_task_of_a_coroutine_leaves_the_event_loop_running(rig):
    async def exits():
        raise SystemExit(3)

    @rig.handler(retry=ONCE)
    async def work(event: Tick):
        await asyncio.gather(exits())

    rig.send("a")
    rig.start()

    assert wait_until(errors, 10) == ["SystemExit: 3"]


def test_the_pool_timeout_of_an_http_client_uses_an_attempt(rig):
    class PoolTimeout(Exception):
        """httpx has one of the same name as psycopg's."""

    @rig.handler(retry=TWICE)
    def work(event: Tick):
        raise PoolTimeout("busy")

    rig.send("a")
    rig.start()

    assert wait_until(errors, 10) == ["PoolTimeout: busy"]


def test_an_exception_outside_on_is_not_retried(rig):
    @rig.handler(retry=RetryPolicy(on=ConnectionError))
    def work(event: Tick):
        raise KeyError("price")

    rig.send("a")
    rig.settle()

    assert DeadLetter.objects.values_list("error", "attempts").get() == ("KeyError: 'price'", 1)
