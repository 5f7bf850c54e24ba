"""Java's numeric keys and Connect's JSON keys: their ids, their lanes, and writing them."""

from datetime import timedelta

import pytest

from eventbus import Tombstone, publish, schedule
from eventbus.brokers import partition_for
from eventbus.conf import get_connection
from eventbus.consumer.config import subscriber_configs
from eventbus.consumer.router import Router
from eventbus.core.records import Partition, key_text
from eventbus.declare.errors import ConfigurationError
from eventbus.formats import key_for
from eventbus.models import DeadLetter
from eventbus.store.claims import Claim
from eventbus.store.dead_letters import DeadLetterStore, stored_lanes
from eventbus.testing import Bus
from tests.formats.connect_samples import ID, wrapped
from tests.formats.samples import (
    BINARY,
    ORDER,
    as_bytes,
    draft,
    format_of,
    read,
    record,
    structured,
    written,
)
from tests.formats.stand_in import ORDER_AVRO

LONG = b"\0\0\0\0\0\0\x04\x12"
SPRING = {"__TypeId__": "order.placed"}


@pytest.mark.parametrize(
    ("key", "key_type", "expected"),
    [
        (LONG, None, "1042"),
        (bytes(8), None, "0"),
        ((200).to_bytes(4), None, "200"),
        ((-5).to_bytes(8, signed=True), None, "-5"),
        ((1874213509876543210).to_bytes(8), None, "1874213509876543210"),
        ((2_000_000_000).to_bytes(4), None, "2000000000"),
        ((2**63 - 1).to_bytes(8), None, "9223372036854775807"),
        ((-(2**31)).to_bytes(4, signed=True), None, "-2147483648"),
        (b"o\0-1", None, "o\0-1"),
        (b"1042", None, "1042"),
        (b"\to-1", None, "\to-1"),
        (b"caf\xe9", None, "caf\\xe9"),
        (b"\0o-12", None, "\0o-12"),
        (b"ABCD", "integer", "1094861636"),
        (b"12345678", "long", "3544952156018063160"),
        (b"1042", "long", "1042"),
        (LONG, "string", LONG.decode()),
    ],
)
def test_a_key_has_one_id_and_one_lane_in_every_kind_of_record(key, key_type, expected):
    detected, plain = (format_of(name, KEY_TYPE=key_type) for name in (None, "json"))
    messages = [
        *detected.read(record(ORDER, BINARY, key)),
        *detected.read(record(ORDER, BINARY, key)),  # By the fast path.
        *detected.read(record(structured(), key=key)),
        *detected.read(record(ORDER, SPRING, key)),
        *detected.read(record(None, key=key)),
        *plain.read(record(key=key)),
        *plain.read(record(None, key=key)),
        *format_of("debezium-outbox", KEY_TYPE=key_type).read(record(key=key)),
    ]
    found = {(each.aggregate_id, each.lane or each.aggregate_id) for each in messages}
    assert found == {(expected, key_text(key))}


@pytest.mark.parametrize("name", [None, "json"])
@pytest.mark.parametrize("key", [LONG, as_bytes(wrapped({"id": 1042}, id=ID))])
def test_an_unreadable_record_has_its_keys_id_and_lane(name, key):
    (message,) = format_of(name).read(record(b"{", key=key))
    assert (message.aggregate_id, message.lane, message.type) == ("1042", key_text(key), "")


@pytest.mark.parametrize("name", ["cloudevents", "eventuate", "spring", "json"])
@pytest.mark.parametrize("id", ["\0abc", '{"id":1}'])
def test_a_text_id_that_looks_like_another_kind_of_key_is_read_back(name, id):
    format = format_of(name)
    sent = written(format, draft(aggregate_id=id))
    assert [format.read(sent)[0].aggregate_id for _ in range(2)] == [id, id]


def test_an_entitys_id_is_not_the_events_when_it_is_the_numeric_key():
    """F10"""
    (message,) = format_of("json").read(record({"type": "t", "id": 1042}, key=LONG))
    assert message.id is None


def test_a_projects_own_format_keeps_its_keys_unless_their_type_is_stated():
    given, name = record("t {}", key=LONG), "tests.formats.test_named_formats.Lines"
    assert format_of(name).read(given)[0].aggregate_id == LONG.decode()
    assert format_of(name, KEY_TYPE="long").read(given)[0].aggregate_id == "1042"


FAILING = """
    seen, broken = [], {0}

    @billing.handler("order")
    def work(event: Placed | Tombstone):
        if getattr(event, "total", None) in broken:
            raise GiveUp("no")
        seen.append(event)
"""


@pytest.mark.django_db
def test_a_numeric_keys_events_wait_in_the_lane_that_earlier_releases_stored(declare, configure):
    shop = declare(FAILING)
    with Bus() as bus:
        bus.production = True
        for value, headers in [('{"total": 0}', SPRING), ('{"total": 1}', SPRING), (None, {})]:
            bus.deliver_record("order", value, key=LONG, headers=headers)
        stored = DeadLetter.objects.values_list("aggregate_id", "lane")
        assert list(stored) == [("1042", '"' + "\\u0000" * 6 + '\\u0004\\u0012"')] * 3
        shop.broken.clear()
        bus.replay()
    placed = [shop.Placed(order_id="1042", total=total) for total in (0, 1)]
    assert shop.seen == [*placed, Tombstone(aggregate_id="1042")]


@pytest.mark.django_db
def test_a_new_owner_corrects_the_id_that_an_earlier_release_showed(declare, configure):
    declare(FAILING)
    with Bus() as bus:
        bus.production = True
        for key in (LONG, LONG, "{text"):
            bus.deliver_record("order", '{"total": 0}', key=key, headers=SPRING)
    rows = DeadLetter.objects.order_by("pk")
    lanes = list(rows.values_list("lane_id"))
    rows.filter(offset=0).update(aggregate_id="\\x00" * 6 + "\x04\x12")

    (config,) = subscriber_configs()
    claim = Claim(config.name, config.group, Partition("order", 0), "default")
    stored_lanes([DeadLetterStore(claim, Router(config))])

    assert list(rows.values_list("aggregate_id", flat=True)) == ["1042", "1042", "{text"]
    assert list(rows.values_list("lane_id")) == lanes


@pytest.mark.django_db
@pytest.mark.parametrize(("key_type", "key"), [("long", LONG), ("integer", LONG[4:])])
def test_publish_and_schedule_write_the_key_as_java_does(declare, configure, key_type, key):
    configure(AGGREGATES={"order": {"KEY_TYPE": key_type}})
    event = declare("").Placed(order_id="1042")
    with Bus() as bus:
        publish(event)
        publish(event, outbox=False)
        schedule(event, delay=timedelta(minutes=1))
        bus.advance(timedelta(minutes=2))
        assert bus.published == [event] * 3
        publish(Tombstone(aggregate_type="order", aggregate_id="1042"))
        assert [each.key for each in bus.records] == [key] * 4


def test_a_long_key_reaches_javas_partition(configure):
    """F24: the partitions are those that Java's producer chose, of 12."""
    configure(AGGREGATES={"order": {"KEY_TYPE": "long"}})
    keys = [key_for(get_connection(), "order", id) for id in ("0", "7", "1042", "-5")]
    assert [partition_for(key, 12) for key in keys] == [11, 11, 5, 1]


@pytest.mark.parametrize("id", ["o-1", "007", "+7", " 7", "7.0", "-0", "٧", "2147483648", ""])  # noqa: RUF001
def test_an_id_that_is_no_such_number_is_not_published(configure, id):
    configure(AGGREGATES={"order": {"KEY_TYPE": "integer"}})
    with pytest.raises(ValueError, match=r'cannot be a key of "order".*"KEY_TYPE".*2,147,483,647'):
        key_for(get_connection(), "order", id)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (None, {"KEY_TYPE": "registry"}, 'set "FORMAT" to "registry"'),
        ("registry", {"KEY_SUBJECT": "keys"}, 'set "KEY_TYPE" to "registry"'),
        ("spring", {"REPLICA_IDENTITY": "full"}, 'set "FORMAT" to "debezium"'),
    ],
)
def test_a_setting_that_the_format_does_not_use_is_refused(name, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        format_of(name, **settings)


def avro_key(**fields):
    fields = [{"name": name, "type": kind} for name, kind in fields.items()]
    return {"type": "record", "name": "Key", "fields": fields}


PROTO_KEY = 'message_type { name: "Key" field { name: "id" number: 1 type: TYPE_INT64 } }'


@pytest.fixture
def with_registry_keys(registry, configure):
    aggregate = {"FORMAT": "registry", "KEY_TYPE": "registry", "TOPIC": "orders"}
    configure(SCHEMA_REGISTRY=registry.settings, AGGREGATES={"order": aggregate})
    return get_connection()


@pytest.mark.parametrize(
    ("kind", "schema", "id", "body"),
    [
        ("AVRO", '"string"', "1042", b"\x081042"),
        ("AVRO", '"long"', "1042", b"\xa4\x10"),
        ("AVRO", avro_key(id="long"), "1042", b"\xa4\x10"),
        ("AVRO", avro_key(id="string"), "007", b"\x06007"),
        ("AVRO", avro_key(shop="int", id="string"), '{"shop":1,"id":"a"}', b"\2\2a"),
        ("JSON", {"type": "string"}, "1042", b'"1042"'),
        ("JSON", {"properties": {"id": {"type": "integer"}}}, "1042", b'{"id":1042}'),
        ("PROTOBUF", PROTO_KEY, "1042", b"\0\x08\x92\x08"),
    ],
)
def test_a_registry_key_is_written_by_its_subjects_schema(
    registry, with_registry_keys, kind, schema, id, body
):
    prefix = registry.add(kind, schema, "orders-key")
    assert key_for(with_registry_keys, "order", id) == prefix + body
    format = format_of("registry", registry=registry.settings, KEY_TYPE="registry")
    assert read(format, record(None, key=prefix + body))[0].aggregate_id == id


def test_a_registry_key_needs_a_schema_that_it_fits(registry, with_registry_keys):
    with pytest.raises(ConfigurationError, match=r'(?s)"orders-key".*"KEY_SUBJECT"'):
        key_for(with_registry_keys, "order", "7")
    registry.add("PROTOBUF", PROTO_KEY, "orders-key")
    for id in ("o-1", "007"):
        with pytest.raises(ValueError, match=r'does not fit schema 1.*"orders-key"'):
            key_for(with_registry_keys, "order", id)


def test_a_stated_long_is_never_taken_for_a_schemas_id(registry):
    prefix = registry.add("AVRO", avro_key(id="string"), "orders-key")
    value = registry.add("AVRO", ORDER_AVRO) + b"\x06o-1\xc4\x13\x00"
    format = format_of("registry", registry=registry.settings, KEY_TYPE="long")
    assert read(format, record(value, key=prefix + b"\4ab"))[0].aggregate_id == "17064290"
