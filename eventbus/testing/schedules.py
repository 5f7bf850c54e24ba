"""The scheduler of one topic, stepped by the test bus."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from eventbus.conf import Connection
from eventbus.core.records import Record
from eventbus.declare.events import Event
from eventbus.outbox.topics import schedule_topic
from eventbus.scheduler.records import read_due, read_key, read_record
from eventbus.scheduler.service import Scheduler
from eventbus.testing.broker import RecordingBroker, event_in

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Scheduled:
    """A schedule that has neither fired nor been cancelled."""

    id: str
    """The id that `schedule` returned."""
    at: datetime
    """When it is due."""
    event: Event
    """The event that it will publish."""


class Schedules:
    def __init__(self, connection: Connection, topic: str, broker: RecordingBroker) -> None:
        self.topic = schedule_topic(connection, topic).name
        self._connection = connection
        self._broker = broker
        self._scheduler = Scheduler(connection, topic)

    def fire(self, now: datetime) -> bool:
        """Returns whether anything was due."""
        if not any(at <= now for at in self.times()):
            return False
        while self._scheduler.step():
            pass
        return True

    def times(self) -> list[datetime]:
        return [at for at, _ in self._pending().values()]

    def pending(self) -> list[Scheduled]:
        found = []
        for id, (at, value) in self._pending().items():
            out = read_record(value)
            record = Record(out.topic, 0, 0, out.key, out.value, out.headers)
            found.append(Scheduled(id.decode(), at, event_in(record, self._connection)))
        return found

    def close(self) -> None:
        self._scheduler.close()

    def _pending(self) -> dict[bytes, tuple[datetime, bytes]]:
        """Of an id's revisions without a tombstone, the last counts."""
        revisions = {record.key: record.value for record in self._broker.log(self.topic)}
        latest = {read_key(key)[0]: value for key, value in revisions.items() if value}
        return {
            id: (_EPOCH + timedelta(microseconds=due), value)
            for id, value in latest.items()
            if (due := read_due(value)) is not None
        }
