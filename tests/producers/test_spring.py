"""Spring Kafka's own serializers write, with Jackson's defaults, and `consume` reads."""

import math
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest

from eventbus import Tombstone
from eventbus.formats import TOMBSTONE
from tests.producers.received import received
from tests.services import Unavailable
from tests.services.spring import run_with_spring

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SERIALIZERS = {3: "JsonSerializer", 4: "JacksonJsonSerializer"}
# As in Orders.java. The last Integer is "ABCD" as text, so only the setting reads it right.
KEYS = {
    "long": [0, 7, 1042, -5, 16777216, 4294967296, 1874213509876543210],
    "integer": [0, 7, 1042, -5, 16777216, 1094861636],
}
HANDLERS = """
    from datetime import date, datetime, time as time_of_day, timedelta
    from decimal import Decimal
    import msgspec
    from eventbus import Event, Tombstone
    from tests.producers.received import keep

    class Line(msgspec.Struct):
        sku_id: str | None = None
        ships_on: date | None = None

    class Fields(Event):
        image_url: str | None = None
        customer_id: str | None = None
        total: Decimal
        ratio: float
        instant: datetime
        before_epoch: datetime
        offset: datetime
        zoned: datetime
        legacy: datetime
        local: datetime
        whole_minute: datetime
        slot: time_of_day
        offset_slot: time_of_day
        delay: timedelta
        early: timedelta
        none: timedelta
        lines: list[Line]

    def follow(aggregate, wanted):
        def work(envelope: Envelope[wanted | Tombstone]):
            keep(envelope)

        handler(aggregate, name=aggregate)(work)

    counted = {}
    for version in ("3", "4"):
        class Placed(Fields, aggregate=version + ".placed", name="com.shop.Orders$Placed"):
            pass

        follow(version + ".placed", Placed)
        for aggregate in (version + ".long", version + ".integer"):
            class Counted(Event, aggregate=aggregate, key="id", name="com.shop.Orders$Counted"):
                id: int
                step: int

            follow(aggregate, Counted)
            counted[aggregate] = Counted
"""
PUBLISH = f"""
from eventbus import publish
from shop.handlers import counted
for kind, ids in {KEYS}.items():
    for id in ids:
        publish(counted["3." + kind](id=id, step=2))
"""


@pytest.fixture(scope="module")
def site(new_site, module_database, kafka):
    """Spring 3's keys have their type stated, and we publish to them too. Spring 4's have not."""
    site = new_site(module_database)
    site.install(HANDLERS, AGGREGATES={f"3.{kind}": {"KEY_TYPE": kind} for kind in KEYS})
    for version, serializer in SERIALIZERS.items():
        prefix = f"{site.namespace}.{version}"
        for name in ("placed", *KEYS):
            kafka.create_topic(f"{prefix}.{name}", partitions=12)
        serializer = f"org.springframework.kafka.support.serializer.{serializer}"
        source = Path(__file__).with_name("Orders.java")
        try:
            run_with_spring(version, source, kafka.bootstrap, serializer, prefix)
        except Unavailable as error:
            pytest.skip(f"needs Spring Kafka: {error}")
    site.run("shell", "-c", PUBLISH)
    site.run("consume", "--until-idle", timeout=300)
    assert {(each["handler"], each["aggregate_id"]) for each in site.dead_letters()} == {
        ("4.integer", "ABCD")
    }
    return site


AT = datetime(2025, 3, 4, 9, 30, 0, 123456, UTC)
PLACED = {
    "image_url": "/a.png",
    "customer_id": "c-9",
    "total": Decimal("1234567890123456789.10"),
    "ratio": math.inf,
    "instant": AT,
    "before_epoch": datetime(1969, 12, 31, 23, 59, 58, 250000, UTC),
    "offset": AT,
    "zoned": AT,
    "legacy": AT.replace(microsecond=123000),
    "local": AT.replace(hour=10, tzinfo=None),
    "whole_minute": AT.replace(microsecond=0, tzinfo=None),
    "slot": time(14, 15),
    "offset_slot": time(14, 15, 16, tzinfo=timezone(timedelta(hours=1))),
    "delay": timedelta(minutes=90),
    "early": timedelta(seconds=-5400.25),
    "none": timedelta(0),
    "lines": [{"sku_id": "é-1", "ships_on": "2025-03-11"}],
}


@pytest.mark.parametrize("version", SERIALIZERS)
def test_javas_times_numbers_and_names_are_read(site, version):
    (placed,) = received(site, f"{version}.placed")
    cls = msgspec.defstruct("Placed", [(name, type(value)) for name, value in PLACED.items()])
    assert placed.read_as(cls) == cls(**PLACED)


@pytest.mark.parametrize("kind", KEYS)
def test_numeric_keys_are_read_with_no_setting_in_tombstones_too(site, kind):
    found = received(site, f"4.{kind}")
    for id in KEYS[kind] if kind == "long" else KEYS[kind][:-1]:
        counted, tombstone = (each for each in found if each.id == str(id))
        assert counted.read_as(dict) == {"id": id, "step": 1}
        assert tombstone.read_as(Tombstone) == Tombstone(aggregate_id=str(id))


@pytest.mark.parametrize("kind", KEYS)
def test_our_numeric_keys_reach_javas_partitions_and_lanes(site, kind):
    """F24"""
    found = received(site, f"3.{kind}")
    for id in KEYS[kind]:
        theirs, tombstone, ours = (each for each in found if each.id == str(id))
        assert (tombstone.type, ours.read_as(dict)) == (TOMBSTONE, {"id": id, "step": 2})
        assert ours.partition == theirs.partition
    assert len({each.partition for each in found}) > 2


def test_javas_partitions_are_those_that_the_quick_tests_expect(site):
    partitions = {each.id: each.partition for each in received(site, "4.long")}
    assert [partitions[id] for id in ("0", "7", "1042", "-5")] == [11, 11, 5, 1]
