"""`publish` and `schedule` refuse what no consumer could read, and nothing else."""

import enum
import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NotRequired, TypedDict
from uuid import UUID

import msgspec
import pytest
from django.contrib.auth.models import Group
from django.template import Context, Engine
from django.utils import translation
from django.utils.functional import SimpleLazyObject
from django.utils.html import format_html
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy

from eventbus import Event, InvalidEvent, publish, publish_many, schedule
from eventbus.formats import Message
from eventbus.models import OutboxRow

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


class Size(enum.Enum):
    SMALL = "s"


class Line(msgspec.Struct, rename="camel"):
    unit_count: int
    note: str = ""


@dataclass
class Address:
    street: str


class Extras(TypedDict):
    gift: NotRequired[bool]


class Sold(Event, aggregate="sale", key="id", name="sale.made"):
    id: str
    title: str
    rate: float
    total: int = 0
    note: str = "none"
    day: date | None = None
    at: datetime | None = None
    size: Size = Size.SMALL
    mode: Literal["a.b", "c"] = "c"
    count: Annotated[int, msgspec.Meta(ge=0)] = 0
    lines: list[Line] = []
    pair: tuple[int, str] = (0, "")
    stock: dict[str, list[int]] = {}
    address: Address | None = None
    extras: Extras | None = None
    anything: Any = None
    photo: bytes | None = None
    maybe: int | msgspec.UnsetType = msgspec.UNSET


def sold(**fields):
    return Sold(**{"id": "s-1", "title": "Tea", "rate": 1.0} | fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"total": "abc"}, "total is str, where int is wanted."),
        ({"title": None}, "title is None, where str is wanted."),
        ({"id": None}, "id is None, where str is wanted."),
        ({"title": ("Tea",)}, "title is tuple, where str is wanted."),
        ({"total": Decimal("19.99")}, "total is Decimal, where int is wanted."),
        ({"title": b"Tea"}, "title is bytes, where str is wanted (JSON has bytes as base64)."),
        ({"id": 1, "lines": [Line(1, b"Tea")]}, "lines[0].note is bytes, where str is wanted"),
        ({"photo": "Teas"}, "photo is str, where bytes | None is wanted"),
        ({"total": True}, "total is bool, where int is wanted."),
        ({"day": NOON}, "day is datetime, where date | None is wanted (Invalid RFC3339"),
        ({"at": NOON.date()}, "at is date, where datetime | None is wanted"),
        ({"rate": float("nan")}, "rate is float, where float is wanted (JSON has no nan)."),
        ({"size": "xl"}, "size is str, where Size is wanted (Invalid enum value 'xl')."),
        ({"mode": "d"}, "mode is str, where Literal['a.b', 'c'] is wanted"),
        ({"count": -1}, "count is int, where int is wanted (Expected `int` >= 0)."),
        ({"lines": [Line(1), Line(1.5)]}, "lines[1].unit_count is float, where int is wanted."),
        ({"lines": Line(1)}, "lines is Line, where list[Line] is wanted."),
        ({"lines": [{}]}, "lines[0] is dict, where Line is wanted (Object missing required"),
        ({"pair": (1, None)}, "pair[1] is None, where str is wanted."),
        ({"pair": (1,)}, "pair is tuple, where tuple[int, str] is wanted (Expected `array` of"),
        ({"stock": {"a": [], "b": [1, "x"]}}, "stock['b'][1] is str, where int is wanted."),
        ({"address": Address(None)}, "address.street is None, where str is wanted."),
        ({"extras": {"gift": "perhaps"}}, "extras.gift is str, where bool is wanted."),
        ({"note": None, "total": "42", "day": 3}, "day is int, where date | None is wanted"),
        ({"title": Group(name="x")}, "title is Group, where str is wanted (JSON has no form"),
        ({"id": Group(name="x")}, "id is Group, where str is wanted"),
        ({"anything": {"by": [Group()]}}, "anything['by'][0] is Group (JSON has no form"),
        ({"title": "\ud800"}, "title is str, where str is wanted ('utf-8' codec can't encode"),
    ],
)
def test_a_refusal_names_the_field_its_type_and_the_type_wanted(bus, fields, cause):
    with pytest.raises(InvalidEvent) as refusal:
        publish(sold(**fields))
    opening = "This Sold is not published, since no consumer could read it: "
    assert str(refusal.value).startswith(opening + cause)
    assert bus.records == []


def test_every_way_of_publishing_refuses_and_writes_nothing(bus):
    bad = sold(total="abc")
    with pytest.raises(TypeError, match="total is str"):
        publish_many([sold(), bad])
    with pytest.raises(ValueError, match="total is str"):
        schedule(bad, delay=timedelta(hours=1))
    with pytest.raises(InvalidEvent, match="total is str"):
        publish(bad, outbox=False)
    assert not OutboxRow.objects.exists()
    assert (bus.records, bus.scheduled) == ([], [])


def test_a_value_that_contains_itself_is_refused(bus):
    loop = []
    loop.append(loop)
    with pytest.raises(InvalidEvent, match="contains itself"):
        publish(sold(anything=loop))


@pytest.mark.parametrize(
    ("name", "given", "read"),
    [
        ("id", 42, "42"),
        ("id", UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ("title", Decimal("1.50"), "1.50"),
        ("total", "42", 42),
        ("anything", b"Tea", "VGVh"),
        ("photo", bytearray(b"Tea"), b"Tea"),
        ("total", Decimal("20.00"), 20),
        ("total", 20.0, 20),
        ("rate", Decimal("0.5"), 0.5),
        ("note", None, "none"),
        ("day", "2030-01-01", date(2030, 1, 1)),
        ("size", "s", Size.SMALL),
        ("lines", ({"unit_count": "2"},), [Line(2)]),
        ("anything", {1: NOON}, {"1": "2030-01-01T12:00:00Z"}),
    ],
)
def test_what_a_consumer_can_read_is_published_as_it_is(bus, name, given, read):
    event = sold(**{name: given})
    publish(event)
    assert bus.records[0].value == msgspec.json.encode(event)
    assert getattr(bus.published[0], name) == read


@pytest.mark.parametrize("format", ["cloudevents", "eventuate", "spring", "json"])
def test_djangos_text_is_published_as_text(settings, bus, format):
    default = {**settings.EVENTBUS["default"], "AGGREGATES": {"sale": {"FORMAT": format}}}
    settings.EVENTBUS = {"default": default}
    event = sold(
        id=mark_safe("s-1"),
        title=Group._meta.verbose_name,
        note=Engine().from_string("{{ tag }}").render(Context({"tag": "<b>"})),
        lines=[Line(1, format_html("<i>{}</i>", "&"))],
        anything={gettext_lazy("Yes"): SimpleLazyObject(lambda: "token"), mark_safe("a"): 1},
    )
    with translation.override("de"):
        publish(event)

    assert bus.records[0].key == b"s-1"
    assert bus.published == [
        sold(
            title="Gruppe",
            note="&lt;b&gt;",
            lines=[Line(1, "<i>&amp;</i>")],
            anything={"Ja": "token", "a": 1},
        )
    ]


def test_the_classs_own_hooks_have_their_say(only_own_declarations, bus):
    class Priced(Event, aggregate="sale", name="sale.priced"):
        cents: int

        @classmethod
        def upgrade(cls, data, type):
            return {"cents": 0 if data["cents"] == "free" else 100 // data["cents"]}

    publish(Priced(cents="free"))
    assert bus.published == [Priced(cents=0)]
    with pytest.raises(InvalidEvent, match=r"Priced\.upgrade: ZeroDivisionError"):
        publish(Priced(cents=0))


def test_a_class_that_no_decoder_can_be_made_for_is_refused(only_own_declarations, bus):
    class Vague(Event, aggregate="sale", name="sale.vague"):
        either: Line | Address

    class Unknown(Event, aggregate="sale", name="sale.unknown"):
        what: "Missing"  # noqa: F821

    with pytest.raises(InvalidEvent, match=r"either is Line, where Line \| Address is wanted \("):
        publish(Vague(either=Line(1)))
    with pytest.raises(InvalidEvent, match="name 'Missing' is not defined"):
        publish(Unknown(what=1))


class EpochSeconds:
    def write(self, draft):
        return draft.data, []

    def read(self, record):
        data = json.loads(record.value)
        data["at"] = datetime.fromtimestamp(data["at"], UTC).isoformat()
        return [Message("sale.made", "s-1", json.dumps(data).encode())]


def test_a_value_that_the_format_converts_is_published(settings, bus):
    aggregates = {"sale": {"FORMAT": f"{__name__}.EpochSeconds"}}
    settings.EVENTBUS = {"default": {**settings.EVENTBUS["default"], "AGGREGATES": aggregates}}
    publish(sold(at=NOON.timestamp()))
    assert bus.published == [sold(at=NOON)]
