"""The sentences of a story, which the page and the command share."""

import time
from datetime import UTC, datetime
from itertools import groupby

from django.utils import timezone

from eventbus.models import JournalGap
from eventbus.operations.timeline.story import (
    DISCARDED,
    REPLAYED,
    REPLAYING,
    EventState,
    Story,
    StoryDelivery,
    StoryEvent,
)
from eventbus.store.journal.entries import EntryKind, JournalEntry
from eventbus.text import counted, duration, latency

_LABELS: dict[str, str] = {
    EventState.OUTBOX: "In the outbox",
    EntryKind.FAILED: "Dead",
    EntryKind.DONE: "Handled",
    EntryKind.SPLIT: "Batch failed",
    EntryKind.DUPLICATE: "Skipped",
}
_MEANINGS: dict[str, str] = {
    EntryKind.WAITING: "behind a slow or failing event",
    EntryKind.HELD: "behind an earlier event",
    EntryKind.RUNNING: "for longer than expected",
    EntryKind.DUPLICATE: "by dedupe: it had been handled before",
    EntryKind.SUPERSEDED: "by a newer event, so the handler was not called",
    REPLAYING: "at an operator's request",
    REPLAYED: "by an operator, with no record since",
    DISCARDED: "by an operator",
}
LACKS_SCHEDULES = (
    "The schedule topics could not be read in time, so a schedule that is older than the journal, "
    "or that no scheduler has read, is not shown."
)
_TIMED = (EntryKind.DONE, EntryKind.RETRYING, EntryKind.FAILED, EntryKind.SPLIT)


def label(state: str) -> str:
    """Of an event's state or a delivery's outcome."""
    return _LABELS.get(state) or state.capitalize()


def moment(seconds: float, *, exact: bool = False) -> str:
    """In the current time zone. `exact` adds milliseconds."""
    try:
        local = timezone.localtime(datetime.fromtimestamp(seconds, UTC))
    except (OverflowError, ValueError):
        return "the end of the calendar" if seconds > 0 else "the start of the calendar"
    return local.replace(tzinfo=None).isoformat(" ", "milliseconds" if exact else "seconds")


def event_notes(event: StoryEvent) -> list[str]:
    notes = []
    if event.state == EventState.OUTBOX and (row := event.outbox_row):
        waiting = f"It has waited {duration(time.time() - event.time)} for the relay."
        if row.error:
            waiting = f"The broker has not taken it in {counted(row.attempts or 1, 'attempt')}: "
        notes.append(waiting + row.error)
    if event.due is not None:
        notes.append(_schedule_note(event, event.due))
    for each in event.interventions:
        whose = f" ({each.handler})" if each.handler else ""
        notes.append(f"{each.summary}{whose}: {each.by}, at {moment(each.at)}.")
    return notes


def passed_over_note(event: StoryEvent) -> str:
    names = event.passed_over_by
    if not names:
        return ""
    have = "has" if len(names) == 1 else "have"
    return f"Passed over by {', '.join(names)}, which {have} no handler for it."


def delivery_summary(delivery: StoryDelivery) -> str:
    """What follows its label."""
    outcome, latest = delivery.outcome, delivery.latest
    parts = [_MEANINGS[outcome]] if outcome in _MEANINGS else []
    if latest is not None and latest.kind == outcome:
        parts = _particulars(latest)
    if delivery.attempts > 1 or (delivery.attempts and outcome != EntryKind.DONE):
        parts.append(counted(delivery.attempts, "attempt"))
    if outcome not in (DISCARDED, REPLAYED, REPLAYING):
        parts.append(f"at {moment(delivery.at)}")
    return ", ".join(parts)


def history_lines(delivery: StoryDelivery) -> list[str]:
    """Empty if the summary says it all. A run of like entries shows its first and its last."""
    if len(delivery.history) < 2:
        return []
    lines = []
    for _, group in groupby(delivery.history, lambda each: (each.kind, each.error)):
        first, *rest = group
        lines.append(_history_line(first))
        if len(rest) > 2:
            lines.append(f"And {len(rest) - 1:,} more like it, and then:")
            rest = rest[-1:]
        lines += map(_history_line, rest)
    return lines


def gap_sentence(gap: JournalGap) -> str:
    who, since = f"{gap.holder} ({gap.services})", moment(gap.since)
    if gap.cause == JournalGap.Cause.UNFINISHED:
        return (
            f"The journal may have a gap from {since}: {who} has written nothing since. It has "
            "crashed or cannot reach the database, so its last entries may be missing."
        )
    why = "they came faster than it could write them"
    if gap.cause == JournalGap.Cause.OUTAGE:
        why = "the database took no writes"
    dropped = "1 entry" if gap.missed == 1 else f"{gap.missed:,} entries"
    return (
        f"The journal has a gap from {since} to {moment(gap.until or gap.since)}: {who} dropped "
        f"{dropped}, because {why}."
    )


def coverage(story: Story) -> str:
    """How far back the story can go."""
    if not story.journals:
        return (
            "The journal is off, so handled events are not shown. To turn it on, set "
            '"JOURNAL_DAYS" in EVENTBUS.'
        )
    sentences = []
    for connection, begins_at in story.journals.items():
        name = "The journal"
        if connection.alias != "default":
            name += f' of "{connection.alias}"'
        days = "1 day" if connection.journal_days == 1 else f"{connection.journal_days:g} days"
        start = "is empty" if begins_at is None else f"begins at {moment(begins_at)}"
        sentences.append(f"{name} keeps {days}, and {start}.")
    return " ".join(sentences)


def _schedule_note(event: StoryEvent, due: float) -> str:
    note = f'It was scheduled as "{event.schedule_id}" for {moment(due)}'
    if event.state == EventState.CANCELLED:
        when = f" at {moment(event.cancelled_at)}" if event.cancelled_at else ""
        return f"{note}, and was cancelled or replaced{when}."
    if event.state != EventState.SCHEDULED:
        return f"{note}."
    wait = due - time.time()
    note = f'The schedule "{event.schedule_id}" is '
    note += f"due in {duration(wait)}." if wait > 0 else f"{duration(-wait)} overdue."
    if event.pending is not None and event.pending.partition is None:
        note += " It is still in the outbox."
    return note


def _particulars(entry: JournalEntry) -> list[str]:
    parts = [_MEANINGS[entry.kind]] if entry.kind in _MEANINGS else []
    if entry.kind in _TIMED and entry.seconds is not None:
        batch = f" for a batch of {entry.batch:,}" if entry.batch > 1 else ""
        parts.append(f"took {latency(entry.seconds)}{batch}")
    if entry.stored and entry.kind == EntryKind.DONE:
        parts.append("from the database")
    if entry.due is not None:
        parts.append(f"next try {latency(max(0.0, entry.due - entry.at))} later")
    return parts


def _history_line(entry: JournalEntry) -> str:
    line = f"{moment(entry.at, exact=True)} {', '.join([label(entry.kind), *_particulars(entry)])}."
    return f"{line} {entry.error}" if entry.error else line
