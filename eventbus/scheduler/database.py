"""An operator's pause of a schedule topic. It is a row, so it lasts through restarts."""

import logging
import uuid
from collections import deque
from collections.abc import Callable, Sequence

from django.db import Error
from django.db.models import QuerySet

from eventbus import clock
from eventbus.conf import Connection
from eventbus.core.records import Record, fingerprint
from eventbus.database.inserts import insert
from eventbus.database.waits import short_read, short_transaction
from eventbus.models import Control, MalformedSchedule
from eventbus.outbox.topics import ScheduleTopic
from eventbus.text import first_line, printable
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.scheduler")

_SCHEDULERS = uuid.UUID("c2d7a9e4-31b6-4f08-8a55-7e90d4b1f2c6")


def set_paused(connection: Connection, topic: ScheduleTopic, paused: bool, by: str = "") -> None:
    pauses = _pauses(connection, topic)
    if not paused:
        pauses.delete()
    elif not pauses.exists():
        pauses.create(
            group_id=_id(topic),
            kind=Control.Kind.PAUSE,
            asked_by=by[:255],
            asked_at=clock.now().timestamp(),
        )


def is_paused(connection: Connection, topic: ScheduleTopic) -> bool:
    return _pauses(connection, topic).exists()


class PauseWatcher:
    """Calls `changed(paused)` at each change. If the first look fails, it counts as paused."""

    def __init__(
        self, connection: Connection, topic: ScheduleTopic, changed: Callable[[bool], None]
    ) -> None:
        self._connection = connection
        self._topic = topic
        self._changed = changed
        self._paused: bool | None = None
        self._troubles = Troubles(logger, repeat_after=REMINDER)

    def look(self) -> bool:
        """Returns False after an error of the database."""
        name = self._topic.name
        try:
            with short_read(self._connection.database):
                paused = is_paused(self._connection, self._topic)
        except Error as error:
            if self._paused is None:
                self._set(True)
            doing = "fires nothing" if self._paused else "goes on"
            line = f'The scheduler cannot tell whether "{name}" is paused, and {doing}: '
            self._troubles.begin("database", line + first_line(error))
            return False
        if paused != bool(self._paused):
            logger.warning('"%s" is %s.', name, "paused" if paused else "firing again")
        self._set(paused)
        return True

    def _set(self, paused: bool) -> None:
        if paused != bool(self._paused):
            self._changed(paused)
        self._paused = paused


def _pauses(connection: Connection, topic: ScheduleTopic) -> QuerySet[Control]:
    return Control.objects.using(connection.database).filter(
        group_id=_id(topic), kind=Control.Kind.PAUSE
    )


def _id(topic: ScheduleTopic) -> uuid.UUID:
    return uuid.uuid5(_SCHEDULERS, topic.group)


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
