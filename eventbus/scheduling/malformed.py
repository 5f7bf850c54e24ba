"""Setting aside the records that a scheduler cannot read."""

import contextlib
import logging
import uuid
from collections.abc import Sequence

from django.db import Error, connections

from eventbus.core.records import Record, fingerprint
from eventbus.formats.printable import printable
from eventbus.models import MalformedSchedule
from eventbus.publishing import clock

logger = logging.getLogger("eventbus.scheduler")

_NAMESPACE = uuid.UUID("6f1c1f0e-5a0b-4d53-9b1e-2f6f3c8a7d41")


def set_aside(malformed: Sequence[tuple[Record, str]], database: str) -> None:
    """Never raises: the records stay on the topic, so the next replay stores any it misses."""
    rows = [
        MalformedSchedule(
            id=uuid.uuid5(_NAMESPACE, f"{r.topic}:{r.partition}:{r.offset}:{fingerprint(r)}"),
            topic=r.topic,
            partition=r.partition,
            offset=r.offset,
            key=r.key,
            value=r.value,
            cause=printable(cause, 2000),
            found_at=clock.for_database(clock.now()),
        )
        for r, cause in malformed
    ]
    others = f" So are {len(rows) - 1:,} after it." if len(rows) > 1 else ""
    logger.error("The schedule at %s is set aside. %s%s", rows[0], rows[0].cause, others)
    # Twice, since the connection may have been idle for days.
    for last_try in (False, True):
        try:
            stored = MalformedSchedule.objects.using(database)
            stored.bulk_create(rows, batch_size=100, ignore_conflicts=True)
        except Error as error:
            with contextlib.suppress(Error):
                connections[database].close()
            if last_try:
                logger.error("It could not be stored, and is only on the topic: %s", error)
        else:
            return
