"""An operator's pause of a schedule topic. It is a row, so it lasts through restarts."""

import logging
import uuid
from collections.abc import Callable

from django.db import Error
from django.db.models import QuerySet

from eventbus import clock
from eventbus.conf import Connection
from eventbus.database.waits import short_read
from eventbus.models import Control
from eventbus.outbox.topics import ScheduleTopic
from eventbus.text import first_line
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
