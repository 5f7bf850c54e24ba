"""How a publisher's commit wakes the relay, on PostgreSQL."""

import logging
import threading

from eventbus.database import notifications

_CHANNEL = "eventbus_outbox"


def notify(database: str) -> None:
    """Wakes the relay when the open transaction commits."""
    notifications.notify(database, _CHANNEL)


def outbox_listener(
    database: str, stopping: threading.Event, *, listen: bool
) -> notifications.CommitListener:
    return notifications.CommitListener(
        database,
        _CHANNEL,
        stopping,
        listen=listen,
        logger=logging.getLogger("eventbus.relay"),
        who="the relay",
        pooler_advice=' Set "OUTBOX_NOTIFY" to False to spare publishers the NOTIFY.',
    )
