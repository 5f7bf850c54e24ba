"""Let a subscriber's former handlers start afresh in another subscriber.

`consume` refuses a handler that has moved, since it would repeat or miss events. Run this if that
is what you want. It deletes no dead letter, inbox row or offset.
"""

from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand, CommandError

from eventbus.conf import aliases, get_connection
from eventbus.store import known_handlers


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("subscriber", help="the one that had the handlers")
    parser.add_argument("--handler", metavar="NAME", help="only this one")


def run(command: BaseCommand, options: Namespace) -> None:
    names = {
        name
        for connection in map(get_connection, aliases())
        for name in known_handlers.forget(connection, options.subscriber, options.handler)
    }
    if not names:
        which = f'a handler named "{options.handler}"' if options.handler else "any handler"
        raise CommandError(f'No subscriber named "{options.subscriber}" has run {which}.')
    command.stdout.write(f"These may now start afresh elsewhere: {', '.join(sorted(names))}.")
