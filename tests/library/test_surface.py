"""What is public stays public. surface.txt may gain lines, but a release never changes one."""

import dataclasses
import inspect
import os
import re
from importlib import import_module
from pathlib import Path

import msgspec
from django.contrib import admin
from django.core.management import load_command_class

from eventbus import conf
from eventbus.admin import ConsoleAdmin
from eventbus.declare.options import HandlerOptions
from eventbus.models import Console
from eventbus.operations.metrics.catalogue import CATALOGUE
from tests.management.test_commands import parsers

PINNED = Path(__file__).with_name("surface.txt")
MODULES = ["eventbus", "eventbus.admin", "eventbus.formats", "eventbus.signals", "eventbus.testing"]
MODULES += ["eventbus.sagas", "eventbus.brokers"]
DJANGOS_OWN = {"help", "version", "verbosity", "settings", "pythonpath", "traceback"}
DJANGOS_OWN |= {"no_color", "force_color", "skip_checks"}


def parameters(name, function):
    yield f"{name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in ("self", "cls"):
            where = "keyword" if each.kind >= each.KEYWORD_ONLY else place
            default = "" if each.default is each.empty else f"={each.default!r}"
            if inspect.isfunction(each.default):
                default = "=<function>"
            yield f"{name}({where}: {each.name}{default})"


def members(name, cls):
    yield name
    is_data = issubclass(cls, msgspec.Struct) or dataclasses.is_dataclass(cls)
    if is_data or cls.__name__ in ("Bus", "PartialAnswer", "RetryAfter"):
        yield from parameters(name, cls)
    ours = [each for each in cls.__mro__ if each.__module__.startswith("eventbus")]
    for attribute in {each for owner in ours for each in vars(owner)}:
        is_hidden = attribute.startswith(("_", "get_next_by_", "get_previous_by_"))
        if is_hidden or attribute in getattr(cls, "__struct_fields__", ()):
            continue
        value = getattr(cls, attribute)
        if inspect.isroutine(value) and callable(value):
            yield from parameters(f"{name}.{attribute}", value)
        elif attribute not in getattr(cls, "__dataclass_fields__", ()):
            yield f"{name}.{attribute}"


def names():
    for module in map(import_module, MODULES):
        for each in module.__all__:
            name, value = f"{module.__name__}.{each}", getattr(module, each)
            if inspect.isclass(value):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from parameters(name, value)
            else:
                yield name
    yield from (f"eventbus.handler(keyword: {each})" for each in HandlerOptions.__annotations__)


def settings():
    for section in conf.Section.__subclasses__():
        for field in msgspec.structs.fields(section):
            default = "" if field.default is msgspec.NODEFAULT else f"={field.default!r}"
            if field.name != "alias":
                yield f"setting {section.__name__} {field.encode_name}{default}"


def commands():
    for name in ("consume", "eventbus"):
        for parser in parsers(
            load_command_class("eventbus", name).create_parser("manage.py", name)
        ):
            yield parser.prog
            for action in parser._actions:
                if action.dest not in DJANGOS_OWN and not isinstance(action.choices, dict):
                    for flag in action.option_strings or [f"<{action.dest}>"]:
                        yield f"{parser.prog} {flag}"


def surface():
    console = ConsoleAdmin(Console, admin.site)
    return {
        *names(),
        *settings(),
        *commands(),
        *(f"route {each.name} /{each.pattern}" for each in console.get_urls()),
        *(f"permission {name}" for name, _ in Console._meta.permissions),
        *(f"metric {each.name}{{{','.join(each.labels)}}}" for each in CATALOGUE.values()),
    }


def test_nothing_public_has_gone_or_changed():
    today = surface()
    # A required parameter may gain a default, since every call that gave it still works.
    today |= {re.sub(r"^([\w.]+\(\w+: \w+)=.*", r"\1)", line) for line in today}
    assert set(PINNED.read_text().splitlines()) - today == set()


def test_nothing_is_public_by_accident():
    pinned = set(PINNED.read_text().splitlines())
    if os.environ.get("EVENTBUS_PIN"):
        pinned |= surface()
        PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned)))
    assert surface() - pinned == set(), "Make these private, or pin them with EVENTBUS_PIN=1."
