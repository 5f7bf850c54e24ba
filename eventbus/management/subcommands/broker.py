"""Run the embedded broker, for development.

It serves Kafka's protocol at the address of an embedded:// URL, and keeps everything in memory.
"""

import asyncio
import signal
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand, CommandError

from eventbus.brokers.embedded.address import DEFAULT_URL, Address, address_of
from eventbus.brokers.embedded.cluster import PARTITIONS
from eventbus.brokers.embedded.server import serving
from eventbus.conf import get_connection

LIMITS = f"""\
It is for development only:
  - Nothing is saved. Events and consumers' progress are gone when it stops.
  - A partition keeps its newest 5 MiB. Older events are dropped, even if unhandled.
  - Topics appear on first use, with {PARTITIONS} partitions. No compaction, seek by time or login.
Ctrl-C stops it."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--connection", default="default", help="a key of EVENTBUS")


def run(command: BaseCommand, options: Namespace) -> None:
    connection = get_connection(options.connection)
    if connection.scheme != "embedded":
        raise CommandError(
            f'EVENTBUS["{connection.alias}"]["URL"] is a {connection.scheme}:// URL, which needs '
            f'no embedded broker. To develop on one, set it to "{DEFAULT_URL}".'
        )
    asyncio.run(_serve_until_signalled(command, address_of(connection)))


async def _serve_until_signalled(command: BaseCommand, address: Address) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with serving(address):
        command.stdout.write(f"The embedded broker is listening on {address}.\n{LIMITS}")
        command.stdout.flush()
        await signalled.wait()
    command.stdout.write("The embedded broker has stopped, and its events are gone.")
