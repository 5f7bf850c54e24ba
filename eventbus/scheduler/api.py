"""`schedule` and `cancel`."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from django.conf import settings as django_settings

from eventbus import clock
from eventbus.brokers.base import OutgoingRecord
from eventbus.conf import Connection, get_connection
from eventbus.declare.events import Event
from eventbus.formats.tenants import tenant_in
from eventbus.outbox.api import write_rows
from eventbus.outbox.channels import callers_database
from eventbus.outbox.inheritance import inherit
from eventbus.outbox.records import PreparedRecord, prepare_record, require_fit
from eventbus.outbox.topics import schedule_topic
from eventbus.scheduler.records import write_cancellation, write_key, write_schedule

_MAX_ID_LENGTH = 200


def schedule(
    event: Event,
    *,
    at: datetime | None = None,
    delay: timedelta | None = None,
    id: str | None = None,
    headers: Mapping[str, str] | None = None,
    topic: str | None = None,
    using: str | None = None,
    connection: str = "default",
) -> str:
    """Publishes an event later, if the present transaction commits.

    ```python
    schedule(PaymentOverdue(order_id="o-1"), delay=timedelta(minutes=30), id="unpaid-o-1")
    ```

    Args:
        event: An instance of an event class that has a `name`.
        at: When it is due. It needs a time zone unless `USE_TZ` is False. A past time fires now.
        delay: In place of `at`, the time that has to pass. A day is always 24 hours.
        id: 1 to 200 characters, by default a UUID. Scheduling an id again replaces it.
        headers: Extra headers for the event's record.
        topic: The schedule topic that keeps it until then, by default `<SERVICE>.schedules`. This
            is not the event's own topic.
        using: The database of your transaction, as for `publish`.
        connection: An alias in the `EVENTBUS` setting.

    Returns:
        The schedule's id, for `cancel`.
    """
    settings, now = get_connection(connection), clock.now()
    due = _due(at, delay, now)
    id = str(uuid.uuid4()) if id is None else id
    inner = prepare_record(
        event, settings, headers, max(due, now), callers_database(settings, using)
    )
    value = write_schedule(due, inner.record)
    _write_revision(
        id, value, inner.event_id, inner.event_type, topic, settings, using, inner.tenant
    )
    return id


def cancel(
    id: str, *, topic: str | None = None, using: str | None = None, connection: str = "default"
) -> None:
    """Cancels a schedule, if the present transaction commits.

    A cancellation can race the firing, so the event's handler should check its condition again.

    Args:
        id: What `schedule` returned. One that is unknown, or has fired, is ignored.
        topic: The schedule topic that `schedule` was given. Each has its own ids.
        using: The database of your transaction, as for `publish`.
        connection: An alias in the `EVENTBUS` setting.
    """
    settings = get_connection(connection)
    tenant = tenant_in(settings.tenant_header, inherit(settings, None).headers)
    _write_revision(
        id, write_cancellation(), str(uuid.uuid4()), "cancellation", topic, settings, using, tenant
    )


def _due(at: datetime | None, delay: timedelta | None, now: datetime) -> datetime:
    if (at is None) == (delay is None):
        raise TypeError("schedule() takes exactly one of at= and delay=.")
    if at is None and not isinstance(delay, timedelta):
        raise TypeError(f"delay= takes a timedelta, such as timedelta(seconds=30), not {delay!r}.")
    if at is not None and not isinstance(at, datetime):
        raise TypeError(f"at= takes a datetime, not {at!r}.")
    if at is not None and at.utcoffset() is None and django_settings.USE_TZ:
        raise ValueError(
            f"at={at.isoformat()} has no time zone, so it names no moment. Start from "
            "django.utils.timezone.now(), or use make_aware()."
        )
    try:
        if at is not None and at.utcoffset() is None:
            return _local_moment(at, now)
        # In UTC first: arithmetic on a local time drops `fold`, and counts by the wall clock.
        return (at or now).astimezone(UTC) + (delay or timedelta())
    except (OverflowError, ValueError):
        raise ValueError("A schedule's time must lie in the years 1 to 9999, in UTC.") from None


def _local_moment(at: datetime, now: datetime) -> datetime:
    """What a naive time means under `USE_TZ = False`: Django has set the process's time zone."""
    moment, second = at.astimezone(UTC), at.replace(fold=1).astimezone(UTC)
    # Adding to `timezone.now()` drops `fold`, which in the repeated hour would name a past moment.
    return max(moment, second) if moment < now else moment


def _write_revision(
    id: str,
    value: bytes,
    revision: str,
    event_type: str,
    topic: str | None,
    connection: Connection,
    using: str | None,
    tenant: str | None,
) -> None:
    if not isinstance(id, str):
        raise TypeError(f"A schedule's id must be a str, not {type(id).__name__}.")
    if not 0 < len(id) <= _MAX_ID_LENGTH:
        raise ValueError(
            f"A schedule's id must have 1 to {_MAX_ID_LENGTH} characters, not {len(id):,}."
        )
    key = write_key(id.encode(), revision.encode())
    record = OutgoingRecord(schedule_topic(connection, topic).name, key, value)
    require_fit(record, event_type, connection)
    prepared = PreparedRecord(
        record=record,
        event_id=revision,
        event_type=event_type,
        tenant=tenant,
        schedule_id=id.encode(),
    )
    write_rows([prepared], connection, using)
