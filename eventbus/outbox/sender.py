"""Hands rows to a producer, and collects what became of them."""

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
)
from eventbus.brokers.partitioning import partition_for
from eventbus.conf import Connection
from eventbus.models import OutboxRow
from eventbus.outbox.guarded import GuardedProducer
from eventbus.outbox.lease import RelayLeaseHolder
from eventbus.outbox.table import WINDOW, UnsentRow
from eventbus.outbox.topics import (
    count_partitions,
    create_if_missing,
    schedule_specs,
    schedule_topics,
)

_TIMEOUT = 2.0
_TRUST_COUNT_FOR = 60.0
_TRUST_ERROR_FOR = 3.0
_LONGEST_ROUND = 0.25
_LONGEST_SILENCE = 0.05
_decode_headers = msgspec.msgpack.Decoder(list[tuple[str, bytes | None]]).decode


class OutboxSender:
    """Lanes are pipelined, but a lane's next row is sent only once the one before is confirmed.

    An idempotent producer keeps the order of what the broker accepts, yet goes on past a record
    that it refuses: nothing less keeps a later row from overtaking a refused one.
    """

    def __init__(self, connection: Connection, database: str, lease: RelayLeaseHolder) -> None:
        self._connection = connection
        self._database = database
        self._lease = lease
        self._placement = SchedulePartitioner(connection)
        self.producer = GuardedProducer(self._new_producer, lambda: lease.valid_until)
        self._reports: deque[tuple[UnsentRow, BrokerError | None]] = deque()
        self._sent_at: dict[int, float] = {}
        self.sending: dict[int, UnsentRow] = {}
        """By lane, the rows whose reports are awaited."""
        self.delivered: list[UnsentRow] = []
        self.failed: list[tuple[UnsentRow, BrokerError]] = []

    def send(self, rows: Iterable[UnsentRow]) -> None:
        """Returns after a short time. What has not been started by then is forgotten."""
        # Rows that were refused go one at a time for each topic, so that a bad one cannot have the
        # others refused again with its batch.
        queues: dict[int | str, deque[UnsentRow]] = {}
        for row in rows:
            if row.lane not in self.sending:
                queues.setdefault(_queue_of(row), deque()).append(row)
        started: dict[int, deque[UnsentRow]] = {}
        for queue in queues.values():
            self._start(queue, started)
        began = heard = time.monotonic()
        self._collect(0, started)
        while started and (now := time.monotonic()) < heard + _LONGEST_SILENCE:
            if now > began + _LONGEST_ROUND:
                for queue in queues.values():
                    queue.clear()
            if self._collect(0.002, started):
                heard = time.monotonic()
        now = time.monotonic()
        self._sent_at.update((self.sending[lane].id, now) for lane in started)

    def wait(self, timeout: float) -> None:
        """For every report that is owed."""
        self._collect(timeout, {})

    def overdue(self, seconds: float) -> list[UnsentRow]:
        """Each row once, when its report is this late."""
        limit = time.monotonic() - seconds
        late = [row for row in self.sending.values() if self._sent_at.get(row.id, limit) < limit]
        for row in late:
            del self._sent_at[row.id]
        return late

    @property
    def expects_reports(self) -> bool:
        return bool(self._sent_at)

    def jammed_topics(self) -> list[str]:
        """Those with so many unanswered rows that they get no more."""
        counts = Counter(row.topic for row in self.sending.values())
        return [topic for topic, count in counts.items() if count >= WINDOW]

    def topics_on_trial(self) -> set[str]:
        return {row.topic for row in self.sending.values() if row.refused}

    def abandon(self) -> None:
        """Takes back whatever has not left yet, and remembers only the confirmed rows."""
        self.producer.cut_off()
        self.delivered += [row for row, error in self._reports if error is None]
        self._reports = deque()
        self.sending.clear()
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
        self.sending[row.lane] = row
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
            headers = _decode_headers(row.headers)
        except msgspec.DecodeError as error:
            raise BrokerError(f"The row's headers cannot be read: {error}") from None
        partition = None
        if row.schedule_id is not None:
            partition = self._placement.partition_of(row.topic, row.schedule_id)
        return OutgoingRecord(row.topic, row.key, row.value, headers, row.event_id, partition)

    def _report(self, row: UnsentRow, error: BrokerError | None) -> None:
        self._reports.append((row, error))

    def _collect(self, timeout: float, started: dict[int, deque[UnsentRow]]) -> int:
        if self.sending:
            self.producer.flush(0 if self._reports else timeout)
        for _ in range(count := len(self._reports)):
            row, error = self._reports.popleft()
            del self.sending[row.lane]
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


def _queue_of(row: UnsentRow) -> int | str:
    return row.topic if row.refused else row.lane


class SchedulePartitioner:
    """Creates a schedule topic on first use, before the broker invents an uncompacted one."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._counts: dict[str, tuple[int | BrokerError, float]] = {}

    def partition_of(self, topic: str, schedule_id: bytes) -> int:
        """Raises `BrokerError`."""
        count, trusted_until = self._counts.get(topic, (0, float("-inf")))
        if time.monotonic() >= trusted_until:
            try:
                count, trust = self._count(topic), _TRUST_COUNT_FOR
            except BrokerError as error:
                count, trust = error, _TRUST_ERROR_FOR
            self._counts[topic] = count, time.monotonic() + trust
        if isinstance(count, BrokerError):
            raise count.with_traceback(None)
        return partition_for(schedule_id, count)

    def _count(self, name: str) -> int:
        broker = broker_for(self._connection)
        if not broker.capabilities.manages_topics:
            # Its topics appear on first use, so there is nothing to count yet.
            return 1
        admin = broker.admin()
        if count := count_partitions(admin, name, _TIMEOUT):
            return count
        for topic in schedule_topics(self._connection).values():
            if topic.name == name:
                compaction = broker.capabilities.compaction
                spec, _ = schedule_specs(self._connection, topic, compaction=compaction)
                create_if_missing(broker, spec, _TIMEOUT)
        if count := count_partitions(admin, name, _TIMEOUT):
            return count
        raise BrokerUnavailable(f'The schedule topic "{name}" does not exist yet.')
