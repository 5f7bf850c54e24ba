"""What is told from a record's headers alone agrees with reading the record."""

import random

import pytest

from eventbus.formats import DecodeError
from eventbus.formats.payloads import clean_decoder_for, decoder_for
from tests.formats.samples import BINARY, ORDER, format_of, record
from tests.formats.test_detection import REFUSED, UNTIDY
from tests.formats.test_properties import AUDITED, Audited, Sold, variations

CLEAN = record(headers=BINARY)
RECORDS = [
    CLEAN,
    *UNTIDY.values(),
    *(each for each, _ in REFUSED),
    *(record(headers=BINARY, key=key) for key in (None, b"", '"o-1"', b"\0\0\0\1", "ö", b"a\xff")),
    record(None, BINARY),
    record(AUDITED, BINARY),
    record(ORDER, BINARY | {"__TypeId__": "com.shop.OrderPlaced"}),
    record(b'{"a":%s}' % (b"[" * 200 + b"]" * 200), BINARY),
    record(b'{"a":"%s"}' % (b"x" * 2000), BINARY),
    *variations(random.Random(1), CLEAN, 1500),
]


def format_that_has_read_one(**settings):
    format = format_of(limits={"SIZE": 1000}, **settings)
    format.read(record(headers=BINARY, key=b"\0\0\0\1"))
    return format


@pytest.mark.parametrize("key_type", [None, "integer"])
def test_a_raw_event_is_found_only_where_reading_gives_the_same(key_type):
    format = format_that_has_read_one(KEY_TYPE=key_type)
    find = format.finder({"order.placed": "its route"})
    found = [each for each in RECORDS if find(dict(each.headers), each.key, each.value)]
    assert (CLEAN in found) == (key_type is None)
    for each in found:
        (message,) = format.read(each)
        told = "order.placed", each.key.decode(), each.value, None, None, None
        assert told == (
            message.type,
            message.aggregate_id,
            message.data,
            message.lane,
            message.unreadable,
            message.column_types,
        ), each
        for cls in (Sold, Audited):
            if (event := clean_decoder_for(cls)(each.value)) is not None:
                assert event == decoder_for(cls)(message)


def test_headers_that_name_a_type_give_no_record_another():
    format = format_that_has_read_one()
    named = format.headers_of_type(CLEAN)
    assert named == (b"order.placed", b"application/json")
    for each in RECORDS:
        headers = dict(each.headers)
        if (headers.get("ce_type"), headers.get("content-type")) == named:
            try:
                types = [message.type for message in format.read(each)]
            except DecodeError:
                continue
            assert types == ["order.placed"], each


def test_the_headers_of_a_structured_event_name_no_type():
    format, structured = format_of(), UNTIDY["structured beside binary headers"]
    format.read(structured)
    assert format.headers_of_type(structured) is None
