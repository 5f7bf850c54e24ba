"""Times as Jackson writes them, durations as others do, and other spellings of names."""

import math
from datetime import UTC, date, datetime, time, timedelta, timezone

import msgspec
import pytest

from eventbus.core.records import packed
from eventbus.formats import DecodeError
from eventbus.formats.context import lineage, text_headers
from eventbus.formats.payloads import decoder_for
from tests.formats.samples import BINARY, eventuate, format_of, record

SPRING = {"__TypeId__": "com.shop.Placed"}
AT = datetime(2025, 3, 4, 9, 30, 0, 123456, UTC)
BY_JACKSON = {
    "Spring": lambda data: (format_of(), record(data, SPRING)),
    "Spring, as plain JSON": lambda data: (format_of("json"), record(data, SPRING)),
    "Spring, in a CloudEvent": lambda data: (format_of(), record(data, BINARY | SPRING)),
    "Eventuate": lambda data: (format_of(), record(eventuate(data=data))),
}


def by_anyone(data):
    return format_of(), record(data, BINARY)


def value_of(text, kind, producer=BY_JACKSON["Spring"]):
    format, given = producer(f'{{"it": {text}}}')
    return decoder_for(msgspec.defstruct("OneField", [("it", kind)]))(format.read(given)[0]).it


JAVA_TYPES = {
    "Instant": ("1741080600.123456789", datetime, AT),
    "Instant before 1970": (
        "-2.250000000",
        datetime,
        datetime(1969, 12, 31, 23, 59, 58, 250000, UTC),
    ),
    "Instant.EPOCH": ("0.0", datetime, datetime(1970, 1, 1, tzinfo=UTC)),
    "Date": ("1741080600123", datetime | None, AT.replace(microsecond=123000)),
    "LocalDateTime": ("[2025,3,4,9,30,0,123456000]", datetime, AT.replace(tzinfo=None)),
    "a whole minute": ("[2025,3,4,9,30]", datetime, AT.replace(microsecond=0, tzinfo=None)),
    "LocalDate": ("[2025,3,4]", date, date(2025, 3, 4)),
    "LocalTime": ("[14,15]", time, time(14, 15)),
    "OffsetTime": ('[14,15,16,"+01:00"]', time, time(14, 15, 16, 0, timezone(timedelta(hours=1)))),
    "OffsetTime in UTC": ('[14,15,"Z"]', time, time(14, 15, tzinfo=UTC)),
    "Duration": ("5400.000000000", timedelta, timedelta(minutes=90)),
    "a negative Duration": ("-1.250000000", timedelta, timedelta(seconds=-1.25)),
    "a tiny Duration": ("1E-9", timedelta, timedelta(0)),
    "double": ('"Infinity"', float, math.inf),
    "in collections": ('{"a": [[2025,3,4]]}', dict[str, list[date]], {"a": [date(2025, 3, 4)]}),
}


@pytest.mark.parametrize("name", JAVA_TYPES)
def test_jacksons_defaults_are_read_where_the_record_is_jacksons_and_nowhere_else(name):
    text, kind, expected = JAVA_TYPES[name]
    for producer in BY_JACKSON.values():
        assert value_of(text, kind, producer) == expected
    with pytest.raises(DecodeError, match=r"at `\$.it"):
        value_of(text, kind, by_anyone)


def test_springs_cloudevent_is_known_after_others_of_its_type_have_been_read():
    format = format_of()
    records = [record(headers=headers) for headers in (BINARY, BINARY | SPRING, BINARY)]
    records = [msgspec.structs.replace(each, headers=packed(each.headers)) for each in records]
    assert [format.read(each)[0].dialect for each in records] == [None, "jackson", None]


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        ("1741080600", datetime, "does not say its unit"),
        ("1741080600123456", datetime, "does not say its unit"),
        ("1.741080600123E12", datetime, "does not say its unit"),
        ("5400", timedelta, "does not say its unit"),
        ("1741046400000", date, "does not say its unit"),
        ("[2025,3,4]", datetime, "got `array`"),
        ("[2025,13,4]", date, "got `array`"),
        ("[2025,true,4]", date, "got `array`"),
        ("[2025,3,4,9,30]", date, "got `array`"),
        ('[14,15,"Paris"]', time, "got `array`"),
        ("1e999", timedelta, "at"),
        ('"P1Y"', timedelta, "at"),
        ('["NaN", 5400]', tuple[float, timedelta], "does not say its unit"),
    ],
)
def test_what_is_still_in_doubt_is_refused(text, kind, cause):
    with pytest.raises(DecodeError, match=cause):
        value_of(text, kind)


def test_a_field_that_takes_numbers_keeps_them():
    assert value_of("[1741080600123, [2025,3,4]]", tuple[int | datetime, list[int]]) == (
        1741080600123,
        [2025, 3, 4],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("P1Y35D", timedelta(days=400)),
        ("-P2Y1DT0.5S", -timedelta(days=731, seconds=0.5)),
        ("P2W", timedelta(days=14)),
        ("PT-1H-30M-0.25S", -timedelta(seconds=5400.25)),
    ],
)
def test_pydantics_and_javas_durations_are_read(text, expected):
    assert value_of(f'"{text}"', timedelta, by_anyone) == expected


@pytest.mark.parametrize("text", ["P1M", "P", "P1YT", "P9999999999Y", "1 day"])
def test_a_duration_of_no_fixed_length_is_refused(text):
    with pytest.raises(DecodeError, match=r"at `\$.it`"):
        value_of(f'"{text}"', timedelta, by_anyone)


class Picture(msgspec.Struct):
    image_url: str | None = None
    url: str | None = None
    user_ids: list[int] = []
    id: str | None = None


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ('{"imageURL": "a"}', Picture(image_url="a")),
        ('{"ImageUrl": "a"}', Picture(image_url="a")),
        ('{"IMAGE_URL": "a"}', Picture(image_url="a")),
        ('{"image-url": "a"}', Picture(image_url="a")),
        ('{"URL": "a", "ID": "b"}', Picture(url="a", id="b")),
        ('{"userIDs": [1]}', Picture(user_ids=[1])),
        ('{"imageURL": "a", "other": {"image_url": "b"}}', Picture(image_url="a")),
        ('{"imageURL": "a", "image_url": "b"}', Picture(image_url="b")),
        ('{"imageURL": "a", "imageUrl": "b"}', Picture(image_url="b")),
        ('{"_id": "a"}', Picture()),
    ],
)
def test_a_field_is_found_however_its_words_are_joined(data, expected):
    assert value_of(f"[{data}]", list[Picture], by_anyone) == [expected]


def test_two_unusual_spellings_of_one_field_are_refused():
    with pytest.raises(DecodeError, match="Both `imageURL` and `ImageUrl`"):
        value_of('{"imageURL": "a", "ImageUrl": "b"}', Picture)


@pytest.mark.parametrize("name", ["correlation_id", "correlationId", "X-Correlation-ID"])
@pytest.mark.parametrize("own", [BINARY, SPRING])
def test_other_libraries_correlation_headers_are_read_unless_ours_is_there(name, own):
    def found(headers):
        given = record(headers=own | headers)
        return lineage(text_headers(given, format_of().read(given)[0]))

    assert found({name: "c-1", "causation_id": "e-0"}) == ("c-1", "e-0")
    assert found({name: "c-1", "correlation-id": "ours"}) == ("ours", None)
