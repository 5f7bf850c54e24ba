"""Publishing a `Tombstone`."""

from datetime import timedelta

import pytest
from django.core.management import call_command

from eventbus import Envelope, Event, InvalidEvent, Subscriber, Tombstone, publish, schedule
from eventbus.declare.errors import ConfigurationError
from eventbus.models import OutboxRow
from tests.outbox.conftest import Site
from tests.outbox.events import Step

GONE = Tombstone(aggregate_type="stock", aggregate_id="k-1")


class Counted(Event, aggregate="stock", key="item", name="stock.counted"):
    item: str = "k-1"


@pytest.fixture
def configure(settings):
    def configure(**aggregate):
        options = {"TENANT_HEADER": "tenant", "NAMESPACE": "n", "AGGREGATES": {"stock": aggregate}}
        settings.EVENTBUS = {"default": {**settings.EVENTBUS["default"], **options}}

    return configure


@pytest.mark.parametrize(
    "aggregate",
    [
        {},
        {"FORMAT": "spring", "TOPIC": "stocks"},
        {"FORMAT": "eventuate"},
        {"FORMAT": "json", "TYPE_FROM": "kind"},
    ],
)
def test_a_handler_gets_it_in_order_with_its_id_and_tenant(
    configure, only_own_declarations, bus, aggregate
):
    configure(**aggregate)
    seen = []

    @Subscriber("stock").handler("stock")
    def note(envelope: Envelope[Counted | Tombstone]):
        seen.append((envelope.event, envelope.id, envelope.tenant))

    forwarded = {"ce_type": "x", "ce_id": "x", "__TypeId__": "x", "type": "x", "tenant": "acme"}
    if "TYPE_FROM" in aggregate:
        forwarded["Kind"] = "x"
    first, second = publish(Counted()), publish(GONE, headers=forwarded)
    bus.drain()

    assert seen == [(Counted(), first, None), (Tombstone(aggregate_id="k-1"), second, "acme")]
    assert bus.published == [Counted(), GONE]


def test_it_can_be_scheduled_for_an_aggregate_that_has_no_class(bus):
    gone = Tombstone(aggregate_type="session", aggregate_id="s-1")
    schedule(gone, delay=timedelta(days=1))
    assert [each.event for each in bus.scheduled] == [gone]
    bus.advance(timedelta(days=1))
    assert [(r.topic, r.key, r.value) for r in bus.records] == [("session", b"s-1", None)]


@pytest.mark.parametrize(
    ("aggregate", "id", "key"),
    [({"KEY_TYPE": "integer"}, "1042", b"\0\0\x04\x12"), ({}, "\0\0\x04\x12", b"\0\0\x04\x12")],
)
def test_its_key_is_written_and_read_as_an_events_is(configure, bus, aggregate, id, key):
    configure(**aggregate)
    publish(gone := Tombstone(aggregate_type="stock", aggregate_id=id))
    assert (bus.records[0].key, bus.published) == (key, [gone])


def test_it_needs_a_key_and_a_topic_that_eventbus_may_write(configure, bus):
    for incomplete in (Tombstone(aggregate_id="k-1"), Tombstone(aggregate_type="stock")):
        with pytest.raises(InvalidEvent, match=r'Tombstone\(aggregate_type="order"'):
            publish(incomplete)
    configure(FORMAT="debezium")
    with pytest.raises(ConfigurationError, match="only Debezium writes"):
        publish(GONE)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    "broker", ["database", "kafka", pytest.param("nats", marks=pytest.mark.slow)]
)
def test_the_broker_stores_it_without_a_value(request, settings, spawn, broker):
    url = "database://" if broker == "database" else request.getfixturevalue(broker).url
    site = Site(settings, spawn, url)
    site.configure(TOPICS={"walk": {"PARTITIONS": 1}})
    call_command("eventbus", "topics", "apply")
    publish(Step(walker="ann"))
    publish(Tombstone(aggregate_type="walk", aggregate_id="ann"))
    while OutboxRow.objects.exists():
        assert site.drain()
    assert [(r.key, r.value is None) for r in site.records()] == [(b"ann", False), (b"ann", True)]
