"""`dead-letters list`, `show`, `replay` and `discard`."""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from django.core.management.base import CommandError, OutputWrapper
from django.db.models import BigIntegerField, Q, QuerySet

from eventbus.conf import get_connection
from eventbus.management.display import plain, print_diff, print_json_list, print_table
from eventbus.management.subcommands import Subcommand, log_of
from eventbus.models import DeadLetter
from eventbus.operations.actions import copies, edits
from eventbus.operations.actions import dead_letters as actions
from eventbus.operations.health import dead_letters
from eventbus.operations.health.dead_letters import FAILING, RETRYING
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.text import counted

_ACTIONS = {
    "list": "show dead letters, and the events held behind them",
    "show": "print a dead letter's data, to be corrected and given to replay --data",
    "replay": "run dead letters again, each followed by the events held behind it",
    "discard": "drop dead letters, and release the events held behind them",
}
_MOST_SHOWN = 200
_TIMEOUT = 10.0
_FIELDS = [
    "id", "subscriber", "handler", "aggregate_id", "event_type", "event_id",
    "topic", "partition", "offset", "attempts", "error",
]  # fmt: skip


class DeadLettersCommand(Subcommand):
    """List, replay or discard deliveries that failed for good.

    Replays and discards take effect in a running consumer within seconds, or in the next one
    started. For 7 days, `eventbus discarded` can restore what was discarded.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parsers = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        for name, text in _ACTIONS.items():
            action = parsers.add_parser(name, help=text, description=f"{text.capitalize()}.")
            action.add_argument("--connection", default="default", help="an alias in EVENTBUS")
            if name == "show":
                action.add_argument(
                    "ids", nargs=1, type=int, metavar="id", help="as `list` shows it"
                )
                action.set_defaults(subscriber=None, key=None, error=None)
                continue
            action.add_argument("ids", nargs="*", type=int, metavar="id", help="as `list` shows it")
            action.add_argument("--subscriber", metavar="NAME", help="only this subscriber's")
            action.add_argument("--key", metavar="ID", help="only this aggregate's")
            action.add_argument("--all", action="store_true", help="every one")
            action.add_argument("--error", metavar="TEXT", help="only those whose error has this")
            if name == "replay":
                text = "all of one dead letter's data, corrected; - reads it from standard input"
                action.add_argument("--data", metavar="JSON", help=text)
                text = "with --data: only check it, and show the difference"
                action.add_argument("--dry-run", action="store_true", help=text)
            if name == "list":
                action.add_argument("--json", action="store_true", help="print a JSON list")

    def handle(self, options: Namespace) -> None:
        for wanted in options.ids:
            if abs(wanted) > BigIntegerField.MAX_BIGINT:
                raise _unknown(wanted)
        narrowed = bool(options.ids) or any(
            each is not None for each in (options.subscriber, options.key, options.error)
        )
        rows = dead_letters.stored(
            options.connection, ids=options.ids, subscriber=options.subscriber, key=options.key
        )
        if options.error is not None:
            if not options.error.strip():
                raise CommandError("--error needs some of the error's text.")
            rows = dead_letters.with_error_text(rows, options.error)
        if options.action == "list":
            self._list(rows, options, narrowed)
        elif options.action == "show":
            self._show(_only(rows, options), options)
        elif options.action == "replay" and (options.data is not None or options.dry_run):
            self._replay_edited(rows, options)
        else:
            self._change(rows, options, narrowed)
        if not narrowed:
            output = self.stderr if options.action == "list" and options.json else self.stdout
            _print_orphans(output, options.connection)

    def _list(self, rows: QuerySet[DeadLetter], options: Namespace, narrowed: bool) -> None:
        rows = rows.only(*_FIELDS, "state", "failed_at", "retried_at").order_by(
            "subscriber", "topic", "partition", "aggregate_id", "offset", "index", "step"
        )
        if options.json:
            print_json_list(self.stdout, map(_as_json, rows.iterator()))
        elif rows.exists():
            self._print_table(rows)
        else:
            text = "No dead letter matches." if narrowed else "There are no dead letters."
            self.stdout.write(text)

    def _show(self, letter: DeadLetter, options: Namespace) -> None:
        event = copies.shown_event(letter, get_connection(options.connection), _TIMEOUT)
        text = edits.as_text(bytes(letter.edited_data or event.data or b""))
        # JSON may hold characters that a terminal obeys, and a pipe needs them as they are.
        lines = map(plain, text.split("\n")) if self.stdout.isatty() else [text]
        self.stdout.write("\n".join(lines))

    def _replay_edited(self, rows: QuerySet[DeadLetter], options: Namespace) -> None:
        if options.data is None:
            raise CommandError("--dry-run checks an edit, so it needs --data.")
        if len(options.ids) != 1:
            raise CommandError("--data corrects one dead letter. Give its id, and no other.")
        connection = get_connection(options.connection)
        editor = edits.DeadLetterEditor(_only(rows, options), connection)
        try:
            text = sys.stdin.read(edits.MOST_BYTES + 1) if options.data == "-" else options.data
            edit = editor.check(text)
        except (OperationRefused, UnicodeDecodeError) as refusal:
            raise CommandError(f"{plain(str(refusal))} Nothing was replayed.") from None
        print_diff(self.stdout, edit.diff)
        for warning in edit.warnings:
            self.stdout.write(f"! {warning}")
        if not options.dry_run:
            editor.replay(edit, log_of(connection))
            self.stdout.write("1 dead letter will be replayed with the edit.")

    def _change(self, rows: QuerySet[DeadLetter], options: Namespace, narrowed: bool) -> None:
        if not (narrowed or options.all):
            raise CommandError(f"Say what to {options.action}: ids, --subscriber, --key or --all.")
        _check_ids(options.ids, rows)
        log = log_of(get_connection(options.connection))
        # One that never was a dead letter may yet succeed, so it has to be named.
        unnamed = Q() if options.ids or options.key is not None else RETRYING & Q(failed_at=None)
        spared = rows.filter(unnamed).count() if unnamed else 0
        rows, which = rows.exclude(unnamed) if spared else rows, _description(options)
        if spared:
            self.stderr.write(
                f"This leaves {counted(spared, 'stored event')} with attempts to come. To "
                f"{options.action} such an event, give its id or --key."
            )
        if options.action == "replay":
            for subscriber, handler in actions.without_handler(rows):
                self.stderr.write(
                    f'"{subscriber}" has no handler named "{handler}", so its dead letters will '
                    f'stay. If it was renamed, give the new handler renamed_from="{handler}".'
                )
            count = actions.replay(rows, log, which)
        else:
            count = actions.discard(rows, log, which)
        if narrowed and not count:
            raise CommandError("No dead letter matches. `eventbus dead-letters list` shows them.")
        self.stdout.write(f"{counted(count, 'dead letter')} will be {options.action}ed.")

    def _print_table(self, rows: QuerySet[DeadLetter]) -> None:
        total = rows.count()
        print_table(
            self.stdout,
            ("Id", "State", "Subscriber", "Handler", "Aggregate", "Event", "Error"),
            [
                (
                    str(row.pk),
                    "retrying" if row.is_retrying else dead_letters.shown_state(row),
                    *(row.subscriber, row.handler),
                    *(row.aggregate_id, row.event_type, row.error[:200]),
                )
                for row in rows[:_MOST_SHOWN]
            ],
        )
        if total > _MOST_SHOWN:
            self.stdout.write(f"And {total - _MOST_SHOWN:,} more. --json lists them all.")


def _as_json(row: DeadLetter) -> dict[str, Any]:
    state = {"state": dead_letters.shown_state(row), "retrying": row.is_retrying}
    return {name: getattr(row, name) for name in _FIELDS} | state | {"failed_at": row.failed_at}


def _only(rows: QuerySet[DeadLetter], options: Namespace) -> DeadLetter:
    if (letter := rows.first()) is None:
        raise _unknown(options.ids[0])
    return letter


def _description(options: Namespace) -> str:
    """For the action log."""
    if options.ids:
        return f"Ids: {', '.join(map(str, options.ids))}."
    given = {
        "subscriber": options.subscriber,
        "aggregate": options.key,
        "error text": options.error,
    }
    terms = [f'{name} "{value}"' for name, value in given.items() if value is not None]
    return f"All with {', '.join(terms)}." if terms else "All."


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
    if ids and not rows.filter(FAILING).exists():
        raise CommandError(
            f"{ids[0]} has not failed: it is waiting for its turn. Name the failed dead letter "
            "that holds it, or its aggregate with --key."
        )
