"""The real client, against a stand-in for Schema Registry's server."""

import json
import threading
from contextlib import closing
from uuid import UUID

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from eventbus.declare.errors import ConfigurationError
from eventbus.formats import TOMBSTONE, DecodeError, FormatUnavailable
from eventbus.formats.registry import schemas
from tests.formats.samples import as_bytes, draft, format_of, read, readings, record, written
from tests.formats.stand_in import ORDER_AVRO, ORDER_JSON, ORDER_PROTO, ORDER_SCHEMAS, StandIn
from tests.waiting import wait_until

AVRO_BODY = b"\x06o-1\xc4\x13\x00"
DATA = {"order_id": "o-1", "total": 1250, "note": None}
PLACED = [("o-1", "com.shop.OrderPlaced", None, DATA)]


@pytest.fixture
def format(registry):
    return format_of("registry", registry=registry.settings)


def avro_record(name="Row", **fields):
    fields = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": fields}


def unavailable(format, given):
    with pytest.raises(FormatUnavailable) as raised:
        format.read(given)
    return str(raised.value)


def test_with_no_type_header_the_schemas_name_is_the_type(registry, format):
    assert readings(format, record(registry.add("AVRO", ORDER_AVRO) + AVRO_BODY)) == PLACED


def test_a_header_may_name_the_schema(registry, format):
    registry.add("AVRO", ORDER_AVRO, guid=str(UUID(int=9)))
    given = record(AVRO_BODY, {"__value_schema_id": b"\1" + UUID(int=9).bytes})
    assert readings(format, given) == PLACED


def test_reading_never_waits_for_the_registry_and_asks_it_once(registry, format):
    given = record(registry.add("AVRO", ORDER_AVRO) + AVRO_BODY)
    assert registry.requests == []
    registry.open.clear()
    assert [unavailable(format, given) for _ in range(3)] == ["Schema 1 is being fetched."] * 3
    registry.open.set()
    assert [readings(format, given) for _ in range(3)] == [PLACED] * 3
    assert registry.requests == ["/schemas/ids/1"]


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ((503, {"error_code": 50301}), "status 503"),
        ((401, {"error_code": 401}), "Check the credentials"),
        ((404, "<html>No such site</html>"), "status 404"),
        ((200, "<html>Please log in</html>"), "cannot be reached"),
        ((200, {}), "cannot be reached"),
    ],
)
def test_a_failing_registry_is_an_outage_that_ends(registry, format, failure, reason):
    given = record(registry.add("AVRO", ORDER_AVRO) + AVRO_BODY)
    registry.failure = failure
    wait_until(lambda: reason in unavailable(format, given))
    registry.failure = None
    assert readings(format, given) == PLACED


def test_a_registry_that_hangs_is_an_outage(registry):
    registry.open.clear()
    format = format_of("registry", registry={**registry.settings, "timeout": 0.05})
    wait_until(lambda: "Timeout" in unavailable(format, record(b"\0\0\0\0\1")))


def test_an_unknown_schema_is_refused_and_asked_for_again_later(registry, format, monkeypatch):
    monkeypatch.setattr(schemas, "_REFUSAL_KEPT", 0)
    given = record(b"\0\0\0\0\1" + AVRO_BODY)
    with pytest.raises(DecodeError, match="schema 1 cannot be used: the registry does not have it"):
        read(format, given)
    registry.add("AVRO", ORDER_AVRO)
    assert readings(format, given) == PLACED


@pytest.mark.parametrize(
    ("kind", "schema", "body", "cause"),
    [
        ("AVRO", ORDER_AVRO, AVRO_BODY[:3], "cut short"),
        ("AVRO", ORDER_AVRO, AVRO_BODY + b"\0", "past its last field"),
        ("AVRO", {"type": "recrod"}, b"", "schema 1 cannot be used"),
        ("AVRO", {"type": "array", "items": "null"}, b"\xfe" * 8 + b"\0", "array of empty items"),
        ("AVRO", avro_record(next=["null", "Row"]), b"\2" * 500_000 + b"\0", "nested too deeply"),
        ("AVRO", avro_record(text="string"), b"\xfe" * 8 + b"\0", "does not fit its schema"),
        ("JSON", ORDER_JSON, b'{"total', "not valid JSON"),
        ("PROTOBUF", ORDER_PROTO, b"\2\x0a", r"no message at the indexes \[5\]"),
        ("PROTOBUF", ORDER_PROTO, b"\2", "ends inside its message indexes"),
        ("PROTOBUF", ORDER_PROTO, b"\0\x0a\x09o", "does not fit its schema"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_wrong_body_is_refused(registry, format, kind, schema, body, cause):
    with pytest.raises(DecodeError, match=cause):
        readings(format, record(registry.add(kind, schema) + body))


def test_a_tombstone_needs_no_schema(format):
    assert format.read(record(None))[0].type == TOMBSTONE


def test_a_key_with_a_schema_is_decoded_and_a_java_long_is_a_number(registry, format):
    value = registry.add("AVRO", ORDER_AVRO) + AVRO_BODY
    key = registry.add("AVRO", avro_record(id="long"), "orders-key") + b"\xa4\x10"
    assert read(format, record(value, key=key))[0].aggregate_id == "1042"
    (message,) = read(format, record(value, key=(7).to_bytes(8)))
    assert (message.aggregate_id, message.lane) == ("7", "\0" * 7 + "\7")


def test_protobufs_indexes_lead_to_a_nested_message(registry, format):
    given = record(registry.add("PROTOBUF", ORDER_PROTO) + b"\4\2\0" + b"\x08\x07")
    assert readings(format, given) == [("o-1", "com.shop.OrderPaid.Receipt", None, {"number": 7})]


def test_protobuf_writes_the_message_that_is_named_like_the_event(registry, format):
    prefix = registry.add("PROTOBUF", ORDER_PROTO)
    assert format.write(draft(type="order.paid"))[0] == prefix + b"\2\2\x08\xe2\x09\x12\3o-1"
    assert format.write(draft())[0] == prefix + b"\0\x0a\3o-1\x10\xe2\x09"


def reference(name):
    return [{"name": name, "subject": "shared", "version": 1}]


def test_protobuf_keeps_zeros_enums_maps_times_and_references(registry, format):
    money = """package: "x" syntax: "proto3"
        message_type { name: "Money" field { name: "cents" number: 1 type: TYPE_INT64 } }"""
    order = """syntax: "proto3" dependency: ["money.proto", "google/protobuf/timestamp.proto"]
        enum_type { name: "State" value { name: "NEW" number: 0 } }
        message_type {
          name: "Order"
          field { name: "count" number: 1 type: TYPE_INT32 }
          field { name: "state" number: 2 type: TYPE_ENUM type_name: ".State" }
          field { name: "at" number: 3 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
          field { name: "paid" number: 4 type: TYPE_MESSAGE type_name: ".x.Money"
                  label: LABEL_REPEATED }
          field { name: "tags" number: 5 type: TYPE_MESSAGE type_name: ".Order.TagsEntry"
                  label: LABEL_REPEATED }
          nested_type { name: "TagsEntry" options { map_entry: true }
            field { name: "key" number: 1 type: TYPE_STRING }
            field { name: "value" number: 2 type: TYPE_BOOL } }
        }"""
    registry.add("PROTOBUF", money, "shared")
    registry.add("PROTOBUF", order, references=reference("money.proto"))
    data = {"count": 0, "state": "NEW", "at": "2025-03-04T09:30:00Z", "tags": {"gift": True}}
    data["paid"] = [{"cents": 2**62 + 1}]
    assert readings(format, written(format, draft(data=as_bytes(data))))[0][3] == data


def test_avro_keeps_logical_types_and_references(registry, format):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    registry.add("AVRO", avro_record("x.Money", amount=price), "shared")
    order = avro_record(
        at={"type": "long", "logicalType": "timestamp-micros"},
        day=["null", {"type": "int", "logicalType": "date"}],
        uid={"type": "string", "logicalType": "uuid"},
        state={"type": "enum", "name": "State", "symbols": ["NEW"]},
        seal="bytes",
        rate="double",
        due="x.Money",
        paid={"type": "array", "items": ["null", "x.Money"]},
    )
    registry.add("AVRO", order, references=reference("x.Money"))
    data = {"at": "2025-03-04T09:30:00.000001Z", "day": "2025-03-04", "uid": str(UUID(int=1))}
    data |= {"state": "NEW", "seal": "/wA=", "rate": 0.1}
    data |= {"due": {"amount": "19.90"}, "paid": [None, {"amount": "-0.01"}]}
    assert readings(format, written(format, draft(data=as_bytes(data))))[0][3] == data


def test_a_union_of_records_carries_several_types(registry, format):
    paid = avro_record("com.shop.OrderPaid", order_id="string", total="long")
    registry.add("AVRO", [ORDER_AVRO, paid])
    value, _ = format.write(draft(type="order.paid"))
    assert read(format, record(value))[0].type == "com.shop.OrderPaid"


def test_json_schema_follows_references(registry, format):
    registry.add("JSON", {"type": "integer", "maximum": 5}, "shared")
    schema = {"properties": {"total": {"$ref": "total.json"}}}
    registry.add("JSON", schema, references=reference("total.json"))
    with pytest.raises(ValueError, match=r"maximum of 5, at `\$.total`"):
        format.write(draft())


def test_confluents_deserializer_reads_what_we_write(registry, format):
    registry.add("AVRO", ORDER_AVRO)
    # Newer versions would ask the registry which strategy to use.
    options = {"subject.name.strategy.type": "TOPIC"}
    if "subject.name.strategy.type" not in AvroDeserializer._default_conf:
        options = {}
    theirs = AvroDeserializer(SchemaRegistryClient(registry.settings), conf=options)
    context = SerializationContext("orders", MessageField.VALUE)
    assert theirs(format.write(draft())[0], context) == DATA


@pytest.mark.parametrize("kind", ORDER_SCHEMAS)
def test_an_event_that_does_not_fit_the_schema_is_not_written(registry, format, kind):
    registry.add(kind, ORDER_SCHEMAS[kind])
    with pytest.raises(ValueError, match=r'does not fit schema 1.*"orders-value".*total'):
        format.write(draft(data=b'{"order_id": "o-1", "total": "many"}'))


@pytest.mark.parametrize("kind", ["AVRO", "PROTOBUF"])
def test_a_field_that_the_schema_lacks_is_not_dropped(registry, format, kind):
    registry.add(kind, ORDER_SCHEMAS[kind])
    with pytest.raises(ValueError, match="coupon"):
        format.write(draft(data=json.dumps({**DATA, "coupon": "c"}).encode()))


def test_each_type_may_have_its_own_subject(registry):
    format = format_of("registry", registry=registry.settings, SUBJECT="{topic}-{type}")
    prefix = registry.add("AVRO", ORDER_AVRO, "orders-order.placed")
    assert format.write(draft())[0] == prefix + AVRO_BODY
    with pytest.raises(ConfigurationError, match=r'subject "orders-order\.paid"'):
        format.write(draft(type="order.paid"))


def test_writing_takes_up_a_new_version_and_outlasts_an_outage():
    with closing(StandIn()) as registry:
        format = format_of("registry", registry={**registry.settings, "cache.latest.ttl.sec": 0})
        registry.failure = (503, {})
        with pytest.raises(FormatUnavailable):
            format.write(draft())
        registry.failure = None
        for _ in range(2):
            prefix = registry.add("AVRO", ORDER_AVRO)
            wait_until(lambda prefix=prefix: format.write(draft())[0] == prefix + AVRO_BODY)
    assert format.write(draft())[0] == prefix + AVRO_BODY


def test_writing_with_a_known_schema_does_not_wait_for_the_registry(monkeypatch):
    askers = []
    with closing(StandIn()) as registry:
        format = format_of("registry", registry={**registry.settings, "cache.latest.ttl.sec": 0})
        prefix = registry.add("AVRO", ORDER_AVRO)
        format.write(draft())
        monkeypatch.setattr(
            "confluent_kafka.schema_registry.SchemaRegistryClient.get_latest_version",
            lambda *_, **__: askers.append(threading.current_thread()),
        )
        assert format.write(draft())[0] == prefix + AVRO_BODY
        assert threading.current_thread() not in wait_until(lambda: askers)
