"""Move a subscriber to an offset or a time, to handle events again or to skip them.

It shows how many events that repeats or skips, and asks before it acts. Consumers may keep running.
"""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime

from django.core.management.base import BaseCommand, CommandError
from django.utils import timezone

from eventbus.management.display import print_table
from eventbus.management.steering import add_target_arguments, operator
from eventbus.operations.actions import controls
from eventbus.operations.health.subscribers import subscriber_named
from eventbus.text import counted


def _time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a time like 2030-01-31T09:00Z") from None
    return time if time.tzinfo else timezone.make_aware(time)


def add_arguments(parser: ArgumentParser) -> None:
    add_target_arguments(parser)
    to = parser.add_mutually_exclusive_group(required=True)
    to.add_argument("--offset", type=int, dest="to", metavar="N", help="of one partition")
    to.add_argument(
        "--time", type=_time, dest="to", metavar="TIME", help="ISO 8601; by default in TIME_ZONE"
    )
    for end, text in (("earliest", "the oldest event kept"), ("latest", "past the newest event")):
        to.add_argument(f"--{end}", action="store_const", const=end, dest="to", help=text)
    to.add_argument("--cancel", action="store_true", help="drop seeks that are still waiting")
    parser.add_argument("--dry-run", action="store_true", help="only show what would happen")
    parser.add_argument("--yes", action="store_true", help="do not ask")


def run(command: BaseCommand, options: Namespace) -> None:
    config = subscriber_named(options.subscriber)
    if options.cancel:
        if options.dry_run or options.topic is not None or options.partition is not None:
            raise CommandError("--cancel drops all of a subscriber's seeks, so give it alone.")
        command.stdout.write(f"Cancelled {counted(controls.cancel_seeks(config), 'waiting seek')}.")
        return
    moves = controls.preview_seek(config, options.to, options.topic, options.partition)
    print_table(
        command,
        ("Topic", "Partition", "From", "To", "Repeated", "Skipped"),
        [(*move.partition, move.now, move.to, move.repeats, move.skips) for move in moves],
    )
    command.stdout.write(f"\n{controls.effect_of(moves)}")
    if options.dry_run:
        return
    if not options.yes:
        _confirm(f"Move {config.name}?")
    done = controls.seek(config, {move.partition: move.to for move in moves}, operator())
    command.stdout.write(controls.outcome_of_seek(config, done=done))


def _confirm(question: str) -> None:
    if not sys.stdin.isatty():
        raise CommandError("Nothing was moved. Add --yes to go ahead.")
    try:
        answer = input(f"{question} [y/N] ")
    except EOFError:
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise CommandError("Nothing was moved.")
