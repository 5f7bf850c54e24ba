"""An `upgrade` hook is run, and excuses only what it mends."""

import pytest

from tests.operations.contracts.conftest import placed

V2 = 'name="order.placed.v2", aliases=["order.placed"]'
LINE = "class Line(Struct):\n    {}\n"


def hook(*lines, when="type == 'order.placed'"):
    body = "".join(f"        {line}\n" for line in lines)
    return f"@classmethod\ndef upgrade(cls, data, type):\n    if {when}:\n{body}    return data"


@pytest.fixture
def upgrade(change):
    """Judges a second version of the event in a service that only reads it."""

    def run(old, new, *lines, before=("", "")):
        second = placed(*new, hook(*lines), options=V2, before=before[1])
        return change(placed(*old, before=before[0]), second, PUBLISHES=[])

    return run


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("total: float", "cents: int", "data['cents'] = round(data.pop('total') * 100)"),
        ("note: str = ''", "comment: str = ''", "data['comment'] = data.pop('note')"),
        ("pass", "currency: str", "data.setdefault('currency', 'EUR')"),
        ("at: Annotated[int, Meta(ge=0, le=99)]", "at: date", "data['at'] = date(2030, 1, 1)"),
        ("n: int | None", "n: int", "data['n'] = data['n'] or 0"),
        ("s: Literal['a', 'b']", "s: Literal['a']", "data['s'] = 'a'"),
        ("tag: str", "tags: list[str]", "data['tags'] = [data.pop('tag')]"),
        (
            "a: int\nb: Annotated[str, Meta(pattern='^x')]",
            "c: int\nb: Annotated[str, Meta(pattern='^x')]",
            "data['c'] = data['a']",
        ),
    ],
)
def test_a_hook_that_mends_the_change(upgrade, old, new, code):
    result = upgrade([old], [new], code)
    assert (result.breaks, result.warnings) == ([], [])


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("a: int", "b: int\nc: str", "data['b'] = data['a']", "field c\n"),
        ("note: str = ''", "comment: str = ''", "pass", "silently"),
        ("a: int", "b: int", "data['b'] = data.pop('A')", "raises KeyError('A')"),
        ("a: int | None", "b: int", "data['b'] = data['a'] * 100", "raises TypeError"),
        ("a: int | None", "b: int", "data['b'] = data['a']", "returns null"),
        ("a: int", "a: int", "del data['a']", "not in what upgrade() returns"),
        ("a: int", "a: int", "return None", "returned NoneType"),
        (
            "s: Literal['a', 'b', 'c']",
            "s: Literal['a']",
            "data['s'] = data['s'].replace('b', 'a')",
            "upgrade() does not change that",
        ),
    ],
)
def test_a_hook_that_does_not(upgrade, old, new, code, words):
    result = upgrade([old], [new], code)
    assert len(result.breaks) == 1
    assert words in result.output


def test_a_nested_rename(upgrade):
    fields, lines = (
        ["lines: list[Line]"],
        (LINE.format("n: int = 0"), LINE.format("count: int = 0")),
    )
    code = "for line in data['lines']: line['count'] = line.pop('n')"
    assert upgrade(fields, fields, code, before=lines).error is None
    assert upgrade(fields, fields, "pass", before=lines).breaks == [
        ("order.placed.v2 lines[].count", "Today")
    ]


@pytest.mark.parametrize(
    "code", ["data['b'] = date.fromisoformat(data['a'])", "data['b'] = {'x': None}[data['a']]"]
)
def test_a_hook_that_refuses_made_up_values_is_a_warning(upgrade, code):
    result = upgrade(["a: str"], ["b: date"], code)
    assert (result.breaks, len(result.warnings)) == ([], 1)


def test_a_hook_that_fails_on_new_events(change):
    new = placed("b: int", hook("data['b'] = data.pop('a')", when="True"), options=V2)
    result = change(placed("a: int"), new, handled=False)
    assert "cannot read the events that it publishes" in result.output
    assert len(result.breaks) == 1


def test_a_hook_does_not_help_the_deployed_code(change):
    new = placed("b: int", hook("data['b'] = data.pop('a')", when="'a' in data"))
    assert change(placed("a: int"), new).breaks == [("order.placed a", "The deployed")]


def test_a_second_version_is_safe_in_two_releases(change):
    first = placed("a: int") + '\nclass Second(OrderEvent, name="order.placed.v2"):\n    b: int\n'
    second = placed("b: int", hook("data['b'] = data.pop('a')"), options=V2)
    for old, new in ((placed("a: int"), first), (first, second)):
        assert change(old, new).output.startswith("events.lock: no breaks.")


def test_a_second_version_in_one_release_is_not_advised_to_use_an_alias(change):
    second = placed("b: int", hook("data['b'] = data.pop('a')"), options=V2)
    output = " ".join(change(placed("a: int"), second).output.split())
    assert "First deploy every reader with a class for each name." in output


def test_a_dropped_hook(change):
    result = change(placed(hook("pass"), options=V2), placed(options=V2))
    assert "upgrade() is gone" in result.output
    assert result.error
