"""The `bus` fixture: exceptions, retries, dead letters and transactions."""

from datetime import timedelta

import pytest
from celery.exceptions import Ignore, Reject
from django.contrib.auth.models import Group
from django.db import IntegrityError, connection, transaction

from eventbus import Envelope, Event, GiveUp, RetryAfter, RetryPolicy, Subscriber, publish, signals
from eventbus.formats import DecodeError

pytestmark = pytest.mark.usefixtures("only_own_declarations")
SECOND = timedelta(seconds=1)


class Shipped(Event, aggregate="parcel", key="parcel", name="parcel.shipped"):
    parcel: str = "p-1"
    step: int = 0


@pytest.fixture
def on(only_own_declarations):
    return Subscriber("parcels").handler


def groups():
    return sorted(Group.objects.values_list("name", flat=True))


@pytest.mark.parametrize("kind", ["thread", "async", "celery"])
def test_a_handlers_exception_fails_the_test_with_its_own_traceback(bus, on, celery_app, kind):
    def plain(event: Shipped):
        raise KeyError("no label")

    async def coroutine(event: Shipped):
        plain(event)

    on("parcel")({"thread": plain, "async": coroutine, "celery": celery_app.task(plain)}[kind])
    with pytest.raises(KeyError, match="no label") as raised:
        bus.deliver(Shipped())
    assert raised.traceback[-1].name == "plain"
    assert raised.value.__context__ is None


def test_after_a_raised_exception_the_retry_still_comes(bus, on):
    attempts = []

    @on("parcel")
    def flaky(envelope: Envelope[Shipped]):
        attempts.append(envelope.attempt)
        assert envelope.attempt == 2

    with pytest.raises(AssertionError):
        bus.deliver(Shipped())
    bus.advance(SECOND)
    assert attempts == [1, 2]


def test_an_unreadable_record_fails_the_test_with_the_cause(bus, on):
    on("parcel")(lambda event: None).__annotations__["event"] = Shipped
    headers = {"ce_specversion": "1.0", "ce_id": "1", "ce_source": "x", "ce_type": "parcel.shipped"}
    with pytest.raises(DecodeError, match=r"\$.step"):
        bus.deliver_record("parcel", '{"step": "first"}', key="p-1", headers=headers)


def test_in_production_retries_wait_and_end_in_a_dead_letter_that_holds_one_aggregate(bus, on):
    bus.production = True
    calls, broken = [], {"p-1"}

    @on("parcel", retry=RetryPolicy(attempts=3, delay=10))
    def track(event: Shipped):
        calls.append((event.parcel, event.step))
        if event.parcel in broken:
            raise ConnectionError("no carrier")

    bus.deliver(Shipped(), Shipped(step=1), Shipped(parcel="p-2"))
    bus.advance(7 * SECOND)
    assert calls == [("p-1", 0), ("p-2", 0)]
    bus.advance(23 * SECOND)
    assert calls[2:] == [("p-1", 0), ("p-1", 0)]
    (letter,) = bus.dead_letters
    assert (letter.aggregate_id, letter.attempts) == ("p-1", 3)
    assert letter.error == "ConnectionError: no carrier"

    broken.clear()
    bus.deliver(Shipped(step=2))
    assert calls[4:] == []
    bus.replay()
    assert (calls[4:], bus.dead_letters) == ([("p-1", 0), ("p-1", 1), ("p-1", 2)], [])


def test_retry_after_is_exact_however_long(bus, on):
    bus.production = True
    attempts = []

    @on("parcel")
    def wait(envelope: Envelope[Shipped]):
        attempts.append(envelope.attempt)
        if envelope.attempt == 1:
            raise RetryAfter(30 * 86_400)

    bus.deliver(Shipped())
    bus.advance(timedelta(days=30) - SECOND)
    assert attempts == [1]
    bus.advance(SECOND)
    assert attempts == [1, 2]


def test_an_outage_uses_up_no_attempts(bus, on):
    bus.production = True
    down, done = [True], []

    @on("parcel", retry=RetryPolicy(attempts=3))
    def track(event: Shipped):
        if down:
            raise ConnectionError
        done.append(event.parcel)

    bus.deliver(*[Shipped(parcel=name) for name in "abcd"])
    bus.advance(30 * SECOND)
    down.clear()
    bus.advance(60 * SECOND)
    assert (sorted(done), bus.dead_letters) == (["a", "b", "c", "d"], [])


def test_signals_are_sent_and_failures_logged(bus, on, caplog):
    bus.production = True
    heard = []

    def hear(sender, dead_letter, **kwargs):
        heard.append((sender, dead_letter.error))

    @on("parcel", name="track")
    def track(event: Shipped):
        raise GiveUp("lost")

    signals.dead_lettered.connect(hear)
    bus.deliver(Shipped())
    assert heard == [("parcels", "GiveUp: lost")]
    assert "track failed on 'p-1'" in caplog.text


def test_a_handler_that_would_stop_the_consumer_raises_even_in_production(bus, on):
    bus.production = True

    @on("parcel", on_failure="stop")
    def track(event: Shipped):
        raise GiveUp("halt")

    with pytest.raises(GiveUp, match="halt"):
        bus.deliver(Shipped())


def test_twice_exposes_only_the_handler_that_is_not_idempotent(bus, on):
    bus.twice = True
    calls = []

    @on("parcel")
    def careless(event: Shipped):
        calls.append("careless")

    @on("parcel", dedupe=True)
    def careful(event: Shipped):
        calls.append("careful")

    bus.deliver(Shipped())
    assert calls == ["careless", "careless", "careful"]


def test_celerys_own_retries_wait_for_the_clock_and_keep_only_their_lane(bus, on, celery_app):
    bus.production = True
    calls = []

    @on("parcel", dedupe=True, retry=RetryPolicy(attempts=1))
    @celery_app.task(bind=True, max_retries=2)
    def label(self, event: Shipped):
        calls.append((event.parcel, self.request.retries))
        if event.parcel == "p-1":
            raise self.retry(exc=ConnectionError("no printer"), countdown=60)

    bus.deliver(Shipped(), Shipped(step=1), Shipped(parcel="p-2"))
    bus.advance(59 * SECOND)
    assert calls == [("p-1", 0), ("p-2", 0)]
    bus.advance(61 * SECOND)
    assert calls[2:] == [("p-1", 1), ("p-1", 2)]
    assert [letter.error for letter in bus.dead_letters] == ["ConnectionError: no printer"]


def test_autoretry_does_not_hide_an_exception_from_the_test(bus, on, celery_app):
    @on("parcel")
    @celery_app.task(autoretry_for=[KeyError])
    def label(event: Shipped):
        raise KeyError("no label")

    with pytest.raises(KeyError, match="no label"):
        bus.deliver(Shipped())


@pytest.mark.parametrize(("signal", "letters"), [(Ignore, 0), (Reject, 1)])
def test_an_ignored_task_is_done_and_a_rejected_one_has_failed(
    bus, on, celery_app, signal, letters
):
    bus.production = True

    @on("parcel", retry=RetryPolicy(attempts=1))
    @celery_app.task
    def label(event: Shipped):
        raise signal

    bus.deliver(Shipped())
    assert len(bus.dead_letters) == letters


@pytest.mark.parametrize(("dedupe", "left"), [(False, ["half done"]), (True, [])])
def test_a_failure_leaves_behind_what_it_would_in_production(bus, on, dedupe, left):
    bus.production = True

    @on("parcel", dedupe=dedupe)
    def track(event: Shipped):
        Group.objects.create(name="half done")
        transaction.on_commit(lambda: hooks.append("half done"))
        raise GiveUp

    hooks = []
    bus.deliver(Shipped())
    assert groups() == hooks == left


@pytest.mark.parametrize("query", ["orm", "raw"])
def test_a_failed_query_leaves_the_tests_transaction_usable(bus, on, query):
    Group.objects.create(name="taken")

    @on("parcel")
    def track(event: Shipped):
        if query == "orm":
            Group.objects.create(name="taken")
        connection.cursor().execute("INSERT INTO auth_group (name) VALUES ('taken')")

    with pytest.raises(IntegrityError):
        bus.deliver(Shipped())
    assert groups() == ["taken"]


def test_a_swallowed_query_error_does_not_lose_writes_in_silence(bus, on):
    @on("parcel")
    def track(event: Shipped):
        Group.objects.create(name="taken")
        with pytest.raises(IntegrityError):
            Group.objects.create(name="taken")

    with pytest.raises(AssertionError, match="went on after a failed query"):
        bus.deliver(Shipped())


def test_a_handlers_commit_hooks_run_once_and_the_tests_own_do_not(
    bus, on, django_capture_on_commit_callbacks
):
    @on("parcel")
    def track(event: Shipped):
        if event.step == 0:
            with transaction.atomic(durable=True):
                transaction.on_commit(lambda: publish(Shipped(step=1), outbox=False))

    transaction.on_commit(lambda: pytest.fail("the test's own hook ran"))
    with django_capture_on_commit_callbacks() as left:
        bus.deliver(Shipped())
    assert (bus.published, left) == ([Shipped(step=1)], [])
