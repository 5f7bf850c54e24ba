"""`schedules list` and `schedules cancel`."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from django.core.management.base import CommandError

from eventbus.conf import Connection, get_connection
from eventbus.management.display import plain, print_table
from eventbus.management.subcommands import Subcommand, log_of
from eventbus.operations.actions import schedules
from eventbus.operations.timeline.wording import moment
from eventbus.outbox.topics import schedule_topic
from eventbus.scheduler.pending import PendingSchedule, pending_schedules
from eventbus.text import counted

_ACTIONS = {
    "list": "show pending schedules, the soonest first",
    "cancel": "cancel a pending schedule, so that its event is never published",
}
_MOST_SHOWN = 200
_TIMEOUT = 600.0


class SchedulesCommand(Subcommand):
    """List the schedules that have yet to fire, or cancel one.

    Both read the schedule topics from their start, and need no running scheduler.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parsers = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        listing, cancel = (
            parsers.add_parser(name, help=text, description=f"{text.capitalize()}.")
            for name, text in _ACTIONS.items()
        )
        listing.add_argument("--key", metavar="ID", help="only this aggregate's")
        listing.add_argument("--id", help="only the schedule with this id")
        listing.add_argument("--json", action="store_true", help="print a JSON list")
        cancel.add_argument("id", help="as `list` shows it")
        cancel.add_argument("--topic", help="its schedule topic, if several have the id")
        for each in (listing, cancel):
            each.add_argument("--connection", default="default", help="an alias in EVENTBUS")

    def handle(self, options: Namespace) -> None:
        act = self._list if options.action == "list" else self._cancel
        act(get_connection(options.connection), options)

    def _list(self, connection: Connection, options: Namespace) -> None:
        only = schedules.having(id=options.id, key=options.key)
        most = None if options.json else _MOST_SHOWN
        scan = pending_schedules(connection, _TIMEOUT, only, most=most)
        if options.json:
            self.stdout.write(json.dumps(list(map(_as_json, scan.schedules)), indent=2))
        elif scan.schedules:
            titles = ("Due", "Id", "Event", "Aggregate", "Topic")
            print_table(self.stdout, titles, map(_as_row, scan.schedules))
            if scan.total > _MOST_SHOWN:
                self.stdout.write(f"And {scan.total - _MOST_SHOWN:,} more. --json lists them all.")
        else:
            self.stdout.write("No pending schedule matches." if only else "Nothing is scheduled.")
        if scan.cancelling:
            self.stderr.write(
                f"The outbox holds {counted(scan.cancelling, 'cancellation')}. Those schedules are "
                "not listed, but can still fire until a relay has run."
            )
        if not scan.is_complete:
            raise CommandError("Not all schedules could be read, so this list may be wrong.")

    def _cancel(self, connection: Connection, options: Namespace) -> None:
        topic = options.topic and _full_name(connection, options.topic)
        found = schedules.with_id(connection, options.id, topic, _TIMEOUT)
        if not found:
            problem = f'No pending schedule has the id "{options.id}".'
            raise CommandError(plain(f"{problem} It may have fired. See `schedules list`."))
        if len(topics := sorted({each.topic for each in found})) > 1:
            raise CommandError(f"That id is on {' and '.join(topics)}. Choose one with --topic.")
        for schedule in found:
            is_sent = schedules.cancel(schedule)
            summary, details, events = schedules.log_entry(schedule)
            log_of(connection).record(summary, details, events=events)
            self.stdout.write(plain(schedules.cancellation_notice(schedule, is_sent)))


def _full_name(connection: Connection, name: str) -> str:
    """It takes a schedule topic's name with or without the namespace."""
    return schedule_topic(connection, name.removeprefix(connection.prefixed(""))).name


def _as_row(schedule: PendingSchedule) -> tuple[str, ...]:
    event = schedule.event
    return (
        moment(schedule.at.timestamp()),
        schedule.id,
        event.type or "(unreadable)",
        f"{event.aggregate_type} {event.aggregate_id or '-'}",
        schedule.topic + (" (in the outbox)" if schedule.partition is None else ""),
    )


def _as_json(schedule: PendingSchedule) -> dict[str, Any]:
    event = schedule.event
    return {
        "id": schedule.id,
        "at": schedule.at.isoformat(),
        "type": event.type,
        "aggregate_type": event.aggregate_type,
        "aggregate_id": event.aggregate_id,
        "event_id": event.id,
        "schedule_topic": schedule.topic,
        "in_outbox": schedule.partition is None,
    }
