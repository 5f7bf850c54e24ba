"""What the subcommands that run one kind of service have in common."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from django.core.management.base import BaseCommand, CommandError

from eventbus.runtime.supervisor import Service, supervise


def add_service_arguments(parser: ArgumentParser, *, idle: str) -> None:
    parser.add_argument("--until-idle", action="store_true", help=f"exit 0 once {idle}")


def run_services(command: BaseCommand, services: Sequence[Service], options: Namespace) -> None:
    def all_idle() -> bool:
        return all(service.is_idle() for service in services)

    for service in services:
        command.stdout.write(f"{service.name} is running.")
    command.stdout.flush()
    if failures := supervise(services, until=all_idle if options.until_idle else None):
        raise CommandError("\n".join(failures))
