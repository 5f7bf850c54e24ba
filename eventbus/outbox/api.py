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
    """Publishes the event if, and only if, the transaction on `using` commits. Returns its id.

    With `outbox=False` it is sent as that transaction commits, and the caller waits for the broker.
    A failure loses the event: it is logged, and outside a transaction raises `PublishFailed`.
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
    """Like `publish` for each, in order and in few queries. One bad event publishes none."""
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
    """`publish` for a coroutine. It runs where Django's async ORM calls do."""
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
