"""Show how far each subscriber is behind, as the broker sees it."""

import json
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand

from eventbus.management.display import print_table
from eventbus.operations.lag import lag_rows


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(command: BaseCommand, options: Namespace) -> None:
    rows = lag_rows(10)
    if options.json:
        command.stdout.write(json.dumps(rows))
        return
    titles = ("Subscriber", "Topic", "Partition", "Committed", "End", "Lag", "Status")
    print_table(command, titles, [list(row.values()) for row in rows])
