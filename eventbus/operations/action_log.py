"""The action log: who did what, when, and to which aggregates and events.

A view calls `admin.pages.log_action`, and a command `subcommands.log_of(...).record`.
"""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q, QuerySet

from eventbus import clock
from eventbus.conf import Connection
from eventbus.database.inserts import insert
from eventbus.models import AffectedEvent, OperatorAction
from eventbus.text import printable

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
    return Q(aggregate_id=text) | Q(event_id=text)


def affected_events(connection: Connection) -> QuerySet[AffectedEvent]:
    actions = entries(connection).order_by().values("pk")
    return AffectedEvent.objects.using(connection.database).filter(action_id__in=actions)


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
