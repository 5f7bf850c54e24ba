"""Stop a subscriber, or one of its partitions, from starting events.

What is running finishes. The pause lasts, through restarts, until `eventbus resume`.
"""

from argparse import Namespace

from django.core.management.base import BaseCommand

from eventbus.management.steering import add_target_arguments, operator, target_of
from eventbus.operations.actions import controls
from eventbus.operations.reporting.controls import subject

add_arguments = add_target_arguments


def run(command: BaseCommand, options: Namespace) -> None:
    config, partition = target_of(options)
    changed = controls.pause(config, partition, operator())
    state = "is paused" if changed else "was paused already"
    command.stdout.write(f"{subject(config.name, partition)} {state}.")
