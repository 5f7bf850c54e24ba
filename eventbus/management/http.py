"""The `--http` option."""

import contextlib
import re
from argparse import ArgumentTypeError

from django.core.management.base import CommandError

from eventbus.operations.metrics.inspector import Inspected

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})")


def address(text: str) -> str:
    try:
        _split(text)
    except CommandError as error:
        raise ArgumentTypeError(error) from None
    return text


def serving(at: str | None, inspected: Inspected) -> contextlib.AbstractContextManager[None]:
    """Takes the port at once, so that nothing starts if it cannot be had."""
    if at is None:
        return contextlib.nullcontext()
    try:
        from eventbus.operations.metrics.server import Server
    except ImportError as error:
        raise CommandError(
            '--http needs prometheus-client. Install eventbus with its "metrics" extra.'
        ) from error
    try:
        return Server(*_split(at), inspected).serving()
    except OSError as error:
        raise CommandError(
            f"--http cannot listen on {at}: {error.strerror}. Give it another address."
        ) from error


def _split(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if match is None or int(match[3]) > 65535:
        raise CommandError(
            f"{text!r} is not HOST:PORT. Write 127.0.0.1:9100, or 0.0.0.0:9100 to let other "
            "machines in."
        )
    return match[1] or match[2], int(match[3])
