"""`tail`: a topic's events, as lines of text or of JSON."""

import contextlib
import json
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from django.core.management.base import CommandError
from django.utils import timezone

from eventbus.brokers.base import BrokerUnavailable
from eventbus.management.display import plain
from eventbus.management.subcommands import Subcommand
from eventbus.operations.actions import events
from eventbus.operations.actions.events import ShownEvent

_TIMEOUT = 15.0
_LOOK_EVERY = 0.5


class TailCommand(Subcommand):
    """Print a topic's latest events, decoded. No subscriber is moved."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("topic", help="a topic or an aggregate type")
        parser.add_argument("-n", "--count", type=int, default=10, metavar="N", help="default: 10")
        parser.add_argument("--key", metavar="ID", help="only this aggregate's events")
        parser.add_argument("-f", "--follow", action="store_true", help="go on until Ctrl-C")
        parser.add_argument(
            "--json", action="store_true", help="print a JSON object for each event"
        )
        parser.add_argument("--connection", help="an alias in EVENTBUS")

    def handle(self, options: Namespace) -> None:
        if not 0 <= options.count <= events.MOST_SEARCHED:
            raise CommandError(f"--count is {options.count}. Give 0 to {events.MOST_SEARCHED}.")
        try:
            self._print_events(options)
        except BrokenPipeError:
            # As after `| head`. What is still buffered would fail again when Python exits.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stdout.fileno())

    def _print_events(self, options: Namespace) -> None:
        def show(event: ShownEvent) -> None:
            self.stdout.write(_as_json(event) if options.json else _as_line(event))
            self.stdout.flush()

        source = events.source_named(options.topic, options.connection)
        follower = events.TopicFollower(source, options.key, _TIMEOUT) if options.follow else None
        if options.count:
            result = events.recent(source, options.count, options.key, _TIMEOUT)
            for event in reversed(result.events[: options.count]):
                if not (follower and follower.is_new(event)):
                    show(event)
            if result.silent:
                self.stderr.write(f"The broker cannot answer for {result.silent[0]}.")
            if result.ran_out_of_time and not result.searched:
                raise CommandError(f"Ran out of time before any record of {source.topic} was read.")
            if result.ran_out_of_time:
                self.stderr.write(f"Ran out of time after {result.searched:,} records.")
            elif len(result.events) < options.count and not result.complete:
                self.stderr.write(f"Only the last {result.searched:,} records were searched.")
            elif not (result.events or follower):
                state = "is empty" if options.key is None else f"has no event of {options.key}"
                self.stderr.write(plain(f"{source.topic} {state}."))
        if follower is not None:
            with contextlib.suppress(KeyboardInterrupt):
                self._follow(follower, show)

    def _follow(self, follower: events.TopicFollower, show: Callable[[ShownEvent], None]) -> None:
        complained = False
        while True:
            try:
                for event in follower.poll():
                    show(event)
                complained = False
            except BrokerUnavailable as error:
                if not complained:
                    self.stderr.write(f"{error} Still trying.")
                complained = True
            if follower.has_caught_up or complained:
                time.sleep(_LOOK_EVERY)


def _as_line(event: ShownEvent) -> str:
    record, at = event.record, event.written_at
    parts = [
        f"{timezone.localtime(at):%Y-%m-%d %H:%M:%S}" if at else "-",
        f"[{record.partition}]@{record.offset}",
        event.aggregate_id or "-",
        f"(unreadable: {event.problem})" if event.problem else event.type or "-",
        event.line,
    ]
    return plain("  ".join(parts).rstrip())


def _as_json(event: ShownEvent) -> str:
    record, at = event.record, event.written_at
    entry: dict[str, Any] = {
        "topic": record.topic,
        "partition": record.partition,
        "offset": record.offset,
        "time": at and at.isoformat(),
        "aggregate_id": event.aggregate_id,
        "type": event.type,
        "id": event.id,
        "headers": dict(event.headers),
        "problem": event.problem or None,
    }
    # Spliced in as it is, so that no number loses digits on the way.
    data = event.json() or json.dumps(event.text() or None)
    return f'{json.dumps(entry)[:-1]}, "data": {data}}}'
