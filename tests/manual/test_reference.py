"""The manual is complete against the code, and its site builds only with sound links."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module

import griffe
import msgspec
import pytest
from django.core.management import load_command_class

from eventbus import conf, signals
from eventbus.brokers.kafka.settings import _GUARDED
from eventbus.declare.options import HandlerOptions
from eventbus.operations.health.status import HealthStatus
from tests.library.test_surface import DJANGOS_OWN, MODULES
from tests.management.test_commands import parsers
from tests.spawning import ROOT

DOCS = ROOT / "docs"
SITE = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]
PUBLIC = [f"{module}.{name}" for module in MODULES for name in import_module(module).__all__]


def page(name):
    return (DOCS / name).read_text()


def sections(name, level):
    """Each heading of that level, with the text down to the next one that is as high."""
    pattern = rf"^#{{{level}}} ([^\n]+)\n(.*?)(?=^#{{1,{level}}} |\Z)"
    return dict(re.findall(pattern, page(name), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("section", conf.Section.__subclasses__(), ids=lambda each: each.__name__)
def test_every_setting_is_listed_with_its_default(section):
    heading = {
        conf.Connection: "The connection",
        conf.Aggregate: "AGGREGATES",
        conf.Topic: "TOPICS",
        conf.Scheduling: "SCHEDULES",
        conf.Limits: "LIMITS",
    }[section]
    text = sections("reference/settings.md", 2)[heading]
    listed = dict(re.findall(r"^\| `([A-Z_]+)` \| `?(.*?)`? \|", text, re.MULTILINE))
    fields = [each for each in msgspec.structs.fields(section) if each.name != "alias"]
    assert sorted(listed) == sorted(each.encode_name for each in fields)
    for field in fields:
        written = listed[field.encode_name]
        assert (written == "required") == field.required
        if not field.required:
            default = field.default
            if default is msgspec.NODEFAULT:
                default = field.default_factory()
            given = msgspec.convert(eval(written), field.type)
            assert msgspec.to_builtins(given) == msgspec.to_builtins(default), field.encode_name


def test_every_refused_kafka_option_is_listed():
    refused = page("reference/settings.md").partition("`E007`")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", refused, re.MULTILINE))
    assert set(re.findall(r"`(.*?)`", first_cells)) == set(_GUARDED)


def test_every_command_is_listed_with_exactly_its_flags():
    consume, eventbus = (
        load_command_class("eventbus", name).create_parser("manage.py", name)
        for name in ("consume", "eventbus")
    )
    (subcommands,) = (each.choices for each in eventbus._actions if isinstance(each.choices, dict))
    commands = {"consume": consume, **subcommands}
    listed = sections("reference/commands.md", 3)
    assert sorted(listed) == sorted(commands)
    for name, command in commands.items():
        usage = listed[name].split("```")[1]
        actions = [action for each in parsers(command) for action in each._actions]
        actions = [action for action in actions if action.dest not in DJANGOS_OWN]
        flags = {flag for action in actions for flag in action.option_strings}
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", usage)) == flags, name
        choices = {choice for action in actions for choice in action.choices or ()}
        assert choices <= set(re.findall(r"[a-z-]+", usage)), name


def test_every_signal_is_listed():
    listed = re.findall(r"^\| `(\w+)` \|", page("reference/signals.md"), re.MULTILINE)
    assert sorted(listed) == sorted(signals.__all__)


def test_the_runbook_has_a_section_for_every_verdict():
    verdicts = sections("operate/runbook.md", 3)
    assert sorted(verdicts) == sorted(status.label for status in HealthStatus)
    for status in HealthStatus:
        assert f"The status is `{status}`." in verdicts[status.label]


def test_the_api_pages_have_every_public_name():
    text = page("reference/api.md") + page("reference/extension-api.md")
    elsewhere = {f"eventbus.signals.{name}" for name in signals.__all__}
    elsewhere |= {"eventbus.formats.Record", "eventbus.brokers.Record"}
    assert sorted(re.findall(r"^::: (.*)", text, re.MULTILINE)) == sorted(set(PUBLIC) - elsewhere)


@pytest.fixture(scope="module")
def source():
    """The package as an editor sees it, with the docstrings of attributes."""
    return griffe.load("eventbus", search_paths=[ROOT], docstring_parser="google")


def described_in(thing):
    """The names that its docstring has an entry for, or mentions in backticks."""
    text = thing.docstring.value if thing.docstring else ""
    entries = re.findall(r"^    \**(\w+)(?: \(.*\))?: \S", text, re.MULTILINE)
    return {*entries, *re.findall(r"`(\w+)[`(]", text)}


def undescribed(name, thing, owner=None):
    known = described_in(owner) if owner else set()
    if not (thing.docstring or (thing.is_attribute and thing.name in known)):
        yield name
    if thing.is_function:
        known |= described_in(thing) | {"self", "cls"}
        yield from (f"{name}({each.name})" for each in thing.parameters if each.name not in known)
    if thing.is_class:
        for member in thing.all_members.values():
            if not member.name.startswith("_") and member.name != "Meta":
                yield from undescribed(f"{name}.{member.name}", member, thing)


def test_every_public_name_field_and_argument_is_described(source):
    missing = []
    for name in PUBLIC:
        missing += undescribed(name, source[name.removeprefix("eventbus.")])
    assert missing == []


def test_the_options_that_no_signature_shows_are_described(source):
    assert described_in(source["handler"]) >= set(HandlerOptions.__annotations__)
    assert described_in(source["Event"]) >= {"aggregate", "key", "name", "aliases", "upgrade"}


@pytest.mark.parametrize(
    "name",
    ["Event", "handler", "Subscriber", "publish", "schedule", "sagas.Saga", "testing.Bus"],
)
def test_the_main_names_have_an_example_that_compiles(name):
    module, _, attribute = f"eventbus.{name}".rpartition(".")
    text = inspect.getdoc(getattr(import_module(module), attribute))
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    compile(example, name, "exec")


def test_the_navigation_has_every_page():
    listed = []
    for entry in SITE["nav"]:
        (pages,) = entry.values()
        listed += [pages] if isinstance(pages, str) else pages
    assert sorted(listed) == sorted(str(each.relative_to(DOCS)) for each in DOCS.rglob("*.md"))


def test_every_page_that_the_readme_or_the_source_names_exists():
    files = [ROOT / "README.md", *(ROOT / "eventbus").rglob("*.py")]
    named = {each for file in files for each in re.findall(r"docs/[\w/-]+\.\w+", file.read_text())}
    assert named
    assert [each for each in named if not (ROOT / each).exists()] == []


@pytest.mark.parametrize(
    "link, complaint",
    [
        ("other.md#there", None),
        ("missing.md", "page does not exist"),
        ("other.md#nowhere", "anchor does not exist"),
    ],
)
def test_make_docs_fails_on_a_broken_link_or_anchor(tmp_path, link, complaint):
    (tmp_path / "docs").mkdir()
    (tmp_path / "eventbus").mkdir()
    (tmp_path / "docs/index.md").write_text(f"# Home\n\n[A link]({link})\n")
    (tmp_path / "docs/other.md").write_text("# Other\n\n## There\n")
    for name in ("Makefile", "zensical.toml"):
        shutil.copy(ROOT / name, tmp_path)
    built = subprocess.run(
        ["make", "--assume-old=.venv/installed-dev", f"BIN={sys.prefix}/bin", "docs"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (built.returncode == 0) == (complaint is None), built.stdout
    assert complaint is None or complaint in built.stdout


def command_lines():
    """Every `manage.py` line of ours in a page's shell block, as its arguments."""
    for file in sorted(DOCS.rglob("*.md")):
        for block in re.findall(r"```(?:sh|console)\n(.*?)```", file.read_text(), re.DOTALL):
            for line in re.findall(r"python manage\.py ((?:eventbus|consume)\b[^<>&|\n]*)", block):
                yield shlex.split(line, comments=True)


def test_every_command_line_in_the_manual_is_accepted():
    lines = list(command_lines())
    assert len(lines) > 40
    for name, *arguments in lines:
        load_command_class("eventbus", name).create_parser("manage.py", name).parse_args(arguments)
