"""`publish(outbox=False)`: the caller waits for the broker's answer."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Sequence

from django.db import Error, connections, transaction

from eventbus.brokers import broker_for
from eventbus.brokers.base import Broker, BrokerError, Producer
from eventbus.brokers.database.log import LogUnusable
from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError
from eventbus.outbox import PublishFailed
from eventbus.outbox.records import PreparedRecord

logger = logging.getLogger("eventbus.publishing")

# A producer's threads do not survive a fork. A child makes its own, and never touches its parent's.
_producers: dict[tuple[int, Broker], Producer] = {}


Store = Callable[[Sequence[PreparedRecord]], None]


def send_directly(
    records: Sequence[PreparedRecord], connection: Connection, database: str, store: Store
) -> None:
    """Sends the records when the transaction on `database` commits, or now if there is none.

    If a cutover has closed the log, they are given to `store`, which writes them to the outbox.
    """
    if not connections[database].settings_dict["AUTOCOMMIT"]:
        raise ConfigurationError(
            "E022",
            f'DATABASES["{database}"] has "AUTOCOMMIT": False, so Django runs no on_commit '
            "callbacks there, and an event with outbox=False would never be sent.",
            "Leave out outbox=False, or pass another database as using=.",
        )
    # Without a connection there is no transaction, and asking would connect.
    if connections[database].connection is None or transaction.get_autocommit(database):
        _send_now(records, connection, store)
    else:
        send = functools.partial(send_after_commit, records, connection, store)
        transaction.on_commit(send, database)


def send_after_commit(
    records: Sequence[PreparedRecord], connection: Connection, store: Store
) -> None:
    """Only logs a failure: an exception would make Django skip the later `on_commit` callbacks."""
    with contextlib.suppress(PublishFailed):
        _send_now(records, connection, store)


def _send_now(records: Sequence[PreparedRecord], connection: Connection, store: Store) -> None:
    """Blocks until the broker has confirmed every record. Logs and raises `PublishFailed`."""
    reports: dict[str, BrokerError | None] = {}
    unreported = BrokerError(
        f"{connection.address} gave no answer within {connection.publish_timeout:g} s; the record "
        "may still arrive."
    )
    try:
        producer = _producer(connection)
        for each in records:
            producer.send(each.record, functools.partial(reports.__setitem__, each.event_id))
        deadline = time.monotonic() + connection.publish_timeout
        while len(reports) < len(records) and time.monotonic() < deadline:
            # In slices, since a flush also waits for other threads' records.
            producer.flush(0.01)
    except BrokerError as error:
        unreported = error
    # A copy, because another thread's flush may still add reports.
    errors = {each.event_id: reports.get(each.event_id, unreported) for each in records}
    if refused := [each for each in records if isinstance(errors[each.event_id], LogUnusable)]:
        # If this fails too, the log's refusal is reported below.
        with contextlib.suppress(Error, ConfigurationError):
            store(refused)
            errors |= dict.fromkeys(each.event_id for each in refused)
    if failed := [each for each in records if errors[each.event_id]]:
        first = failed[0]
        others = f" and {len(failed) - 1:,} more" if len(failed) > 1 else ""
        message = (
            f'Could not publish "{first.event_type}" {first.event_id}{others} to '
            f'"{first.record.topic}": {errors[first.event_id]}'
        )
        logger.error("%s", message)
        raise PublishFailed(message, tuple(each.event_id for each in failed))


def _producer(connection: Connection) -> Producer:
    # No lock: another thread could be holding it at the moment of a fork.
    broker = broker_for(connection)
    key = (os.getpid(), broker)
    if key not in _producers:
        made = broker.producer()
        if _producers.setdefault(key, made) is not made:
            made.close()
    return _producers[key]
