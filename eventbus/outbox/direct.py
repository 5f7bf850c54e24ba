"""Sending without the outbox: the caller waits for the broker's answer."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Sequence

from eventbus.brokers import broker_for
from eventbus.brokers.base import Broker, BrokerError, Producer
from eventbus.conf import Connection
from eventbus.outbox import PublishFailed
from eventbus.outbox.records import PreparedRecord

logger = logging.getLogger("eventbus.publishing")

# A producer's threads do not survive a fork. A child makes its own, and never touches its parent's.
_producers: dict[tuple[int, Broker], Producer] = {}


def send_now(records: Sequence[PreparedRecord], connection: Connection) -> None:
    """Returns only if the broker has confirmed every one."""
    reports: dict[str, BrokerError | None] = {}
    try:
        producer = _producer(connection)
        for prepared in records:
            producer.send(
                prepared.record, functools.partial(reports.__setitem__, prepared.event_id)
            )
        deadline = time.monotonic() + connection.publish_timeout
        while len(reports) < len(records) and time.monotonic() < deadline:
            # In slices, since a flush also waits for other threads' records.
            producer.flush(0.01)
    except BrokerError as failure:
        reports = {
            prepared.event_id: reports.get(prepared.event_id, failure) for prepared in records
        }

    no_answer = BrokerError(
        f"{connection.address} gave no answer within {connection.publish_timeout:g} s; the record "
        "may still arrive."
    )
    failures = [(p, error) for p in records if (error := reports.get(p.event_id, no_answer))]
    if failures:
        first, error = failures[0]
        others = f" and {len(failures) - 1:,} more" if len(failures) > 1 else ""
        message = (
            f'Could not publish "{first.event_type}" {first.event_id}{others} to '
            f'"{first.record.topic}": {error}'
        )
        logger.error("%s", message)
        raise PublishFailed(message, tuple(prepared.event_id for prepared, _ in failures))


def send_after_commit(records: Sequence[PreparedRecord], connection: Connection) -> None:
    """Only logs a failure: an exception would make Django skip the later `on_commit` callbacks."""
    with contextlib.suppress(PublishFailed):
        send_now(records, connection)


def _producer(connection: Connection) -> Producer:
    # No lock: another thread could be holding it at the moment of a fork.
    key = (os.getpid(), broker := broker_for(connection))
    if key not in _producers:
        made = broker.producer()
        if _producers.setdefault(key, made) is not made:
            made.close()
    return _producers[key]
