"""`manage.py consume`."""

import contextlib
import dataclasses
import gc
import os
import sys
import threading
from argparse import ArgumentTypeError
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from eventbus.declare.errors import Mistake
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.management.display import print_handlers, progress_bars
from eventbus.management.services import add_service_arguments, default_logging, run_until_stopped
from eventbus.publishing.relay import relays
from eventbus.runtime.plan import Plan, plans
from eventbus.runtime.service import SubscriberService
from eventbus.runtime.supervisor import Service
from eventbus.scheduling.scheduler import schedulers

_EXIT_WITHIN = 5.0
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


class Command(BaseCommand):
    help = (
        "Run the subscribers' handlers, the outbox relay and the scheduler. SIGTERM or Ctrl-C "
        "finishes what is running, commits and exits 0; a second one exits at once."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("subscribers", nargs="*", metavar="subscriber", help="default: all")
        add_service_arguments(parser, idle="everything is caught up and committed")
        parser.add_argument(
            "--concurrency",
            type=_count,
            metavar="N",
            help="threads for each subscriber, in place of its own setting",
        )
        parser.add_argument("--no-relay", action="store_true", help="do not send the outbox")
        parser.add_argument("--no-scheduler", action="store_true", help="do not fire schedules")

    def run_from_argv(self, argv: list[str]) -> None:
        """The process is ours here, which it is not under `call_command`."""
        # What Django has loaded stays for good, and events hold no cycles worth looking for.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        status = 1
        try:
            super().run_from_argv(argv)
            status = 0
        finally:
            # Python waits at exit for a handler's own threads, however long they hang.
            deadline = threading.Timer(_EXIT_WITHIN, os._exit, [status])
            deadline.daemon = True
            deadline.start()

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            with default_logging(options["verbosity"]):
                self._consume(options)
        except Mistake as mistake:
            raise CommandError(str(mistake)) from mistake

    def _consume(self, options: dict[str, Any]) -> None:
        chosen = [
            _with_concurrency(p, options["concurrency"]) for p in plans(options["subscribers"])
        ]
        others: list[Service] = [] if options["no_relay"] else relays()
        others += [] if options["no_scheduler"] else schedulers()
        if not chosen:
            self.stderr.write(
                "No handlers were found. Put functions decorated with @handler in an installed "
                "app's handlers.py."
            )
        elif options["verbosity"]:
            print_handlers(self, chosen)
        subscribers = [SubscriberService(plan) for plan in chosen]
        shows_bars = options["until_idle"] and options["verbosity"] and sys.stderr.isatty()
        with progress_bars(subscribers) if shows_bars else contextlib.nullcontext():
            run_until_stopped([*subscribers, *others], until_idle=options["until_idle"])


def _with_concurrency(plan: Plan, concurrency: int | None) -> Plan:
    if concurrency is None:
        return plan
    subscriber = SubscriberOptions(**{**vars(plan.subscriber), "concurrency": concurrency})
    return dataclasses.replace(plan, subscriber=subscriber)
