"""Publish scheduled events when they are due, until SIGTERM or Ctrl-C.

`consume` does this too, unless it is given --no-scheduler. Any number may run: they share the
partitions of each schedule topic. --pause and --resume tell all of them, and exit.
"""

from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand, CommandError

from eventbus.conf import aliases, get_connection
from eventbus.declare.errors import suggest
from eventbus.management.services import add_service_arguments, run_services
from eventbus.outbox.topics import schedule_topics
from eventbus.scheduler.database import set_paused
from eventbus.scheduler.service import Scheduler


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("topics", nargs="*", metavar="topic", help="default: every schedule topic")
    add_service_arguments(parser, idle="everything that is due has fired")
    switch = parser.add_mutually_exclusive_group()
    switch.add_argument("--pause", action="store_true", help="fire nothing until --resume")
    switch.add_argument("--resume", action="store_true", help="fire again, the overdue first")


def run(command: BaseCommand, options: Namespace) -> None:
    known = [
        (connection, name, topic)
        for connection in map(get_connection, aliases())
        for name, topic in schedule_topics(connection).items()
    ]
    names = [name for _, name, _ in known]
    for name in options.topics:
        if name not in names:
            raise CommandError(f'There is no schedule topic "{name}". {suggest(name, names)}')
    chosen = [each for each in known if each[1] in (options.topics or names)]
    if not (options.pause or options.resume):
        run_services(command, [Scheduler(each, name) for each, name, _ in chosen], options)
        return
    for connection, _, topic in chosen:
        set_paused(connection, topic, options.pause)
        command.stdout.write(f'{"Paused" if options.pause else "Resumed"} "{topic.name}".')
