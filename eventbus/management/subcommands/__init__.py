"""The subcommands of `manage.py eventbus`, grouped by subject.

To add one, subclass `Subcommand` and list it in `commands/eventbus.py`.
"""

from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand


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
