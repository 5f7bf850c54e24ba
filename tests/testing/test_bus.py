"""The `bus` fixture: publishing, delivering and time."""

import threading
import time
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.db import transaction
from django.test import TestCase
from django.utils import timezone
from django.utils.timezone import now as imported_now

from eventbus import (
    Change,
    Envelope,
    Event,
    Record,
    Subscriber,
    Tombstone,
    apublish,
    cancel,
    publish,
    publish_many,
    schedule,
    subscribe,
)
from eventbus.testing import BusMixin
from tests.waiting import wait_until

pytestmark = pytest.mark.usefixtures("only_own_declarations")
HOUR = timedelta(hours=1)


class TripEvent(Event, aggregate="trip", key="trip"):
    trip: str = "t-1"


class Booked(TripEvent, name="trip.booked"):
    fare: Decimal = Decimal("1.10")


class Reminded(TripEvent, name="trip.reminded"):
    number: int = 0


@pytest.fixture
def on(only_own_declarations):
    return Subscriber("trips").handler


@pytest.fixture
def seen(on):
    events = []

    @on("trip")
    def note(event: TripEvent):
        events.append(event)

    return events


def test_published_events_are_listed_in_the_order_of_the_calls(bus):
    events = [Booked(trip="a"), Reminded(trip="a"), Booked(trip="b")]
    for event in events:
        publish(event)
    assert bus.published == events


def test_an_event_that_was_rolled_back_is_not_published(bus):
    with pytest.raises(KeyError), transaction.atomic():
        publish(Booked(trip="outbox"))
        publish(Booked(trip="direct"), outbox=False)
        raise KeyError
    publish(Booked(trip="kept"))
    assert bus.published == [Booked(trip="kept")]


def test_without_the_outbox_an_event_is_published_once_although_nothing_commits(bus):
    with TestCase.captureOnCommitCallbacks(execute=True):
        publish(Booked(trip="a"), outbox=False)
        assert bus.published == [Booked(trip="a")]
    assert bus.published == [Booked(trip="a")]


def test_published_can_be_cleared(bus):
    publish(Booked())
    bus.published.clear()
    publish(Reminded())
    assert bus.published == [Reminded()]


def test_an_event_with_wrong_types_cannot_be_published_but_can_come_from_elsewhere(bus, seen):
    with pytest.raises(TypeError, match="number is list, where int is wanted"):
        publish(Reminded(number=[1]))
    with pytest.raises(Exception, match=r"Expected `int`, got `array` - at `\$.number`"):
        bus.deliver(Reminded(number=[1]))


def test_records_show_what_is_on_the_wire(bus):
    publish(Booked(), headers={"tenant": "north"})
    (record,) = bus.records
    assert (record.topic, record.key) == ("trip", b"t-1")
    assert record.value == b'{"trip":"t-1","fare":"1.10"}'
    assert dict(record.headers)["tenant"] == b"north"


def test_nothing_is_handled_until_the_test_drains(bus, seen):
    publish(Booked())
    assert (bus.published, seen) == ([Booked()], [])
    bus.drain()
    bus.drain()
    assert seen == [Booked()]


def test_a_delivered_event_is_handled_after_earlier_ones_and_is_not_listed(bus, seen):
    publish(Booked())
    bus.deliver(Reminded())
    assert (seen, bus.published) == ([Booked(), Reminded()], [Booked()])


def test_drain_follows_a_chain_across_subscribers_with_its_lineage(bus, on):
    envelopes = []

    @Subscriber("audit").handler("trip")
    def audit(envelope: Envelope[TripEvent]):
        envelopes.append(envelope)

    @on("trip")
    def remind(event: Booked):
        publish(Reminded())

    bus.deliver(Booked(), headers={"tenant": "north"})
    cause, effect = envelopes
    assert (cause.headers["tenant"], effect.event) == ("north", Reminded())
    assert effect.causation_id == cause.id


def test_handlers_that_feed_themselves_fail_the_test_instead_of_hanging_it(bus, on, monkeypatch):
    monkeypatch.setattr("eventbus.testing.bus._MOST_ROUNDS", 5)

    @on("trip")
    def again(event: Booked):
        publish(event)

    with pytest.raises(AssertionError, match="still busy after 5 rounds"):
        bus.deliver(Booked())


def test_every_kind_of_handler_runs_in_order_and_in_the_tests_transaction(bus, on, celery_app):
    @on("trip", dedupe=True)
    def plain(event: Booked):
        Group.objects.create(name="plain")

    @on("trip")
    async def coroutine(event: Booked):
        await Group.objects.acreate(name="coroutine")

    @on("trip")
    @celery_app.task(bind=True)
    def task(self, event: Booked):
        Group.objects.create(name=f"task {event.fare!r} {self.request.retries}")

    @on("trip", batch=10)
    def batch(records: list[Record]):
        Group.objects.create(name=f"batch of {len(records)}")

    bus.deliver(Booked())
    names = list(Group.objects.order_by("pk").values_list("name", flat=True))
    assert names == ["plain", "coroutine", "task Decimal('1.10') 0", "batch of 1"]


def test_a_returned_future_decides_the_outcome(bus, on):
    @on("trip")
    def later(event: Booked):
        future = Future()
        future.set_exception(KeyError("in the future"))
        return future

    with pytest.raises(KeyError, match="in the future"):
        bus.deliver(Booked())


def test_a_batch_takes_what_is_delivered_together_and_a_rate_holds_nothing_back(bus, on):
    sizes = []

    @on("trip", batch=2, rate="1/h")
    def index(events: list[Booked]):
        sizes.append(len(events))

    bus.deliver(Booked(trip="a"), Booked(trip="b"), Booked(trip="c"))
    assert sizes == [2, 1]


def test_many_events_are_each_handled_once(bus, seen):
    bus.deliver(*[Reminded(trip=str(number % 7), number=number) for number in range(300)])
    publish_many(Reminded(number=number) for number in range(300, 600))
    bus.drain()
    assert sorted(event.number for event in seen) == list(range(600))


def test_foreign_records_go_through_the_aggregates_format(bus, on, settings):
    settings.EVENTBUS = {
        "default": {
            "URL": "kafka://127.0.0.1:1",
            "SERVICE": "shop",
            "NAMESPACE": "staging",
            "AGGREGATES": {"row": {"TOPIC": "db.rows", "FORMAT": "debezium"}},
        }
    }
    changes = []

    @on("row")
    def copy(change: Change[dict] | Tombstone):
        changes.append(change)

    bus.deliver_record("row", '{"op": "c", "before": null, "after": {"id": 7}}', key="7")
    bus.deliver_record("row", None, key="7")
    assert changes == [Change(op="c", after={"id": 7}), Tombstone(aggregate_id="7")]


def test_each_connection_has_its_own_broker(bus, seen, settings):
    settings.EVENTBUS = {
        "default": {"URL": "kafka://127.0.0.1:1", "SERVICE": "shop"},
        "audit": {"URL": "kafka://127.0.0.1:2", "SERVICE": "shop"},
    }
    publish(Booked(), connection="audit")
    bus.drain()
    assert (bus.published, seen) == ([Booked()], [])


@pytest.mark.django_db(databases=["default", "other"])
def test_an_outbox_in_another_database_is_drained(bus, seen):
    publish(Booked(), using="other")
    bus.drain()
    assert seen == [Booked()]


@pytest.mark.django_db(transaction=True)
def test_it_works_in_a_test_that_commits(bus, seen):
    publish(Booked(), outbox=False)
    schedule(Reminded(), delay=HOUR)
    bus.advance(HOUR)
    assert seen == bus.published == [Booked(), Reminded()]


def test_a_schedule_fires_when_its_time_has_come(bus, seen):
    schedule(Reminded(), delay=2 * HOUR)
    bus.advance(HOUR)
    assert (seen, bus.published) == ([], [])
    bus.advance(HOUR)
    assert (seen, bus.published, bus.scheduled) == ([Reminded()], [Reminded()], [])


def test_schedules_are_replaced_cancelled_and_fired_in_the_order_of_their_times(bus, seen):
    schedule(Reminded(number=1), delay=HOUR, id="moved")
    schedule(Reminded(number=2), delay=2 * HOUR, id="kept")
    schedule(Reminded(number=3), delay=HOUR, id="cancelled")
    schedule(Reminded(number=4), delay=3 * HOUR, id="moved")
    cancel("cancelled")
    assert [(each.id, each.event.number) for each in bus.scheduled] == [("kept", 2), ("moved", 4)]
    bus.advance(timedelta(days=400))
    assert [event.number for event in seen] == [2, 4]


def test_a_schedule_in_the_past_fires_without_advancing(bus, seen):
    schedule(Reminded(), at=datetime(2001, 1, 1, tzinfo=UTC))
    assert bus.scheduled[0].at == datetime(2001, 1, 1, tzinfo=UTC)
    bus.drain()
    assert seen == [Reminded()]


def test_advance_stops_at_each_schedule_so_that_a_chain_of_them_keeps_time(bus, on):
    start, hours = timezone.now(), []

    @on("trip")
    def remind_again(event: Reminded):
        hours.append(round((imported_now() - start) / HOUR))
        schedule(event, at=timezone.now() + HOUR)

    bus.deliver(Reminded())
    bus.advance(3 * HOUR)
    assert hours == [0, 1, 2, 3]
    assert timezone.template_localtime(start, use_tz=True).tzinfo.key == "UTC"


def test_the_datetime_that_django_happens_to_export_is_still_the_plain_one(bus):
    assert type(timezone.datetime(2030, 1, 1, tzinfo=UTC)) is datetime
    assert type(timezone.datetime.fromisoformat("2030-01-01")) is datetime


@pytest.mark.django_db(transaction=True)
def test_a_subscription_reads_from_the_bus_in_the_background(bus):
    records = []
    with subscribe("watcher", "trip", records.append):
        bus.deliver(Booked())
        wait_until(lambda: [record.key for record in records] == [b"t-1"])


@pytest.mark.parametrize("delta", [30, -HOUR])
def test_advance_refuses_what_is_not_a_step_forward(bus, delta):
    with pytest.raises(ValueError, match="takes a timedelta that is not negative"):
        bus.advance(delta)


def test_publish_handle_schedule_and_retry_need_no_thread_and_no_sleep(bus, on, monkeypatch):
    bus.production = True
    attempts = []

    @on("trip", dedupe=True)
    def book(event: Booked):
        schedule(Reminded(), delay=HOUR)

    @on("trip")
    def remind(envelope: Envelope[Reminded]):
        attempts.append(envelope.attempt)
        if envelope.attempt < 3:
            raise ConnectionError

    def forbid(owner, name):
        """Only on this thread: those that earlier tests have left must live on."""
        original, thread = getattr(owner, name), threading.get_ident()

        def guarded(*arguments, **options):
            if threading.get_ident() == thread:
                pytest.fail(f"{name} was called")
            return original(*arguments, **options)

        forbidden.setattr(owner, name, guarded)

    with monkeypatch.context() as forbidden:
        forbid(threading.Thread, "start")
        forbid(threading.Condition, "wait")
        forbid(time, "sleep")
        publish(Booked())
        bus.advance(2 * HOUR)
    assert attempts == [1, 2, 3]


def test_a_misspelt_option_is_refused(bus):
    with pytest.raises(AttributeError, match="twise"):
        bus.twise = True


class AsyncTests(BusMixin, TestCase):
    async def test_an_async_test_drains_through_sync_to_async(self):
        @Subscriber("trips").handler("trip")
        async def note(event: Booked):
            await Group.objects.acreate(name=event.trip)

        await apublish(Booked())
        await sync_to_async(self.bus.drain)()
        assert (await Group.objects.aget()).name == "t-1"
