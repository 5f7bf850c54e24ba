"""`rerun` and `rebuild`."""

import time
from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from eventbus.consumer.config import SubscriberConfig
from eventbus.management.display import plain, print_table
from eventbus.management.subcommands import Subcommand, confirm, log_of
from eventbus.operations.actions import rebuilds, reruns
from eventbus.operations.actions.repair_requests import shown_time
from eventbus.operations.actions.reruns import RerunTarget
from eventbus.operations.health.gathering import subscriber_snapshots
from eventbus.operations.health.subscribers import subscriber_named
from eventbus.text import counted

_LOOK_EVERY = 1.0
_TIMEOUT = 10.0


class RerunCommand(Subcommand):
    """Run one handler again over one aggregate's events, in order and past dedupe.

    It shows the events, and asks before it acts. The consumer that owns the aggregate runs them,
    ahead of its new events: a running one within seconds, or else the next one started.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("handler", help="as `eventbus handlers` lists it, or its last part")
        parser.add_argument("--key", required=True, metavar="ID", help="the aggregate's id")
        parser.add_argument("--subscriber", metavar="NAME", help="if several have such a handler")
        text = "how long to read the topic, from its end back (default: 60)"
        parser.add_argument("--read-for", type=float, default=60, metavar="SECONDS", help=text)
        instead = parser.add_mutually_exclusive_group()
        instead.add_argument("--dry-run", action="store_true", help="only show what would happen")
        instead.add_argument("--cancel", action="store_true", help="drop one that is still waiting")
        parser.add_argument("--yes", action="store_true", help="do not ask")

    def handle(self, options: Namespace) -> None:
        config, handler = reruns.handler_named(options.handler, options.subscriber)
        target, log = RerunTarget(config, handler, options.key), log_of(config.connection)
        if options.cancel:
            if not reruns.cancel(target, log):
                raise CommandError("No such rerun is waiting.")
            self.stdout.write("The rerun is cancelled.")
            return
        if not options.read_for >= 0:
            raise CommandError("--read-for is a number of seconds, from 0 up.")
        found = reruns.preview(target, options.read_for)
        reach = found.reach + (" --read-for gives it longer." if found.ran_out_of_time else "")
        if not found.events:
            raise CommandError(
                f"{handler} takes no event of {options.key!r} that was found. {reach}"
            )
        rows = [
            (
                e.topic,
                e.partition,
                e.offset,
                e.written_at and shown_time(e.written_at),
                e.type,
                e.id,
            )
            for e in found.events
        ]
        print_table(self.stdout, ("Topic", "Partition", "Offset", "Written", "Event", "Id"), rows)
        self.stdout.write(
            f"\n{plain(options.key)} has {counted(len(rows), 'event')} for {handler}."
        )
        self.stdout.write(reach)
        for warning in found.warnings:
            self.stdout.write(f"! {warning}")
        if options.dry_run:
            return
        if not options.yes:
            confirm("Run them again, past dedupe?", "Nothing was rerun.")
        self.stdout.write(reruns.rerun(target, found.events, found.last_logged, log))


class RebuildCommand(Subcommand):
    """Run a subscriber over its topics from the start, past dedupe.

    It shows what that repeats, and asks before it acts. The subscriber's consumers do the work, and
    may keep running. On a terminal it then shows their progress; Ctrl-C ends only that.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("subscriber", help="as `eventbus handlers` lists it")
        instead = parser.add_mutually_exclusive_group()
        instead.add_argument("--dry-run", action="store_true", help="only show what would happen")
        instead.add_argument("--status", action="store_true", help="show the latest one's progress")
        instead.add_argument("--cancel", action="store_true", help="drop one that has not started")
        text = "show its progress until it has finished; exit 1 if nothing is running it"
        parser.add_argument("--wait", action="store_true", help=text)
        parser.add_argument("--yes", action="store_true", help="do not ask")

    def handle(self, options: Namespace) -> None:
        config = subscriber_named(options.subscriber)
        if options.cancel:
            if not (count := rebuilds.cancel(config, log_of(config.connection))):
                raise CommandError(f"No rebuild of {config.name} is waiting. To end one, seek.")
            self.stdout.write(f"The rebuild is cancelled for {counted(count, 'partition')}.")
        elif options.status:
            self._show_progress(config, follows=options.wait, must_finish=options.wait)
        else:
            self._start(config, options)

    def _start(self, config: SubscriberConfig, options: Namespace) -> None:
        found = rebuilds.preview(config)
        rows = [(*each.partition, each.start, each.end, each.size) for each in found.partitions]
        print_table(self.stdout, ("Topic", "Partition", "From", "To", "Events"), rows)
        self.stdout.write(f"\n{found.effect}")
        for warning in found.warnings:
            self.stdout.write(f"! {warning}")
        if options.dry_run:
            return
        if not options.yes:
            confirm(f"Rebuild {config.name}?", "Nothing was rebuilt.")
        self.stdout.write(rebuilds.rebuild(config, found, log_of(config.connection)))
        hint = f"`eventbus rebuild {config.name} --status` shows its progress."
        if not (options.wait or self.stdout.isatty()):
            self.stdout.write(hint)
            return
        try:
            self._show_progress(config, follows=True, must_finish=options.wait)
        except KeyboardInterrupt:
            self.stdout.write(f"The rebuild goes on. {hint}")

    def _show_progress(self, config: SubscriberConfig, *, follows: bool, must_finish: bool) -> None:
        shown = None
        while True:
            (snapshot,) = subscriber_snapshots([config], _TIMEOUT)
            if error := snapshot.database_error or snapshot.broker_error:
                raise CommandError(f"The rebuild's progress is not known. {error}")
            if (progress := rebuilds.progress(snapshot)) is None:
                raise CommandError(f"{config.name} has no rebuild since it was last moved.")
            if progress.text != shown:
                self.stdout.write(shown := progress.text)
                self.stdout.flush()
            if progress.stage == "finished" or not follows:
                return
            if not snapshot.reports or snapshot.controls.pause_of(None):
                if must_finish:
                    raise CommandError(
                        f"{config.name} is paused or has no consumer. The rebuild waits."
                    )
                return
            time.sleep(_LOOK_EVERY)
