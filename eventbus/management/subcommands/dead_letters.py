"""`dead-letters list`, `replay` and `discard`."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from django.core.management.base import CommandError, OutputWrapper
from django.db.models import BigIntegerField, QuerySet

from eventbus.conf import get_connection
from eventbus.management.display import print_table
from eventbus.management.subcommands import Subcommand, log_of
from eventbus.models import DeadLetter
from eventbus.operations.actions import dead_letters as actions
from eventbus.operations.health import dead_letters
from eventbus.text import counted

_ACTIONS = {
    "list": "show dead letters, and the events held behind them",
    "replay": "run dead letters again, each followed by the events held behind it",
    "discard": "drop dead letters for good, and release the events held behind them",
}
_MOST_SHOWN = 200
_FIELDS = [
    "id", "subscriber", "handler", "aggregate_id", "event_type", "event_id",
    "topic", "partition", "offset", "attempts", "error",
]  # fmt: skip


class DeadLettersCommand(Subcommand):
    """List, replay or discard deliveries that failed for good.

    Replays and discards take effect in a running consumer within seconds, or in the next one
    started.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parsers = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        for name, text in _ACTIONS.items():
            action = parsers.add_parser(name, help=text, description=f"{text.capitalize()}.")
            action.add_argument("ids", nargs="*", type=int, metavar="id", help="as `list` shows it")
            action.add_argument("--subscriber", metavar="NAME", help="only this subscriber's")
            action.add_argument("--key", metavar="ID", help="only this aggregate's")
            action.add_argument("--all", action="store_true", help="every one")
            action.add_argument("--connection", default="default", help="an alias in EVENTBUS")
            if name == "list":
                action.add_argument("--json", action="store_true", help="print a JSON list")

    def handle(self, options: Namespace) -> None:
        for wanted in options.ids:
            if abs(wanted) > BigIntegerField.MAX_BIGINT:
                raise _unknown(wanted)
        narrowed = bool(options.ids) or options.subscriber is not None or options.key is not None
        rows = dead_letters.stored(
            options.connection, ids=options.ids, subscriber=options.subscriber, key=options.key
        )
        if options.action == "list":
            self._list(rows, options, narrowed)
        else:
            self._change(rows, options, narrowed)
        if not narrowed:
            output = self.stderr if options.action == "list" and options.json else self.stdout
            _print_orphans(output, options.connection)

    def _list(self, rows: QuerySet[DeadLetter], options: Namespace, narrowed: bool) -> None:
        rows = rows.only(*_FIELDS, "state", "failed_at").order_by(
            "subscriber", "topic", "partition", "aggregate_id", "offset", "index", "step"
        )
        if options.json:
            self._print_json(rows)
        elif rows.exists():
            self._print_table(rows)
        else:
            text = "No dead letter matches." if narrowed else "There are no dead letters."
            self.stdout.write(text)

    def _change(self, rows: QuerySet[DeadLetter], options: Namespace, narrowed: bool) -> None:
        if not (narrowed or options.all):
            raise CommandError(f"Say what to {options.action}: ids, --subscriber, --key or --all.")
        _check_ids(options.ids, rows)
        log = log_of(get_connection(options.connection))
        if options.action == "replay":
            for subscriber, handler in actions.without_handler(rows):
                self.stderr.write(
                    f'"{subscriber}" has no handler named "{handler}", so its dead letters will '
                    f'stay. If it was renamed, give the new handler renamed_from="{handler}".'
                )
            count = actions.replay(rows, log)
        else:
            count = actions.discard(rows, log)
        if narrowed and not count:
            raise CommandError("No dead letter matches. `eventbus dead-letters list` shows them.")
        self.stdout.write(f"{counted(count, 'dead letter')} will be {options.action}ed.")

    def _print_json(self, rows: QuerySet[DeadLetter]) -> None:
        # Row by row, since there may be millions.
        self.stdout.write("[", ending="")
        for index, row in enumerate(rows.iterator()):
            entry: dict[str, Any] = {name: getattr(row, name) for name in _FIELDS}
            entry["state"] = dead_letters.shown_state(row)
            entry["failed_at"] = row.failed_at and row.failed_at.isoformat()
            self.stdout.write(f"{',' if index else ''}\n  {json.dumps(entry)}", ending="")
        self.stdout.write("\n]")

    def _print_table(self, rows: QuerySet[DeadLetter]) -> None:
        total = rows.count()
        print_table(
            self.stdout,
            ("Id", "State", "Subscriber", "Handler", "Aggregate", "Event", "Error"),
            [
                (
                    *(str(row.pk), dead_letters.shown_state(row), row.subscriber, row.handler),
                    *(row.aggregate_id, row.event_type, row.error[:200]),
                )
                for row in rows[:_MOST_SHOWN]
            ],
        )
        if total > _MOST_SHOWN:
            self.stdout.write(f"And {total - _MOST_SHOWN:,} more. --json lists them all.")


def _print_orphans(output: OutputWrapper, connection: str) -> None:
    for each in dead_letters.orphans(connection):
        output.write(
            f'Apart from these, the group "{each.group}", which no current subscriber has, has '
            f"{counted(each.size, 'event')} stored. Select it with --subscriber {each.subscriber}."
        )


def _unknown(wanted: int) -> CommandError:
    return CommandError(f"No dead letter has the id {wanted}, so nothing was done.")


def _check_ids(ids: list[int], rows: QuerySet[DeadLetter]) -> None:
    states = dict(rows.values_list("pk", "state")) if ids else {}
    for wanted in ids:
        if wanted not in states:
            raise _unknown(wanted)
    if ids and DeadLetter.State.FAILED not in states.values():
        raise CommandError(
            f"{ids[0]} has not failed: it is waiting for its turn. Name the failed dead letter "
            "that holds it, or its aggregate with --key."
        )
