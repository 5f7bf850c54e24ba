"""One handler of several aggregates, from the record to the dead letter."""

import uuid
from datetime import timedelta

import pytest

from eventbus import Envelope, Event, RetryPolicy, Subscriber, Tombstone
from eventbus.testing import Bus
from tests.isolating import isolated_declarations


class Loaded(Event, aggregate="truck", key="id", name="loaded"):
    id: str
    tons: int = 1


class Boarded(Event, aggregate="ferry", key="id", name="boarded"):
    id: str


class FerryLoaded(Event, aggregate="ferry", key="id", name="loaded"):
    """It has the wire name of the truck's event."""

    id: str
    cars: int = 2


@pytest.fixture
def port(only_own_declarations):
    return Subscriber("port", retry=RetryPolicy(attempts=1))


@pytest.mark.parametrize("kind", ["function", "coroutine", "task", "dedupe"])
def test_each_event_is_read_with_the_class_of_its_own_aggregate(bus, port, celery_app, kind):
    seen = []

    def function(envelope: Envelope[Loaded | FerryLoaded | Tombstone]):
        seen.append((envelope.aggregate_type, envelope.event))

    async def coroutine(envelope: Envelope[Loaded | FerryLoaded | Tombstone]):
        function(envelope)

    targets = {"coroutine": coroutine, "task": celery_app.task(function)}
    port.handler(targets.get(kind, function), dedupe=kind == "dedupe")
    for event in (Loaded(id="1"), Boarded(id="1"), FerryLoaded(id="1")):
        bus.deliver(event)
    bus.deliver_record("truck", None, key="1")
    bus.deliver_record("ferry", None, key="2")
    assert seen == [
        ("truck", Loaded(id="1")),
        ("ferry", FerryLoaded(id="1")),
        ("truck", Tombstone(aggregate_id="1")),
        ("ferry", Tombstone(aggregate_id="2")),
    ]


def test_aggregates_that_share_a_topic_reach_it_once_and_in_the_order_declared(db, port, configure):
    configure(AGGREGATES={"ferry": {"TOPIC": "truck"}})
    seen = []

    @port.handler
    def first(envelope: Envelope[Loaded | Boarded | Tombstone]):
        seen.append((envelope.aggregate_type, envelope.type))

    @port.handler
    def second(event: Boarded):
        seen.append("second")

    with Bus() as bus:
        bus.deliver(Boarded(id="1"), Loaded(id="1"))
        assert seen == [("ferry", "boarded"), "second", ("truck", "loaded")]
        bus.deliver_record("truck", None, key="1")
    assert len(seen) == 4


def test_a_batch_mixes_the_aggregates(bus, port):
    batches = []

    @port.handler(batch=10, wait=5)
    def export(events: list[Loaded | FerryLoaded]):
        batches.append(set(events))

    bus.deliver(Loaded(id="1"), FerryLoaded(id="1"))
    bus.advance(timedelta(seconds=6))
    assert batches == [{Loaded(id="1"), FerryLoaded(id="1")}]


def test_a_dead_letter_holds_only_its_own_aggregate_and_replays_in_order(bus, port):
    bus.production, seen, broken = True, [], {Loaded(id="1")}

    @port.handler(dedupe=True)
    def audit(event: Loaded | FerryLoaded):
        if event in broken:
            raise ValueError
        seen.append(event)

    bus.deliver(Loaded(id="1"), Loaded(id="1", tons=2), FerryLoaded(id="1"))
    assert seen == [FerryLoaded(id="1")]
    assert [(each.topic, each.aggregate_id) for each in bus.dead_letters] == [("truck", "1")]
    broken.clear()
    bus.replay()
    assert (seen[1:], bus.dead_letters) == ([Loaded(id="1"), Loaded(id="1", tons=2)], [])


@pytest.mark.parametrize("source", [{}, {"event-source": "depot"}])
def test_f10_two_topics_that_both_count_from_one_are_not_duplicates(db, port, configure, source):
    configure(AGGREGATES={"truck": {"FORMAT": "json"}, "ferry": {"FORMAT": "json"}})
    keys = []

    @port.handler(dedupe=True)
    def audit(envelope: Envelope[Loaded | FerryLoaded]):
        keys.append(envelope.idempotency_key)

    with Bus() as bus:
        for aggregate in ("truck", "ferry", "truck", "ferry"):
            headers = {"type": "loaded", "id": "1", **source}
            bus.deliver_record(aggregate, "{}", key="a", headers=headers)
    assert len(keys) == len(set(keys)) == 2


def test_the_inbox_is_kept_when_a_handler_takes_on_another_aggregate(db, only_own_declarations):
    seen = []
    headers = {"ce_specversion": "1.0", "ce_source": "depot", "ce_type": "loaded"}
    headers["ce_id"] = str(uuid.uuid4())
    for annotation, aggregate in ((Loaded, "truck"), (Loaded | Boarded, None)):

        def audit(event: annotation):
            seen.append(event)

        with isolated_declarations(), Bus() as bus:
            Subscriber("port").handler(aggregate, dedupe=True)(audit)
            bus.deliver_record("truck", "{}", key="a", headers=headers)
    assert seen == [Loaded(id="a")]
