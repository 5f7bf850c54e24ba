"""Delete old inbox rows, in small batches.

An event that comes again after its row is gone is handled again, so keep rows for longer than any
rewind or replay that you may want. Run this daily.
"""

from argparse import ArgumentParser, Namespace
from datetime import timedelta

from django.core.management.base import BaseCommand, CommandError
from django.utils import timezone

from eventbus.conf import aliases, get_connection
from eventbus.store import inbox

_MOST_DAYS = 36_500


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--days", type=float, default=30, help="keep this many (default: 30)")


def run(command: BaseCommand, options: Namespace) -> None:
    if not 0 <= options.days <= _MOST_DAYS:
        raise CommandError(f"--days is {options.days:g}. Give a number from 0 to {_MOST_DAYS}.")
    before = timezone.now() - timedelta(days=options.days)
    databases = {get_connection(alias).database for alias in aliases()}
    deleted = sum(count for database in databases for count in inbox.prune(before, database))
    command.stdout.write(f"Deleted {deleted:,} inbox rows older than {options.days:g} days.")
