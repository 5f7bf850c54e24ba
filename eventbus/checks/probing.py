"""How a check goes on past a mistake."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ParamSpec

from eventbus.conf import Connection, aliases, get_connection
from eventbus.declare.errors import ConfigurationError

P = ParamSpec("P")


def raised_by(
    action: Callable[P, object], *args: P.args, **kwargs: P.kwargs
) -> Iterator[ConfigurationError]:
    try:
        action(*args, **kwargs)
    except ConfigurationError as mistake:
        yield mistake


def sound_connections() -> list[Connection]:
    """Those whose settings can be read. `connections.mistakes` reports the others."""
    found = []
    with contextlib.suppress(ConfigurationError):
        for alias in aliases():
            with contextlib.suppress(ConfigurationError):
                found.append(get_connection(alias))
    return found
