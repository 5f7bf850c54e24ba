"""System checks, listed in docs/reference/checks.md. None of them touches the network.

`connections.py` checks `settings.EVENTBUS`, `declarations.py` the events and handlers, `sagas.py`
the sagas, and `contracts.py` the events against `events.lock`.
"""

from collections.abc import Iterable
from typing import Any

from django.core import checks

from eventbus.declare.errors import ConfigurationError


def register() -> None:
    checks.register(_check, "eventbus")
    checks.register(_check_deployment, "eventbus", deploy=True)


def _check(**kwargs: Any) -> list[checks.CheckMessage]:
    # Imported here, so that a process that runs no checks does not load every adapter.
    from eventbus.checks import connections, declarations, sagas

    return _messages([*connections.errors(), *declarations.errors(), *sagas.errors()])


def _check_deployment(**kwargs: Any) -> list[checks.CheckMessage]:
    from eventbus.checks import connections, contracts

    return _messages([*connections.deploy_errors(), *contracts.deploy_errors()])


def _messages(errors: Iterable[ConfigurationError]) -> list[checks.CheckMessage]:
    # Several checks often meet the same error.
    distinct = {(error.code, error.problem): error for error in errors}
    return [
        checks.CheckMessage(
            checks.WARNING if error.code.startswith("W") else checks.ERROR,
            error.problem,
            hint=error.fix,
            id=f"eventbus.{error.code}",
        )
        for error in distinct.values()
    ]
