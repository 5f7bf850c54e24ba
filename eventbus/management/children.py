"""`consume --processes` and `--reload`: a parent that handles no events, and its children."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from django.core.management.base import CommandError

from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.service import SubscriberService
from eventbus.database.retrying import close_connections
from eventbus.management.services import are_idle, run_until_stopped, serve_http, stop_timeout
from eventbus.operations.metrics.children import ChildMetrics
from eventbus.operations.metrics.inspector import ProcessInspector
from eventbus.processes.child_supervisor import ChildSupervisor
from eventbus.processes.parent_connection import GAVE_UP, ChildAnswer, ParentConnection, Question
from eventbus.processes.reloader import Reloader
from eventbus.processes.supervisor import Service

_TIME_TO_EXIT = 10.0
"""Seconds that a child gets to exit, beyond the time that it gives its own services."""


def run_children(configs: Sequence[SubscriberConfig], options: dict[str, Any]) -> None:
    count, reload, until_idle = options["processes"], options["reload"], options["until_idle"]
    if reload and until_idle:
        raise CommandError("--reload waits for changes and --until-idle exits. Choose one.")
    for connection in (config.connection for config in configs):
        if count > 1 and connection.scheme == "kafka" and "group.instance.id" in connection.options:
            raise CommandError(
                f'EVENTBUS["{connection.alias}"]["OPTIONS"] has "group.instance.id", which names '
                "one member, so the processes would push each other out. Remove it, or --processes."
            )
    timeout = stop_timeout() + _TIME_TO_EXIT
    supervisors = [
        ChildSupervisor(number, reloading=reload, until_idle=until_idle, stop_timeout=timeout)
        for number in range(1, count + 1)
    ]
    services: list[Service] = [*supervisors, Reloader(supervisors)] if reload else [*supervisors]
    close_connections()
    with serve_http(options["http"], ChildMetrics(supervisors)):
        run_until_stopped(services, until_idle=until_idle, extra_timeout=2 * _TIME_TO_EXIT)


def run_as_child(
    parent: ParentConnection, subscribers: Sequence[SubscriberService], services: Sequence[Service]
) -> None:
    """Runs `services` until the parent says to stop, and answers its questions meanwhile."""
    parent.listen(partial(_answer, ProcessInspector(subscribers), services))
    try:
        run_until_stopped([*services, parent], until_idle=False)
    except CommandError as error:
        if any(each.loop.stopped_by for each in subscribers):
            error.returncode = GAVE_UP
        raise
    if parent.never_idle is not None:
        raise CommandError(str(parent.never_idle), returncode=GAVE_UP)


def _answer(
    inspector: ProcessInspector, services: Sequence[Service], question: Question
) -> ChildAnswer:
    match question:
        case "started":
            return ChildAnswer(question)
        case "live":
            return ChildAnswer(question, inspector.why_not_live())
        case "ready":
            return ChildAnswer(question, inspector.why_not_ready())
        case "idle":
            return ChildAnswer(question, [] if are_idle(services) else ["It has work."])
        case "own":
            return ChildAnswer(question, samples=inspector.own_samples())
        case "shared":
            return ChildAnswer(question, samples=inspector.shared_samples())
