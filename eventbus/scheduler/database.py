"""What the scheduler keeps in the database: an operator's pause, and malformed records."""

import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable, Sequence

from django.db import Error, reset_queries
from django.db.models import QuerySet

from eventbus import clock
from eventbus.conf import Connection
from eventbus.core.records import Record, fingerprint
from eventbus.database.inserts import insert
from eventbus.database.retrying import close_connections
from eventbus.database.waits import short_read, short_transaction, use_own_connections
from eventbus.models import Control, MalformedSchedule
from eventbus.outbox.topics import ScheduleTopic, schedule_topics
from eventbus.text import first_line, printable
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.scheduler")

_PAUSE_NAMESPACE = uuid.UUID("c2d7a9e4-31b6-4f08-8a55-7e90d4b1f2c6")
_MALFORMED_NAMESPACE = uuid.UUID("6f1c1f0e-5a0b-4d53-9b1e-2f6f3c8a7d41")
_MAX_BYTES_WAITING = 64 * 2**20
_BYTES_A_ROW = 1000
_POLL_INTERVAL = 1.0
_LAST_WRITE_TIMEOUT = 3.0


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


def pauses_of(connection: Connection) -> dict[str, Control]:
    """The pauses that are in force, by the full name of their schedule topic."""
    names = {_id(topic): topic.name for topic in schedule_topics(connection).values()}
    rows = Control.objects.using(connection.database).filter(kind=Control.Kind.PAUSE)
    return {names[row.group_id]: row for row in rows.filter(group_id__in=names).order_by("pk")}


def _pauses(connection: Connection, topic: ScheduleTopic) -> QuerySet[Control]:
    controls = Control.objects.using(connection.database)
    return controls.filter(group_id=_id(topic), kind=Control.Kind.PAUSE)


def _id(topic: ScheduleTopic) -> uuid.UUID:
    return uuid.uuid5(_PAUSE_NAMESPACE, topic.group)


class MalformedRecords:
    """Queues the records that the scheduler cannot read, for `SchedulerDatabaseThread` to store.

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
        if self._bytes_added - self._bytes_stored > _MAX_BYTES_WAITING:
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


class SchedulerDatabaseThread(threading.Thread):
    """Runs all of a scheduler's SQL, so that a slow database delays no schedule.

    It calls `on_change(paused)`. If its first query fails, the topic counts as paused.
    """

    def __init__(
        self,
        connection: Connection,
        topic: ScheduleTopic,
        malformed: MalformedRecords,
        on_change: Callable[[bool], None],
    ) -> None:
        super().__init__(name=f'The scheduler of "{topic.name}"\'s database thread', daemon=True)
        self._connection = connection
        self._topic = topic
        self._malformed = malformed
        self._on_change = on_change
        self._paused = False
        self._troubles = Troubles(logger, repeat_after=REMINDER)
        self._stopping = threading.Event()
        self.has_read_pause = threading.Event()
        """Set once the first query has succeeded or failed."""

    def run(self) -> None:
        use_own_connections()
        succeeded = self._read_pause()
        self.has_read_pause.set()
        while not self._stopping.is_set():
            if not succeeded:
                close_connections()
            reset_queries()
            self._stopping.wait(_POLL_INTERVAL)
            succeeded = self._malformed.store()
            succeeded &= self._read_pause()
        self._malformed.store()
        close_connections()

    def close(self) -> None:
        self._stopping.set()
        self.join(_LAST_WRITE_TIMEOUT)

    def _read_pause(self) -> bool:
        """Returns False after an error of the database."""
        name = self._topic.name
        try:
            with short_read(self._connection.database):
                paused = _pauses(self._connection, self._topic).exists()
        except Error as error:
            if not self.has_read_pause.is_set():
                self._paused = True
                self._on_change(True)
            doing = "fires nothing" if self._paused else "goes on"
            line = f'The scheduler cannot tell whether "{name}" is paused, and {doing}: '
            self._troubles.begin("database", line + first_line(error))
            return False
        if paused != self._paused:
            logger.warning('"%s" is %s.', name, "paused" if paused else "firing again")
            self._paused = paused
            self._on_change(paused)
        return True


def _row(record: Record, cause: str) -> MalformedSchedule:
    place = f"{record.topic}:{record.partition}:{record.offset}:{fingerprint(record)}"
    return MalformedSchedule(
        id=uuid.uuid5(_MALFORMED_NAMESPACE, place),
        topic=record.topic,
        partition=record.partition,
        offset=record.offset,
        key=record.key,
        value=record.value,
        cause=printable(cause, 2000),
        found_at=clock.for_database(),
    )


def _size(rows: list[MalformedSchedule]) -> int:
    return sum(_BYTES_A_ROW + len(row.key or b"") + len(row.value or b"") for row in rows)
