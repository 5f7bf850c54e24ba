"""Brings back discarded events from the action log's copies."""

from collections import Counter

from django.db import transaction
from django.db.models import QuerySet

from eventbus import clock
from eventbus.conf import Connection
from eventbus.core.records import Partition
from eventbus.models import AffectedEvent, Control, DeadLetter, OutboxRow
from eventbus.operations import action_log
from eventbus.operations.action_log import ActionLog, GrowingEntry
from eventbus.operations.actions import copies
from eventbus.operations.actions.repair_requests import new_request
from eventbus.operations.health.subscribers import known_subscribers
from eventbus.outbox import status
from eventbus.text import counted

State = DeadLetter.State
_ROWS_A_TRANSACTION = 50


def restorable(connection: Connection) -> QuerySet[AffectedEvent]:
    events = action_log.affected_events(connection)
    return events.filter(restorable_until__gte=clock.for_database(), restored_at=None)


def restore(events: QuerySet[AffectedEvent], log: ActionLog) -> str:
    """Restores those of `restorable` that are given. Returns what to tell the user, or ""."""
    entry, counts = GrowingEntry(log, "Restored", "discarded event"), Counter[type]()
    table = AffectedEvent.objects.using(log.connection.database)
    ids = list(events.order_by("pk").values_list("pk", flat=True))
    groups = {config.group for config in known_subscribers()}
    for first in range(0, len(ids), _ROWS_A_TRANSACTION):
        some, now = (
            table.filter(pk__in=ids[first : first + _ROWS_A_TRANSACTION]),
            clock.for_database(),
        )
        with transaction.atomic(table.db):
            # Written first, so that two operators cannot both restore one.
            some.filter(restored_at=None).update(restored_at=now)
            restored, letters = [], []
            for event in some.filter(restored_at=now).order_by("pk"):
                if (row := copies.row_of(event)) is None:
                    table.filter(pk=event.pk).update(restored_at=None)
                    continue
                if isinstance(row, OutboxRow):
                    status.queue_again(log.connection, row)
                else:
                    _store_again(row, table.db)
                    letters.append(row)
                counts[type(row)] += 1
                texts = event.aggregate_id, event.event_id, event.event_type, event.handler
                restored.append(action_log.affected(*texts))
            watched = {
                (r.group, Partition(r.topic, r.partition)) for r in letters if r.group in groups
            }
            Control.objects.using(table.db).bulk_create(
                new_request(group, Control.Kind.RESTORE, each, log.by) for group, each in watched
            )
            entry.add(restored, {row.subscriber for row in letters})
    outcomes = []
    if count := counts[DeadLetter]:
        outcomes.append(f"Restored {counted(count, 'dead letter')}, ready to replay.")
    if count := counts[OutboxRow]:
        outcomes.append(f"Put {counted(count, 'event')} back in the outbox.")
    return " ".join(outcomes)


def _store_again(row: DeadLetter, database: str) -> None:
    """It holds its lane only if no consumer has seen the discard. Later events may have run."""
    same = DeadLetter.objects.using(database).filter(identity=row.identity)
    failed_at = clock.for_database()
    if same.filter(state=State.DISCARDED).update(state=State.FAILED, failed_at=failed_at):
        return
    if not same.exists():
        row.pk, row.state, row.holds_lane = None, State.FAILED, False
        row.failed_at, row.retried_at = failed_at, None
        row.save(using=database)
