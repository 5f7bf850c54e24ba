"""The action log: who did what, when, and to which aggregates and events.

A view calls `admin.pages.log_action`, and a command `subcommands.log_of(...).record`.
"""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import connections, transaction
from django.db.models import BooleanField, Count, ExpressionWrapper, Min, Q, QuerySet

from eventbus import clock
from eventbus.conf import Connection
from eventbus.database.inserts import insert
from eventbus.models import AffectedEvent, DeadLetter, OperatorAction
from eventbus.text import counted, printable

Via = OperatorAction.Via
KEPT_FOR = timedelta(days=365)
RESTORABLE_FOR = timedelta(days=7)
_SCOPES = uuid.UUID("8a3f0d64-2b1c-4e57-a6d9-71c5e0b84f23")
_MOST_DETAILS = 10_000
_ROWS_A_STATEMENT = 500


@dataclass(frozen=True)
class ActionLog:
    """One connection's log, as one operator writes to it."""

    connection: Connection
    by: str
    via: Via

    def record(
        self,
        summary: str,
        details: str = "",
        subscriber: str = "",
        events: Iterable[AffectedEvent] = (),
    ) -> OperatorAction:
        """`summary` is in the past tense, with no full stop, as in "Paused billing"."""
        action = OperatorAction(
            scope=_scope(self.connection),
            at=clock.for_database(),
            by=printable(self.by, 255),
            via=self.via,
            subscriber=printable(subscriber, 200),
            summary=printable(summary, 255),
            details=printable(details, _MOST_DETAILS),
        )
        with transaction.atomic(self.connection.database):
            action.save(using=self.connection.database)
            self.add_events(action, events)
        return action

    def add_events(self, action: OperatorAction, events: Iterable[AffectedEvent]) -> None:
        rows = list(events)
        for row in rows:
            row.action_id = action.pk
        insert(rows, self.connection.database)


class GrowingEntry:
    """One entry for an action that takes many transactions. It is true after each of them."""

    def __init__(self, log: ActionLog | None, verb: str, noun: str, details: str = "") -> None:
        self.count = 0
        self._log, self._verb, self._noun, self._details = log, verb, noun, details
        self._action: OperatorAction | None = None
        self._subscribers: set[str] = set()

    def add(self, events: Sequence[AffectedEvent], subscribers: Iterable[str]) -> None:
        if (action := self._grow(len(events), subscribers)) and self._log:
            self._log.add_events(action, events)

    def add_dead_letters(self, subscribers: Mapping[int, str]) -> None:
        """Like `add`, given each dead letter's subscriber by its id. It reads no row."""
        if not ((action := self._grow(len(subscribers), subscribers.values())) and self._log):
            return
        connection = connections[self._log.connection.database]
        names = ("aggregate_id", "event_id", "event_type", "handler")
        columns = ", ".join(map(connection.ops.quote_name, names))
        with connection.cursor() as cursor:
            cursor.execute(
                f"INSERT INTO {AffectedEvent._meta.db_table} (action_id, {columns}) "
                f"SELECT %s, {columns} FROM {DeadLetter._meta.db_table} "
                f"WHERE id IN ({', '.join(['%s'] * len(subscribers))}) ORDER BY id",
                [action.pk, *subscribers],
            )

    def _grow(self, count: int, subscribers: Iterable[str]) -> OperatorAction | None:
        self.count += count
        if self._log is None or not count:
            return None
        summary = f"{self._verb} {counted(self.count, self._noun)}"
        self._subscribers.update(subscribers)
        self._action = action = self._action or self._log.record(summary, self._details)
        action.summary = summary
        action.subscriber = min(self._subscribers) if len(self._subscribers) == 1 else ""
        action.save(using=self._log.connection.database)
        return action


class EventSample(NamedTuple):
    """The first few events of an action."""

    first: list[AffectedEvent]
    total: int


def affected(
    aggregate_id: str | None, event_id: str = "", event_type: str = "", handler: str = ""
) -> AffectedEvent:
    """An item for the `events` of `ActionLog.record`."""
    return AffectedEvent(
        aggregate_id=printable(aggregate_id or "", 255),
        event_id=printable(event_id, 255),
        event_type=printable(event_type, 255),
        handler=printable(handler, 255),
    )


def restorable_until() -> datetime:
    """For an event that is discarded now."""
    return clock.for_database(clock.now() + RESTORABLE_FOR)


def entries(connection: Connection, search: str = "") -> QuerySet[OperatorAction]:
    """Newest first. `search` is a whole aggregate id, event id, subscriber or operator."""
    rows = OperatorAction.objects.using(connection.database).filter(scope=_scope(connection))
    if text := printable(search, 255):
        events = AffectedEvent.objects.using(connection.database).filter(naming(text))
        rows = rows.filter(Q(pk__in=events.values("action_id")) | Q(by=text) | Q(subscriber=text))
    return rows.order_by("-pk")


def naming(text: str) -> Q:
    """Selects the `AffectedEvent` rows with that aggregate id or event id."""
    return same_text("aggregate_id", text) | same_text("event_id", text)


def same_text(field: str, text: str) -> Q:
    """MySQL's = overlooks case and trailing spaces, and its LIKE does not."""
    return Q(**{field: text, f"{field}__endswith": text})


def affected_events(connection: Connection) -> QuerySet[AffectedEvent]:
    actions = entries(connection).order_by().values("pk")
    return AffectedEvent.objects.using(connection.database).filter(action_id__in=actions)


def overridden_events(connection: Connection, subscriber: str) -> QuerySet[AffectedEvent]:
    """The dead letters that were edited, or discarded and not restored."""
    actions = entries(connection).filter(subscriber__in=(subscriber, ""))
    discards = actions.filter(summary__startswith="Discarded ").order_by().values("pk")
    is_edit = Q(edited_data__isnull=False, action_id__in=actions.order_by().values("pk"))
    events = AffectedEvent.objects.using(connection.database).exclude(handler="")
    return events.filter(is_edit | Q(action_id__in=discards, restored_at=None))


def samples(actions: Sequence[OperatorAction], database: str, most: int) -> dict[int, EventSample]:
    """By the id of each action that has events, in two queries."""
    events = AffectedEvent.objects.using(database).filter(action_id__in=[a.pk for a in actions])
    spans = list(
        events.values_list("action_id").annotate(first=Min("pk"), count=Count("*")).order_by()
    )
    ids = [first + step for _, first, _ in spans for step in range(most)]
    found = {action: EventSample([], count) for action, _, count in spans}
    for event in without_copies(events).filter(pk__in=ids).order_by("pk"):
        if len(first := found[event.action_id].first) < most:
            first.append(event)
    return found


def without_copies(events: QuerySet[AffectedEvent]) -> QuerySet[AffectedEvent]:
    is_edit = ExpressionWrapper(Q(edited_data__isnull=False), BooleanField())
    return events.defer("copy", "edited_data").annotate(is_edit=is_edit)


def prune(database: str) -> None:
    """Clears the copies of events that can no longer be restored, and deletes old entries."""
    now = clock.for_database()
    events = AffectedEvent.objects.using(database)
    while expired := _some(events.filter(restorable_until__lt=now)):
        events.filter(pk__in=expired).update(copy=None, restorable_until=None)
    actions = OperatorAction.objects.using(database)
    while old := _some(actions.filter(at__lt=now - KEPT_FOR)):
        while orphans := _some(events.filter(action_id__in=old)):
            events.filter(pk__in=orphans).delete()
        actions.filter(pk__in=old).delete()


def _some(rows: QuerySet[AffectedEvent] | QuerySet[OperatorAction]) -> list[int]:
    return list(rows.values_list("pk", flat=True)[:_ROWS_A_STATEMENT])


def _scope(connection: Connection) -> uuid.UUID:
    return uuid.uuid5(_SCOPES, ascii((connection.prefixed(connection.service), connection.alias)))
