"""The parent: it handles no events, and holds no connection to a broker or a database."""

from collections.abc import Sequence

from django.core.management.base import CommandError

from eventbus.consumer.config import SubscriberConfig
from eventbus.database.retrying import close_connections
from eventbus.management.http import serving
from eventbus.management.services import patience, run_until_stopped
from eventbus.operations.metrics.children import ChildMetrics
from eventbus.processes.child_supervisor import ChildSupervisor
from eventbus.processes.reloader import Reloader
from eventbus.processes.supervisor import Service

_TIME_TO_EXIT = 10.0
"""What a child gets to exit, beyond the time that it gives its own services."""


def run_children(
    plans: Sequence[SubscriberConfig],
    count: int,
    *,
    reload: bool,
    until_idle: bool,
    http: str | None,
) -> None:
    for connection in (plan.connection for plan in plans):
        if count > 1 and connection.scheme == "kafka" and "group.instance.id" in connection.options:
            raise CommandError(
                f'EVENTBUS["{connection.alias}"]["OPTIONS"] has "group.instance.id", which names '
                "one member, so the processes would push each other out. Remove it, or --processes."
            )
    slots = [
        ChildSupervisor(
            number, reloading=reload, until_idle=until_idle, patience=patience() + _TIME_TO_EXIT
        )
        for number in range(1, count + 1)
    ]
    services: list[Service] = [*slots, Reloader(slots)] if reload else [*slots]
    close_connections()
    with serving(http, ChildMetrics(slots)):
        run_until_stopped(services, until_idle=until_idle, extra_patience=2 * _TIME_TO_EXIT)
