"""Setting aside the records that a scheduler cannot read."""

import logging
import uuid
from collections import deque
from collections.abc import Sequence

from django.db import Error

from eventbus import clock
from eventbus.core.records import Record, fingerprint
from eventbus.database.inserts import insert
from eventbus.database.waits import short_transaction
from eventbus.models import MalformedSchedule
from eventbus.text import first_line, printable
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.scheduler")

_NAMESPACE = uuid.UUID("6f1c1f0e-5a0b-4d53-9b1e-2f6f3c8a7d41")
_MOST_BYTES_WAITING = 64 * 2**20
_BYTES_A_ROW = 1000


class MalformedRecords:
    """One thread adds them and another stores them, so that the database delays no schedule.

    The records stay on the topic, and the next replay adds any that were never stored.
    """

    def __init__(self, database: str) -> None:
        self._database = database
        self._waiting: deque[list[MalformedSchedule]] = deque()
        self._bytes_added = self._bytes_stored = 0
        self._troubles = Troubles(logger, repeat_after=REMINDER)

    def add(self, malformed: Sequence[tuple[Record, str]]) -> None:
        rows = [_row(record, cause) for record, cause in malformed]
        others = f" So are {len(rows) - 1:,} after it." if len(rows) > 1 else ""
        logger.error("The schedule at %s is set aside. %s%s", rows[0], rows[0].cause, others)
        if self._bytes_added - self._bytes_stored > _MOST_BYTES_WAITING:
            logger.error("It is only on the topic: too many are waiting for the database.")
            return
        self._bytes_added += _size(rows)
        self._waiting.append(rows)

    def store(self) -> bool:
        """Returns False after an error of the database. The next call tries again."""
        for _ in range(len(self._waiting)):
            rows = self._waiting.popleft()
            try:
                with short_transaction(self._database):
                    insert(rows, self._database, unless_same="id")
            except Error as error:
                line = f"The schedule at {rows[0]} is not stored yet, and is only on the topic: "
                self._troubles.begin("database", line + first_line(error))
                # In halves, so that a row which the database never takes ends up alone.
                half = len(rows) // 2
                self._waiting.extend(part for part in (rows[:half], rows[half:]) if part)
                return False
            self._bytes_stored += _size(rows)
        return True


def _row(record: Record, cause: str) -> MalformedSchedule:
    place = f"{record.topic}:{record.partition}:{record.offset}:{fingerprint(record)}"
    return MalformedSchedule(
        id=uuid.uuid5(_NAMESPACE, place),
        topic=record.topic,
        partition=record.partition,
        offset=record.offset,
        key=record.key,
        value=record.value,
        cause=printable(cause, 2000),
        found_at=clock.for_database(clock.now()),
    )


def _size(rows: list[MalformedSchedule]) -> int:
    return sum(_BYTES_A_ROW + len(row.key or b"") + len(row.value or b"") for row in rows)
