"""Send the outbox's events to the broker, until SIGTERM or Ctrl-C.

`consume` does this too, unless it is given --no-relay. Any number may run: one sends, and the
others stand by.
"""

from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand

from eventbus.management.services import add_service_arguments, run_services
from eventbus.outbox.relay import relays


def add_arguments(parser: ArgumentParser) -> None:
    add_service_arguments(parser, idle="the outbox is empty")


def run(command: BaseCommand, options: Namespace) -> None:
    run_services(command, relays(), options)
