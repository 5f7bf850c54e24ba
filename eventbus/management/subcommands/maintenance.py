"""`prune` and `forget`, which clear what consumers have recorded in the database."""

from argparse import ArgumentParser, Namespace
from datetime import timedelta

from django.core.management.base import CommandError
from django.utils import timezone

from eventbus.conf import aliases, get_connection
from eventbus.management.subcommands import Subcommand, log_of
from eventbus.operations import action_log
from eventbus.operations.actions.retention import forget_offsets
from eventbus.operations.actions.sagas import prune_sagas
from eventbus.sagas.definition import declared_sagas
from eventbus.store import inbox, known_handlers
from eventbus.text import counted

_MOST_DAYS = 36_500


class PruneCommand(Subcommand):
    """Delete old inbox rows, in small batches.

    An event that comes again after its row is gone is handled again, so keep rows for longer than
    any rewind or replay that you may want. Run this daily.

    It also clears what has expired from the action log, as a running `consume` does every hour.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--days", type=float, default=30, help="keep this many (default: 30)")
        parser.add_argument(
            "--sagas",
            action="store_true",
            help="also delete the sagas that finished before then, with their history",
        )

    def handle(self, options: Namespace) -> None:
        if not 0 <= options.days <= _MOST_DAYS:
            raise CommandError(f"--days is {options.days:g}. Give a number from 0 to {_MOST_DAYS}.")
        before = timezone.now() - timedelta(days=options.days)
        databases = {get_connection(alias).database for alias in aliases()}
        databases |= {saga.database for saga in declared_sagas()}
        deleted = sum(count for database in databases for count in inbox.prune(before, database))
        for database in databases:
            action_log.prune(database)
        summary = f"Deleted {deleted:,} inbox rows older than {options.days:g} days"
        if deleted:
            log_of(get_connection(aliases()[0])).record(summary)
        self.stdout.write(f"{summary}.")
        for saga in declared_sagas() if options.sagas else ():
            deleted = prune_sagas(saga, before)
            summary = f"Deleted {counted(deleted, 'finished saga')} of {saga.name}"
            if deleted:
                log_of(saga.connection).record(summary, subscriber=saga.name)
            self.stdout.write(f"{summary}.")


class ForgetCommand(Subcommand):
    """Let a subscriber's former handlers start afresh in another subscriber.

    `consume` refuses a handler that has moved, since it would repeat or miss events. Run this if
    that is what you want. It deletes no dead letter or inbox row.

    On the database broker it also deletes the subscriber's offsets in the topics that it no longer
    reads, so that retention stops keeping events for it. --handler leaves them.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("subscriber", help="the one that had the handlers")
        parser.add_argument("--handler", metavar="NAME", help="only this one")

    def handle(self, options: Namespace) -> None:
        names: set[str] = set()
        for connection in map(get_connection, aliases()):
            names.update(known_handlers.forget(connection, options.subscriber, options.handler))
        topics = [] if options.handler else forget_offsets(options.subscriber)
        if not (names or topics):
            which = f'a handler named "{options.handler}"' if options.handler else "any handler"
            raise CommandError(f'No subscriber named "{options.subscriber}" has run {which}.')
        details = f"It applies to: {', '.join([*sorted(names), *topics])}."
        log_of(get_connection(aliases()[0])).record(
            f"Forgot former handlers of {options.subscriber}", details, options.subscriber
        )
        if topics:
            self.stdout.write(f"The log no longer keeps events for it in: {', '.join(topics)}.")
        if names:
            self.stdout.write(f"These may now start afresh elsewhere: {', '.join(sorted(names))}.")
