"""The real connector watches tables that Django made, and `consume` reads what it writes."""

from uuid import UUID

import pytest
from msgspec.structs import replace

from eventbus import Change
from eventbus.formats import TOMBSTONE
from tests.producers.received import received
from tests.producers.rows import VALUES, OrderRow, TicketRow
from tests.services import Postgres
from tests.services.debezium import JSON, Debezium

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NO_SCHEMAS = {
    "key.converter": JSON,
    "key.converter.schemas.enable": "false",
    "value.converter": JSON,
    "value.converter.schemas.enable": "false",
    "decimal.handling.mode": "string",
}
FLATTEN = {
    "transforms": "flatten",
    "transforms.flatten.type": "io.debezium.transforms.ExtractNewRecordState",
}
CHANGES = {
    "schemas": {},
    "bare": NO_SCHEMAS,
    "modes": {
        "interval.handling.mode": "string",
        "time.precision.mode": "isostring",
        "hstore.handling.mode": "map",
        "decimal.handling.mode": "double",
    },
    "cloudevents": {
        "value.converter": "io.debezium.converters.CloudEventsConverter",
        "value.converter.serializer.type": "json",
        "value.converter.data.serializer.type": "json",
    },
}
FLATTENED = {
    "flat": FLATTEN,
    "flat_bare": FLATTEN | NO_SCHEMAS,
    "rewritten": FLATTEN | {"transforms.flatten.delete.tombstone.handling.mode": "rewrite"},
}
# The records that each table's changes make: as change events, and flattened.
RECORDS = {"orders": (6, 5), "audited": (6, 5), "tickets": (3, 2)}
LARGE = {"meta", "labels", "notes", "blob", "tags", "counts", "refs"}
HANDLERS = f"""
    import msgspec
    from eventbus import Change, Event, Tombstone
    from tests.producers.received import keep
    from tests.producers.rows import OrderRow, TicketRow

    def follow(aggregate, wanted):
        def work(envelope: Envelope[wanted | Tombstone]):
            keep(envelope)

        handler(aggregate, name=aggregate, dedupe=True)(work)

    for connector in {[*CHANGES]}:
        follow(connector + ".orders", Change[OrderRow])
        follow(connector + ".audited", Change[OrderRow])
        follow(connector + ".tickets", Change[TicketRow])

    for connector in {[*FLATTENED]}:
        class Flat(Event, OrderRow, aggregate=connector + ".orders", name="row"):
            pass

        follow(connector + ".orders", Flat)

    class Strict(msgspec.Struct):
        id: int
        notes: str

    @Subscriber("strict").handler("schemas.orders")
    def strict(change: Change[Strict]):
        pass
"""


def aggregate(connector, table):
    settings = {"TOPIC": f"{connector}.public.{table}"}
    if connector in FLATTENED:
        return settings | {"FORMAT": "json", "TYPE": "row"}
    if connector == "cloudevents":
        return settings
    # Without schemas, nothing tells a column's db_default from a value.
    identity = {"REPLICA_IDENTITY": "default"} if (connector, table) == ("bare", "tickets") else {}
    return settings | {"FORMAT": "debezium"} | identity


@pytest.fixture(scope="module")
def site(new_site, kafka, start_module_service):
    """After it has consumed a snapshot and the changes that followed."""
    database = start_module_service(Postgres(settings={"wal_level": "logical"}))
    site = new_site(database.url)
    site.sql("CREATE EXTENSION hstore")
    connectors = {
        name: {
            "topic.prefix": f"{site.namespace}.{name}",
            "table.include.list": "public.(orders|audited|tickets)",
            "publication.autocreate.mode": "filtered",
            **settings,
        }
        for name, settings in (CHANGES | FLATTENED).items()
    }
    tables = [(name, table) for name in connectors for table in RECORDS]
    site.install(
        HANDLERS,
        settings="INSTALLED_APPS += ['django.contrib.postgres']",
        AGGREGATES={f"{name}.{table}": aggregate(name, table) for name, table in tables},
    )
    expected = {
        kafka.create_topic(f"{site.namespace}.{name}.public.{table}"): {
            0: RECORDS[table][name in FLATTENED]
        }
        for name, table in tables
    }
    site.run("shell", "-c", "from tests.producers import tables; tables.create_tables()")
    debezium = start_module_service(Debezium(kafka, database.url, connectors))
    site.run("shell", "-c", "from tests.producers import tables; tables.make_changes()")
    for topic, ends in expected.items():
        debezium.process.wait_until(
            lambda topic=topic, ends=ends: kafka.end_offsets(topic) == ends,
            120,
            f"{topic} is short",
        )
    debezium.kill()
    site.run("consume", "--until-idle", timeout=300)
    return site


def changes(site, aggregate, id, row=OrderRow):
    """Those of one row, with None for its tombstone."""
    return [
        None if each.type == TOMBSTONE else each.read_as(Change[row])
        for each in received(site, aggregate)
        if each.id == id
    ]


@pytest.mark.parametrize("connector", CHANGES)
def test_each_column_of_each_row_of_a_snapshot_is_read_as_its_fields_type(site, connector):
    for id in (1, 2):
        first = changes(site, f"{connector}.orders", str(id))[0]
        assert first == Change(op="r", after=OrderRow(id=id, **VALUES))


@pytest.mark.parametrize("connector", CHANGES)
def test_large_values_that_an_update_left_alone_are_unavailable(site, connector):
    created, updated = changes(site, f"{connector}.orders", "3")
    after = replace(created.after, status="paid", **dict.fromkeys(LARGE))
    assert updated == Change(op="u", after=after, unavailable=frozenset(LARGE))


@pytest.mark.parametrize("connector", CHANGES)
def test_only_the_key_of_a_deleted_row_is_known(site, connector):
    unknown = frozenset({*VALUES, "gift_note"})
    assert changes(site, f"{connector}.orders", "2")[1:] == [
        Change(op="d", before=OrderRow(id=2), unavailable=unknown),
        None,
    ]
    created, deleted, _ = changes(site, f"{connector}.tickets", str(UUID(int=3)), TicketRow)
    assert created.after == TicketRow(UUID(int=3), "sold", 3, 4)
    assert deleted.before == TicketRow(UUID(int=3))


@pytest.mark.parametrize("connector", CHANGES)
def test_with_replica_identity_full_everything_is_known(site, connector):
    assert changes(site, f"{connector}.audited", "2")[1] == Change(
        op="d", before=OrderRow(id=2, **VALUES)
    )
    created, updated = changes(site, f"{connector}.audited", "3")
    row = created.after
    assert row.notes == "x" * 4000
    assert updated == Change(op="u", before=row, after=replace(row, status="paid"))


@pytest.mark.parametrize("connector", FLATTENED)
def test_flattened_rows_keys_and_deletes_are_read(site, connector):
    rows = {"1": [], "2": [], "3": []}
    for each in received(site, f"{connector}.orders"):
        rows[each.id].append(None if each.type == TOMBSTONE else each.read_as(OrderRow))
    assert rows["1"] == [OrderRow(id=1, **VALUES)]
    assert rows["2"] == [OrderRow(id=2, **VALUES), None]
    assert rows["3"][1] == replace(rows["3"][0], status="paid", **dict.fromkeys(LARGE))


def test_only_a_class_without_defaults_has_dead_letters_and_they_name_the_fix(site):
    letters = site.dead_letters()
    assert sorted((each["subscriber"], each["aggregate_id"]) for each in letters) == [
        ("strict", "2"),
        ("strict", "3"),
    ]
    for each in letters:
        assert "'notes'" in each["error"] and "REPLICA IDENTITY FULL" in each["error"]
