"""Finds pending schedules for an operator, and cancels them."""

import uuid

from eventbus.brokers.base import OutgoingRecord
from eventbus.conf import Connection
from eventbus.models import AffectedEvent
from eventbus.operations import action_log
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.outbox import PublishFailed
from eventbus.outbox.api import write_rows
from eventbus.outbox.direct import send_directly
from eventbus.outbox.records import PreparedRecord
from eventbus.scheduler.pending import PendingSchedule, ScheduleFilter, pending_schedules
from eventbus.scheduler.records import write_cancellation, write_key
from eventbus.store.journal.entries import shown_id
from eventbus.text import printable


def having(*, id: str | None = None, key: str | None = None) -> ScheduleFilter | None:
    """Schedules with this id and of this aggregate. Either may be left out."""

    def accepts(schedule: PendingSchedule) -> bool:
        has_key = key is None or schedule.event.aggregate_id == shown_id(key)
        return has_key and id in (None, schedule.id)

    hint = key if id is None else id
    return None if hint is None else ScheduleFilter(accepts, [hint])


def naming(text: str) -> ScheduleFilter:
    """Schedules that have `text` as their id, their aggregate id or their event's id."""

    def accepts(schedule: PendingSchedule) -> bool:
        event = schedule.event
        return text == schedule.id or shown_id(text) in (event.aggregate_id, event.id)

    return ScheduleFilter(accepts, [text])


def with_id(
    connection: Connection, id: str, topic: str | None, timeout: float
) -> list[PendingSchedule]:
    """There are several if topics share the id, or if it was used again after a topic grew.

    `topic` is a full name. Raises `BrokerError`, and `OperationRefused` if time runs out.
    """
    scan = pending_schedules(connection, timeout, having(id=id))
    if not scan.is_complete:
        raise OperationRefused(f"The schedules could not all be read within {timeout:g} s.")
    return [each for each in scan.schedules if topic in (None, each.topic)]


def cancel(schedule: PendingSchedule) -> bool:
    """Returns whether the cancellation is on the topic. Otherwise it waits in the outbox.

    It goes straight to the schedule's partition if it can. So it needs no relay, a scheduler that
    starts later cannot fire first, and it works after partitions have been added.
    """
    connection, revision = schedule.connection, str(uuid.uuid4())
    key = write_key(schedule.raw_id, revision.encode())
    record = OutgoingRecord(schedule.topic, key, write_cancellation(), partition=schedule.partition)
    prepared = PreparedRecord(
        record=record, event_id=revision, event_type="cancellation", schedule_id=schedule.raw_id
    )
    in_outbox: list[PreparedRecord] = []
    if schedule.partition is None:
        # It must not overtake the schedule itself.
        in_outbox.append(prepared)
    else:
        try:
            send_directly([prepared], connection, connection.database, in_outbox.extend)
        except PublishFailed:
            in_outbox.append(prepared)
    if in_outbox:
        write_rows(in_outbox, connection, None)
    return not in_outbox


def cancellation_notice(schedule: PendingSchedule, is_sent: bool) -> str:
    if not is_sent:
        return (
            f'The cancellation of "{schedule.id}" is queued in the outbox. It takes effect when a '
            "relay has sent it."
        )
    return f'The schedule "{schedule.id}" is cancelled, unless it has fired just now.'


def log_entry(schedule: PendingSchedule) -> tuple[str, str, list[AffectedEvent]]:
    """The summary, the details and the events of a cancellation, for the action log."""
    event = schedule.event
    details = f"It was on {schedule.topic}, and due at {schedule.at.isoformat()}."
    affected = action_log.affected(event.aggregate_id, event.id, event.type)
    return f"Cancelled the schedule {printable(schedule.id, 200)}", details, [affected]
