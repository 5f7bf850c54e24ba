"""The file itself, `contracts write`, and `check --deploy`."""

import codecs
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from django.core import checks

from tests.operations.contracts.conftest import contracts, placed

LOCK = Path("events.lock")
SAMPLE = Path(__file__).with_name("version_1.lock")
EVERY_TYPE = """
T = TypeVar("T")

class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"

class Card(Struct, tag=True, forbid_unknown_fields=True):
    digits: Annotated[str, Meta(pattern="^[0-9]+$", max_length=19)]

class Cash(Struct, tag=True, omit_defaults=True):
    change: int = 0

class Page(Struct, Generic[T]):
    items: list[T]

class Point(NamedTuple):
    y: float
    x: float

class Extras(TypedDict, total=False):
    type: str

@dataclasses.dataclass
class Part:
    parts: "list[Part]"

class Placed(OrderEvent, name="order.placed", aliases=["b", "a"], rename="camel"):
    total: Decimal = msgspec.field(name="größe")
    size: Size | None = None
    paid_by: Cash | Card
    page: Page[Point]
    extras: Extras
    part: Part
    tags: frozenset[str] = frozenset({"x", "y", "z"})
    token: UUID = msgspec.field(default_factory=uuid4)
    days: dict[date, tuple[time, timedelta]] = {}
    raw: Union[bytes, int, None]
    at: Annotated[datetime, Meta(tz=True)]
    anything: Any
"""


def deploy_messages():
    found = checks.run_checks(tags=["eventbus"], include_deployment_checks=True)
    return [each for each in found if each.id[-3:] in ("130", "131")]


def test_version_1_is_written_and_read_as_it_always_was(release):
    release(EVERY_TYPE)
    assert contracts("write").output == "Wrote 1 event to events.lock.\n"
    assert LOCK.read_bytes() == SAMPLE.read_bytes()
    assert contracts("check", SAMPLE).output == f"{SAMPLE}: no breaks.\n"
    assert contracts("write").output == "events.lock is up to date.\n"


def test_the_order_of_declarations_makes_no_difference(release):
    paid = '\nclass Paid(OrderEvent, name="order.paid"):\n    pass\n'
    release(placed("a: int | str", "b: Literal[2, 1]") + paid)
    contracts("write", "first")
    release(paid + placed("b: Literal[1, 2]", "a: str | int"))
    contracts("write", "second")
    assert Path("first").read_text() == Path("second").read_text()


def test_a_new_field_is_one_new_line(release):
    release(placed())
    contracts("write")
    before = LOCK.read_text().splitlines()
    release(placed("note: str | None = None"))
    assert "out of date" in contracts("check").output
    contracts("write")
    assert [line.strip() for line in LOCK.read_text().splitlines() if line not in before] == [
        '{"name": "note", "type": "str", "nullable": true, "required": false, "default": null},'
    ]


def test_two_classes_of_one_name_are_kept_apart(change):
    def source(kind):
        lines = f"class Line(Struct):\n    n: int\nFirst = Line\nclass Line(Struct):\n    n: {kind}"
        return placed("a: First", "b: Line", before=lines)

    assert change(source("int"), source("float")).breaks == [("order.placed b.n", "The deployed")]


def test_write_refuses_a_break_unless_it_is_accepted(release):
    release(placed())
    contracts("write")
    before = LOCK.read_bytes()
    release(placed("a: int"))
    refused = contracts("write")
    assert refused.breaks and "--accept" in refused.error
    assert LOCK.read_bytes() == before
    accepted = contracts("write", "--accept")
    assert (accepted.breaks, accepted.error) == (refused.breaks, None)
    assert contracts("check").output == "events.lock: no breaks.\n"
    assert os.listdir() == ["events.lock"]


def test_write_leaves_another_file_alone(release):
    release(placed(), SERVICE="other")
    contracts("write", "other.lock")
    release(placed())
    assert 'of the service "other"' in contracts("write", "other.lock").output
    Path("settings.py").write_text("DEBUG = True")
    assert "not a lock file" in contracts("write", "settings.py", "--accept").error
    assert Path("settings.py").read_text() == "DEBUG = True"
    assert "cannot be written" in contracts("write", "no/such/folder").error
    assert "is a directory" in contracts("write", ".").error


def test_check_deploy_runs_it_where_there_is_a_lock_file(release, settings, tmp_path, monkeypatch):
    release(placed("a: int"))
    assert deploy_messages() == []
    contracts("write")
    assert deploy_messages() == []
    release(placed("a: int", "b: int = 0"))
    assert [each.id for each in deploy_messages()] == ["eventbus.W131"]
    release(placed("a: int", "b: int"))
    assert checks.run_checks(tags=["eventbus"]) == []
    settings.BASE_DIR = tmp_path
    monkeypatch.chdir("/")
    (message,) = deploy_messages()
    assert (message.id, message.level) == ("eventbus.E130", checks.ERROR)
    assert message.msg.startswith("order.placed, field b: Today's code (billing) cannot read")
    assert message.hint == "Give the field a default, or fill it in upgrade()."
    (tmp_path / LOCK).write_text("{")
    assert [each.id for each in deploy_messages()] == ["eventbus.E131"]


@pytest.mark.slow
def test_the_command_needs_no_broker_and_no_database(listeners, tmp_path):
    (tmp_path / "site_settings.py").write_text(f"""
SECRET_KEY = "test"
INSTALLED_APPS = ["eventbus", "orders"]
host, port = "{listeners.add()}".split(":")
engine = "django.db.backends.postgresql"
DATABASES = {{"default": dict(ENGINE=engine, NAME="shop", HOST=host, PORT=port)}}
EVENTBUS = {{"default": {{"URL": "kafka://{listeners.add()}", "SERVICE": "shop"}}}}
""")
    (tmp_path / "orders").mkdir()
    event = 'from eventbus import Event\nclass A(Event, aggregate="a", name="a"):\n    x: {}'
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])])
    env = {**os.environ, "DJANGO_SETTINGS_MODULE": "site_settings", "PYTHONPATH": path}
    for kind, action, status in (("int", "write", 0), ("float", "check", 1)):
        (tmp_path / "orders" / "events.py").write_text(event.format(kind))
        command = [sys.executable, "-m", "django", "eventbus", "contracts", action]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
    assert done.stdout.startswith("BREAK a, field x")
    assert listeners.called() == []


def test_a_file_that_windows_has_saved(release):
    release(EVERY_TYPE)
    LOCK.write_bytes(codecs.BOM_UTF8 + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert contracts("check").output == "events.lock: no breaks.\n"


def with_field(field, **classes):
    """Another service's lock file, whose event has the field "a"."""
    fields = [{"name": "order_id", "type": "str"}, {"name": "a", **field}]
    event = {
        "name": "order.placed",
        "aggregate": "order",
        "connections": {"default": {"topic": "order", "format": "cloudevents"}},
        "handled_by": ["billing"],
        "class": "Placed",
        "classes": {"Placed": {"fields": fields}, **classes},
    }
    return json.dumps({"version": 1, "service": "other", "events": [event]})


def holder(ref, count=1):
    return {"fields": [{"name": f"f{n}", "type": "class", "ref": ref} for n in range(count)]}


BAD_FILES = {
    "truncated": (SAMPLE.read_text()[:500], "truncated"),
    "empty": ("", "not a lock file"),
    "array": ("[]", "Expected `object`"),
    "no version": ('{"openapi": "3"}', "`version`"),
    "later version": ('{"version": 2, "what": 1}', "Upgrade eventbus"),
    "conflict": ('{\n<<<<<<< HEAD\n"version": 1', "merge conflict"),
    "UTF-16": (SAMPLE.read_text().encode("utf-16"), "not a lock file"),
    "Latin-1": (SAMPLE.read_text().encode("latin-1"), "not a lock file"),
    "deep": ('{"version": 1, "x": ' + "[" * 5_000_000, "nested too deeply"),
    "huge": (" " * 17 * 2**20, "larger than 16 MiB"),
    "unknown type": (with_field({"type": "os.system"}), "Invalid enum value"),
    "unknown key": (with_field({"type": "int", "requierd": False}), "`requierd`"),
    "no class": (with_field({"type": "class", "ref": "Gone"}), '"Gone" is not in'),
    "no item": (with_field({"type": "list"}), '"list" needs 1'),
    "no values": (with_field({"type": "enum"}), '"values"'),
    "wrong limit": (with_field({"type": "str", "ge": 1}), "No field can have"),
    "zero step": (with_field({"type": "int", "multiple_of": 0}), "No field can have"),
    "vast limit": (with_field({"type": "int", "ge": 10**30}), "No field can have"),
    "text flags": (with_field({"type": "flags", "values": ["a"]}), "No field can have"),
    "twice": (with_field({"type": "int", "name": "order_id"}), "same name"),
    "endless": (with_field({"type": "class", "ref": "A"}, A=holder("A", 2)), "no end"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_the_cause(release, name):
    content, words = BAD_FILES[name]
    release(placed("a: int"))
    Path("other.lock").write_bytes(content if isinstance(content, bytes) else content.encode())
    error = contracts("check", "other.lock").error
    assert error.startswith("other.lock cannot be ")
    assert words in error


def test_a_pattern_from_a_file_is_never_run(release):
    release(placed(f"a: Literal['{'a' * 60}!']"), handled=False)
    Path("other.lock").write_text(with_field({"type": "str", "pattern": "^(a+)+$"}))
    assert "whose pattern may refuse it" in contracts("check", "other.lock").output


def test_classes_that_fan_out_are_compared_once_each(release):
    release(
        placed(
            "a: Tree",
            before="class Tree(Struct):\n    f0: 'Tree | None'\n    f1: 'Tree | None'\n    n: int",
        ),
        PUBLISHES=[],
    )
    classes = {f"C{n}": holder(f"C{n + 1}", 2) for n in range(40)} | {"C40": {"fields": []}}
    Path("other.lock").write_text(with_field({"type": "class", "ref": "C0"}, **classes))
    assert len(contracts("check", "other.lock").warnings) == 100


def test_text_from_a_file_cannot_forge_output(release):
    release(placed(), handled=False)
    Path("other.lock").write_text(with_field({"type": "int", "name": '\x1b[2J\nBREAK {x}"'}))
    output = contracts("check", "other.lock").output
    assert output.startswith('BREAK order.placed, field \\x1b[2J\\nBREAK {x}"\n')


def test_a_file_with_random_damage_is_judged_or_refused(release):
    """Any error but `CommandError` fails the test."""
    release(EVERY_TYPE + "    @classmethod\n    def upgrade(cls, data, type): return data\n")
    chance, outcomes = random.Random(1), set()
    odd = [None, True, -1, 0, 10**12, 1e308, "", "Part", "dict", "flags", "any", [], {}, ["a", 1]]
    keys = [
        "type",
        "nullable",
        "min_length",
        "max_length",
        "gt",
        "multiple_of",
        "positional",
        "tag",
    ]
    for _ in range(int(os.environ.get("EVENTBUS_CONTRACT_SEEDS", "60"))):
        objects = []
        lock = json.loads(
            SAMPLE.read_text(), object_hook=lambda each, seen=objects: seen.append(each) or each
        )
        lock["service"] = chance.choice(["shop", "other"])
        victim = chance.choice(objects)
        key = chance.choice([*victim, *victim, chance.choice(keys)])
        victim[key] = chance.choice(objects).get(key, chance.choice(odd))
        try:
            Path("some.lock").write_text(json.dumps(lock))
        except ValueError:
            continue  # It now holds itself.
        result = contracts("check", "some.lock")
        outcomes.add((bool(result.breaks), bool(result.error)))
    assert outcomes == {(False, False), (False, True), (True, True)}
