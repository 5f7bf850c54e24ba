"""`log`, and `discarded list`, `show` and `restore`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from django.core.management.base import CommandError, OutputWrapper
from django.db.models import BigIntegerField, QuerySet

from eventbus.conf import get_connection
from eventbus.management.display import plain, print_diff, print_json_list, print_table
from eventbus.management.subcommands import Subcommand, log_of
from eventbus.models import AffectedEvent, OperatorAction
from eventbus.operations import action_log
from eventbus.operations.actions import copies, edits, restores
from eventbus.operations.actions.repair_requests import shown_time
from eventbus.text import counted, printable

_MOST_SHOWN = 200
_EVENTS_A_ROW = 3
_TIMEOUT = 10.0
_EVENT_FIELDS = ("aggregate_id", "event_id", "event_type", "handler")


class LogCommand(Subcommand):
    """Show what operators have done, in the console and with commands, newest first."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", nargs="?", type=int, help="show this entry with its events")
        text = "only for this aggregate id, event id, subscriber or operator"
        parser.add_argument("--key", default="", metavar="ID", help=text)
        parser.add_argument("-n", type=int, default=50, metavar="N", help="how many (default: 50)")
        parser.add_argument("--json", action="store_true", help="print a JSON list, with events")
        parser.add_argument("--connection", default="default", help="an alias in EVENTBUS")

    def handle(self, options: Namespace) -> None:
        if not 0 < options.n <= 10_000:
            raise CommandError("-n is a number from 1 to 10000.")
        self._connection = connection = get_connection(options.connection)
        entries = action_log.entries(connection, options.key)
        if options.id is not None:
            entries = entries.filter(pk=_in_range(options.id))
        actions = list(entries[: options.n])
        if options.id is not None and not actions:
            raise CommandError(f"The log has no entry {options.id}.")
        if options.json:
            print_json_list(self.stdout, map(self._as_json, actions))
        elif options.id is not None:
            self._print_entry(actions[0])
        elif actions:
            self._print_entries(actions)
            if len(actions) == options.n and (more := entries.count() - options.n):
                self.stdout.write(f"And {more:,} older. -n shows more.")
        else:
            self.stdout.write("No action matches." if options.key else "The log is empty.")

    def _events(self, action: OperatorAction) -> QuerySet[AffectedEvent]:
        events = AffectedEvent.objects.using(self._connection.database)
        return events.filter(action_id=action.pk).order_by("pk")

    def _as_json(self, action: OperatorAction) -> dict[str, Any]:
        names = ("id", "at", "by", "via", "subscriber", "summary", "details")
        events = list(self._events(action).values(*_EVENT_FIELDS))
        return {name: getattr(action, name) for name in names} | {"events": events}

    def _print_entries(self, actions: list[OperatorAction]) -> None:
        samples = action_log.samples(actions, self._connection.database, _EVENTS_A_ROW)
        rows = []
        for each in actions:
            first, total = samples.get(each.pk, ([], 0))
            keys = ", ".join(dict.fromkeys(event.aggregate_id for event in first))
            keys += ", ..." if total > len(first) else ""
            who = f"{each.by} ({each.via})"
            rows.append((str(each.pk), shown_time(each.at), who, each.summary, total or None, keys))
        print_table(self.stdout, ("Id", "When", "Who", "Action", "Events", "Aggregates"), rows)

    def _print_entry(self, action: OperatorAction) -> None:
        heading = f"{action.summary}, at {shown_time(action.at)}, by {action.by} ({action.via})."
        self.stdout.write(plain(f"{heading} {action.details}".strip()))
        events = self._events(action)
        if rows := list(events.values_list(*_EVENT_FIELDS)[:_MOST_SHOWN]):
            print_table(self.stdout, ("Aggregate", "Event id", "Event", "Handler"), rows)
        _print_rest(self.stdout, events)
        for event in events.filter(edited_data__isnull=False):
            print_diff(self.stdout, edits.logged_diff(event, self._connection, _TIMEOUT))


class DiscardedCommand(Subcommand):
    """List, read or restore the dead letters and outbox events discarded in the last 7 days.

    A restored dead letter returns to the list, to be replayed. A restored outbox event is sent.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("action", choices=["list", "show", "restore"])
        parser.add_argument("ids", nargs="*", type=int, metavar="id", help="as `list` shows it")
        parser.add_argument("--key", metavar="ID", help="only this aggregate id or event id")
        parser.add_argument("--entry", type=int, metavar="N", help="only of this entry of the log")
        parser.add_argument("--json", action="store_true", help="print a JSON list, with data")
        parser.add_argument("--connection", default="default", help="an alias in EVENTBUS")

    def handle(self, options: Namespace) -> None:
        self._connection = connection = get_connection(options.connection)
        events = everything = restores.restorable(connection).order_by("pk")
        if options.ids:
            events = events.filter(pk__in=list(map(_in_range, options.ids)))
            if unknown := set(options.ids) - set(events.values_list("pk", flat=True)):
                raise CommandError(f"No event that can be restored has the id {min(unknown)}.")
        if options.key is not None:
            events = events.filter(action_log.naming(printable(options.key, 255)))
        if options.entry is not None:
            events = events.filter(action_id=_in_range(options.entry))
        if options.action != "list" and events is everything:
            raise CommandError(f"Say what to {options.action}: ids, --key or --entry.")
        if options.action == "restore":
            if not (outcome := restores.restore(events, log_of(connection))):
                raise CommandError("Nothing matches. `eventbus discarded list` shows what can.")
            self.stdout.write(outcome)
        elif options.json:
            print_json_list(self.stdout, map(self._as_json, events.iterator(100)))
        elif not events.exists():
            self.stdout.write("No discarded event matches.")
        elif options.action == "show":
            self._show(events)
        else:
            self._list(events)

    def _list(self, events: QuerySet[AffectedEvent]) -> None:
        found = events.values_list("pk", "action_id", *_EVENT_FIELDS, "restorable_until")
        rows = [
            (str(pk), str(entry), *texts, shown_time(until))
            for pk, entry, *texts, until in found[:_MOST_SHOWN]
        ]
        titles = ("Id", "Entry", "Aggregate", "Event id", "Event", "Handler", "Kept until")
        print_table(self.stdout, titles, rows)
        _print_rest(self.stdout, events)

    def _show(self, events: QuerySet[AffectedEvent]) -> None:
        for event in events.iterator(100):
            if row := copies.row_of(event):
                title = f"{event.pk}: {event.event_type} of {event.aggregate_id}. {row.error}"
                text = copies.shown_event(row, self._connection, _TIMEOUT).text()
                self.stdout.write("\n".join(map(plain, [title, *text.split("\n")])))

    def _as_json(self, event: AffectedEvent) -> dict[str, Any]:
        found = {name: getattr(event, name) for name in ("id", *_EVENT_FIELDS, "restorable_until")}
        if row := copies.row_of(event):
            data = copies.shown_event(row, self._connection, _TIMEOUT).data
            found |= {"error": row.error, "data": edits.as_text(data or b"")}
        return found | {"entry": event.action_id}


def _in_range(id: int) -> int:
    """An id that no database could compare becomes one that matches nothing."""
    return id if abs(id) <= BigIntegerField.MAX_BIGINT else -1


def _print_rest(stdout: OutputWrapper, events: QuerySet[AffectedEvent]) -> None:
    if (more := events.count() - _MOST_SHOWN) > 0:
        stdout.write(f"And {counted(more, 'more event')}. --json lists them all.")
