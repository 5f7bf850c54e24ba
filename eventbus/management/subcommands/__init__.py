"""The subcommands of `manage.py eventbus`, grouped by subject.

To add one, subclass `Subcommand` and list it in `commands/eventbus.py`.
"""

import getpass
import os
import socket
import sys
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand, CommandError

from eventbus.conf import Connection
from eventbus.operations.action_log import ActionLog, Via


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


def log_of(connection: Connection) -> ActionLog:
    """The log in which a command records what it has changed, under `user@host`."""
    try:
        user = os.environ.get("EVENTBUS_OPERATOR") or os.environ.get("SUDO_USER")
        user = user or getpass.getuser()
    except (KeyError, OSError):
        user = f"uid {os.getuid()}"
    return ActionLog(connection, f"{user}@{socket.gethostname()}", Via.COMMAND)


def confirm(question: str, otherwise: str = "Nothing was moved.") -> None:
    """Asks before a change, and raises `CommandError` unless the answer is yes."""
    if not sys.stdin.isatty():
        raise CommandError(f"{otherwise} Add --yes to go ahead.")
    try:
        answer = input(f"{question} [y/N] ")
    except EOFError:
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise CommandError(otherwise)
