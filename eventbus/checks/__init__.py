"""System checks. docs/checks.md lists their ids. None of them touches the network.

Each module in `_MODULES` has `mistakes()`, which yields every `ConfigurationError` it finds. It may
also have `deploy_errors()`, for `check --deploy`. They are imported late, to spare a web process.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from django.core import checks

from eventbus.declare.errors import ConfigurationError

_MODULES = [
    "connections",
    "events",
    "subscribers",
]


def register() -> None:
    checks.register(_check, "eventbus")
    checks.register(_check_deployment, "eventbus", deploy=True)


def _check(**kwargs: Any) -> list[checks.CheckMessage]:
    return _messages("errors")


def _check_deployment(**kwargs: Any) -> list[checks.CheckMessage]:
    return _messages("deploy_errors")


def _messages(finder: str) -> list[checks.CheckMessage]:
    # One cause is often met on several ways.
    distinct = {(each.code, each.problem): each for each in _found(finder)}
    return [
        checks.CheckMessage(
            checks.WARNING if error.code.startswith("W") else checks.ERROR,
            error.problem,
            hint=error.fix,
            id=f"eventbus.{error.code}",
        )
        for error in distinct.values()
    ]


def _found(finder: str) -> Iterator[ConfigurationError]:
    for name in _MODULES:
        yield from getattr(import_module(f"{__name__}.{name}"), finder, tuple)()
