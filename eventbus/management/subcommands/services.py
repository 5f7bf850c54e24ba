"""`relay`, `scheduler` and `broker`, which run until they are stopped."""

import asyncio
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from django.core.management.base import CommandError, OutputWrapper

from eventbus.brokers.embedded import DEFAULT_URL, address_of
from eventbus.brokers.embedded.cluster import PARTITIONS
from eventbus.brokers.embedded.server import serving
from eventbus.conf import Connection, aliases, get_connection
from eventbus.declare.errors import suggest
from eventbus.management.services import add_until_idle, default_logging, run_until_stopped
from eventbus.management.subcommands import Subcommand
from eventbus.operations.actions.cutover.state import refuse_if_unfinished
from eventbus.outbox.relay import relays
from eventbus.outbox.topics import schedule_topics
from eventbus.processes.supervisor import Service
from eventbus.scheduler.database import set_paused
from eventbus.scheduler.service import Scheduler

_BROKER_LIMITS = f"""\
It is for development only:
  - Nothing is saved. Events and consumers' progress are gone when it stops.
  - A partition keeps its newest 5 MiB. Older events are dropped, even if unhandled.
  - Topics appear on first use, with {PARTITIONS} partitions. No compaction, seek by time or login.
Ctrl-C stops it."""


class RelayCommand(Subcommand):
    """Send the outbox's events to the broker, until SIGTERM or Ctrl-C.

    `consume` does this too, unless it is given --no-relay. Any number may run: one sends, and the
    others stand by.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_until_idle(parser, "the outbox is empty")

    def handle(self, options: Namespace) -> None:
        _run(self.stdout, relays(), options)


class SchedulerCommand(Subcommand):
    """Publish scheduled events when they are due, until SIGTERM or Ctrl-C.

    `consume` does this too, unless it is given --no-scheduler. Any number may run: they share the
    partitions of each schedule topic. --pause and --resume tell all of them, and exit.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        text = "default: every schedule topic"
        parser.add_argument("topics", nargs="*", metavar="topic", help=text)
        add_until_idle(parser, "everything that is due has fired")
        switch = parser.add_mutually_exclusive_group()
        switch.add_argument("--pause", action="store_true", help="fire nothing until --resume")
        switch.add_argument("--resume", action="store_true", help="fire again, the overdue first")

    def handle(self, options: Namespace) -> None:
        known = [
            (connection, name)
            for connection in map(get_connection, aliases())
            for name in schedule_topics(connection)
        ]
        names = [name for _, name in known]
        for name in options.topics:
            if name not in names:
                raise CommandError(f'There is no schedule topic "{name}". {suggest(name, names)}')
        wanted = options.topics or names
        chosen = [(connection, name) for connection, name in known if name in wanted]
        if not (options.pause or options.resume):
            _run(self.stdout, [Scheduler(connection, name) for connection, name in chosen], options)
            return
        for connection, name in chosen:
            topic = schedule_topics(connection)[name]
            set_paused(connection, topic, options.pause)
            self.stdout.write(f'{"Paused" if options.pause else "Resumed"} "{topic.name}".')


class BrokerCommand(Subcommand):
    """Run the embedded broker, for development.

    It serves Kafka's protocol at the address of an embedded:// URL, and keeps everything in memory.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--connection", default="default", help="a key of EVENTBUS")

    def handle(self, options: Namespace) -> None:
        connection = get_connection(options.connection)
        if connection.scheme != "embedded":
            raise CommandError(
                f'EVENTBUS["{connection.alias}"]["URL"] is a {connection.scheme}:// URL, which '
                f'needs no embedded broker. To develop on one, set it to "{DEFAULT_URL}".'
            )
        asyncio.run(self._serve_until_signalled(connection))

    async def _serve_until_signalled(self, connection: Connection) -> None:
        address, signalled = address_of(connection), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        async with serving(address):
            self.stdout.write(f"The embedded broker is listening on {address}.\n{_BROKER_LIMITS}")
            self.stdout.flush()
            await signalled.wait()
        self.stdout.write("The embedded broker has stopped, and its events are gone.")


def _run(stdout: OutputWrapper, services: Sequence[Service], options: Namespace) -> None:
    refuse_if_unfinished()
    for service in services:
        stdout.write(f"{service.name} is running.")
    stdout.flush()
    with default_logging(options.verbosity):
        run_until_stopped(services, until_idle=options.until_idle)
