"""A story: events, what each handler did with them, and which caused which."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from typing import NamedTuple

import msgspec
from django.utils import timezone

from eventbus.conf import Connection
from eventbus.models import DeadLetter, JournalGap, OutboxRow
from eventbus.scheduler.pending import PendingSchedule
from eventbus.store.journal.entries import NOT_STORED, EntryKind, EventFacts, JournalEntry

REPLAYING, REPLAYED, DISCARDED = "replaying", "replayed", "discarded"
"""A delivery's outcome is one of these, or an `EntryKind`."""

_ATTEMPTS = (EntryKind.RETRYING, EntryKind.FAILED, EntryKind.DONE)
_UNDER_WAY = (EntryKind.RETRYING, EntryKind.RUNNING, EntryKind.DEFERRED)
_NOT_BEGUN = (EntryKind.HELD, EntryKind.WAITING, EntryKind.FAILED)
_ENDED_BY_A_DISCARD = (*_NOT_BEGUN, EntryKind.RETRYING)
_CLOCKS_DIFFER_BY = 60.0


class EventState(StrEnum):
    # Until the relay has sent it.
    OUTBOX = auto()
    # Until it is due.
    SCHEDULED = auto()
    # Its schedule was cancelled or replaced.
    CANCELLED = auto()
    # An operator dropped it from the outbox.
    DISCARDED = auto()
    PUBLISHED = auto()


class Intervention(NamedTuple):
    """An entry of the action log that names the event."""

    at: float
    by: str
    summary: str
    handler: str

    @property
    def is_discard(self) -> bool:
        return self.summary.startswith("Discarded")


@dataclass(eq=False)
class StoryDelivery:
    """What one handler did with one event, over all of its attempts and replays."""

    subscriber: str
    handler: str
    history: list[JournalEntry] = field(default_factory=list)
    """Oldest first. It is empty if only `letter` tells of the delivery."""
    letter: DeadLetter | None = None
    intervention: Intervention | None = None
    """The last."""

    @property
    def latest(self) -> JournalEntry | None:
        """The entry that says where it stands."""
        if not self.history:
            return None
        *earlier, last = self.history
        done = [each for each in earlier if each.kind == EntryKind.DONE]
        if last.kind == EntryKind.DUPLICATE and done:
            return done[-1]
        # A slow lane is stored with its first delivery, which goes on meanwhile.
        if last.kind == EntryKind.HELD and earlier and earlier[-1].kind in _UNDER_WAY:
            return earlier[-1]
        return last

    @property
    def outcome(self) -> str:
        """The database knows the present better than the journal, which lags and has gaps."""
        letter, latest, last_action = self.letter, self.latest, self.intervention
        if letter is None:
            assert latest is not None
            if last_action and last_action.is_discard and latest.kind in _ENDED_BY_A_DISCARD:
                return DISCARDED
            # What became of it is not written yet, or it was unreadable and is now another event.
            is_replayed = last_action and last_action.at > latest.at
            return REPLAYED if is_replayed and latest.kind == EntryKind.FAILED else latest.kind
        if letter.state == DeadLetter.State.FAILED:
            return EntryKind.FAILED
        if letter.state == DeadLetter.State.DISCARDED:
            return DISCARDED
        if latest is not None and latest.kind not in _NOT_BEGUN:
            return latest.kind
        if letter.is_retrying:
            return EntryKind.RETRYING
        return EntryKind.HELD if letter.failed_at is None else REPLAYING

    @property
    def attempts(self) -> int:
        """The calls that have ended in a success or a failure, those of replays included."""
        calls = [each for each in self.history if each.kind in _ATTEMPTS]
        # After a gap, the engine's own count is the higher one.
        counted = [each.attempt for each in calls] + [self.letter.attempts if self.letter else 0]
        return max(len(calls), *counted)

    @property
    def error(self) -> str:
        """Why it is not done. The errors before a success are in `history`."""
        if self.outcome in (EntryKind.DONE, EntryKind.DUPLICATE, EntryKind.SUPERSEDED):
            return ""
        if self.letter and self.letter.state == DeadLetter.State.FAILED:
            return self.letter.error
        if errors := [each.error for each in self.history if each.error]:
            return errors[-1]
        return self.letter.error if self.letter else ""

    @property
    def at(self) -> float:
        if latest := self.latest:
            return latest.at
        assert self.letter is not None
        return seconds_of(self.letter.failed_at or self.letter.stored_at)


@dataclass(eq=False)
class StoryEvent:
    connection: Connection
    facts: EventFacts
    entries: list[JournalEntry] = field(default_factory=list)
    """Those that name no handler."""
    by_handler: dict[tuple[str, str], StoryDelivery] = field(default_factory=dict)
    outbox_row: OutboxRow | None = None
    pending: PendingSchedule | None = None
    is_unscheduled: bool = False
    """It was scheduled, and is known not to be any more."""
    cancelled_at: float | None = None
    interventions: list[Intervention] = field(default_factory=list)
    unrecorded: list[tuple[str, str]] = field(default_factory=list)
    """The subscribers and handlers that take such events today, and have no record of this one."""
    cause: "StoryEvent | None" = None
    depth: int = 0
    """How many causes it has in the story."""

    def add(self, entry: JournalEntry) -> None:
        if self.facts.offset == NOT_STORED and entry.event.offset != NOT_STORED:
            self.facts = msgspec.structs.replace(entry.event, cited_as=self.facts.cited_as)
        self.facts.cited_as = self.facts.cited_as or entry.event.cited_as
        if entry.handler:
            self.delivery(entry.subscriber, entry.handler).history.append(entry)
        else:
            self.entries.append(entry)

    def delivery(self, subscriber: str, handler: str) -> StoryDelivery:
        return self.by_handler.setdefault((subscriber, handler), StoryDelivery(subscriber, handler))

    def first(self, kind: EntryKind) -> JournalEntry | None:
        return min((e for e in self.entries if e.kind == kind), key=_time_of, default=None)

    @property
    def ids(self) -> list[str]:
        """Those by which the events that it caused may name it."""
        return [self.facts.id, *filter(None, [self.facts.cited_as])]

    @property
    def deliveries(self) -> list[StoryDelivery]:
        return sorted(self.by_handler.values(), key=lambda each: each.at)

    @property
    def passed_over_by(self) -> list[str]:
        passed = {each.subscriber for each in self.entries if each.kind == EntryKind.PASSED_OVER}
        return sorted(passed - {subscriber for subscriber, _ in self.by_handler})

    @property
    def state(self) -> EventState:
        if self.facts.offset != NOT_STORED or self.first(EntryKind.PUBLISHED):
            return EventState.PUBLISHED
        if self.outbox_row is not None:
            return EventState.OUTBOX
        if self.pending is not None:
            return EventState.SCHEDULED
        if self.first(EntryKind.SCHEDULED):
            return EventState.CANCELLED if self.is_unscheduled else EventState.SCHEDULED
        return EventState.DISCARDED

    @property
    def schedule(self) -> str | None:
        """As `schedule_name` gives it."""
        return next((each.schedule for each in self.entries if each.schedule), None)

    @property
    def schedule_id(self) -> str | None:
        if self.pending is not None:
            return self.pending.id
        return self.schedule and self.schedule.partition("/")[2]

    @property
    def due(self) -> float | None:
        if self.pending is not None:
            return self.pending.at.timestamp()
        scheduled = self.first(EntryKind.SCHEDULED)
        return scheduled.due if scheduled else None

    @property
    def time(self) -> float:
        """When it was published, or is to be. A producer's clock counts only if it is not ahead."""
        match self.state:
            case EventState.OUTBOX if self.outbox_row:
                return seconds_of(self.outbox_row.created_at)
            case EventState.SCHEDULED:
                return self.due or 0.0
            case EventState.CANCELLED:
                return min(map(_time_of, self.entries))
        if self.facts.timestamp > 0:
            return min(self.facts.timestamp / 1000, self.first_seen)
        return self.first_seen

    @property
    def sent_at(self) -> float:
        """When the relay or the scheduler had it confirmed, or else `time`."""
        sent = self.first(EntryKind.PUBLISHED)
        return sent.at if sent else self.time

    @property
    def first_seen(self) -> float:
        """By our own clocks, when it was first known to have been published or discarded."""
        times = [each.at for each in self.entries if each.kind != EntryKind.SCHEDULED]
        times += [d.history[0].at if d.history else d.at for d in self.by_handler.values()]
        return min([*times, *(each.at for each in self.interventions)], default=0.0)


@dataclass
class Story:
    events: list[StoryEvent]
    """Oldest first, and none before its cause."""
    older: str | None
    """The cursor of the events before these, if there are any."""
    gaps: list[JournalGap]
    """Those since its first event."""
    earlier_gaps: list[JournalGap]
    warnings: list[str]
    """Sentences about what could not be read."""
    lacks_schedules: bool
    """Time ran out in the schedule topics, so it has only the schedules that the journal knows."""
    journals: dict[Connection, float | None]
    """For each connection that has a journal, the time of the oldest entry."""

    def tree(self) -> list[StoryEvent]:
        """Each event, followed by all that it caused."""
        caused: dict[StoryEvent | None, list[StoryEvent]] = defaultdict(list)
        for event in reversed(self.events):
            caused[event.cause].append(event)
        found, stack = [], caused[None]
        while stack:
            found.append(stack.pop())
            stack += caused[found[-1]]
        return found


def in_order(events: Sequence[StoryEvent]) -> list[StoryEvent]:
    """Links each event to its cause, and sorts them. Clocks differ, so logs and causes win."""
    # Records that are sent together have the same time, to the millisecond.
    times = {event: (event.time, event.sent_at) for event in events}
    latest: dict[tuple[Connection, str, int], tuple[float, float]] = {}
    in_logs = sorted(events, key=lambda each: (each.facts.offset, each.facts.index))
    for event in in_logs:
        log = event.connection, event.facts.topic, event.facts.partition
        not_before = latest.get(log, (0.0, 0.0))
        # One that was seen long before a lower offset is from before the topic was recreated.
        is_same_log = not_before[0] < event.first_seen + _CLOCKS_DIFFER_BY
        if event.facts.offset != NOT_STORED and is_same_log:
            times[event] = latest[log] = max(times[event], not_before)
    by_time = sorted(in_logs, key=lambda each: (times[each], each.facts.offset == NOT_STORED))
    _link_causes(by_time)
    ordered: dict[StoryEvent, None] = {}
    waiting: dict[StoryEvent, list[StoryEvent]] = defaultdict(list)
    for event in by_time:
        if event.cause is not None and event.cause not in ordered:
            waiting[event.cause].append(event)
            continue
        ready = [event]
        for each in ready:
            each.depth = each.cause.depth + 1 if each.cause else 0
            ordered[each] = None
            ready += waiting.pop(each, [])
    return list(ordered)


def _link_causes(events: Sequence[StoryEvent]) -> None:
    by_id = {id: event for event in reversed(events) for id in event.ids}
    roots = {event: event for event in events}

    def root_of(event: StoryEvent) -> StoryEvent:
        while roots[event] is not event:
            roots[event] = roots[roots[event]]
            event = roots[event]
        return event

    for event in reversed(events):
        cause = by_id.get(event.facts.causation_id or "")
        # A producer may name anything as a cause, so the links could form a ring.
        if cause is not None and (root := root_of(cause)) is not event:
            event.cause, roots[event] = cause, root


def seconds_of(stored: datetime) -> float:
    """A time from the database, in seconds since the epoch."""
    if timezone.is_naive(stored):
        stored = timezone.make_aware(stored, timezone.get_default_timezone())
    return stored.timestamp()


def _time_of(entry: JournalEntry) -> float:
    return entry.at
