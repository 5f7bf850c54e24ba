"""`handlers` and `asyncapi`, which describe what the project's code declares."""

import json
from argparse import ArgumentParser, Namespace

from eventbus.conf import get_connection
from eventbus.consumer.config import subscriber_configs
from eventbus.management.display import print_handlers
from eventbus.management.subcommands import Subcommand
from eventbus.operations.asyncapi import document


class HandlersCommand(Subcommand):
    """List the subscribers, with their topics, handlers and events. It needs no broker."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("subscribers", nargs="*", metavar="subscriber", help="default: all")

    def handle(self, options: Namespace) -> None:
        if configs := subscriber_configs(options.subscribers):
            print_handlers(self.stdout, configs)
        else:
            self.stdout.write("No installed app has a handlers.py that uses @handler.")


class AsyncApiCommand(Subcommand):
    """Print the events and handlers as an AsyncAPI 3 document, with JSON Schemas.

    Topics become channels, and each handler a receiving operation. The aggregates that the service
    publishes are those of --sends, or else of the setting PUBLISHES. It needs no broker.

        manage.py eventbus asyncapi --sends order > asyncapi.json
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--sends",
            action="append",
            default=[],
            metavar="AGGREGATE",
            help="an aggregate whose events this service publishes; may be repeated",
        )
        parser.add_argument(
            "--api-version", default="1.0.0", metavar="TEXT", help="the document's (default: 1.0.0)"
        )
        parser.add_argument("--connection", default="default", help="a key of EVENTBUS")

    def handle(self, options: Namespace) -> None:
        connection = get_connection(options.connection)
        sends = options.sends or connection.publishes or ()
        written = document(connection, version=options.api_version, sends=sends)
        self.stdout.write(json.dumps(written, indent=2))
