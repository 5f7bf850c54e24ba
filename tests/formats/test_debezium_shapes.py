"""Debezium's flattened rows and CloudEvents, as handlers get them."""

from datetime import timedelta
from decimal import Decimal

import pytest

from eventbus import Tombstone
from eventbus.formats import DecodeError
from eventbus.testing import Bus
from tests.formats.connect_samples import (
    DEBEZIUM_HEADERS,
    ID,
    JSONB,
    MONEY,
    PLACEHOLDER,
    TEXT,
    struct,
    wrapped,
)
from tests.formats.samples import as_bytes, format_of, readings, record, structured

pytestmark = pytest.mark.django_db

COLUMNS = {"id": ID, "status": TEXT, "total": MONEY, "meta": JSONB}
ROW = {"id": 1, "status": "new", "total": "BOI=", "meta": '{"a": 1}'}
KEY = wrapped({"id": 1}, id=ID)
PRELUDE = """
from datetime import timedelta
from decimal import Decimal
import msgspec
from eventbus import *

seen = []
items = Subscriber("items")

class Item(Event, aggregate="item", key="id", name="row"):
    id: int
    status: str | None = None
    total: Decimal | None = None
    meta: dict | None = None
    wait: timedelta | None = None
"""
ROWS = """
@items.handler("item", dedupe=True)
def follow(envelope: Envelope[Item | Tombstone]):
    seen.append((envelope.aggregate_id, envelope.event))
"""
CHANGES = """
@items.handler("item", dedupe=True)
def follow(envelope: Envelope[Change[Item] | Tombstone]):
    seen.append(envelope)
"""
FLATTENED = {"FORMAT": "json", "TYPE": "row"}


@pytest.fixture
def deliver(declare, configure):
    """Gives the module of `source`, after its handlers have had the (key, value) pairs."""

    def run(source, settings, *pairs, headers=DEBEZIUM_HEADERS):
        configure(AGGREGATES={"item": settings})
        shop = declare(source, prelude=PRELUDE)
        with Bus() as bus:
            for key, value in pairs:
                bus.deliver_record("item", as_bytes(value), key=as_bytes(key), headers=headers)
        return shop

    return run


@pytest.mark.parametrize("headers", [DEBEZIUM_HEADERS, {}], ids=["recent", "older"])
def test_flattened_rows_keys_and_deletes_are_read_with_schemas_or_without(deliver, headers):
    shop = deliver(
        ROWS,
        FLATTENED,
        (KEY, wrapped(ROW, **COLUMNS)),
        (KEY, wrapped(ROW | {"meta": PLACEHOLDER}, **COLUMNS)),
        (KEY, wrapped(None, **COLUMNS)),
        (KEY, None),
        ({"id": 2}, {"id": 2, "status": PLACEHOLDER, "total": "1.00"}),
        ({"id": 2}, f'{{"id":2,"meta":[{",".join(map(str, PLACEHOLDER.encode()))}]}}'),
        ({"id": 2}, "null"),
        headers=headers,
    )
    assert shop.seen == [
        ("1", shop.Item(id=1, status="new", total=Decimal("12.50"), meta={"a": 1})),
        ("1", shop.Item(id=1, status="new", total=Decimal("12.50"))),
        ("1", Tombstone(aggregate_id="1")),
        ("1", Tombstone(aggregate_id="1")),
        ("2", shop.Item(id=2, total=Decimal(1))),
        ("2", shop.Item(id=2)),
        ("2", Tombstone(aggregate_id="2")),
    ]


def test_a_flattened_row_without_a_schema_follows_debeziums_conventions(deliver):
    shop = deliver(ROWS, FLATTENED, ('"7"', {"meta": "{}", "wait": 5}))
    assert shop.seen == [("7", shop.Item(id=7, meta={}, wait=timedelta(microseconds=5)))]


@pytest.mark.parametrize("headers", [{}, DEBEZIUM_HEADERS | {"id": "e-1"}], ids=["any", "outbox"])
def test_json_that_is_no_row_does_not(deliver, headers):
    with pytest.raises(DecodeError, match="does not say its unit"):
        deliver(ROWS, FLATTENED, ({"id": 1}, {"wait": 5}), headers=headers)


def test_a_rows_id_is_not_taken_for_the_events(deliver):
    """F10: `dedupe=True` would drop every change of a row but its first."""
    pairs = [(KEY, wrapped(ROW, **COLUMNS)), ({"id": 1}, {"id": 1})] * 2
    shop = deliver(ROWS, {"FORMAT": "json"}, *pairs, headers={"type": "row"})
    assert len(shop.seen) == 4


def test_an_event_may_have_fields_named_schema_and_payload():
    value = {"schema": "v2", "payload": {"kg": 3}}
    (message,) = format_of("json", TYPE="row").read(record(value, key='{"a": 1, "b": 2}'))
    assert (message.aggregate_id, message.data) == ('{"a": 1, "b": 2}', as_bytes(value))


def test_a_class_that_opens_the_wrapper_itself_still_gets_it(deliver):
    source = """
        class Boxed(Event, aggregate="item", name="boxed"):
            payload: dict

        @items.handler("item")
        def follow(event: Boxed):
            seen.append(event.payload)
    """
    shop = deliver(source, FLATTENED | {"TYPE": "boxed"}, (KEY, wrapped({"id": 1}, id=ID)))
    assert shop.seen == [{"id": 1}]


REWRITTEN = ({"id": 1}, {"id": 1, "status": "", "total": "0.00", "__deleted": "true", "__op": "d"})


def test_a_row_that_is_marked_deleted_is_a_tombstone(deliver):
    shop = deliver(ROWS, FLATTENED, ({"id": 1}, {"id": 1, "__deleted": "false"}), REWRITTEN)
    assert shop.seen == [("1", shop.Item(id=1)), ("1", Tombstone(aggregate_id="1"))]


def test_it_stays_an_event_for_a_class_that_reads_the_mark(deliver):
    source = """
        class Marked(Item, name="marked"):
            deleted: bool = msgspec.field(name="__deleted")

        @items.handler("item")
        def follow(event: Marked):
            seen.append(event)
    """
    shop = deliver(source, FLATTENED | {"TYPE": "marked"}, REWRITTEN)
    assert shop.seen == [shop.Marked(id=1, deleted=True)]


def test_it_stays_an_event_for_a_handler_of_dictionaries_that_would_miss_a_tombstone(deliver):
    source = """
        @items.handler("item")
        def follow(envelope: Envelope[dict]):
            seen.append(envelope.event)
    """
    assert deliver(source, FLATTENED, REWRITTEN).seen == [
        {"id": 1, "__deleted": "true", "__op": "d"}
    ]


def test_with_its_operation_as_its_type_it_is_a_change(deliver):
    shop = deliver(CHANGES, {"FORMAT": "json", "TYPE_FROM": "__op"}, REWRITTEN)
    (change,) = [each.event for each in shop.seen]
    assert (change.op, change.before, change.after) == ("d", shop.Item(id=1), None)


def cloud_event(op, before=None, after=None, **changes):
    rows = wrapped(
        {"before": before, "after": after}, before=struct(**COLUMNS), after=struct(**COLUMNS)
    )
    attributes = {
        "id": "name:shop;lsn:22;txId:7",
        "source": "/debezium/postgresql/shop",
        "type": "io.debezium.connector.postgresql.DataChangeEvent",
        "iodebeziumop": op,
        "iodebeziumconnector": "postgresql",
        "iodebeziumtable": "items",
    }
    return structured(**attributes | {"data": rows} | changes)


@pytest.mark.parametrize("aggregate", [{}, {"FORMAT": "debezium"}])
def test_the_cloudevents_converters_records_are_changes(deliver, aggregate):
    """F10: every row of a snapshot has the same CloudEvent id."""
    fillers = {"id": 1, "status": "", "total": "AA==", "meta": ""}
    shop = deliver(
        CHANGES,
        aggregate,
        (KEY, cloud_event("r", after=ROW)),
        ({"id": 2}, cloud_event("r", data={"before": None, "after": {"id": 2}})),
        (KEY, cloud_event("d", fillers)),
        (KEY, None),
        headers={},
    )
    first, second, deleted, tombstone = (each.event for each in shop.seen)
    assert [each.aggregate_id for each in shop.seen] == ["1", "2", "1", "1"]
    assert first.after == shop.Item(id=1, status="new", total=Decimal("12.50"), meta={"a": 1})
    assert (first.op, second.after) == ("r", shop.Item(id=2))
    assert (deleted.before, deleted.unavailable) == (shop.Item(id=1), {"status", "total", "meta"})
    assert tombstone == Tombstone(aggregate_id="1")
    assert shop.seen[0].headers["source.table"] == "items"


def test_an_id_that_the_converter_generated_is_kept():
    (message,) = format_of().read(record(cloud_event("c", after=ROW, id="8a1f"), key=KEY))
    assert message.id == "8a1f"


def test_a_class_under_the_converters_own_type_still_gets_its_events(deliver):
    source = """
        class Changed(
            Event, aggregate="item", name="io.debezium.connector.postgresql.DataChangeEvent"
        ):
            after: dict

        @items.handler("item")
        def follow(event: Changed):
            seen.append(event.after["total"])
    """
    assert deliver(source, {}, (KEY, cloud_event("c", after=ROW))).seen == ["12.50"]


def test_a_cloudevent_without_its_operation_is_refused_with_the_fix():
    with pytest.raises(DecodeError, match=r"extension\.attributes\.enable"):
        readings(format_of(), record(cloud_event(None, after=ROW), key=KEY))
