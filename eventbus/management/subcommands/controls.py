"""`pause`, `resume` and `seek`."""

import getpass
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime

from django.core.management.base import CommandError
from django.utils import timezone

from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition
from eventbus.management.display import print_table
from eventbus.management.subcommands import Subcommand, confirm, log_of
from eventbus.operations.actions import controls
from eventbus.operations.health.subscribers import subscriber_named
from eventbus.operations.reporting.controls import target_name
from eventbus.text import counted


class _ControlCommand(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("subscriber", help="as `eventbus handlers` lists it")
        parser.add_argument("--partition", type=int, metavar="N", help="only this partition")
        parser.add_argument("--topic", help="which topic, if the subscriber reads several")


class PauseCommand(_ControlCommand):
    """Stop a subscriber, or one of its partitions, from starting events.

    What is running finishes. The pause lasts, through restarts, until `eventbus resume`.
    """

    def handle(self, options: Namespace) -> None:
        config, partition = _target(options)
        changed = controls.pause(config, partition, _operator_name())
        if changed:
            _log(config, f"Paused {target_name(config.name, partition)}")
        state = "is paused" if changed else "was paused already"
        self.stdout.write(f"{target_name(config.name, partition)} {state}.")


class ResumeCommand(_ControlCommand):
    """End the pause of a partition, or every pause of a subscriber."""

    def handle(self, options: Namespace) -> None:
        config, partition = _target(options)
        if changed := controls.resume(config, partition):
            _log(config, f"Resumed {target_name(config.name, partition)}")
        state = "is resumed" if changed else "was not paused"
        self.stdout.write(f"{target_name(config.name, partition)} {state}.")


class SeekCommand(_ControlCommand):
    """Move a subscriber to an offset or a time, to handle events again or to skip them.

    It shows how many events that repeats or skips, and asks before it acts. Consumers may keep
    running.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        to = parser.add_mutually_exclusive_group(required=True)
        to.add_argument("--offset", type=int, dest="to", metavar="N", help="of one partition")
        text = "ISO 8601; by default in TIME_ZONE"
        to.add_argument("--time", type=_time, dest="to", metavar="TIME", help=text)
        ends = {"earliest": "the oldest event kept", "latest": "past the newest event"}
        for end, text in ends.items():
            to.add_argument(f"--{end}", action="store_const", const=end, dest="to", help=text)
        to.add_argument("--cancel", action="store_true", help="drop seeks that are still waiting")
        parser.add_argument("--dry-run", action="store_true", help="only show what would happen")
        parser.add_argument("--yes", action="store_true", help="do not ask")

    def handle(self, options: Namespace) -> None:
        config = subscriber_named(options.subscriber)
        if options.cancel:
            if options.dry_run or options.topic is not None or options.partition is not None:
                raise CommandError("--cancel drops all of a subscriber's seeks, so give it alone.")
            if count := controls.cancel_seeks(config):
                _log(config, f"Dropped the waiting seek of {config.name}")
            self.stdout.write(f"Cancelled {counted(count, 'waiting seek')}.")
            return
        moves = controls.preview_seek(config, options.to, options.topic, options.partition)
        print_table(
            self.stdout,
            ("Topic", "Partition", "From", "To", "Repeated", "Skipped"),
            [(*move.partition, move.now, move.to, move.repeats, move.skips) for move in moves],
        )
        self.stdout.write(f"\n{controls.effect_of(moves)}")
        if warning := controls.seek_warning(config, moves):
            self.stdout.write(warning)
        if options.dry_run:
            return
        if not options.yes:
            confirm(f"Move {config.name}?")
        outcome = controls.seek_as_previewed(config, moves, _operator_name())
        if outcome.details:
            _log(config, f"Moved {config.name}", outcome.details)
        self.stdout.write(outcome.message)


def _target(options: Namespace) -> tuple[SubscriberConfig, Partition | None]:
    config = subscriber_named(options.subscriber)
    if options.partition is not None:
        return config, Partition(controls.topic_named(config, options.topic), options.partition)
    if options.topic is not None:
        raise CommandError("--topic needs --partition. Without both, it is the whole subscriber.")
    return config, None


def _log(config: SubscriberConfig, summary: str, details: str = "") -> None:
    log_of(config.connection).record(summary, details, config.name)


def _operator_name() -> str:
    try:
        return f"{getpass.getuser()} (command line)"
    except (KeyError, OSError):
        return "the command line"


def _time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a time like 2030-01-31T09:00Z") from None
    return time if time.tzinfo else timezone.make_aware(time)
