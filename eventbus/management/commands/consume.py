"""`manage.py consume`: builds the subscribers and the other services, and runs them."""

import contextlib
import dataclasses
import logging
import os
import sys
import threading
from argparse import ArgumentTypeError
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error

from eventbus.checks.database_load import database_load
from eventbus.conf import aliases, get_connection
from eventbus.consumer.config import SubscriberConfig, subscriber_configs
from eventbus.consumer.service import SubscriberService
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.management.children import run_as_child, run_children
from eventbus.management.display import print_handlers, progress_bars
from eventbus.management.services import (
    add_until_idle,
    default_logging,
    http_address,
    run_until_stopped,
    serve_http,
)
from eventbus.operations.actions.cutover.state import refuse_if_unfinished
from eventbus.operations.actions.retention import cleaners
from eventbus.operations.health.dead_letters import left_undone
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.operations.metrics.inspector import ProcessInspector
from eventbus.operations.reporting.monitor import Monitor
from eventbus.outbox.relay import relays
from eventbus.processes.garbage import tune_collector
from eventbus.processes.parent_connection import GAVE_UP, ParentConnection
from eventbus.processes.supervisor import Service
from eventbus.sagas.definition import declared_sagas
from eventbus.sagas.service import SagaService
from eventbus.scheduler.service import schedulers

logger = logging.getLogger("eventbus")

_EXIT_WITHIN = 5.0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


class Command(BaseCommand):
    help = (
        "Run the subscribers' handlers, the outbox relay and the scheduler. SIGTERM or Ctrl-C "
        "finishes what is running, commits and exits 0; a second one exits at once."
    )
    _owns_process = False

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("subscribers", nargs="*", metavar="subscriber", help="default: all")
        add_until_idle(parser, "everything is caught up and committed")
        parser.add_argument(
            "--concurrency",
            type=_count,
            metavar="N",
            help="give each subscriber N threads of its own, whatever it sets",
        )
        parser.add_argument(
            "--processes",
            type=_count,
            default=1,
            metavar="N",
            help="run N members of each group, for handlers that need the CPU",
        )
        parser.add_argument(
            "--reload", action="store_true", help="restart when the code changes, in development"
        )
        parser.add_argument(
            "--http",
            type=http_address,
            metavar="HOST:PORT",
            help="serve /metrics, /live and /ready",
        )
        parser.add_argument("--no-relay", action="store_true", help="do not send the outbox")
        parser.add_argument("--no-scheduler", action="store_true", help="do not fire schedules")

    def run_from_argv(self, argv: list[str]) -> None:
        """Changes process-wide settings, which it must not do under `call_command`."""
        self._owns_process = True
        tune_collector()
        status = 1
        try:
            super().run_from_argv(argv)
            status = 0
        except SystemExit as exit_request:
            status = exit_request.code if isinstance(exit_request.code, int) else 1
            raise
        finally:
            # Python waits at exit for a handler's own threads, however long they hang.
            deadline = threading.Timer(_EXIT_WITHIN, os._exit, [status])
            deadline.daemon = True
            deadline.start()

    def handle(self, *args: Any, **options: Any) -> None:
        parent = ParentConnection.inherited()
        has_children = parent is None and (options["processes"] > 1 or options["reload"])
        try:
            with default_logging(options["verbosity"]):
                configs = [
                    _with_concurrency(config, options["concurrency"])
                    for config in subscriber_configs(options["subscribers"])
                ]
                if parent is None:
                    refuse_if_unfinished()
                if not has_children:
                    self._consume(configs, options, parent)
                elif self._owns_process:
                    run_children(configs, options)
                else:
                    raise CommandError(
                        "--processes and --reload run the command line again, and call_command() "
                        "has none. Run `manage.py consume` as a process."
                    )
                if options["until_idle"] and parent is None:
                    self._print_dead_letters(configs)
        except (ConfigurationError, OperationRefused) as error:
            raise CommandError(str(error), returncode=GAVE_UP if parent else 1) from error

    def _consume(
        self,
        configs: list[SubscriberConfig],
        options: dict[str, Any],
        parent: ParentConnection | None,
    ) -> None:
        others: list[Service] = [*cleaners()]
        names = {config.name for config in configs}
        others += [SagaService(saga) for saga in declared_sagas() if saga.name in names]
        if not options["no_relay"]:
            others += relays()
        if not options["no_scheduler"]:
            others += schedulers()
        if parent is None or parent.number == 1:
            self._print_handlers(configs, options["verbosity"])
            _warn_of_memory_brokers()
        subscribers = [SubscriberService(config) for config in configs]
        others.append(Monitor(subscribers, elsewhere=subscriber_configs()))
        services = [*subscribers, *others]
        if parent is not None:
            run_as_child(parent, subscribers, services)
            return
        shows_bars = options["until_idle"] and options["verbosity"] and sys.stderr.isatty()
        with (
            serve_http(options["http"], ProcessInspector(subscribers)),
            progress_bars(subscribers) if shows_bars else contextlib.nullcontext(),
        ):
            run_until_stopped(services, until_idle=options["until_idle"])

    def _print_dead_letters(self, configs: list[SubscriberConfig]) -> None:
        """Idle does not mean that every event has been handled."""
        with contextlib.suppress(Error):
            for line in left_undone(configs):
                self.stderr.write(line)

    def _print_handlers(self, configs: list[SubscriberConfig], verbosity: int) -> None:
        if not configs:
            self.stderr.write(
                "No handlers were found. Put functions decorated with @handler in an installed "
                "app's handlers.py."
            )
        elif verbosity:
            print_handlers(self.stdout, configs)
            self.stdout.write(str(database_load(configs)))
            self.stdout.flush()


def _warn_of_memory_brokers() -> None:
    for connection in map(get_connection, aliases()):
        if connection.scheme == "memory" and connection.backend is None:
            logger.warning(
                "%s is memory://, which forgets every event and schedule when this process ends. "
                'To keep them, use "database://".',
                connection.setting("URL"),
            )


def _with_concurrency(config: SubscriberConfig, concurrency: int | None) -> SubscriberConfig:
    if concurrency is None:
        return config
    subscriber = SubscriberOptions(**{**vars(config.subscriber), "concurrency": concurrency})
    topics = {
        topic: [dataclasses.replace(each, subscriber=subscriber) for each in handlers]
        for topic, handlers in config.topics.items()
    }
    return dataclasses.replace(config, subscriber=subscriber, topics=topics)
