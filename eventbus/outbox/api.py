"""`publish` and its variants, which write events to the outbox."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import msgspec
from asgiref.sync import sync_to_async
from django.db import DatabaseError

from eventbus import clock
from eventbus.conf import Connection, get_connection
from eventbus.database.inserts import insert
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import Event
from eventbus.models import OutboxRow
from eventbus.outbox import wakeups
from eventbus.outbox.channels import callers_database, channel_of, home_database, outbox_databases
from eventbus.outbox.direct import send_directly
from eventbus.outbox.migrating import insert_if_table_is_older, missing_table_error
from eventbus.outbox.records import PreparedRecord, prepare_record
from eventbus.outbox.turns import turn_key


def publish(
    event: Event,
    *,
    headers: Mapping[str, str] | None = None,
    outbox: bool = True,
    using: str | None = None,
    connection: str = "default",
) -> str:
    """Publishes an event if, and only if, the present transaction commits.

    It writes a row to the outbox, which the relay sends afterwards. Outside a transaction, that row
    commits at once.

    ```python
    with transaction.atomic():
        order = Order.objects.create(total=42)
        publish(OrderPlaced(order_id=str(order.pk), total=order.total))
    ```

    Args:
        event: An instance of an event class that has a `name`.
        headers: Extra headers for the record, over those of any `event_context`.
        outbox: If False, no row is written: the event is sent as the transaction commits, and the
            caller waits for the broker. A failure is logged, and loses the event.
        using: The database of your transaction. By default it is the connection's `DATABASE` if
            that is not "default", and otherwise where the routers send eventbus's writes.
        connection: An alias in the `EVENTBUS` setting.

    Returns:
        The event's id.

    Raises:
        InvalidEvent: Its own class could not read it back.
        EventTooLarge: Its topic would refuse it.
        PublishFailed: With `outbox=False` and outside a transaction, the broker did not confirm it.
    """
    (event_id,) = publish_many(
        [event], headers=headers, outbox=outbox, using=using, connection=connection
    )
    return event_id


def publish_many(
    events: Iterable[Event],
    *,
    headers: Mapping[str, str] | None = None,
    outbox: bool = True,
    using: str | None = None,
    connection: str = "default",
) -> list[str]:
    """Publishes several events in order, in few queries. One bad event publishes none.

    Args:
        events: The events, which may be of different aggregates.
        headers: Extra headers for every one of them.
        outbox: If False, they are sent without the outbox, as `publish` describes.
        using: The database of your transaction.
        connection: An alias in the `EVENTBUS` setting.

    Returns:
        Their ids, in the same order.
    """
    settings, now = get_connection(connection), clock.now()
    database = callers_database(settings, using)
    records = [prepare_record(event, settings, headers, now, database) for event in events]
    if outbox:
        write_rows(records, settings, database)
    elif records:
        store = partial(write_rows, connection=settings, using=using)
        send_directly(records, settings, database, store)
    return [prepared.event_id for prepared in records]


async def apublish(
    event: Event,
    *,
    headers: Mapping[str, str] | None = None,
    outbox: bool = True,
    using: str | None = None,
    connection: str = "default",
) -> str:
    """`publish` for a coroutine. It runs where Django's async ORM calls do.

    To share a transaction with other writes, put them and `publish` in one function, and call that
    through `sync_to_async`.

    Args:
        event: An instance of an event class that has a `name`.
        headers: Extra headers for the record.
        outbox: If False, it is sent without the outbox, as `publish` describes.
        using: The database whose outbox it goes to.
        connection: An alias in the `EVENTBUS` setting.

    Returns:
        The event's id.
    """
    return await sync_to_async(publish)(
        event, headers=headers, outbox=outbox, using=using, connection=connection
    )


def write_rows(
    records: Sequence[PreparedRecord], connection: Connection, using: str | None
) -> None:
    """Inserts all of the records into the outbox, or none, in the caller's transaction."""
    database = callers_database(connection, using)
    if database != home_database(connection) and database not in outbox_databases(connection):
        raise ConfigurationError(
            "E022",
            f'No relay drains the database "{database}", so an event there would never be sent.',
            "Let the routers migrate eventbus there, and list it in "
            f'EVENTBUS["{connection.alias}"]["OUTBOX_DATABASES"].',
        )
    channel, now = channel_of(connection), clock.for_database()
    rows = [
        OutboxRow(
            channel=channel,
            lane=_lane_of(prepared, channel),
            turn_key=turn_key(channel, prepared.record.topic, prepared.tenant),
            topic=prepared.record.topic,
            key=prepared.record.key,
            value=prepared.record.value,
            headers=msgspec.msgpack.encode(prepared.record.headers),
            schedule_id=prepared.schedule_id,
            event_id=prepared.event_id,
            event_type=prepared.event_type[:255],
            created_at=now,
        )
        for prepared in records
    ]
    if not rows:
        return
    try:
        _insert(rows, database)
    except DatabaseError as error:
        if explained := missing_table_error(error, database):
            raise explained from error
        raise
    if connection.outbox_notify:
        wakeups.notify(database)


def _insert(rows: Sequence[OutboxRow], database: str) -> None:
    if insert_if_table_is_older(rows, database):
        return
    if len(rows) == 1:
        rows[0].save(using=database, force_insert=True)
    else:
        insert(rows, database)


def _lane_of(prepared: PreparedRecord, channel: str) -> int:
    """A signed 64-bit hash. An event without a key gets a lane of its own."""
    key = prepared.schedule_id or prepared.record.key
    if key is None:
        key = prepared.event_id.encode()
    named = f"{channel}\0{prepared.record.topic}\0".encode() + key
    return int.from_bytes(hashlib.blake2b(named, digest_size=8).digest(), signed=True)
