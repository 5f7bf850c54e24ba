"""`publish` and its variants."""

import functools
from collections.abc import Iterable, Mapping

from asgiref.sync import sync_to_async
from django.db import connections, transaction

from eventbus import clock
from eventbus.conf import get_connection
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import Event
from eventbus.outbox.direct import send_after_commit, send_now
from eventbus.outbox.drafts import prepare_record
from eventbus.outbox.storing import callers_database, store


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
    parcels = [prepare_record(event, settings, headers, now) for event in events]
    if outbox:
        store(parcels, settings, using)
    elif parcels:
        database = callers_database(settings, using)
        _require_autocommit(database)
        # Without a connection there is no transaction, and asking would connect.
        if connections[database].connection is None or transaction.get_autocommit(database):
            send_now(parcels, settings)
        else:
            transaction.on_commit(functools.partial(send_after_commit, parcels, settings), database)
    return [parcel.event_id for parcel in parcels]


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


def _require_autocommit(database: str) -> None:
    if not connections[database].settings_dict["AUTOCOMMIT"]:
        raise ConfigurationError(
            "E022",
            f'DATABASES["{database}"] has "AUTOCOMMIT": False, so Django runs no on_commit '
            "callbacks there, and an event with outbox=False would never be sent.",
            "Leave out outbox=False, or pass another database as using=.",
        )
