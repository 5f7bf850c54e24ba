"""A service's next release against its own lock file."""

import pytest

from tests.operations.contracts.conftest import contracts, placed

NEW_CODE, OLD_CODE = "Today", "The deployed"
STATUS = 'Status = enum.Enum("Status", {})'
OPEN_STATUS = """
class Status(enum.Enum):
    OTHER = "other"
    {}
    @classmethod
    def _missing_(cls, value):
        return cls.OTHER
"""
LINE = "class Line(Struct):\n    {}\n"
PAYMENTS = "class Card(Struct, tag=True): pass\nclass Cash(Struct, tag=True): pass\n"
OTHER = '\nclass Paid(OrderEvent, name="order.paid"):\n    by: str\n'


def test_a_finding_names_the_event_the_field_who_breaks_and_the_safe_way(change):
    result = change(placed("total: int"), placed("total: int", "currency: str"))
    assert result.output == (
        "BREAK order.placed, field currency\n"
        "    Today's code (billing) cannot read events that are already published.\n"
        "    It is required, but not written.\n"
        "    Fix: Give the field a default, or fill it in upgrade().\n\n"
    )
    assert result.error == "1 break against events.lock."


def test_a_renamed_optional_field_is_a_silent_break_both_ways(change):
    result = change(placed("note: str | None = None"), placed("comment: str | None = None"))
    assert result.breaks == [("order.placed comment", NEW_CODE), ("order.placed note", OLD_CODE)]
    assert result.output.count("silently reads a wrong value") == 2
    assert result.output.count('msgspec.field(name="note")') == 2


def test_each_of_two_renames_is_paired_with_the_nearest_name(change):
    result = change(placed("buyer: str", "note: str"), placed("notes: str", "buyer_id: str"))
    assert "field buyer_id\n" in result.output
    assert result.output.index('but "buyer" of') < result.output.index('but "note" of')


@pytest.mark.parametrize("new", ["notes: list[str] = []", "coupon: Code | None = None"])
def test_a_field_that_goes_while_one_of_another_type_appears_is_a_warning(change, new):
    classes = LINE.format("sku: str") + "class Code(Struct):\n    text: str"
    result = change(placed("note: Line | None = None", before=classes), placed(new, before=classes))
    assert (result.breaks, len(result.warnings)) == ([], 2)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (placed("a: int"), placed("a: int", "b: int = 0")),
        (placed("a: int"), placed("a: int", "b: int | None")),
        (placed("a: int", "b: int = 0"), placed("a: int")),
        (placed("a: int"), placed("a: int = 0")),
        (placed("a: int = 1"), placed("a: int = 2")),
        (placed("amount: int"), placed('total: int = msgspec.field(name="amount")')),
        (placed("gift_note: str = ''"), placed("gift_note: str = ''", options='rename="camel"')),
        (placed("image_url: str = ''"), placed("imageURL: str = ''")),
        (placed("a: list[int]"), placed("a: tuple[int, ...]")),
        (placed("a: int"), placed("a: int").replace("class Placed", "class Ordered")),
        (placed("a: int"), placed("a: int") + OTHER),
        (placed("a: int"), placed("a: int", options='aliases=["order.created"]')),
        (placed("s: Literal['a']"), placed("s: Status", before=STATUS.format({"A": "a"}))),
        (
            placed("s: Status", before=OPEN_STATUS.format("")),
            placed("s: Status", before=OPEN_STATUS.format('NEW = "new"')),
        ),
        (
            placed("line: Line", before=LINE.format("sku: str")),
            placed("line: Item", before="@dataclasses.dataclass\nclass Item:\n    sku: str"),
        ),
    ],
)
def test_safe_changes(change, old, new):
    result = change(old, new)
    assert (result.error, result.warnings) == (None, [])


@pytest.mark.parametrize(
    ("narrow", "wide", "field", "words"),
    [
        (placed("a: int"), placed("a: float"), "a", "refuses 1.5"),
        (placed("a: int"), placed("a: str"), "a", 'refuses "some text"'),
        (placed("a: int"), placed("a: int | None"), "a", "may be null"),
        (placed("a: int = 0"), placed("a: int | None = 0"), "a", "read as the default"),
        (placed("a: UUID"), placed("a: str"), "a", "read as uuid"),
        (placed("a: float"), placed("a: Decimal"), "a", "changes"),
        (placed("a: set[int]"), placed("a: list[int]"), "a", "loses their order"),
        (placed("a: dict[int, int]"), placed("a: dict[str, int]"), "a", "keys are read as int"),
        (placed("a: list[int]"), placed("a: Any"), "a", "written as any"),
        (placed("a: Annotated[int, Meta(ge=0)]"), placed("a: int"), "a", "refuses -1"),
        (placed("a: Annotated[str, Meta(pattern='^a')]"), placed("a: str"), "a", "pattern"),
        (placed("a: Annotated[str, Meta(max_length=10**9)]"), placed("a: str"), "a", "max_length"),
        (
            placed("s: Status", before=STATUS.format({"A": "a"})),
            placed("s: Status", before=STATUS.format({"A": "a", "B": "b"})),
            "s",
            '"b" may be written',
        ),
        (
            placed("by: Card", before=PAYMENTS),
            placed("by: Card | Cash", before=PAYMENTS),
            "by.type",
            '"Cash" may be written',
        ),
        (
            placed("lines: dict[str, list[Line]]", before=LINE.format("count: int")),
            placed("lines: dict[str, list[Line]]", before=LINE.format("count: float")),
            "lines[][].count",
            "refuses 1.5",
        ),
    ],
)
def test_widening_breaks_deployed_readers_and_narrowing_breaks_new_code(
    release, narrow, wide, field, words
):
    for old, new, who in ((narrow, wide, OLD_CODE), (wide, narrow, NEW_CODE)):
        release(old)
        contracts("write", "--accept")
        release(new)
        result = contracts("check")
        assert result.breaks == [(f"order.placed {field}", who)]
        assert words in result.output


def test_a_class_in_two_fields_is_reported_in_both(change):
    fields = "first: Line", "second: Line"
    result = change(
        placed(*fields, before=LINE.format("pass")), placed(*fields, before=LINE.format("n: int"))
    )
    assert [subject for subject, _ in result.breaks] == [
        "order.placed first.n",
        "order.placed second.n",
    ]


def test_two_written_fields_that_may_both_be_the_readers(change):
    result = change(placed("a_url: str = ''"), placed("aURL: str = ''", "AURL: str = ''"))
    assert result.breaks == [("order.placed", OLD_CODE)]
    assert "Both `AURL` and `aURL` may be the field `a_url`" in result.output


@pytest.mark.parametrize(
    ("base", "is_coerced"),
    [("Struct", True), ("NamedTuple", False), ("Struct, array_like=True", False)],
)
def test_a_number_is_read_as_text_except_inside_a_positional_class(change, base, is_coerced):
    old, new = (
        placed("a: Line", before=f"class Line({base}):\n    n: {kind}") for kind in ("int", "str")
    )
    result = change(old, new, PUBLISHES=[])
    assert result.breaks == ([] if is_coerced else [("order.placed a.n", NEW_CODE)])


def test_a_removed_event(change):
    result = change(placed() + OTHER, placed())
    assert result.breaks == [("order.paid", NEW_CODE)]
    assert "No class has this name any more" in result.output


@pytest.mark.parametrize("class_name", ["Placed", "Created"])
def test_a_new_name_without_an_alias(change, class_name):
    new = placed("a: int", options='name="order.created"').replace("Placed", class_name)
    result = change(placed("a: int"), new)
    assert result.breaks == [("order.placed", NEW_CODE)]
    assert 'renamed to "order.created"' in result.output


RENAMED = placed(options='name="order.created", aliases=["order.placed"]')


def test_an_alias_does_not_help_the_handlers_that_are_deployed(change):
    """F50: during a rolling deploy, they would pass the new name over."""
    result = change(placed(), RENAMED)
    assert result.breaks == [("order.created", OLD_CODE)]
    assert 'name="order.placed", aliases=["order.created"]' in result.output


def test_a_new_name_is_safe_in_two_releases(change):
    first = placed(options='aliases=["order.created"]')
    assert change(placed(), first).error is None
    assert change(first, RENAMED).output.startswith("events.lock: no breaks.")


def test_an_alias_is_enough_for_a_service_that_does_not_handle_the_event(change):
    result = change(placed(), RENAMED, handled=False)
    assert (result.breaks, result.warnings) == ([], [("order.created", "Any")])


def test_a_service_that_does_not_publish_is_judged_only_as_a_reader(change):
    assert change(placed("a: int"), RENAMED, PUBLISHES=[]).error is None
    assert change(RENAMED, RENAMED.replace("pass", "a: int"), PUBLISHES=[]).error


def test_a_dropped_alias(change):
    result = change(RENAMED, placed(options='name="order.created"'))
    assert result.breaks == [("order.created", NEW_CODE)]
    assert 'published as "order.placed"' in result.output


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (placed("c: str"), placed("c: str", options='key="c"'), 'was "order_id", and is "c"'),
        (placed(), placed(options="key=None"), 'was "order_id", and is none'),
        (placed(options="key=None"), placed(), 'was none, and is "order_id"'),
        (placed("order_id: int"), placed("order_id: float"), "type was int, and is float"),
        (placed(), placed(options='aggregate="sale"'), 'topic was "order", and is "sale"'),
    ],
)
def test_a_changed_key_or_topic_breaks_the_order(change, old, new, words):
    result = change(old, new, handled=False)
    assert words in result.output
    assert "out of order" in result.output
    assert result.error


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"AGGREGATES": {"order": {"TOPIC": "orders"}}}, 'topic was "order", and is "orders"'),
        ({"AGGREGATES": {"order": {"FORMAT": "json"}}}, 'was "cloudevents", and is "json"'),
        ({"AGGREGATES": {"order": {"KEY_TYPE": "long"}}}, "another partition"),
        ({"SERVICE": "store"}, "new consumer group"),
        ({"AGGREGATES": {"order": {"FORMAT": "spring"}}}, "no breaks"),
        ({"NAMESPACE": "staging"}, "no breaks.\n"),
    ],
)
def test_settings(release, keys, words):
    release(placed())
    contracts("write")
    release(placed(), **keys)
    result = contracts("check")
    assert words in result.output
    assert bool(result.error) == ("no breaks" not in words)


def test_the_topic_of_another_connection(release, settings):
    for topic, action in (("a", "write"), ("b", "check")):
        release(placed())
        second = {**settings.EVENTBUS["default"], "AGGREGATES": {"order": {"TOPIC": topic}}}
        settings.EVENTBUS = {**settings.EVENTBUS, "analytics": second}
        result = contracts(action)
    assert 'topic was "a", and is "b"' in result.output


def test_a_misspelt_aggregate_in_publishes_is_refused(release):
    release(placed(), PUBLISHES=["orders"])
    assert contracts("write").error.endswith('Did you mean "order"?')
