"""Debezium's rows: what the database did not log, and each column as its field's type."""

import json
import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import msgspec
import pytest

from eventbus import Event
from eventbus.core.work import Delivery
from eventbus.declare.events import change_class
from eventbus.executors.celery.messages import pack, unpack
from eventbus.formats import DecodeError
from eventbus.formats.payloads import decoder_for, with_data
from tests.formats.connect_samples import (
    ID,
    JSONB,
    MONEY,
    PLACEHOLDER,
    TEXT,
    change_in,
    change_record,
    column,
)
from tests.formats.samples import format_of, readings


class Row(msgspec.Struct):
    id: int
    status: str | None = None
    total: Decimal | None = None
    long_notes: Any = "unknown"


class Strict(msgspec.Struct):
    id: int
    status: str


def one_field(kind):
    return msgspec.defstruct("OneField", [("it", kind)])


@pytest.mark.parametrize(
    "placeholder",
    [
        PLACEHOLDER,
        "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
        [PLACEHOLDER],
        list(PLACEHOLDER.encode()),
        ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"],
        f'{{"{PLACEHOLDER}":"{PLACEHOLDER}"}}',
        {PLACEHOLDER: PLACEHOLDER},
    ],
    ids=["text", "bytea", "text[]", "integer[]", "uuid[]", "hstore", "hstore as a map"],
)
def test_a_large_value_that_an_update_left_alone_is_unavailable(placeholder):
    given = change_record("u", after={"id": 2, "status": "paid", "longNotes": placeholder})
    change = change_in(given, Row)
    assert (change.after, change.unavailable) == (Row(2, "paid"), {"long_notes"})
    assert readings(format_of("debezium"), given)[0][3] == {"id": 2, "status": "paid"}
    assert change_in(given, dict).unavailable == {"longNotes"}


def test_text_that_only_mentions_the_placeholder_is_data():
    change = change_in(change_record("u", after={"id": 2, "status": f"see {PLACEHOLDER}"}), Row)
    assert (change.after.status, change.unavailable) == (f"see {PLACEHOLDER}", frozenset())


def test_an_unavailable_column_that_the_class_does_not_read_is_not_named():
    change = change_in(change_record("u", after={"id": 2, "status": "a", "x": PLACEHOLDER}), Strict)
    assert (change.after, change.unavailable) == (Strict(2, "a"), frozenset())


@pytest.mark.parametrize("kind", [str, str | None, dict])
def test_an_unavailable_field_with_no_default_is_refused_with_the_fix(kind):
    given = change_record("u", after={"it": PLACEHOLDER}, columns={"it": JSONB})
    with pytest.raises(DecodeError, match=r"did not log 'it'.*REPLICA IDENTITY FULL"):
        change_in(given, one_field(kind))


@pytest.mark.parametrize("op", ["u", "d"])
def test_an_operator_can_supply_an_unavailable_value(op):
    row = {"id": 2, "status": PLACEHOLDER if op == "u" else ""}
    given = change_record(op, **{"after" if op == "u" else "before": row})
    edited = with_data(format_of("debezium").read(given)[0], b'{"id": 2, "status": "paid"}')
    change = decoder_for(change_class(Strict, "order"))(edited)
    assert (change.after or change.before, change.unavailable) == (Strict(2, "paid"), frozenset())


class Updated(Event, aggregate="memo", name="u"):
    status: str = "unknown"
    words: int = 0

    @classmethod
    def upgrade(cls, data, type):
        return {"words": len(data.pop("text").split()), **data}


def test_an_event_class_and_its_upgrade_never_see_the_placeholder():
    def read(**row):
        return decoder_for(Updated)(format_of("debezium").read(change_record("u", after=row))[0])

    assert read(text="a b", status=PLACEHOLDER) == Updated(status="unknown", words=2)
    with pytest.raises(DecodeError, match=r"KeyError\('text'\).*REPLICA IDENTITY FULL"):
        read(text=PLACEHOLDER)


FILLERS = {
    "status": "",
    "total": "0.00",
    "binary_total": "AA==",
    "ratio": 0.0,
    "paid": False,
    "created": "1970-01-01T00:00:00.000000Z",
    "due": 0,
    "iso_due": "1970-01-01Z",
    "wait": "P0Y0M0DT0H0M0S",
    "labels": "{}",
    "tags": [],
    "long_notes": None,
}


@pytest.mark.parametrize("key", [{"id": 2}, "2"])
def test_only_the_key_of_a_deleted_row_is_known(key):
    change = change_in(change_record("d", {"id": 2, **FILLERS}, key=key), Row)
    assert (change.before, change.after) == (Row(2), None)
    assert change.unavailable == {"status", "total", "long_notes"}


def test_every_column_of_a_deleted_rows_key_is_kept_even_a_zero():
    given = change_record("d", {"shop": 0, "id": 2, "status": ""}, key={"shop": 0, "id": 2})
    assert change_in(given, dict).before == {"shop": 0, "id": 2}


def test_a_schema_tells_a_columns_default_from_a_value():
    columns = {"id": ID, "status": TEXT | {"default": "open"}, "total": MONEY}

    def before(status):
        row = {"id": 2, "status": status, "total": "AA=="}
        return change_in(change_record("d", row, columns=columns), Row).before

    assert before("open") == Row(2)
    assert before("") == Row(2, "", Decimal(0))


def test_without_a_schema_the_filler_of_a_timestamp_shows_that_defaults_are_fillers_too():
    row = {"id": 2, "status": "open", "created": "1970-01-01T00:00:00Z"}
    assert change_in(change_record("d", row), Row).before == Row(2)


@pytest.mark.parametrize(
    ("given", "settings", "total"),
    [
        (change_record("d", {"id": 2, "status": "", "total": "1.00"}), {}, 1),
        (change_record("d", {"id": 2, **FILLERS}, connector="mysql"), {}, 0),
        (change_record("d", {"id": 2, **FILLERS}), {"REPLICA_IDENTITY": "full"}, 0),
        (change_record("u", {"id": 2, **FILLERS}, {"id": 2}), {}, 0),
    ],
    ids=["one real value", "another database", "the setting", "an update"],
)
def test_a_whole_row_keeps_its_zeros(given, settings, total):
    change = change_in(given, Row, **settings)
    assert (change.before.status, change.before.total) == ("", total)
    assert not change.unavailable


def test_the_setting_says_that_only_the_key_is_logged():
    given = change_record("d", {"id": 2, "status": "open"})
    assert change_in(given, Row, REPLICA_IDENTITY="default").before == Row(2)


def test_a_deleted_rows_field_with_no_default_is_refused_unless_it_may_be_none():
    given = change_record("d", {"id": 2, "status": "", "it": ""})
    with pytest.raises(DecodeError, match=r"only the deleted row's key.*'status'.*IDENTITY FULL"):
        change_in(given, Strict)
    change = change_in(given, one_field(UUID | None))
    assert (change.before.it, change.unavailable) == (None, {"it"})


class Address(msgspec.Struct):
    post_code: int
    moved_in: date | None = None


def logical(name, type="int64"):
    return column(type, f"io.debezium.time.{name}")


INTERVAL = logical("MicroDuration")
COLUMNS = {
    "jsonb": (JSONB, '{"a": [1.5]}', dict, {"a": [1.5]}),
    "jsonb as a list": (JSONB, "[1]", list[int], [1]),
    "jsonb as a struct": (JSONB, '{"postCode": "8001"}', Address, Address(8001)),
    "jsonb's null": (JSONB, "null", dict | None, None),
    "jsonb's decimal": (JSONB, '{"a": 0.10}', dict[str, Decimal], {"a": Decimal("0.10")}),
    "jsonb as text": (JSONB, '{"a": 1}', str | None, '{"a": 1}'),
    "jsonb[]": (column("array", items=JSONB), ["{}", None], list[dict | None], [{}, None]),
    "interval": (INTERVAL, -5400250000, timedelta, -timedelta(seconds=5400.25)),
    "interval as a number": (INTERVAL, 5400, int, 5400),
    "interval[]": (column("array", items=INTERVAL), [7], list[timedelta], [timedelta(0, 0, 7)]),
    "interval as text": (
        logical("Interval", "string"),
        "P0Y0M-1DT22H29M59.75S",
        timedelta,
        -timedelta(seconds=5400.25),
    ),
    "date": (logical("Date", "int32"), 20158, date, date(2025, 3, 11)),
    "ISO date": (logical("IsoDate", "string"), "2025-03-11Z", date, date(2025, 3, 11)),
    "time": (logical("MicroTime"), 51300000005, time, time(14, 15, 0, 5)),
    "midnight": (logical("MicroTime"), 0, time, time(0)),
    "timestamptz": (
        logical("ZonedTimestamp", "string"),
        "2025-03-04T09:30:00.000000Z",
        datetime,
        datetime(2025, 3, 4, 9, 30, tzinfo=UTC),
    ),
    "infinity": (column("double"), "-Infinity", float, -math.inf),
    "bytea": (column("bytes"), "AP8=", bytes, b"\0\xff"),
}
ONLY_WITH_SCHEMAS = {
    "jsonb as anything": (JSONB, '{"a": 1}', Any, {"a": 1}),
    "jsonb's string": (JSONB, '"a"', dict | str, "a"),
    "jsonb[] as anything": (column("array", items=JSONB), ["[1]"], list, [[1]]),
    "text as anything": (TEXT, '{"a": 1}', Any, '{"a": 1}'),
    "ISO time": (logical("IsoTime", "string"), "14:15:00Z", time, time(14, 15)),
    "a time in the first minute": (logical("MicroTime"), 60000000, time, time(0, 1)),
    "nanoseconds": (logical("NanoDuration"), 7000, timedelta, timedelta(0, 0, 7)),
}


@pytest.mark.parametrize("name", [*COLUMNS, *ONLY_WITH_SCHEMAS])
def test_a_column_is_read_as_its_fields_type(name):
    schema, value, kind, expected = (COLUMNS | ONLY_WITH_SCHEMAS)[name]
    row = {"it": value}
    for columns in [{"it": schema}, *([None] if name in COLUMNS else [])]:
        change = change_in(change_record("u", row, row, columns=columns), one_field(kind))
        assert (change.before.it, change.after.it) == (expected, expected)


@pytest.mark.parametrize(
    ("schema", "value", "kind", "cause"),
    [
        (None, "BOI=", Decimal, "decimal.handling.mode=string"),
        (None, {"scale": 2, "value": "BOI="}, Decimal, "decimal.handling.mode=string"),
        (None, 1741080600000, datetime, "does not say its unit.*schemas.enable"),
        (None, 51300000, time, "does not say its unit"),
        (ID, 5400, timedelta, "does not say its unit"),
        (ID, 20158, date, "does not say its unit"),
        (JSONB, '{"post_code": 1, "moved_in": 20158}', Address, "does not say its unit"),
        (JSONB, "{", dict, r"got `str` - at `\$.it`"),
        (JSONB, "[" * 100_000, list, r"at `\$.it`"),
        (INTERVAL, 10**30, timedelta, r"at `\$.it`"),
        (logical("Interval", "string"), "P0Y1M0DT0H0M0S", timedelta, r"at `\$.it`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_column_that_is_in_doubt_is_refused(schema, value, kind, cause):
    given = change_record("c", after={"it": value}, columns=schema and {"it": schema})
    with pytest.raises(DecodeError, match=cause):
        change_in(given, one_field(kind))


def test_a_celery_task_gets_what_is_known_about_a_row():
    row = {"id": 2, "status": PLACEHOLDER, "long_notes": "[1]"}
    given = change_record("u", after=row, columns={"long_notes": JSONB})
    (message,) = format_of("debezium").read(given)
    packed = SimpleNamespace(handler="h", deliveries=pack([Delivery("h", "2", given, message)]))
    change = decoder_for(change_class(Row, "order"))(unpack(packed)[0].message)
    assert (change.after, change.unavailable) == (Row(2, long_notes=[1]), {"status"})


class ConvertedByHand(Event, aggregate="memo", name="c"):
    meta: dict
    wait: timedelta

    @classmethod
    def upgrade(cls, data, type):
        return {"meta": json.loads(data["meta"]), "wait": timedelta(microseconds=data["wait"])}


def test_an_upgrade_still_gets_json_as_text_and_an_interval_as_a_number():
    row, columns = {"meta": '{"a": 1}', "wait": 7}, {"meta": JSONB, "wait": INTERVAL}
    (message,) = format_of("debezium").read(change_record("c", after=row, columns=columns))
    event = decoder_for(ConvertedByHand)(message)
    assert (event.meta, event.wait) == ({"a": 1}, timedelta(microseconds=7))
