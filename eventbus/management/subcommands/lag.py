"""Show how far each subscriber is behind, as the broker sees it."""

from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand


def add_arguments(parser: ArgumentParser) -> None: ...
def run(command: BaseCommand, options: Namespace) -> None:
    raise NotImplementedError
