"""Events of different topics that reach one saga at once, on real threads."""

import threading

import pytest
from django.db import transaction

from eventbus import clock
from eventbus.brokers.base import TopicSpec
from eventbus.conf import get_connection
from eventbus.models import DeadLetter, InboxEntry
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
