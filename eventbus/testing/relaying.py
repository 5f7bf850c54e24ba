"""The relay, run once on the test's thread."""

import contextlib

from django.test.testcases import DatabaseOperationForbidden  # type: ignore[attr-defined]

from eventbus.conf import Connection
from eventbus.models import OutboxRow
from eventbus.outbox.channels import channel_of, has_outbox, home_database, outbox_databases
from eventbus.outbox.relay import Relay


def relay(connection: Connection) -> list[str]:
    """Empties every outbox that the test may use. Returns the ids, in the order published."""
    ids: list[str] = []
    for database in outbox_databases(connection):
        with contextlib.suppress(DatabaseOperationForbidden):
            if database == home_database(connection) or has_outbox(database):
                ids += _empty(connection, database)
    return ids


def _empty(connection: Connection, database: str) -> list[str]:
    rows = OutboxRow.objects.using(database).filter(channel=channel_of(connection))
    ids = list(rows.order_by("id").values_list("event_id", flat=True))
    if ids and Relay(connection, database).drain() < len(ids) and (stuck := rows.first()):
        raise AssertionError(f"The outbox could not send {stuck}. {stuck.error}")
    return ids
