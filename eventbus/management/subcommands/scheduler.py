"""Publish scheduled events when they are due, until SIGTERM or Ctrl-C.

`consume` does this too, unless it is given --no-scheduler. Any number may run: they share the
partitions of each schedule topic.
"""

from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand

from eventbus.management.services import add_service_arguments, run_services
from eventbus.scheduling.scheduler import schedulers


def add_arguments(parser: ArgumentParser) -> None:
    add_service_arguments(parser, idle="everything that is due has fired")


def run(command: BaseCommand, options: Namespace) -> None:
    run_services(command, schedulers(), options)
