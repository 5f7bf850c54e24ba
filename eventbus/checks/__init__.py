"""System checks, listed in docs/reference/checks.md. None of them touches the network.

`connections.py` checks `settings.EVENTBUS`, `declarations.py` the events and handlers, `sagas.py`
the sagas, and `contracts.py` the events against `events.lock`. `database_load.py` counts the
database connections that a process can open.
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

    return [*_messages([*connections.deploy_errors(), *contracts.deploy_errors()]), *_state_load()]


def _state_load() -> list[checks.CheckMessage]:
    from eventbus.checks.database_load import database_load
    from eventbus.consumer.config import subscriber_configs

    try:
        if not (configs := subscriber_configs()):
            return []
        load = database_load(configs)
    except ConfigurationError:
        return []  # Another check reports it.
    hint = (
        'Multiply by your processes, and compare with the server\'s limit. Lower "THREADS" or a '
        "subscriber's concurrency to need fewer. Each rerun or rebuild under way takes one more."
    )
    return [checks.Info(str(load), hint=hint, id="eventbus.I001")]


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
