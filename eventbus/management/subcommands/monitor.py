"""`monitor`, which keeps the metrics and the charts going when no consumer does."""

from argparse import ArgumentParser, Namespace

from eventbus.consumer.config import subscriber_configs
from eventbus.management.services import (
    default_logging,
    http_address,
    run_until_stopped,
    serve_http,
)
from eventbus.management.subcommands import Subcommand
from eventbus.operations.metrics.inspector import ProcessInspector
from eventbus.operations.reporting.monitor import Monitor


class MonitorCommand(Subcommand):
    """Sample every subscriber's lag, and serve it as metrics, until SIGTERM or Ctrl-C.

    `consume` does this too. Run this beside it, so that the alerts can still say what has stopped,
    and how much is waiting, when every consumer is dead. It handles no event.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        text = "serve /metrics, /live and /ready here"
        parser.add_argument("--http", type=http_address, metavar="HOST:PORT", help=text)

    def handle(self, options: Namespace) -> None:
        configs = subscriber_configs()
        self.stdout.write("The monitor is running.")
        self.stdout.flush()
        inspector = ProcessInspector([], watched=configs)
        with default_logging(options.verbosity), serve_http(options.http, inspector):
            run_until_stopped([Monitor([], elsewhere=configs)], until_idle=False)
