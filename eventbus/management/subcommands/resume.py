"""End the pause of a partition, or every pause of a subscriber."""

from argparse import Namespace

from django.core.management.base import BaseCommand

from eventbus.management.steering import add_target_arguments, target_of
from eventbus.operations.actions import controls
from eventbus.operations.reporting.controls import subject

add_arguments = add_target_arguments


def run(command: BaseCommand, options: Namespace) -> None:
    config, partition = target_of(options)
    state = "is resumed" if controls.resume(config, partition) else "was not paused"
    command.stdout.write(f"{subject(config.name, partition)} {state}.")
