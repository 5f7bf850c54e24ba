"""An operator's pause of a schedule topic. It is a row, so it lasts through restarts."""

import contextlib
import logging
import threading
import uuid
from collections.abc import Callable, Iterator

from django.db import Error, connections
from django.db.models import QuerySet

from eventbus.conf import Connection
from eventbus.models import Control
from eventbus.publishing import clock
from eventbus.publishing.complaints import Complaints
from eventbus.publishing.declared import ScheduleTopic

logger = logging.getLogger("eventbus.scheduler")

_LOOK_EVERY = 1.0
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


@contextlib.contextmanager
def watching(
    connection: Connection, topic: ScheduleTopic, changed: Callable[[bool], None]
) -> Iterator[None]:
    """Calls `changed(paused)` at each change. Until the first answer, it counts as paused.

    It looks from a thread of its own, so that a slow database delays no schedule.
    """
    ended, complaints = threading.Event(), Complaints(logger)

    def look(was_paused: bool, *, on_error: bool) -> bool:
        try:
            paused = is_paused(connection, topic)
        except Error as error:
            cause = str(error).strip().partition("\n")[0]
            doing = "fires nothing" if on_error else "goes on"
            line = f'The scheduler cannot tell whether "{topic.name}" is paused, and {doing}: '
            complaints.make("database", line + cause)
            with contextlib.suppress(Error):
                connections[connection.database].close()
            paused = on_error
        else:
            if paused != was_paused:
                logger.warning('"%s" is %s.', topic.name, "paused" if paused else "firing again")
        if paused != was_paused:
            changed(paused)
        return paused

    def watch(paused: bool) -> None:
        while not ended.wait(_LOOK_EVERY):
            paused = look(paused, on_error=paused)
        connections.close_all()

    thread = threading.Thread(target=watch, args=[look(False, on_error=True)], daemon=True)
    connections[connection.database].close()
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_LOOK_EVERY)


def _pauses(connection: Connection, topic: ScheduleTopic) -> QuerySet[Control]:
    return Control.objects.using(connection.database).filter(
        group_id=_id(topic), kind=Control.Kind.PAUSE
    )


def _id(topic: ScheduleTopic) -> uuid.UUID:
    return uuid.uuid5(_SCHEDULERS, topic.group)
