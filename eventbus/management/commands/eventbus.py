"""`manage.py eventbus <subcommand>`."""

import copy
from argparse import SUPPRESS, Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error

from eventbus.brokers.base import BrokerError
from eventbus.database.retrying import explain
from eventbus.declare.errors import ConfigurationError
from eventbus.management import subcommands
from eventbus.operations.health.subscribers import Refused

_EXIT_STATUS = (
    "Unless its help says otherwise, a subcommand exits with 0 when it has done what was asked, 1 "
    "when it could not, and 2 for a wrong command line."
)


class Command(BaseCommand):
    help = "Inspect and operate eventbus."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.epilog = _EXIT_STATUS
        djangos = [action for action in parser._actions if action.dest != "help"]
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
        _accept_after_subcommands(parser, djangos)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            _module(options["subcommand"]).run(self, Namespace(**options))
        except (BrokerError, ConfigurationError, Refused) as error:
            raise CommandError(str(error)) from error
        except Error as error:
            raise CommandError(f"The database cannot be used. {explain(error)}") from error


def _accept_after_subcommands(parser: ArgumentParser, options: Sequence[Action]) -> None:
    """People put --settings and the like last, as they do for every other command."""
    for action in parser._actions:
        for child in action.choices.values() if isinstance(action.choices, dict) else ():
            for option in map(copy.copy, options):
                # Without a default, so that one given before the subcommand is not overwritten.
                option.default = option.help = SUPPRESS
                child._add_action(option)
            _accept_after_subcommands(child, options)


def _module(name: str) -> ModuleType:
    return import_module(f"{subcommands.__name__}.{name.replace('-', '_')}")
