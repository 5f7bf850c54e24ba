import tracemalloc

import pytest

from eventbus.formats import DecodeError
from tests.formats.samples import (
    BINARY,
    change,
    draft,
    eventuate,
    format_of,
    multi_message,
    record,
    structured,
)


def nested(levels):
    return b'{"a":' * (levels - 1) + b"[]" + b"}" * (levels - 1)


def around(outer, data):
    return outer.replace(b"DATA", data)


STRUCTURED = b'{"specversion":"1.0","id":"1","source":"s","type":"t","data":DATA}'
CARRIERS = {
    "binary": (None, lambda data: record(data, BINARY)),
    "structured": (None, lambda data: record(around(STRUCTURED, data))),
    "eventuate": (None, lambda data: record(eventuate(data=data))),
    "multi-message": (None, lambda data: record(multi_message(("o-1", eventuate(data=data))))),
    "spring": (None, lambda data: record(data, {"__TypeId__": "placed"})),
    "json": ("json", record),
    "outbox": ("debezium-outbox", record),
    "after": ("debezium", lambda data: record(around(b'{"op":"c","after":DATA}', data))),
    "before": (
        "debezium",
        lambda data: record(around(b'{"op":"u","after":{},"before":DATA}', data)),
    ),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_nesting_is_limited(carrier):
    name, carry = CARRIERS[carrier]
    format = format_of(name, limits={"DEPTH": 10})
    assert len(format.read(carry(nested(10)))) == 1
    with pytest.raises(DecodeError, match=r'the limit is 10\. To allow it, raise "DEPTH"'):
        format.read(carry(nested(11)))


@pytest.mark.parametrize("carrier", CARRIERS)
def test_size_is_limited(carrier):
    name, carry = CARRIERS[carrier]
    fitting = carry(b'{"a":"1"}')
    format = format_of(name, limits={"SIZE": len(fitting.value)})
    assert len(format.read(fitting)) == 1
    with pytest.raises(DecodeError, match='raise "SIZE"'):
        format.read(carry(b'{"a":"12"}'))


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_bottomless_record_is_refused_in_bounded_memory(carrier):
    name, carry = CARRIERS[carrier]
    format, given = format_of(name), carry(nested(100_000))
    tracemalloc.start()
    try:
        with pytest.raises(DecodeError, match="nested too deeply"):
            format.read(given)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(given.value)


def test_only_levels_count_as_depth():
    wide = {"rows": [[{}]] * 50, "text": '\\"' + "[" * 50 + "\\", "more": "{" * 50}
    format = format_of("debezium", limits={"DEPTH": 4})
    assert len(format.read(record(change("c", after=wide)))) == 1


def test_brackets_in_strings_do_not_hide_depth():
    with pytest.raises(DecodeError, match="nested too deeply"):
        format_of(limits={"DEPTH": 3}).read(record({"]]\\": ['"]]', [[1]]]}, BINARY))


def test_events_are_counted_before_any_is_read():
    with pytest.raises(DecodeError, match=r"holds 65,535 events, and the limit is 10,000"):
        format_of().read(record(multi_message(count=65_535)))


def test_what_could_not_be_read_is_not_written():
    with pytest.raises(ValueError, match=r'"order.placed" cannot be published.*"SIZE"'):
        format_of(limits={"SIZE": 10}).write(draft())


CROWD = {f"a{n}": 1 for n in range(1001)}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (None, structured(**CROWD)),
        (None, eventuate(**CROWD)),
        ("debezium", {"op": "c", "after": {}, "source": CROWD}),
        ("debezium-outbox", {"payload": "{}", **CROWD}),
    ],
    ids=["structured", "eventuate", "change", "outbox"],
)
def test_attributes_are_limited(name, value):
    with pytest.raises(DecodeError, match="attributes, and the limit is 1,000"):
        format_of(name).read(record(value))


def test_a_multi_message_records_header_pairs_are_limited():
    value = multi_message()[:40] + b"\0\0\x0b\0" + bytes(8 * 11)
    with pytest.raises(DecodeError, match="over 10 header pairs"):
        format_of(limits={"EVENTS": 1}).read(record(value))


def test_a_bad_byte_among_many_values_is_placed_without_visiting_them():
    value = b'{"lines":[' + b"1," * 1000 + b'1],"caf\xe9":1}'
    value = value.replace(b'"caf', b'"note":1,"caf')
    with pytest.raises(DecodeError, match="not UTF-8, after the field 'note'"):
        format_of("json").read(record(value))
