"""Gives outbox rows to a producer, and collects their delivery reports."""

import functools
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import cast

import msgspec

from eventbus.brokers import broker_for
from eventbus.brokers.base import (
    BrokerError,
    BrokerUnavailable,
    FencingBroker,
    OutgoingRecord,
    Producer,
    partition_for,
)
from eventbus.conf import Connection
from eventbus.models import OutboxRow
from eventbus.outbox.guarded import GuardedProducer
from eventbus.outbox.lease import RelayLeaseHolder
from eventbus.outbox.table import WINDOW, OutboxTable, UnsentRow
from eventbus.outbox.topics import (
    count_partitions,
    create_if_missing,
    schedule_specs,
    schedule_topics,
)

_ADMIN_TIMEOUT = 2.0
_CACHE_COUNT_FOR = 60.0
_CACHE_ERROR_FOR = 3.0
_MAX_SEND_TIME = 0.25
_MAX_WAIT_FOR_REPORT = 0.05
decode_headers = msgspec.msgpack.Decoder(list[tuple[str, bytes | None]]).decode


class OutboxSender:
    """Sends many lanes at once, but a lane's next row only when the one before is confirmed.

    An idempotent producer is not enough: it keeps the order of what the broker accepts, but goes
    on past a record that the broker refuses.
    """

    poll_with_notify = 0.5
    """Seconds between an idle relay's reads, in case it has missed a notification."""

    def __init__(self, connection: Connection, database: str, lease: RelayLeaseHolder) -> None:
        self._connection = connection
        self._database = database
        self._lease = lease
        self._partitioner = SchedulePartitioner(connection)
        self.producer = GuardedProducer(self._new_producer, lambda: lease.valid_until)
        self._reports: deque[tuple[UnsentRow, BrokerError | None]] = deque()
        self._sent_at: dict[int, float] = {}
        """By id, the rows in flight that `overdue` has not returned yet."""
        self.in_flight: dict[int, UnsentRow] = {}
        """By lane, the rows whose reports are awaited."""
        self.delivered: list[UnsentRow] = []
        self.failed: list[tuple[UnsentRow, BrokerError]] = []

    def recover(self, table: OutboxTable) -> None:
        """Adds to `delivered` what an earlier relay has sent, if the broker can tell."""

    def send(self, rows: Iterable[UnsentRow]) -> None:
        """Sends for a fraction of a second. Rows that it does not reach are read again later."""
        # Rows that were refused go one at a time for each topic, so that a bad one cannot have the
        # others refused again with its batch.
        queues: dict[int | str, deque[UnsentRow]] = {}
        for row in rows:
            if row.lane not in self.in_flight:
                queues.setdefault(row.topic if row.refused else row.lane, deque()).append(row)
        started: dict[int, deque[UnsentRow]] = {}
        for queue in queues.values():
            self._start(queue, started)
        began = last_report_at = time.monotonic()
        self._collect(0, started)
        while started and time.monotonic() < last_report_at + _MAX_WAIT_FOR_REPORT:
            if time.monotonic() > began + _MAX_SEND_TIME:
                for queue in queues.values():
                    queue.clear()
            if self._collect(0.002, started):
                last_report_at = time.monotonic()
        now = time.monotonic()
        self._sent_at.update((self.in_flight[lane].id, now) for lane in started)

    def wait(self, timeout: float) -> None:
        """Waits for the reports of all rows in flight."""
        self._collect(timeout, {})

    def overdue(self, seconds: float) -> list[UnsentRow]:
        """The rows that have waited this long for a report. Each is returned only once."""
        limit = time.monotonic() - seconds
        late = [row for row in self.in_flight.values() if self._sent_at.get(row.id, limit) < limit]
        for row in late:
            del self._sent_at[row.id]
        return late

    @property
    def expects_reports(self) -> bool:
        return bool(self._sent_at)

    def saturated_topics(self) -> list[str]:
        """The topics that have so many rows in flight that they get no more."""
        counts = Counter(row.topic for row in self.in_flight.values())
        return [topic for topic, count in counts.items() if count >= WINDOW]

    def topics_retrying_refused(self) -> set[str]:
        return {row.topic for row in self.in_flight.values() if row.refused}

    def abandon(self) -> None:
        """Drops the records that are not sent yet, and remembers only the confirmed rows."""
        self.producer.abort()
        self.delivered += [row for row, error in self._reports if error is None]
        self._reports = deque()
        self.in_flight.clear()
        self._sent_at.clear()
        self.failed.clear()

    def _start(self, queue: deque[UnsentRow], started: dict[int, deque[UnsentRow]]) -> None:
        if not queue:
            return
        row = queue.popleft()
        try:
            record = self._record_of(row)
        except BrokerError as error:
            self._report(row, error)
        else:
            if not self.producer.send(record, functools.partial(self._report, row)):
                return
        self.in_flight[row.lane] = row
        started[row.lane] = queue

    def _new_producer(self) -> Producer:
        connection, broker = self._connection, broker_for(self._connection)
        if not (connection.relay_transactions and broker.capabilities.fencing):
            return broker.producer()
        name = f"{connection.service}.relay.{connection.alias}.{self._database}"
        fencing = cast(FencingBroker, broker)
        return fencing.fenced_producer(connection.prefixed(name), lambda: self._lease.valid)

    def _record_of(self, row: UnsentRow) -> OutgoingRecord:
        if row.version != OutboxRow.VERSION:
            raise BrokerError(f"The row has version {row.version}, which needs a newer relay.")
        try:
            headers = decode_headers(row.headers)
        except msgspec.DecodeError as error:
            raise BrokerError(f"The row's headers cannot be read: {error}") from None
        partition = None
        if row.schedule_id is not None:
            partition = self._partitioner.partition_of(row.topic, row.schedule_id)
        return OutgoingRecord(row.topic, row.key, row.value, headers, row.event_id, partition)

    def _report(self, row: UnsentRow, error: BrokerError | None) -> None:
        self._reports.append((row, error))

    def _collect(self, timeout: float, started: dict[int, deque[UnsentRow]]) -> int:
        """Takes in the reports, and starts the next row of each queue. Returns their number."""
        if self.in_flight:
            self.producer.flush(0 if self._reports else timeout)
        count = len(self._reports)
        for _ in range(count):
            row, error = self._reports.popleft()
            del self.in_flight[row.lane]
            self._sent_at.pop(row.id, None)
            if error is None:
                self.delivered.append(row)
            else:
                self.failed.append((row, error))
            queue = started.pop(row.lane, None)
            # A schedule's row is deleted before its successor is sent. Otherwise a crash would
            # repeat both, and the older would for a moment replace the newer.
            if queue and (row.refused or (error is None and row.schedule_id is None)):
                self._start(queue, started)
        return count


class SchedulePartitioner:
    """Picks a schedule's partition by its id, so that all of its revisions share one.

    It creates the topic on first use, before the broker can auto-create an uncompacted one.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._counts: dict[str, tuple[int | BrokerError, float]] = {}

    def partition_of(self, topic: str, schedule_id: bytes) -> int:
        """May ask the broker, and raises `BrokerError`."""
        count, expires_at = self._counts.get(topic, (0, float("-inf")))
        if time.monotonic() >= expires_at:
            try:
                count, lifetime = self._count(topic), _CACHE_COUNT_FOR
            except BrokerError as error:
                count, lifetime = error, _CACHE_ERROR_FOR
            self._counts[topic] = count, time.monotonic() + lifetime
        if isinstance(count, BrokerError):
            raise count.with_traceback(None)
        return partition_for(schedule_id, count)

    def _count(self, name: str) -> int:
        broker = broker_for(self._connection)
        if not broker.capabilities.manages_topics:
            # Its topics appear on first use, so there is nothing to count yet.
            return 1
        admin = broker.admin()
        if count := count_partitions(admin, name, _ADMIN_TIMEOUT):
            return count
        for topic in schedule_topics(self._connection).values():
            if topic.name == name:
                compaction = broker.capabilities.compaction
                spec, _ = schedule_specs(self._connection, topic, compaction=compaction)
                create_if_missing(broker, spec, _ADMIN_TIMEOUT)
        if count := count_partitions(admin, name, _ADMIN_TIMEOUT):
            return count
        raise BrokerUnavailable(f'The schedule topic "{name}" does not exist yet.')
