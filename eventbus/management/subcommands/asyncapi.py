"""Print the events and handlers as an AsyncAPI 3 document, with JSON Schemas.

Topics become channels, and each handler a receiving operation. Nothing declares what a service
publishes, so name those aggregates with --sends. It needs no broker.

    manage.py eventbus asyncapi --sends order > asyncapi.json
"""

import json
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand

from eventbus.conf import get_connection
from eventbus.operations.asyncapi import document


def add_arguments(parser: ArgumentParser) -> None:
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


def run(command: BaseCommand, options: Namespace) -> None:
    connection = get_connection(options.connection)
    written = document(connection, version=options.api_version, sends=options.sends)
    command.stdout.write(json.dumps(written, indent=2))
