"""End the pause of a partition, or every pause of a subscriber."""

from argparse import Namespace

from django.core.management.base import BaseCommand

from eventbus.management.steering import add_target_arguments, target_of
from eventbus.monitoring.controls import subject
from eventbus.operations import controls

add_arguments = add_target_arguments


def run(command: BaseCommand, options: Namespace) -> None:
    plan, partition = target_of(options)
    state = "is resumed" if controls.resume(plan, partition) else "was not paused"
    command.stdout.write(f"{subject(plan.name, partition)} {state}.")
