"""The subcommands of `manage.py eventbus`, grouped by subject.

To add one, subclass `Subcommand` and list it in `commands/eventbus.py`.
"""

import sys
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand, CommandError


class Subcommand(ABC):
    """Written like a Django command, except that its docstring is its help."""

    def __init__(self, command: BaseCommand) -> None:
        self.stdout = command.stdout
        self.stderr = command.stderr

    @abstractmethod
    def add_arguments(self, parser: ArgumentParser) -> None: ...

    @abstractmethod
    def handle(self, options: Namespace) -> None:
        """Fails by raising `CommandError`, or an error of the broker, database or settings."""


def confirm(question: str) -> None:
    """Asks before a move, and raises `CommandError` unless the answer is yes."""
    if not sys.stdin.isatty():
        raise CommandError("Nothing was moved. Add --yes to go ahead.")
    try:
        answer = input(f"{question} [y/N] ")
    except EOFError:
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise CommandError("Nothing was moved.")
