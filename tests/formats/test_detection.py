"""CloudEvents, Eventuate and Spring, read with no setting."""

import base64
import json
from datetime import UTC, datetime, timedelta, timezone

import msgspec
import pytest

from eventbus.formats import TOMBSTONE, DecodeError
from eventbus.formats.context import event_id, event_time, lineage, text_headers
from tests.formats.samples import (
    BINARY,
    ORDER,
    change,
    eventuate,
    format_of,
    multi_message,
    readings,
    record,
    structured,
)

DATA = {"order_id": "o-1", "total": 1250}
PLACED = [("o-1", "order.placed", "e-1", DATA)]
STRUCTURED = {"content-type": "application/cloudevents+json"}
BOM = b"\xef\xbb\xbf"


@pytest.fixture(params=["first record", "after a clean one"])
def format(request):
    made = format_of()
    if request.param == "after a clean one":
        made.read(record(headers=BINARY))
    return made


def test_formats_may_be_mixed_on_one_topic(format):
    records = [
        record(headers=BINARY),
        record(structured(id="e-2"), STRUCTURED),
        record(eventuate(id="e-3")),
        record(headers={"__TypeId__": "placed"}),
    ]
    assert [readings(format, each) for each in records] == [
        [("o-1", "order.placed", "e-1", DATA)],
        [("o-1", "order.placed", "e-2", DATA)],
        [("o-1", "com.shop.OrderPlaced", "e-3", DATA)],
        [("o-1", "placed", None, DATA)],
    ]


UNTIDY = {
    "byte-order mark": record(BOM + ORDER, BINARY),
    "whitespace around the value": record(b"\r\n\t " + ORDER + b"\r\n", BINARY),
    "padded headers": record(headers={name: f" {value}\n" for name, value in BINARY.items()}),
    "a padded id": record(headers=BINARY | {"ce_id": " e-1 "}),
    "a marked type": record(headers=BINARY | {"ce_type": BOM + b"order.placed"}),
    "header names in capitals": record(headers={k.upper(): v for k, v in BINARY.items()}),
    "content type in capitals": record(headers=BINARY | {"content-type": "Application/JSON"}),
    "a charset": record(headers=BINARY | {"content-type": 'application/json; Charset="UTF-8"'}),
    "ASCII called Latin-1": record(headers=BINARY | {"content-type": "text/json;charset=latin1"}),
    "a vendor's JSON": record(headers=BINARY | {"content-type": "application/vnd.shop+json"}),
    "a null content type": record(headers=BINARY | {"content-type": None}),
    "unknown, null and binary headers": record(
        headers=BINARY | {"ce_tenant": "a", "reply": None, "trace": b"\xff\xfe"}
    ),
    "a repeated header": record(headers=[("ce_type", "order.paid"), *BINARY.items()]),
    "structured beside binary headers": record(
        structured(), BINARY | {"ce_id": "x", "content-type": "Application/CloudEvents+JSON; a=b"}
    ),
    "structured with a mark": record(BOM + json.dumps(structured()).encode(), STRUCTURED),
    "structured with no content type": record(structured()),
    "structured with a numeric version": record(structured(specversion=1.0), STRUCTURED),
    "structured with null attributes": record(structured(time=None, data_base64=None), STRUCTURED),
    "data in base64": record(
        structured(data=None, data_base64=base64.encodebytes(ORDER).decode()), STRUCTURED
    ),
    "Eventuate with a mark": record(BOM + eventuate(type="order.placed")),
    "Eventuate's payload expanded": record(
        {"payload": DATA, "headers": {"id": "e-1", "Event-Type": "order.placed", "tries": 1}}
    ),
}


@pytest.mark.parametrize("untidy", UNTIDY)
def test_an_untidy_record_reads_like_a_clean_one(format, untidy):
    assert readings(format, UNTIDY[untidy]) == PLACED


REFUSED = [
    (record(headers=BINARY | {"ce_id": " "}), 'required attribute "id"'),
    (record(headers=BINARY | {"ce_source": None}), 'required attribute "source"'),
    (record(headers=BINARY | {"ce_specversion": "2.0"}), "specversion is '2.0'"),
    (record(headers=BINARY | {"ce_id": b"\xff"}), "header ce_id is not UTF-8"),
    (record(headers=BINARY | {"ce_type": "a".encode("utf-16-le")}), "header ce_type is not UTF-8"),
    (record(headers=BINARY | {"content-type": "text/plain"}), "'text/plain', not JSON"),
    (record('{"a": "ö"}', BINARY | {"content-type": "text/json; charset=latin1"}), "'latin1'"),
    (record(ORDER.decode().encode("utf-16"), BINARY), "is in UTF-16, not UTF-8"),
    (record(b'{"note": "Gr\xf6\xdfe"}', BINARY), r"not UTF-8 at `\$.note`"),
    (record(structured(data_base64="e30="), STRUCTURED), "both data and data_base64"),
    (record(structured(data=None, data_base64="!"), STRUCTURED), "not base64"),
    (record(structured(data=ORDER.decode()), STRUCTURED), "Expected `object`, got `str`"),
    (record(structured(type=["a"]), STRUCTURED), '"type" is an array'),
    (record([], {"content-type": "application/cloudevents-batch+json"}), "only application/"),
    (record(eventuate(type=None)), 'no "event-type"'),
    (record(multi_message(("o-1", eventuate()))[:-1]), "ends inside a string"),
    (record(multi_message(("o-1", eventuate()), ("o-2", b"{"))), "Message 2 of"),
    (record(multi_message(("a", eventuate()), ("b", eventuate()), count=1)), "goes on after"),
    (record(multi_message()), "holds no message"),
    (record([DATA], {"__TypeId__": "java.util.ArrayList"}), "does not say what event"),
    (record(), 'no known format.*"FORMAT": "json"'),
    (record(change("c", after=DATA)), 'no known format.*"FORMAT": "debezium"'),
    (record(b"\0\0\0\0\1\6o-1"), 'no known format.*"FORMAT": "registry"'),
    (record('"{}"', topic="outbox.event.order"), 'no known format.*"FORMAT": "debezium-outbox"'),
    (record(b"hello"), "no known format"),
    (record(b""), "no known format"),
]


@pytest.mark.parametrize(("refused", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_read_is_refused_with_its_cause(format, refused, cause):
    for _ in range(2):
        with pytest.raises(DecodeError, match=cause):
            readings(format, refused)


def test_a_content_type_in_capitals_is_not_taken_for_none(format):
    bare = {name: value for name, value in BINARY.items() if name != "content-type"}
    for headers in (bare, bare | {"Content-Type": None}) * 2:
        assert readings(format, record(headers=headers)) == PLACED
    with pytest.raises(DecodeError, match="not JSON"):
        readings(format, record(headers=bare | {"Content-Type": "text/plain"}))


def test_data_that_is_not_json_fails_only_for_those_who_want_its_type(format):
    (message,) = format.read(record(b"\x08\x01", BINARY | {"content-type": "application/protobuf"}))
    assert (message.type, message.data) == ("order.placed", None)


@pytest.mark.parametrize(
    ("key", "headers", "expected"),
    [
        ("o-1", {"ce_partitionkey": "p", "ce_subject": "s"}, "o-1"),
        (None, {"ce_partitionkey": "p", "ce_subject": "s"}, "p"),
        (None, {"CE_Subject": "s"}, "s"),
        (None, {}, None),
        ("", {"ce_subject": "s"}, ""),
        (b"\xff", {}, "\\xff"),
    ],
)
def test_the_aggregate_id_is_the_key_or_else_an_attribute(format, key, headers, expected):
    assert format.read(record(ORDER, BINARY | headers, key))[0].aggregate_id == expected


def test_integer_attributes_are_read_as_text(format):
    (message,) = format.read(record(structured(id=7, partitionkey=1042), STRUCTURED, key=None))
    assert (message.id, message.aggregate_id) == ("7", "1042")


def test_a_broken_message_spoils_no_other_in_its_record(format):
    broken, sound = format.read(record(multi_message(("o-2", b"{"), ("o-1", eventuate()))))
    assert (broken.aggregate_id, broken.type, sound.data) == ("o-2", "", ORDER)
    assert broken.unreadable.startswith("Message 1 of the multi-message record is not valid JSON")


def test_each_message_of_a_record_has_its_own_key(format):
    value = multi_message(("o-1", eventuate()), ("o-9", eventuate("o-9", "paid", "e-2", {})))
    assert readings(format, record(value)) == [
        ("o-1", "com.shop.OrderPlaced", "e-1", DATA),
        ("o-9", "paid", "e-2", {}),
    ]


@pytest.mark.parametrize("value", [ORDER, None])
def test_springs_json_key_is_unquoted_for_events_and_tombstones_alike(format, value):
    headers = {"__Key_TypeId__": "java.lang.String", "__TypeId__": value and "placed"}
    assert format.read(record(value, headers, '"o-1"'))[0].aggregate_id == "o-1"


def test_a_null_value_is_a_tombstone_only_if_it_has_no_type(format):
    assert readings(format, record(None)) == [("o-1", TOMBSTONE, None, {})]
    assert readings(format, record(None, BINARY)) == [("o-1", "order.placed", "e-1", {})]


def time_of(format, record):
    return event_time(record, format.read(record)[0])


@pytest.mark.parametrize(
    "text",
    [
        "2025-03-04T09:30:00Z",
        "2025-03-04t09:30:00z",
        "2025-03-04T10:30:00+01:00",
        "2025-03-04T09:30:00.000000001Z",
        " 2025-03-04 09:30:00+0000 ",
        "2025-03-04T10:30+01:00[Europe/Paris]",
    ],
)
def test_a_time_may_be_spelt_in_many_ways(format, text):
    expected = datetime(2025, 3, 4, 9, 30, tzinfo=UTC)
    assert time_of(format, record(headers=BINARY | {"ce_time": text})) == expected
    assert time_of(format, record(structured(time=text))) == expected


@pytest.mark.parametrize(
    ("text", "cause"), [("2025-03-04T09:30:00", "no offset"), ("04/03/2025", "not RFC 3339")]
)
def test_an_ambiguous_time_is_refused(format, text, cause):
    with pytest.raises(DecodeError, match=cause):
        time_of(format, record(headers=BINARY | {"ce_time": text}))


def test_eventuates_date_is_the_time(format):
    time = time_of(format, record(eventuate(DATE="Tue, 4 Mar 2025 10:30:00 +0100")))
    assert time == datetime(2025, 3, 4, 10, 30, tzinfo=timezone(timedelta(hours=1)))


@pytest.mark.parametrize(
    ("timestamp", "expected"),
    [(1741080600001, datetime(2025, 3, 4, 9, 30, 0, 1000, UTC)), (-1, None), (2**62, None)],
)
def test_an_event_with_no_time_has_its_records(format, timestamp, expected):
    assert time_of(format, record(headers=BINARY, timestamp=timestamp)) == expected


def test_an_id_is_made_from_an_offset_of_any_size(format):
    far = msgspec.structs.replace(record(headers={"__TypeId__": "placed"}), offset=2**40)
    assert event_id(far, format.read(far)[0], 0).startswith("orders:0:1099511627776:0:")


def test_structured_extensions_are_headers(format):
    given = record(structured(correlationid="c-1", causationid="e-0", urgent=True, tries=2))
    headers = text_headers(given, format.read(given)[0])
    assert lineage(headers) == ("c-1", "e-0")
    assert (headers["ce_urgent"], headers["ce_tries"]) == ("true", "2")
