"""`manage.py eventbus`: dispatches to the subcommands."""

import copy
import inspect
from argparse import SUPPRESS, Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error

from eventbus.brokers.base import BrokerError
from eventbus.database.retrying import explain
from eventbus.declare.errors import ConfigurationError
from eventbus.management.subcommands import (
    Subcommand,
    action_log,
    contracts,
    controls,
    cutover,
    dead_letters,
    declarations,
    lag,
    maintenance,
    monitor,
    repairs,
    schedules,
    services,
    tail,
    topics,
    trace,
)
from eventbus.operations.health.subscribers import OperationRefused

_SUBCOMMANDS: dict[str, type[Subcommand]] = {
    "asyncapi": declarations.AsyncApiCommand,
    "broker": services.BrokerCommand,
    "contracts": contracts.ContractsCommand,
    "cutover": cutover.CutoverCommand,
    "dead-letters": dead_letters.DeadLettersCommand,
    "discarded": action_log.DiscardedCommand,
    "forget": maintenance.ForgetCommand,
    "handlers": declarations.HandlersCommand,
    "lag": lag.LagCommand,
    "monitor": monitor.MonitorCommand,
    "log": action_log.LogCommand,
    "pause": controls.PauseCommand,
    "prune": maintenance.PruneCommand,
    "rebuild": repairs.RebuildCommand,
    "relay": services.RelayCommand,
    "rerun": repairs.RerunCommand,
    "resume": controls.ResumeCommand,
    "scheduler": services.SchedulerCommand,
    "schedules": schedules.SchedulesCommand,
    "seek": controls.SeekCommand,
    "tail": tail.TailCommand,
    "topics": topics.TopicsCommand,
    "trace": trace.TraceCommand,
}
_EXIT_STATUS = (
    "Unless its help says otherwise, a subcommand exits with 0 when it has done what was asked, 1 "
    "when it could not, and 2 for a wrong command line."
)


class Command(BaseCommand):
    help = "Inspect and operate eventbus."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.epilog = _EXIT_STATUS
        django_options = [action for action in parser._actions if action.dest != "help"]
        parsers = parser.add_subparsers(dest="subcommand", required=True, metavar="SUBCOMMAND")
        for name, subcommand in _SUBCOMMANDS.items():
            text = inspect.getdoc(subcommand) or ""
            child = parsers.add_parser(
                name,
                help=text.partition("\n")[0],
                description=text,
                formatter_class=RawDescriptionHelpFormatter,
            )
            subcommand(self).add_arguments(child)
        _accept_after_subcommands(parser, django_options)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            _SUBCOMMANDS[options["subcommand"]](self).handle(Namespace(**options))
        except (BrokerError, ConfigurationError, OperationRefused) as error:
            raise CommandError(str(error)) from error
        except Error as error:
            raise CommandError(f"The database cannot be used. {explain(error)}") from error


def _accept_after_subcommands(parser: ArgumentParser, options: Sequence[Action]) -> None:
    """Lets --settings and Django's other options come last, as they can for any other command.

    argparse has no public way to list or copy options. This module alone uses its private ones.
    """
    for action in parser._actions:
        for child in action.choices.values() if isinstance(action.choices, dict) else ():
            for option in map(copy.copy, options):
                # Without a default, so that one given before the subcommand is not overwritten.
                option.default = option.help = SUPPRESS
                child._add_action(option)
            _accept_after_subcommands(child, options)
