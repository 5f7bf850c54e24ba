"""Finds a story in the journal, and adds what only the present can tell.

The present is the dead letters, the outbox, the schedule topics and the action log. They are read
with the journal off too. Every step is bounded, and one that is cut short leaves a warning.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import msgspec
from django.db import Error
from django.db.models import Q, QuerySet

from eventbus.brokers.base import BrokerError, OutgoingRecord
from eventbus.conf import Connection, aliases, get_connection
from eventbus.core.records import Record
from eventbus.formats.base import TOMBSTONE
from eventbus.models import AffectedEvent, DeadLetter, OperatorAction, OutboxRow
from eventbus.operations import action_log
from eventbus.operations.actions import copies
from eventbus.operations.health import dead_letters
from eventbus.operations.health.subscribers import known_subscribers
from eventbus.operations.timeline.story import (
    EventState,
    Intervention,
    Story,
    StoryEvent,
    in_order,
    seconds_of,
)
from eventbus.outbox.journal import outgoing_facts
from eventbus.outbox.sender import decode_headers
from eventbus.outbox.status import find_rows
from eventbus.scheduler.pending import PendingSchedule, ScheduleFilter, pending_schedules
from eventbus.store.journal.entries import (
    NOT_STORED,
    EntryKind,
    EventFacts,
    JournalEntry,
    aggregate_type_of,
    facts_of,
    shown_id,
)
from eventbus.store.journal.table import JournalTable, KeyName, NumberedEntry
from eventbus.text import first_line

_ENTRIES_AN_EVENT = 50
"""On average. It bounds what one search reads."""
_MOST_OUTBOX_ROWS = 2_000
_MOST_GAPS = _MOST_DISCARDED = 20
_MOST_HINTS = 30
_IDS_A_QUERY = 400

T = TypeVar("T")
_Identity = tuple[Connection, str, str, str]


@dataclass(frozen=True)
class StoryQuery:
    text: str
    """An aggregate id, an event id or a correlation id."""
    aggregate_type: str | None = None
    """If given, `text` is the id of such an aggregate."""
    most: int = 200
    """How many matching events to show, and how many more that those caused."""
    before: str | None = None
    """A `Story.older`."""

    def matches(self, event: EventFacts) -> bool:
        id = shown_id(self.text)
        if self.aggregate_type is not None:
            return (event.aggregate_type, event.aggregate_id) == (self.aggregate_type, id)
        return id in (event.aggregate_id, event.id, event.correlation_id)


def find_story(query: StoryQuery, broker_timeout: float) -> Story:
    """The broker is asked only for pending schedules, and its failure is only a warning."""
    return _StorySearch(query).run(broker_timeout)


class _StorySearch:
    def __init__(self, query: StoryQuery) -> None:
        self._query, self._id = query, shown_id(query.text)
        self._connections = [get_connection(alias) for alias in aliases()]
        self._tables = {each: JournalTable(each) for each in self._connections if each.journal_days}
        self._events: dict[_Identity, StoryEvent] = {}
        self._entries: dict[tuple[_Identity, bytes], JournalEntry] = {}
        """By their content, since a batch is written again if its commit gets no answer."""
        self._warnings: dict[str, None] = {}
        self._lacks_schedules = False
        self._subscribers = known_subscribers()
        self._renamed = {
            (config.name, former): handler.name
            for config in self._subscribers
            for handler in config.handlers
            for former in handler.former_names
        }

    def run(self, broker_timeout: float) -> Story:
        older = self._find_matches()
        letters = {each: self._letters_of_aggregate(each) for each in self._connections}
        self._find_histories(letters)
        self._find_effects()
        self._find_causes()
        for (identity, _), entry in sorted(self._entries.items(), key=lambda item: item[1].at):
            self._events[identity].add(entry)
        deadline = time.monotonic() + broker_timeout
        for connection in self._connections:
            self._add_letters(connection, letters[connection])
            self._add_cancellations(connection)
            with self._warning_of_outage("The outbox and the schedules"):
                self._add_outbox(connection)
                self._add_schedules(connection, deadline - time.monotonic())
            self._add_interventions(connection)
        self._add_unrecorded()
        return self._story(older)

    # The journal

    def _find_matches(self) -> str | None:
        """Takes the newest matching events. Returns the cursor of the rest."""
        cursors = [int(each) for each in (self._query.before or "").split(".") if each]
        rest = []
        for place, (connection, table) in enumerate(self._tables.items()):
            below = cursors[place] if place < len(cursors) else None
            rest.append(self._take_newest(connection, table, below))
        return ".".join(map(str, rest)) if any(rest) else None

    def _take_newest(self, connection: Connection, table: JournalTable, below: int | None) -> int:
        """Returns the number below which entries are left, or 0."""
        keys: list[KeyName] = ["aggregate"]
        if self._query.aggregate_type is None:
            keys += ["event", "correlation"]
        most = self._query.most * 10
        answers = [table.newest(by, self._id, most, below) for by in keys]
        floor = max((each[-1].number for each in answers if len(each) == most), default=0)
        found = [each for answer in answers for each in answer if each.number >= floor]
        taken: set[_Identity] = set()
        for number, entry in sorted(found, key=lambda each: -each.number):
            if entry.kind == EntryKind.REVISED or not self._query.matches(entry.event):
                continue
            identity = _identity(connection, entry.event)
            if identity not in taken and len(taken) == self._query.most:
                return number + 1
            taken.add(identity)
            self._keep(connection, entry)
        return floor

    def _find_histories(self, letters: dict[Connection, list[DeadLetter]]) -> None:
        """Reads all the entries of the matching events, which may reach further back."""
        ids = {event.facts.id for event in self._events.values()}
        ids.update(row.event_id for rows in letters.values() for row in rows)
        for connection, entry in self._having("event", ids):
            if _identity(connection, entry.event) in self._events or self._query.matches(
                entry.event
            ):
                self._keep(connection, entry)

    def _find_effects(self) -> None:
        most, asked = len(self._events) + self._query.most, set[str]()
        while causes := self._known_ids() - asked:
            asked |= causes
            for connection, entry in self._having("causation", causes):
                if _identity(connection, entry.event) in self._events or len(self._events) < most:
                    self._keep(connection, entry)
                else:
                    self._warn(
                        f"These events caused more than {self._query.most:,} others, and only so "
                        "many are shown. Search for an event's id to see all that it caused."
                    )

    def _find_causes(self) -> None:
        """For an event that was asked for by its id, goes back to where its chain began."""
        if self._query.aggregate_type is not None:
            return
        facts = [each.facts for each in self._events.values() if each.facts.id == self._id]
        for _ in range(self._query.most):
            causes = {each.causation_id for each in facts if each.causation_id} - self._known_ids()
            if not (found := list(self._having("event", causes))):
                return
            for connection, entry in found:
                self._keep(connection, entry)
            facts = [entry.event for _, entry in found]

    def _having(
        self, by: KeyName, ids: Collection[str]
    ) -> Iterator[tuple[Connection, JournalEntry]]:
        most = self._query.most * _ENTRIES_AN_EVENT
        for connection, table in self._tables.items():
            found: list[NumberedEntry] = table.having(by, ids, most)
            if len(found) == most:
                self._warn(f"Only {most:,} entries were read at once, so some are left out.")
            for _, entry in sorted(found, key=lambda each: each.number):
                yield connection, entry

    def _keep(self, connection: Connection, entry: JournalEntry) -> None:
        entry.handler = self._name_today(entry.subscriber, entry.handler)
        event = self._event(connection, entry.event)
        event.facts.cited_as = event.facts.cited_as or entry.event.cited_as
        key = _identity(connection, entry.event), msgspec.msgpack.encode(entry)
        # Entered anew, so that entries of the same instant end up in the order written.
        self._entries.pop(key, None)
        self._entries[key] = entry

    def _add_cancellations(self, connection: Connection) -> None:
        """Marks the scheduled events whose schedule ids have later revisions."""
        unfired = [e for e in self._of(connection) if e.state == EventState.SCHEDULED]
        names = {each.schedule for each in unfired if each.schedule}
        revisions: dict[tuple[str, int], list[JournalEntry]] = defaultdict(list)
        for own, entry in self._having("event", names):
            if own == connection and entry.kind == EntryKind.REVISED:
                revisions[entry.event.id, entry.event.partition].append(entry)
        ended_at = {}
        for entries in revisions.values():
            entries.sort(key=lambda each: each.event.offset)
            for earlier, later in pairwise(entries):
                if earlier.event.cited_as != later.event.cited_as:
                    ended_at[earlier.event.cited_as] = later.at
        for event in unfired:
            if event.facts.id in ended_at:
                event.is_unscheduled, event.cancelled_at = True, ended_at[event.facts.id]

    # The present

    def _letters_of_aggregate(self, connection: Connection) -> list[DeadLetter]:
        """The newest stored deliveries of the aggregate, and the dead letters that hold them."""
        if self._query.before:
            return []
        rows = dead_letters.stored(connection.alias, key=self._query.text)
        rows, most = rows.defer("value", "traceback").order_by("-pk"), self._query.most
        found = list(rows[: most + 1])
        if len(found) > most:
            self._warn(f"Of its stored events, only the last {most:,} and the failed are shown.")
            found += rows.filter(dead_letters.FAILING)[:most]
        return [row for row in found if self._query.matches(_letter_facts(connection, row))]

    def _add_letters(self, connection: Connection, of_aggregate: list[DeadLetter]) -> None:
        at_position = {
            (e.facts.topic, e.facts.partition, e.facts.offset, e.facts.index): e
            for e in self._of(connection)
        }
        by_id = {(each.facts.topic, each.facts.id): each for each in self._of(connection)}
        stored = DeadLetter.objects.using(connection.database).defer("value", "traceback")
        stored = stored.filter(
            group__in=[each.group for each in self._subscribers if each.connection == connection]
        )
        rows = list(of_aggregate)
        for some in _in_parts(self._of(connection)):
            aggregates = {each.facts.aggregate_id or "" for each in some}
            offsets, ids = {each.facts.offset for each in some}, {each.facts.id for each in some}
            rows += stored.filter(Q(offset__in=offsets) | Q(event_id__in=ids)).filter(
                aggregate_id__in=aggregates
            )
        for number, row in enumerate(rows):
            position = row.topic, row.partition, row.offset, row.event_index
            event = at_position.get(position) or by_id.get((row.topic, row.event_id))
            if event is None and number < len(of_aggregate):
                event = self._event(connection, _letter_facts(connection, row))
                at_position[position] = event
            if event is not None and (event.facts.aggregate_id or "") == row.aggregate_id:
                if event.facts.offset == NOT_STORED:
                    event.facts = msgspec.structs.replace(
                        event.facts,
                        partition=row.partition,
                        offset=row.offset,
                        index=row.event_index,
                    )
                handler = self._name_today(row.subscriber, row.handler)
                event.delivery(row.subscriber, handler).letter = row

    def _add_outbox(self, connection: Connection) -> None:
        if self._query.before:
            return
        events = Q(schedule_id=None)
        rows, is_complete = find_rows(connection, events, _MOST_OUTBOX_ROWS)
        if not is_complete:
            own = Q(key=self._query.text.encode(errors="backslashreplace")) | Q(event_id=self._id)
            rows += find_rows(connection, events & own, self._query.most)[0]
            self._warn("The outbox is too long to search in full, so more may be waiting there.")
        known = self._known_ids()
        for row in rows:
            facts = outgoing_facts(connection, record_of(row))
            if self._query.matches(facts) or facts.causation_id in known:
                self._event(connection, facts).outbox_row = row

    def _add_schedules(self, connection: Connection, timeout: float) -> None:
        known = self._known_ids()
        unfired = [e for e in self._of(connection) if e.state == EventState.SCHEDULED]
        if self._query.before and not unfired:
            return

        def accepts(schedule: PendingSchedule) -> bool:
            facts = schedule.event
            is_match = self._query.matches(facts) and not self._query.before
            return is_match or facts.id in known or facts.causation_id in known

        hints = [self._query.text, *(each.facts.id for each in unfired), *known][:_MOST_HINTS]
        scan = pending_schedules(connection, timeout, ScheduleFilter(accepts, hints))
        if not scan.is_complete:
            self._lacks_schedules = True
            return
        for schedule in scan.schedules[: self._query.most]:
            self._event(connection, schedule.event).pending = schedule
        if scan.total > self._query.most:
            self._warn(f"Of {scan.total:,} schedules, the next {self._query.most:,} are shown.")
            return
        if scan.cancelling:
            return
        for event in unfired:
            # One that is gone after its time has fired, whether or not the journal says so.
            is_early = (event.due or 0.0) > time.time()
            event.is_unscheduled = is_early and not event.pending and event.facts.id in hints

    def _add_interventions(self, connection: Connection) -> None:
        affected = action_log.affected_events(connection).defer("copy", "edited_data")
        self._add_discarded_from_outbox(connection, affected)
        by_id = {id: event for event in self._of(connection) for id in event.ids}
        rows = [
            row
            for ids in _in_parts(by_id)
            for row in affected.filter(event_id__in=ids).order_by("-pk")[: 10 * _IDS_A_QUERY]
        ]
        table = OperatorAction.objects.using(connection.database).defer("details")
        actions = table.in_bulk({row.action_id for row in rows})
        for row in sorted(rows, key=lambda row: row.pk):
            event, action = by_id.get(row.event_id), actions.get(row.action_id)
            if event is None or action is None:
                continue
            made = Intervention(seconds_of(action.at), action.by, action.summary, row.handler)
            if made not in event.interventions:
                event.interventions.append(made)
            for delivery in event.by_handler.values():
                is_own = action.subscriber in ("", delivery.subscriber)
                if is_own and delivery.handler == self._name_today(
                    delivery.subscriber, row.handler
                ):
                    delivery.intervention = made

    def _add_discarded_from_outbox(
        self, connection: Connection, affected: QuerySet[AffectedEvent]
    ) -> None:
        """They were never published, so only the action log's copies tell of them."""
        discarded = affected.filter(handler="", restored_at=None, restorable_until__isnull=False)
        named = discarded.filter(action_log.naming(self._id)).defer(None)
        for row in map(copies.row_of, named[: 0 if self._query.before else _MOST_DISCARDED]):
            if isinstance(row, OutboxRow) and row.schedule_id is None:
                facts = outgoing_facts(connection, record_of(row))
                if self._query.matches(facts):
                    self._event(connection, facts)

    def _add_unrecorded(self) -> None:
        for config in self._subscribers:
            if config.connection not in self._tables:
                continue
            for event in self._of(config.connection):
                if event.state != EventState.PUBLISHED or config.name in event.passed_over_by:
                    continue
                recorded = {name for own, name in event.by_handler if own == config.name}
                for handler in config.topics.get(event.facts.topic, ()):
                    types, type = handler.signature.events, event.facts.type
                    wants = type not in ("", TOMBSTONE) if types is None else type in types
                    if wants and handler.name not in recorded:
                        event.unrecorded.append((config.name, handler.name))

    # Shared

    def _story(self, older: str | None) -> Story:
        events = in_order(list(self._events.values()))
        began = min((each.time for each in events), default=0.0)
        began = min([began, *(entry.at for entry in self._entries.values())])
        gaps = [gap for table in self._tables.values() for gap in table.gaps()[:_MOST_GAPS]]
        gaps.sort(key=lambda gap: gap.since)
        return Story(
            events=events,
            older=older,
            gaps=[gap for gap in gaps if gap.until is None or gap.until >= began],
            earlier_gaps=[gap for gap in gaps if gap.until is not None and gap.until < began],
            warnings=list(self._warnings),
            lacks_schedules=self._lacks_schedules,
            journals={each: table.begins_at() for each, table in self._tables.items()},
        )

    def _event(self, connection: Connection, facts: EventFacts) -> StoryEvent:
        identity = _identity(connection, facts)
        if identity not in self._events:
            self._events[identity] = StoryEvent(connection, msgspec.structs.replace(facts))
        return self._events[identity]

    def _of(self, connection: Connection) -> list[StoryEvent]:
        return [each for each in self._events.values() if each.connection == connection]

    def _name_today(self, subscriber: str, handler: str) -> str:
        return self._renamed.get((subscriber, handler), handler)

    def _known_ids(self) -> set[str]:
        return {id for event in self._events.values() for id in event.ids}

    def _warn(self, sentence: str) -> None:
        self._warnings[sentence] = None

    @contextlib.contextmanager
    def _warning_of_outage(self, what: str) -> Iterator[None]:
        """The outbox may be in another database, and the story is of use without it."""
        try:
            yield
        except BrokerError as error:
            self._warn(f"Only the schedules that the journal knows of are shown. {error}")
        except Error as error:
            self._warn(f"{what} cannot be read: {first_line(error)}")


def record_of(row: OutboxRow) -> OutgoingRecord:
    key, value = (None if each is None else bytes(each) for each in (row.key, row.value))
    try:
        headers = decode_headers(row.headers)
    except msgspec.DecodeError:
        headers = []
    return OutgoingRecord(row.topic, key, value, headers, row.event_id)


def _identity(connection: Connection, event: EventFacts) -> _Identity:
    """An event that was sent twice is one event, and two sources may use the same id."""
    return connection, event.topic, event.source, event.id


def _letter_facts(connection: Connection, row: DeadLetter) -> EventFacts:
    """From the row's columns and headers, so that its payload need not be read."""
    headers = decode_headers(row.headers)
    bare = Record(row.topic, row.partition, row.offset, None, None, headers, row.timestamp)
    facts = facts_of(bare, None, row.event_index, aggregate_type_of(connection, row.topic))
    facts.id, facts.type, facts.aggregate_id = (
        row.event_id,
        row.event_type,
        row.aggregate_id or None,
    )
    return facts


def _in_parts(items: Iterable[T]) -> Iterator[list[T]]:
    listed = list(items)
    for first in range(0, len(listed), _IDS_A_QUERY):
        yield listed[first : first + _IDS_A_QUERY]
