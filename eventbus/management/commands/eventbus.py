"""`manage.py eventbus <subcommand>`."""

from argparse import Namespace, RawDescriptionHelpFormatter
from importlib import import_module
from types import ModuleType
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from eventbus.declare.errors import Mistake
from eventbus.management import subcommands
from eventbus.operations.subscribers import Refused
from eventbus.ports.broker import BrokerError


class Command(BaseCommand):
    help = "Inspect and operate eventbus."

    def add_arguments(self, parser: CommandParser) -> None:
        parsers = parser.add_subparsers(dest="subcommand", required=True, metavar="SUBCOMMAND")
        for name in sorted(subcommands.NAMES):
            module = _module(name)
            text = module.__doc__ or ""
            module.add_arguments(
                parsers.add_parser(
                    name,
                    help=text.partition("\n")[0],
                    description=text,
                    formatter_class=RawDescriptionHelpFormatter,
                )
            )

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            _module(options["subcommand"]).run(self, Namespace(**options))
        except (BrokerError, Mistake, Refused) as error:
            raise CommandError(str(error)) from error


def _module(name: str) -> ModuleType:
    return import_module(f"{subcommands.__name__}.{name.replace('-', '_')}")
