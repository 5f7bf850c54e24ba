"""List the subscribers, with their topics, handlers and events. It needs no broker."""

from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand

from eventbus.consumer.config import subscriber_configs
from eventbus.management.display import print_handlers


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("subscribers", nargs="*", metavar="subscriber", help="default: all")


def run(command: BaseCommand, options: Namespace) -> None:
    if chosen := subscriber_configs(options.subscribers):
        print_handlers(command, chosen)
    else:
        command.stdout.write("No installed app has a handlers.py that uses @handler.")
