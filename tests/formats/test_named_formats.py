"""Plain JSON, Debezium, and a project's own format."""

import json
from datetime import UTC, datetime

import pytest

from eventbus.declare.errors import ConfigurationError
from eventbus.formats import TOMBSTONE, DecodeError, Message
from eventbus.formats.context import event_time, text_headers
from tests.formats.samples import ORDER, change, draft, format_of, readings, record, written

DATA = {"order_id": "o-1", "total": 1250}


@pytest.mark.parametrize(
    ("settings", "headers", "fields", "expected"),
    [
        ({}, {"Type": "a", "ID": "1"}, {"type": "b", "id": "2"}, ("a", "1")),
        ({}, {}, {"type": "b", "id": 2}, ("b", "2")),
        ({}, {}, {}, ("", None)),
        ({}, {}, {"type": "b", "id": "o-1"}, ("b", None)),
        ({"TYPE": "only"}, {}, {"type": "express", "id": 2}, ("only", None)),
        ({"TYPE": "only"}, {"type": "a"}, {}, ("a", None)),
        ({"TYPE": "only", "ID_FROM": "id"}, {}, {"id": 2}, ("only", "2")),
        (
            {"TYPE_FROM": "kind", "ID_FROM": "uid"},
            {"type": "a"},
            {"kind": "k", "uid": 3},
            ("k", "3"),
        ),
        ({"TYPE_FROM": "X-Kind", "ID_FROM": ""}, {"x-kind": "k", "id": "1"}, {}, ("k", None)),
    ],
)
def test_plain_json_finds_its_type_and_id(settings, headers, fields, expected):
    (message,) = format_of("json", **settings).read(record(fields, headers))
    assert (message.type, message.id) == expected


@pytest.mark.parametrize("name", ["json", "debezium-outbox"])
def test_one_type_for_the_topic_does_not_hide_tombstones(name):
    assert readings(format_of(name, TYPE="only"), record(None)) == [("o-1", TOMBSTONE, None, {})]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("json", b'{"total": 1', "value is not valid JSON"),
        ("json", b"[1]", "Expected `object`, got `array`"),
        ("json", {"type": {}}, 'field "type" is an object'),
        ("json", ORDER.decode().encode("utf-32"), "is in UTF-32"),
        ("debezium", DATA, 'no "op"'),
        ("debezium", change("u"), 'no row "after"'),
        ("debezium", change("c", after=[1]), '"after" is an array'),
        ("debezium-outbox", b'"{', "not valid JSON"),
    ],
)
def test_a_wrong_value_is_refused_with_its_cause(name, value, cause):
    with pytest.raises(DecodeError, match=cause):
        format_of(name).read(record(value))


def wrapped(payload, **schema):
    return {"schema": schema, "payload": payload}


@pytest.mark.parametrize(
    ("value", "headers"),
    [
        (json.dumps(ORDER.decode()), {"eventType": "placed"}),
        (b"\xef\xbb\xbf " + ORDER, {"type": "placed"}),
        (wrapped(ORDER.decode(), type="string"), {"event_type": "placed"}),
        ({"payload": DATA, "eventType": "placed"}, {}),
        (wrapped({"payload": ORDER.decode(), "eventType": "placed"}, type="struct"), {}),
        ({"payload": ORDER.decode(), "tenant": 4}, {"eventType": "placed"}),
    ],
)
def test_every_shape_of_the_outbox_reads_the_same(value, headers):
    given = record(value, {"id": "e-1", **headers})
    assert readings(format_of("debezium-outbox"), given) == [("o-1", "placed", "e-1", DATA)]


def test_an_outbox_event_may_have_a_field_named_payload():
    data = {"payload": {"kg": 3}, "type": "parcel", "order_id": "o-1"}
    given = record(data, {"eventType": "shipped"})
    assert readings(format_of("debezium-outbox"), given) == [("o-1", "shipped", None, data)]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ({"id": 1042}, "1042"),
        ('"o-1"', "o-1"),
        ("o-1", "o-1"),
        (wrapped({"id": "o-1"}, type="struct"), "o-1"),
        ({"shop": 1, "id": "o-1"}, '{"shop":1,"id":"o-1"}'),
        (None, None),
    ],
)
def test_a_rows_key_is_its_aggregate_id(key, expected):
    (message,) = format_of("debezium").read(record(change("c", after=DATA), key=key))
    assert message.aggregate_id == expected


@pytest.mark.parametrize("name", [None, "debezium", "debezium-outbox"])
def test_an_unreadable_record_keeps_the_aggregate_id_of_its_encoded_key(name):
    given = record(b"{", {"__Key_TypeId__": "java.lang.String"}, '"o-1"')
    (message,) = format_of(name).read(given)
    assert (message.aggregate_id, message.type) == ("o-1", "")
    with pytest.raises(DecodeError, match="not valid JSON"):
        readings(format_of(name), given)


def test_a_change_tells_its_source_and_time():
    given = record(change("d", before=DATA))
    (message,) = format_of("debezium").read(given)
    assert (message.type, message.source, json.loads(message.data)) == ("d", "shop", DATA)
    assert event_time(given, message) == datetime(2025, 3, 4, 9, 30, 0, 123000, UTC)
    assert text_headers(given, message)["source.table"] == "orders"


def column(name, value, **schema):
    row = {"field": "after", "fields": [{"field": "it", "name": name, **schema}]}
    return record(wrapped(change("c", after={"it": value}), fields=[row]))


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("org.apache.kafka.connect.data.Decimal", "BOI=", "12.50"),
        ("org.apache.kafka.connect.data.Decimal", "/w==", "-0.01"),
        ("org.apache.kafka.connect.data.Decimal", 12.5, 12.5),
        ("io.debezium.data.VariableScaleDecimal", {"scale": 1, "value": "BOI="}, "125.0"),
        ("io.debezium.time.Date", 20151, "2025-03-04"),
        ("io.debezium.time.Timestamp", 1741080600001, "2025-03-04T09:30:00.001000"),
        ("io.debezium.time.MicroTimestamp", 1741080600000001, "2025-03-04T09:30:00.000001"),
        ("io.debezium.time.MicroTime", 34200000000, "09:30:00"),
    ],
)
def test_the_converters_schema_explains_decimals_and_times(name, value, expected):
    given = column(name, value, parameters={"scale": "2"})
    assert readings(format_of("debezium"), given)[0][3] == {"it": expected}


def test_a_column_that_contradicts_its_schema_is_named():
    with pytest.raises(DecodeError, match=r"`\$.after.it` is 'soon'"):
        format_of("debezium").read(column("io.debezium.time.Timestamp", "soon"))


@pytest.mark.parametrize("name", ["debezium", "debezium-outbox"])
def test_debeziums_formats_are_not_written(name):
    with pytest.raises(ConfigurationError, match="only Debezium writes"):
        format_of(name).write(draft())


class Lines:
    def read(self, record):
        lines = [line.split(b" ", 1) for line in record.value.splitlines()]
        return [Message(type.decode(), record.key.decode(), data) for type, data in lines]

    def write(self, draft):
        return draft.type.encode() + b" " + draft.data, []


def test_a_project_can_bring_its_own_format():
    format = format_of(f"{__name__}.Lines")
    assert readings(format, written(format, draft())) == [("o-1", "order.placed", None, DATA)]


def test_a_projects_format_is_held_to_the_limits():
    with pytest.raises(DecodeError, match="holds 2 events"):
        format_of(f"{__name__}.Lines", limits={"EVENTS": 1}).read(record("a {}\nb {}"))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("debezuim", {}, 'Did you mean "debezium"'),
        ("shop.nowhere.Format", {}, "cannot be loaded"),
        ("collections.Counter", {}, r"has no read\(\)"),
        (None, {"TYPE": "a"}, r'\["TYPE"\] means nothing to the format "cloudevents"'),
        ("json", {"SUBJECT": "a"}, 'set "FORMAT" to "registry"'),
        ("registry", {}, "needs EVENTBUS.*SCHEMA_REGISTRY"),
        ("registry", {"registry": {"url": "http://127.0.0.1", "uri": 1}}, "properties: uri"),
    ],
)
def test_a_wrong_setting_is_a_configuration_error_with_its_fix(name, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        format_of(name, **settings)


def test_a_wrong_registry_url_is_not_repeated():
    with pytest.raises(ConfigurationError) as raised:
        format_of("registry", registry={"url": "me:secret@127.0.0.1"})
    assert "secret" not in str(raised.value)
