"""`trace`: an aggregate's story, as a tree or as JSON."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from django.core.management.base import CommandError

from eventbus.declare.errors import suggest
from eventbus.management.display import plain
from eventbus.management.subcommands import Subcommand
from eventbus.operations.actions.events import sources
from eventbus.operations.timeline import wording
from eventbus.operations.timeline.search import StoryQuery, find_story
from eventbus.operations.timeline.story import StoryDelivery, StoryEvent
from eventbus.store.journal.entries import NOT_STORED

_BROKER_TIMEOUT = 5.0
_MOST = 100_000
_DEEPEST_INDENT = 20


class TraceCommand(Subcommand):
    """Show what happened to an aggregate, and what that caused.

    `trace order o-17` follows an aggregate. `trace ID` takes the id of any aggregate, of an event
    or of a correlation. Gaps in the journal, and whatever else may be missing, go to stderr.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("aggregate", nargs="?", help="an aggregate type")
        parser.add_argument("id", help="its id, matched exactly")
        parser.add_argument("--json", action="store_true", help="print a JSON list, oldest first")
        parser.add_argument(
            "-n", "--count", type=int, default=5000, metavar="N", help="its last N events (5000)"
        )

    def handle(self, options: Namespace) -> None:
        if not 1 <= options.count <= _MOST:
            raise CommandError(f"--count is {options.count}. Give 1 to {_MOST}.")
        query = StoryQuery(options.id, options.aggregate, options.count)
        story = find_story(query, _BROKER_TIMEOUT)
        if not story.events:
            _check_aggregate_type(options.aggregate)
            if not story.journals:
                raise CommandError(wording.coverage(story))
        if options.json:
            self.stdout.write(json.dumps(list(map(_event_json, story.events)), indent=2))
        elif story.events:
            for event in story.tree():
                indent = "    " * min(event.depth, _DEEPEST_INDENT)
                for line in _event_lines(event):
                    self.stdout.write(indent + plain(line))
        else:
            self.stdout.write(plain(f"Nothing is known of {options.id}. {wording.coverage(story)}"))
        notes = [*map(wording.gap_sentence, story.earlier_gaps + story.gaps), *story.warnings]
        if story.lacks_schedules:
            notes.append(wording.LACKS_SCHEDULES)
        if story.older:
            notes.append(f"Older events are left out. Raise --count above {options.count}.")
        if not story.journals:
            notes.append(wording.coverage(story))
        for note in notes:
            self.stderr.write(plain(note))


def _check_aggregate_type(name: str | None) -> None:
    known = sorted({source.aggregate for source in sources()})
    if name is not None and name not in known:
        raise CommandError(plain(f'No aggregate type is named "{name}". {suggest(name, known)}'))


def _event_lines(event: StoryEvent) -> Iterator[str]:
    facts = event.facts
    yield "  ".join(
        [
            wording.moment(event.time, exact=True),
            facts.type or "(unreadable)",
            f"{facts.aggregate_type} {facts.aggregate_id or '-'}",
            wording.label(event.state).lower(),
            facts.id,
        ]
    )
    if facts.causation_id and event.cause is None:
        yield f"  It was caused by {facts.causation_id}."
    for note in wording.event_notes(event):
        yield f"  {note}"
    for each in event.deliveries:
        outcome = wording.label(each.outcome).lower()
        letter = f", row {each.letter.pk} of the dead letters" if each.letter else ""
        summary = wording.delivery_summary(each)
        yield f"  - {each.handler} in {each.subscriber}: {outcome}, {summary}{letter}"
        for line in wording.history_lines(each) or filter(None, [each.error]):
            yield f"      {line}"
    for subscriber, handler in event.unrecorded:
        yield f"  - {handler} in {subscriber}: no record"
    if passed_over := wording.passed_over_note(event):
        yield f"  {passed_over}"


def _event_json(event: StoryEvent) -> dict[str, Any]:
    facts, is_stored = event.facts, event.facts.offset != NOT_STORED
    return {
        "id": facts.id,
        "type": facts.type,
        "aggregate_type": facts.aggregate_type,
        "aggregate_id": facts.aggregate_id,
        "causation_id": facts.causation_id,
        "correlation_id": facts.correlation_id,
        "state": event.state,
        "time": _iso(event.time),
        "connection": event.connection.alias,
        "topic": facts.topic,
        "partition": facts.partition if is_stored else None,
        "offset": facts.offset if is_stored else None,
        "schedule_id": event.schedule_id,
        "error": (event.outbox_row and event.outbox_row.error) or None,
        "deliveries": list(map(_delivery_json, event.deliveries)),
        "passed_over_by": event.passed_over_by,
        "unrecorded": [{"subscriber": name, "handler": each} for name, each in event.unrecorded],
    }


def _delivery_json(delivery: StoryDelivery) -> dict[str, Any]:
    return {
        "subscriber": delivery.subscriber,
        "handler": delivery.handler,
        "outcome": delivery.outcome,
        "attempts": delivery.attempts,
        "at": _iso(delivery.at),
        "seconds": delivery.latest and delivery.latest.seconds,
        "error": delivery.error or None,
        "dead_letter": delivery.letter and delivery.letter.pk,
        "history": [
            {
                "outcome": each.kind,
                "at": _iso(each.at),
                "seconds": each.seconds,
                "error": each.error or None,
            }
            for each in delivery.history
        ],
    }


def _iso(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).isoformat()
    except ValueError:
        # A float rounds the calendar's last microseconds up, into the year 10000.
        return datetime.max.replace(tzinfo=UTC).isoformat()
