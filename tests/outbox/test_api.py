"""`publish` and the outbox, on the in-memory broker."""

from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from eventbus import Event, EventTooLarge, apublish, cancel, publish, publish_many, schedule
from eventbus.core.work import Delivery
from eventbus.declare.errors import ConfigurationError
from eventbus.formats import format_for
from eventbus.models import OutboxRow
from eventbus.outbox.relay import relays
from eventbus.tracing.context import handling
from tests.outbox.events import Hop, Step

pytestmark = pytest.mark.django_db
both_databases = pytest.mark.django_db(databases=["default", "other"])


class Rollback(Exception):
    pass


def test_an_event_becomes_a_cloudevent_keyed_by_its_aggregate(memory, fake_clock):
    event_id = publish(Step(walker="ann", number=1), headers={"tenant": "é"})
    assert memory.records() == []
    assert memory.drain() == 1

    (record,) = memory.records()
    assert (record.key, record.value) == (b"ann", b'{"walker":"ann","number":1,"padding":""}')
    headers = dict(record.headers)
    assert headers["ce_id"] == event_id.encode()
    assert (headers["ce_type"], headers["ce_source"]) == (b"walk.step", b"shop")
    assert datetime.fromisoformat(headers["ce_time"].decode()) == fake_clock.time
    assert headers["tenant"] == "é".encode()
    assert not OutboxRow.objects.exists()


def test_a_rolled_back_savepoint_publishes_and_schedules_nothing(memory):
    publish(Step(walker="ann", number=1))
    with pytest.raises(Rollback), transaction.atomic():
        publish(Step(walker="ann", number=2))
        schedule(Step(walker="ann", number=3), delay=timedelta(0))
        cancel("another")
        raise Rollback
    publish(Step(walker="ann", number=4))
    memory.drain()
    assert memory.numbers() == {"ann": [1, 4]}
    assert memory.records("shop.schedules") == []


def test_publish_many_keeps_order_and_returns_the_ids(memory):
    ids = publish_many(Step(walker="ann", number=n) for n in range(1500))
    memory.drain()
    assert memory.numbers() == {"ann": list(range(1500))}
    assert [dict(record.headers)["ce_id"].decode() for record in memory.records()] == ids


def test_one_bad_event_among_many_publishes_none(memory):
    with pytest.raises(TypeError, match="not dict"):
        publish_many([Step(walker="ann"), {"walker": "bob"}])
    assert not OutboxRow.objects.exists()


def test_apublish_joins_the_transaction_of_its_sync_caller(memory):
    async_to_sync(apublish)(Step(walker="ann", number=1))
    with pytest.raises(Rollback), transaction.atomic():
        async_to_sync(apublish)(Step(walker="ann", number=2))
        raise Rollback
    memory.drain()
    assert memory.numbers() == {"ann": [1]}


@pytest.mark.parametrize("walker", [None, "", "nul\0", "'; DROP TABLE x; --", "é" * 5000])
def test_any_key_survives_the_outbox(memory, walker):
    publish(Step(walker=walker))
    memory.drain()
    assert [r.key for r in memory.records()] == [None if walker is None else walker.encode()]


def test_an_event_too_large_for_its_topic_is_refused_with_its_size_and_the_limit(memory):
    memory.configure(TOPICS={"walk": {"PARTITIONS": 1, "CONFIG": {"max.message.bytes": 2000}}})
    with pytest.raises(EventTooLarge, match=r"takes 3,\d\d\d bytes .* is 2,000\."):
        publish(Step(walker="ann", padding="x" * 3000))
    assert not OutboxRow.objects.exists()


def test_without_a_declaration_the_limit_is_the_producers(memory):
    with pytest.raises(EventTooLarge) as refusal:
        publish(Step(walker="ann", padding="x" * 1_000_000))
    assert refusal.value.limit == 1_000_000


def test_mistakes_name_the_culprit(memory):
    class Nameless(Event, aggregate="walk"):
        pass

    with pytest.raises(ConfigurationError, match="Nameless has no wire name"):
        publish(Nameless())
    with pytest.raises(TypeError, match="not the class Step"):
        publish(Step)
    with pytest.raises(TypeError, match='The header "tries" must be a str, not int'):
        publish(Step(walker="ann"), headers={"tries": 3})
    with pytest.raises(ValueError, match="printable"):
        publish(Step(walker="ann"), headers={"a\0b": "c"})
    with pytest.raises(ConfigurationError, match='Did you mean "other"'):
        publish(Step(walker="ann"), using="othre")


def deliveries(site, topic):
    read = format_for(site.connection, topic).read
    return [Delivery("handler", "lane", r, read(r)[0]) for r in site.records(topic)]


def publish_while_handling(site, unit, event):
    token = handling.set(unit)
    try:
        event_id = publish(event)
    finally:
        handling.reset(token)
    site.drain()
    everything = [dict(r.headers) for r in site.records("walk") + site.records("hop")]
    (headers,) = [each for each in everything if each["ce_id"] == event_id.encode()]
    lineage = [headers.get(name, b"").decode() for name in ("ce_correlationid", "ce_causationid")]
    return event_id, lineage


def test_a_chain_of_events_shares_the_first_ones_id_and_names_each_cause(memory):
    first = publish(Step(walker="ann"))
    memory.drain()
    second, lineage = publish_while_handling(memory, *deliveries(memory, "walk"), Hop(walker="a"))
    assert lineage == [first, first]
    _, lineage = publish_while_handling(memory, *deliveries(memory, "hop"), Step(walker="bob"))
    assert lineage == [first, second]


def test_in_a_batch_the_cause_is_the_last_event_of_the_same_aggregate(memory):
    ids = publish_many(Step(walker=walker) for walker in ("ann", "ann", "bob"))
    memory.drain()
    batch = deliveries(memory, "walk")
    assert publish_while_handling(memory, batch, Hop(walker="ann"))[1] == [ids[1], ids[1]]
    assert publish_while_handling(memory, batch, Hop(walker="cy"))[1] == ["", ""]


class EventbusOnOther:
    def db_for_write(self, model, **hints):
        return "other"

    def allow_migrate(self, db, app_label, **hints):
        return db == "other"


@both_databases
def test_using_joins_the_transaction_of_that_database(memory):
    with pytest.raises(Rollback), transaction.atomic("default"):
        publish(Step(walker="ann", number=1))
        publish(Step(walker="bob", number=1), using="other")
        raise Rollback
    assert [relay.drain() for relay in relays()] == [0, 1]
    assert memory.numbers() == {"bob": [1]}


@both_databases
def test_routers_choose_the_database(memory, settings):
    settings.DATABASE_ROUTERS = [EventbusOnOther()]
    publish(Step(walker="ann"))
    assert [relay.drain() for relay in relays()] == [1]
    with pytest.raises(ConfigurationError, match='No relay drains the database "default"'):
        publish(Step(walker="ann"), using="default")


def test_a_relay_sends_only_its_own_namespaces_rows(memory):
    publish(Step(walker="ann"))
    memory.configure(NAMESPACE="elsewhere")
    assert memory.drain() == 0
    memory.configure(NAMESPACE=memory.namespace)
    assert memory.drain() == 1


def test_a_project_with_naive_times_can_publish(memory, settings):
    settings.USE_TZ = False
    publish(Step(walker="ann"))
    assert memory.drain() == 1


def test_a_stored_row_of_version_1_is_sent(memory):
    OutboxRow.objects.create(
        version=1,
        channel=f"{memory.namespace}.default",
        lane=-7,
        topic=memory.topic("walk"),
        key=b"ann",
        value=b"{}",
        headers=b"\x92\x92\xa5ce_id\xc4\x02e1\x92\xa4null\xc0",
        event_id="e1",
        event_type="walk.step",
        created_at=datetime(2026, 1, 1, tzinfo=UTC),
    )
    memory.drain()
    (record,) = memory.records()
    assert (record.key, record.value) == (b"ann", b"{}")
    assert list(record.headers) == [("ce_id", b"e1"), ("null", None)]
