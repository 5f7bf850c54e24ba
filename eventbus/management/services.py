"""Runs services from a command: until a signal, with a log on stderr and `--http`."""

import contextlib
import logging
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from django.core.management.base import CommandError

from eventbus.conf import aliases, get_connection
from eventbus.operations.metrics.inspector import Inspectable
from eventbus.operations.metrics.server import MetricsServer
from eventbus.processes.supervisor import Service, stop_timeout_for, supervise


def add_until_idle(parser: ArgumentParser, meaning: str) -> None:
    parser.add_argument("--until-idle", action="store_true", help=f"exit 0 once {meaning}")


def run_until_stopped(
    services: Sequence[Service], *, until_idle: bool, extra_timeout: float = 0
) -> None:
    until = partial(are_idle, services) if until_idle else None
    if failures := supervise(services, until=until, stop_timeout=stop_timeout() + extra_timeout):
        raise CommandError("\n".join(failures))


def are_idle(services: Sequence[Service]) -> bool:
    # Each is asked twice, because a service may make work for one that was asked before it.
    return all(service.is_idle() for service in [*services, *services])


def stop_timeout() -> float:
    return stop_timeout_for(map(get_connection, aliases()))


class _StderrHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because rich replaces it while a progress bar is shown.
        self.stream = sys.stderr
        super().emit(record)


@contextmanager
def default_logging(verbosity: int) -> Iterator[None]:
    """Shows our log on stderr, unless the project's LOGGING already sends it somewhere."""
    logger, handler = logging.getLogger("eventbus"), _StderrHandler()
    level = logger.level
    if not logger.hasHandlers():
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(level or [logging.WARNING, logging.INFO, logging.DEBUG][min(verbosity, 2)])
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})")


def http_address(text: str) -> str:
    try:
        _split(text)
    except CommandError as error:
        raise ArgumentTypeError(error) from None
    return text


def serve_http(at: str | None, inspected: Inspectable) -> contextlib.AbstractContextManager[None]:
    """Binds the port at once, so that nothing starts if it is taken."""
    if at is None:
        return contextlib.nullcontext()
    try:
        return MetricsServer(*_split(at), inspected).serving()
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
