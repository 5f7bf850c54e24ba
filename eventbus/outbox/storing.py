"""Writing to the outbox, and which databases have one."""

import hashlib
from collections.abc import Sequence

import msgspec
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections, router

from eventbus import clock
from eventbus.conf import Connection
from eventbus.database.inserts import insert
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.models import OutboxRow
from eventbus.outbox import wakeups
from eventbus.outbox.drafts import PreparedRecord
from eventbus.tracing.context import handling

_IS_REPLICA = {"postgresql": "SELECT pg_is_in_recovery()", "mysql": "SELECT @@read_only"}


def channel_of(connection: Connection) -> str:
    return connection.prefixed(connection.alias)


def home_database(connection: Connection) -> str:
    """The `DATABASE` setting if it names another than the default, else the routers' choice."""
    if connection.database != DEFAULT_DB_ALIAS:
        return connection.database
    return router.db_for_write(OutboxRow)


def callers_database(connection: Connection, using: str | None) -> str:
    if using is None:
        # A deduplicated handler's transaction is there, whatever the routers say.
        if handling.get() is not None and connections[connection.database].in_atomic_block:
            return connection.database
        return home_database(connection)
    if using not in settings.DATABASES:
        raise ConfigurationError(
            "E022", f'using="{using}" is not in DATABASES.', suggest(str(using), settings.DATABASES)
        )
    return using


def outbox_databases(connection: Connection) -> list[str]:
    """Every database that a relay drains. `publish` writes to no other."""
    others = connection.outbox_databases
    if others is None:
        others = tuple(alias for alias in settings.DATABASES if _may_have_outbox(alias))
    for alias in others:
        if alias not in settings.DATABASES:
            raise ConfigurationError(
                "E022",
                f'EVENTBUS["{connection.alias}"]["OUTBOX_DATABASES"] names "{alias}", which is not '
                "in DATABASES.",
                suggest(alias, settings.DATABASES),
            )
    return list(dict.fromkeys([home_database(connection), *others]))


def has_outbox(database: str) -> bool:
    """False for a database that was never migrated, and for a replica."""
    connection = connections[database]
    if question := _IS_REPLICA.get(connection.vendor):
        with connection.cursor() as cursor:
            cursor.execute(question)
            if cursor.fetchone()[0]:
                return False
    return OutboxRow._meta.db_table in connection.introspection.table_names()


def store(parcels: Sequence[PreparedRecord], connection: Connection, using: str | None) -> None:
    """Writes all of them or none, in the transaction that is open on the caller's database."""
    database = callers_database(connection, using)
    if database != home_database(connection) and database not in outbox_databases(connection):
        raise ConfigurationError(
            "E022",
            f'No relay drains the database "{database}", so an event there would never be sent.',
            "Let the routers migrate eventbus there, and list it in "
            f'EVENTBUS["{connection.alias}"]["OUTBOX_DATABASES"].',
        )
    channel, now = channel_of(connection), clock.now()
    rows = [
        OutboxRow(
            channel=channel,
            lane=_lane(parcel, channel),
            topic=parcel.record.topic,
            key=parcel.record.key,
            value=parcel.record.value,
            headers=msgspec.msgpack.encode(parcel.record.headers),
            schedule_id=parcel.schedule_id,
            event_id=parcel.event_id,
            event_type=parcel.event_type[:255],
            created_at=clock.for_database(now),
        )
        for parcel in parcels
    ]
    if len(rows) == 1:
        rows[0].save(using=database, force_insert=True)
    else:
        insert(rows, database)
    if rows and connection.outbox_notify:
        wakeups.notify(database)


def _may_have_outbox(alias: str) -> bool:
    options = connections.settings[alias]
    if options["ENGINE"] == "django.db.backends.dummy" or options["TEST"]["MIRROR"]:
        return False
    return router.allow_migrate_model(alias, OutboxRow)


def _lane(parcel: PreparedRecord, channel: str) -> int:
    key = parcel.schedule_id or parcel.record.key
    if key is None:
        key = parcel.event_id.encode()
    named = f"{channel}\0{parcel.record.topic}\0".encode() + key
    digest = hashlib.blake2b(named, digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
