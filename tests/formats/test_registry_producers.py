"""Registries that return .proto text, and decimals on their way to a schema."""

import sys
from decimal import Decimal

import msgspec
import pytest
from django.utils import timezone

from eventbus.conf import get_connection
from eventbus.formats import DecodeError
from eventbus.outbox.records import prepare_record
from tests.formats.samples import draft, format_of, read, readings, record, written
from tests.formats.stand_in import ORDER_PROTO

MONEY = 'syntax = "proto3"; package shop; message Money { int64 cents = 1; }'
ORDER = """
syntax = "proto3";
// import "nothing.proto";
import "shop/money.proto";
import "google/protobuf/timestamp.proto";
import "confluent/types/decimal.proto";
message Other {}
message OrderPlaced {
  shop.Money paid = 1;
  google.protobuf.Timestamp at = 2;
  repeated confluent.type.Decimal fees = 3;
  optional string note = 4;
}
"""


@pytest.fixture
def format(registry):
    return format_of("registry", registry=registry.settings)


def add_text(registry, text, subject="orders-value", refers_to=None):
    references = [{"name": refers_to, "subject": "shared", "version": 1}] if refers_to else []
    return registry.add("PROTOBUF", text, subject, serialized=None, references=references)


def draft_of(**fields):
    return draft(data=msgspec.json.encode(fields), event=fields)


def test_proto_text_is_read_and_written_with_its_imports(registry, format):
    add_text(registry, MONEY, "shared")
    add_text(registry, ORDER, refers_to="shop/money.proto")
    data = {"paid": {"cents": 1250}, "at": "2025-03-04T09:30:00Z"}
    sent = written(format, draft_of(**data, fees=[Decimal("-1.28"), Decimal("1.28")]))
    assert sent.value[5:12] == b"\2\2\x0a\3\x08\xe2\x09"
    assert readings(format, sent)[0][3] == data | {"fees": ["-1.28", "1.28"]}


@pytest.mark.parametrize(
    ("text", "refers_to", "cause"),
    [
        ("message {", None, r"\.proto text does not compile: .*Expected message name"),
        (ORDER, None, 'imports "shop/money.proto", which is not among its references'),
        (MONEY, "../money.proto", "'../money.proto', which is no file name"),
    ],
)
def test_wrong_proto_text_is_refused_with_its_cause(registry, format, text, refers_to, cause):
    add_text(registry, MONEY, "shared")
    with pytest.raises(DecodeError, match=cause):
        read(format, record(add_text(registry, text, refers_to=refers_to) + b"\0"))


def test_without_the_compiler_the_error_says_what_to_install(registry, format, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc_tools", None)
    with pytest.raises(DecodeError, match=r"sent \.proto text.*Apicurio 2.*grpcio-tools"):
        read(format, record(add_text(registry, MONEY) + b"\0"))
    assert read(format, record(registry.add("PROTOBUF", ORDER_PROTO) + b"\0"))[0].type


NUMBER = {"type": "number"}
PRECISE = "1234567890123456789.10"


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (NUMBER, Decimal(PRECISE), PRECISE),
        (NUMBER | {"multipleOf": 0.01, "maximum": 19.99}, Decimal("19.99"), "19.99"),
        ({"type": "integer"}, Decimal(12), "12"),
        ({"oneOf": [{"type": "null"}, NUMBER]}, Decimal("1.50"), "1.50"),
        ({"items": {"additionalProperties": NUMBER}}, [{"a": Decimal("1.5")}], '[{"a":1.5}]'),
        ({"type": "string"}, Decimal("1.50"), '"1.50"'),
        ({"type": ["string", "number"]}, Decimal("1.50"), '"1.50"'),
        (NUMBER, 1.5, "1.5"),
    ],
)
def test_a_decimal_is_written_as_its_json_schema_wants_it(
    registry, format, schema, value, expected
):
    registry.add("JSON", {"properties": {"total": schema}})
    assert format.write(draft_of(total=value))[0][5:].decode() == f'{{"total":{expected}}}'


def test_an_events_decimal_reaches_the_schema_as_a_number(registry, declare, configure):
    configure(SCHEMA_REGISTRY=registry.settings, AGGREGATES={"order": {"FORMAT": "registry"}})
    registry.add("JSON", {"properties": {"fee": NUMBER}}, "order-value")
    shop = declare("""
        from decimal import Decimal

        class Charged(OrderEvent, name="order.charged"):
            fee: Decimal
    """)
    event = shop.Charged(order_id="7", fee=Decimal("19.90"))
    prepared = prepare_record(event, get_connection(), None, timezone.now())
    assert prepared.record.value[5:] == b'{"order_id":"7","fee":19.90}'


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        (NUMBER, "12.50", "'12.50' is not of type 'number'"),
        (NUMBER, Decimal("NaN"), "'NaN' is not of type 'number'"),
        ({"type": "integer"}, Decimal("12.50"), "12.50 is not of type 'integer'"),
        (NUMBER | {"maximum": 5}, Decimal("12.50"), "12.50 is greater than the maximum of 5"),
    ],
)
def test_what_is_no_such_number_is_still_refused(registry, format, schema, value, cause):
    registry.add("JSON", {"properties": {"total": schema}})
    with pytest.raises(ValueError, match=rf"{cause}, at `\$.total`"):
        format.write(draft_of(total=value))


@pytest.mark.parametrize(
    ("kind", "fits", "expected", "too_fine"),
    [("double", "19.99", 19.99, PRECISE), ("long", "12.00", 12, "12.50")],
)
def test_a_decimal_is_an_avro_number_if_no_digit_is_lost(
    registry, format, kind, fits, expected, too_fine
):
    fields = [{"name": "total", "type": ["null", kind]}]
    registry.add("AVRO", {"type": "record", "name": "Row", "fields": fields})
    sent = written(format, draft_of(total=Decimal(fits)))
    assert readings(format, sent)[0][3] == {"total": expected}
    with pytest.raises(ValueError, match=r"`\$.total`"):
        format.write(draft_of(total=Decimal(too_fine)))
