"""From an event's JSON to its class: untidy data, old data, tombstones and changed rows."""

import enum
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import msgspec
import pytest

from eventbus import Change, Envelope, Event, Tombstone
from eventbus.declare.annotations import read_signatures
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import named_events, validate_event
from eventbus.formats import TOMBSTONE, DecodeError, Message
from eventbus.formats.payloads import decoder_for, encode_event
from tests.formats.samples import as_bytes, change, format_of, record


class Size(enum.IntEnum):
    SMALL = 1


class Line(msgspec.Struct, frozen=True):
    sku: str
    unit_count: int = 1


class ParcelEvent(Event, aggregate="parcel", key="parcel_id"):
    parcel_id: str


class Packed(ParcelEvent, name="parcel.packed", aliases=["com.shop.Packed"]):
    total: int
    price: Decimal
    weight: float
    at: datetime
    fragile: bool
    size: Size
    lines: list[Line]
    courier: str | None
    gift_note: str | None = None
    tries: int = 3


CLEAN = {
    "parcel_id": "1042",
    "total": 1250,
    "price": "19.90",
    "weight": 1.5,
    "at": "2025-03-04T09:30:00Z",
    "fragile": True,
    "size": 1,
    "lines": [{"sku": "77", "unit_count": 2}],
    "courier": None,
    "gift_note": "Größe M",
}
PACKED = Packed(
    parcel_id="1042",
    total=1250,
    price=Decimal("19.90"),
    weight=1.5,
    at=datetime(2025, 3, 4, 9, 30, tzinfo=UTC),
    fragile=True,
    size=Size.SMALL,
    lines=[Line("77", 2)],
    courier=None,
    gift_note="Größe M",
)


def decode(cls, data, type="parcel.packed", key="1042"):
    return decoder_for(cls)(Message(type, key, as_bytes(data)))


def without(name, **added):
    return {key: value for key, value in CLEAN.items() if key != name} | added


UNTIDY = {
    "clean": CLEAN,
    "a byte-order mark": b"\xef\xbb\xbf" + as_bytes(CLEAN),
    "whitespace": "\r\n " + json.dumps(CLEAN, indent="\t", ensure_ascii=False) + "\r\n",
    "an unknown field": CLEAN | {"coupon": {"code": [1]}},
    "numbers as strings": CLEAN | {"total": " 1250", "weight": "1.5", "size": "1"},
    "a whole number with a point": CLEAN | {"total": 1250.0},
    "a decimal as a number": json.dumps(CLEAN | {"total": "1250"}).replace('"19.90"', "19.90"),
    "truth as a string": CLEAN | {"fragile": "True"},
    "truth as a number": CLEAN | {"fragile": 1},
    "an integer id": CLEAN | {"parcel_id": 1042},
    "nested untidiness": CLEAN | {"lines": [{"sku": 77, "unit_count": "2"}]},
    "an offset": CLEAN | {"at": "2025-03-04T10:30:00+01:00"},
    "nanoseconds": CLEAN | {"at": "2025-03-04T09:30:00.000000001Z"},
    "Java's zoned time": CLEAN | {"at": "2025-03-04T10:30+01:00[Europe/Paris]"},
    "null for a default": CLEAN | {"tries": None},
    "a null left out": without("courier"),
    "the id in the key alone": without("parcel_id"),
    "a required field in camelCase": without("parcel_id", parcelId="1042"),
    "an optional field in camelCase": without("gift_note", giftNote="Größe M"),
    "a nested field in camelCase": CLEAN | {"lines": [{"sku": "77", "unitCount": 2}]},
    "both spellings": CLEAN | {"giftNote": "not this one"},
}


@pytest.mark.parametrize("untidy", UNTIDY)
def test_untidy_data_reads_like_clean_data(untidy):
    event = decode(Packed, UNTIDY[untidy])
    assert (event, str(event.price)) == (PACKED, "19.90")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN | {"total": "1,250"}, r"got `str` - at `\$.total`"),
        (CLEAN | {"total": "1.000"}, r"got `str` - at `\$.total`"),
        (CLEAN | {"total": 12.5}, r"got `float` - at `\$.total`"),
        (CLEAN | {"total": "1e999999999"}, r"at `\$.total`"),
        (CLEAN | {"total": None}, r"got `null` - at `\$.total`"),
        (CLEAN | {"parcel_id": 10.0}, r"got `float` - at `\$.parcel_id`"),
        (CLEAN | {"parcel_id": True}, r"got `bool` - at `\$.parcel_id`"),
        (CLEAN | {"fragile": "maybe"}, r"at `\$.fragile`"),
        (CLEAN | {"at": 1741080600}, r"at `\$.at`. A number does not say its unit"),
        (CLEAN | {"at": "03/04/2025"}, r"at `\$.at`"),
        (CLEAN | {"at": "20250304"}, r"at `\$.at`"),
        (CLEAN | {"at": "2025-03-04T10:30[Europe/Paris]"}, r"at `\$.at`"),
        (CLEAN | {"lines": [{}]}, r"field `sku` - at `\$.lines\[0\]`"),
        (without("total"), "missing required field `total`"),
        (json.dumps(CLEAN, ensure_ascii=False).encode("cp1252"), r"not UTF-8 at `\$.gift_note`"),
        (json.dumps(CLEAN).encode("utf-16-be"), "is in UTF-16-BE"),
        (b'{"total": NaN}', "not valid JSON at 'NaN}', after the field 'total'"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_data_is_refused_with_the_field_and_the_cause(data, cause):
    with pytest.raises(DecodeError, match=f"The data of 'parcel.packed' .*{cause}"):
        decode(Packed, data)


class Labelled(ParcelEvent, name="parcel.labelled", rename="camel"):
    label_id: UUID
    ship_by: date | None = None


def test_a_camel_case_class_writes_camel_case_and_reads_both():
    event = Labelled(parcel_id="p", label_id=UUID(int=1), ship_by=date(2025, 3, 4))
    uuid = "00000000-0000-0000-0000-000000000001"
    assert json.loads(encode_event(event))["shipBy"] == "2025-03-04"
    assert decode(Labelled, encode_event(event)) == event
    assert decode(Labelled, {"parcel_id": "p", "label_id": uuid, "ship_by": "2025-03-04"}) == event


class Weighed(ParcelEvent, name="parcel.weighed.v2", aliases=["parcel.weighed"]):
    grams: int
    fee: Decimal = Decimal(0)

    @classmethod
    def upgrade(cls, data, type):
        if type == "parcel.weighed":
            data["grams"] = data.pop("kilos") * 1000
        return data


def test_an_old_payload_is_upgraded_before_it_is_validated():
    assert decode(Weighed, {"kilos": 1.5}, "parcel.weighed").grams == 1500
    assert decode(Weighed, {"grams": 7}, "parcel.weighed.v2").grams == 7


def test_an_upgrade_keeps_every_digit_of_what_it_leaves_alone():
    event = decode(Weighed, '{"kilos": 1, "fee": 0.12345678901234567890}', "parcel.weighed")
    assert str(event.fee) == "0.12345678901234567890"


def test_a_failing_upgrade_is_named():
    with pytest.raises(DecodeError, match=r"Weighed.upgrade: KeyError\('kilos'\)"):
        decode(Weighed, {}, "parcel.weighed")


def test_an_upgrade_with_the_wrong_signature_is_a_configuration_error(monkeypatch):
    monkeypatch.setattr(Weighed, "upgrade", lambda self, data: data)
    with pytest.raises(ConfigurationError, match="@classmethod def upgrade"):
        validate_event(Weighed)


class Insured(ParcelEvent, name="parcel.insured"):
    upgrade: bool = False


def test_a_field_may_be_named_upgrade():
    assert decode(Insured, {"upgrade": True}) == Insured(parcel_id="1042", upgrade=True)


def test_an_event_with_no_data_takes_its_id_from_the_key():
    assert decode(Insured, None) == Insured(parcel_id="1042")


def wanted(annotation):
    def handle(event): ...

    handle.__annotations__["event"] = annotation
    return read_signatures(handle, "parcel", batch=False)["parcel"].events


def received(annotation, format, record):
    (message,) = format.read(record)
    return decoder_for(wanted(annotation)[message.type])(message)


def test_an_alias_selects_its_class():
    given = record(CLEAN, {"__TypeId__": "com.shop.Packed"})
    assert received(ParcelEvent, format_of(), given) == PACKED


def test_tombstones_reach_only_handlers_that_name_them():
    assert TOMBSTONE not in wanted(ParcelEvent)
    asking = Envelope[Packed | Tombstone]
    assert received(asking, format_of(), record(None)) == Tombstone(aggregate_id="o-1")


def test_tombstones_and_changes_are_not_a_projects_events():
    wanted(Change[Line])
    assert [cls for cls in named_events() if issubclass(cls, Change | Tombstone)] == []
    with pytest.raises(ConfigurationError, match="received, but not published"):
        validate_event(Change)


@pytest.mark.parametrize(
    ("op", "before", "after"),
    [
        ("c", None, 1),
        ("r", None, 1),
        ("u", 1, 2),
        ("u", None, 2),
        ("d", 2, None),
        ("t", None, None),
    ],
)
def test_a_change_has_the_row_before_and_after(op, before, after):
    rows = [count and {"sku": 77, "unit_count": count} for count in (before, after)]
    assert received(Change[Line], format_of("debezium"), record(change(op, *rows))) == Change(
        op=op, before=before and Line("77", before), after=after and Line("77", after)
    )


def test_a_partial_row_before_is_explained():
    with pytest.raises(DecodeError, match=r"`sku`.*log whole rows"):
        received(Change[Line], format_of("debezium"), record(change("d", {"unit_count": 1})))
