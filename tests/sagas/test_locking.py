"""Events of different topics that reach one saga at once, on real threads."""

import contextlib
import threading

import pytest
from django.contrib.auth.models import Group
from django.db import IntegrityError, connection, transaction

from eventbus import clock
from eventbus.brokers.base import TopicSpec
from eventbus.conf import get_connection
from eventbus.models import DeadLetter, InboxEntry, KeptEvent
from eventbus.outbox.records import prepare_record
from eventbus.sagas import on
from tests.consumer.conftest import Rig
from tests.sagas.conftest import NAME, CheckoutSteps, Placed, Taken, history, kept, saga
from tests.waiting import wait_until


@pytest.fixture
def rig(committed_sagas, settings):
    made = Rig(settings)
    for topic in ("sale", "charge", "parcel", f"saga.{NAME}"):
        made.broker.admin().create_topic(TopicSpec(name=topic, partitions=2), 5)
    yield made
    made.stop()


def assert_sent(error):
    assert error is None


def send(rig, *events):
    producer = rig.broker.producer()
    for event in events:
        producer.send(
            prepare_record(event, get_connection(), None, clock.now()).record, assert_sent
        )
    producer.flush(5)


def states(model):
    return dict(model.objects.values_list("key", "state"))


def test_many_starting_events_make_one_row_and_never_run_at_once(rig):
    running, overlaps = threading.Lock(), []

    @saga
    class Checkout:
        @on(Placed, starts=True)
        @on(Taken, starts=True, key="sale")
        def count(self, event: Placed | Taken) -> None:
            if not running.acquire(blocking=False):
                overlaps.append(event)
                return
            # A query lets other threads run.
            self.total = (Checkout.objects.values_list("total", flat=True).first() or 0) + 1
            running.release()

    send(rig, *(each for n in range(30) for each in (Taken(charge=f"c-{n}"), Placed())))
    rig.settle()

    assert (list(Checkout.objects.values_list("total", flat=True)), overlaps) == ([60], [])
    assert (DeadLetter.objects.count(), InboxEntry.objects.count()) == (0, 60)


@pytest.mark.row_locks
def test_an_event_that_comes_while_its_saga_starts_waits_and_other_sagas_go_on(rig, caplog):
    """F42. Kept at that moment, it would be missed by the start, which cannot see its row."""
    has_begun, may_end = threading.Event(), threading.Event()

    @saga
    class Checkout(CheckoutSteps):
        def placed(self, event: Placed) -> None:
            if self.key == "slow":
                has_begun.set()
                may_end.wait(60)

    send(rig, Placed(sale="slow"))
    rig.start()
    assert has_begun.wait(60)
    send(rig, Taken(sale="slow"), Placed(), Taken(charge="c-2"))
    try:
        wait_until(lambda: "Another transaction has this Checkout" in caplog.text)
        wait_until(lambda: states(Checkout) == {"s-1": "shipping"})
    finally:
        may_end.set()
    rig.settle()

    assert (states(Checkout)["slow"], kept()) == ("shipping", [])


@pytest.mark.row_locks
def test_a_step_waits_for_the_projects_own_lock_on_the_row_and_sees_its_change(rig, caplog):
    checkout = saga(CheckoutSteps)
    checkout.objects.create(key="s-1", state="paying")

    with transaction.atomic():
        checkout.objects.update(total=99)
        send(rig, Taken())
        rig.start()
        wait_until(lambda: "Another transaction has this Checkout" in caplog.text)
    rig.settle()

    assert checkout.objects.values_list("state", "total").get() == ("shipping", 99)
    assert history() == [("paid", "paying", "shipping")]


@pytest.mark.postgres
@pytest.mark.parametrize("table", ["till_checkout", KeptEvent._meta.db_table])
def test_a_step_waits_on_a_timer_while_a_migration_has_locked_a_table(rig, caplog, table):
    checkout = saga(CheckoutSteps)
    checkout.objects.create(key="s-1", state="paying")

    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"LOCK TABLE {table}")
        send(rig, Taken())
        rig.start()
        wait_until(lambda: "Another transaction has this Checkout" in caplog.text, 10)
    rig.settle()

    assert history() == [("paid", "paying", "shipping")]


@pytest.mark.postgres
def test_a_step_has_its_own_lock_timeout_whether_or_not_its_saga_exists(rig):
    seen = []

    @saga
    class Checkout:
        @on(Placed, starts=True)
        def look(self, event: Placed) -> None:
            with connection.cursor() as cursor:
                cursor.execute("SHOW lock_timeout")
                seen.append(cursor.fetchone()[0])

    send(rig, Placed(), Placed())
    rig.settle()

    assert seen == ["0", "0"]


def audits_carelessly(call_next):
    def middleware(call):
        with transaction.atomic():
            call_next(call)
            if call.envelopes[0].attempt == 1:
                with contextlib.suppress(IntegrityError):
                    Group.objects.create(name="audited")

    return middleware


@pytest.mark.row_locks
def test_a_step_is_retried_if_an_error_that_middleware_caught_has_undone_it(rig):
    rig.configure(MIDDLEWARE=[f"{__name__}.audits_carelessly"])
    Group.objects.create(name="audited")

    @saga
    class Checkout:
        @on(Placed, starts=True)
        def count(self, event: Placed) -> None:
            self.total += 1

    Checkout.objects.create(key="s-1", state="paying")
    send(rig, Placed())
    rig.settle()

    assert Checkout.objects.get().total == 1
