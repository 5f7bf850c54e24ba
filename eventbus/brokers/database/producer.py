"""Appends for `publish(outbox=False)` and the scheduler. The relay has `outbox_writer`."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from eventbus.brokers.base import (
    BrokerError,
    BrokerUnavailable,
    DeliveryCallback,
    OffsetRange,
    OutgoingRecord,
)
from eventbus.brokers.database import records
from eventbus.brokers.database.log import LockedLog, LogUnusable, change_log
from eventbus.brokers.database.pool import ConnectionPool
from eventbus.brokers.forks import PerProcess
from eventbus.core.records import Partition
from eventbus.core.retry import backoff
from eventbus.text import first_line

_RECORDS_A_TRANSACTION = 2000
_BYTES_A_TRANSACTION = 8 * 2**20
_GIVE_UP_AFTER = 30.0
_IDLE_THREAD_ENDS_AFTER = 10.0
_CLOSE_TIMEOUT = 1.0
_CLOSED = "The producer is closed."


class _Queued(NamedTuple):
    record: OutgoingRecord
    report: DeliveryCallback
    give_up_at: float


class DatabaseProducer:
    """A forked child starts with an empty queue and a thread of its own."""

    def __init__(self, pool: ConnectionPool, appender: records.Appender) -> None:
        self._appender = appender
        self._queue = PerProcess(lambda: _SendQueue(pool, appender))

    def send(self, record: OutgoingRecord, report: DeliveryCallback) -> None:
        try:
            self._appender.check(record)
            self._queue.get().put(_Queued(record, report, time.monotonic() + _GIVE_UP_AFTER))
        except BrokerError as error:
            report(error)

    def poll(self, timeout: float) -> None:
        self._queue.get().report(timeout)

    def flush(self, timeout: float) -> int:
        queue, deadline = self._queue.get(), time.monotonic() + timeout
        queue.report(0)
        while queue.unreported and (left := deadline - time.monotonic()) > 0:
            queue.report(left)
        return queue.unreported

    def close(self) -> None:
        self._queue.get().close()


class _SendQueue:
    """A thread appends what has queued up, in one transaction. It ends when it is long idle."""

    def __init__(self, pool: ConnectionPool, appender: records.Appender) -> None:
        self.unreported = 0
        self._pool = pool
        self._appender = appender
        self._changed = threading.Condition()
        self._waiting: deque[_Queued] = deque()
        """A record stays here while it is being appended."""
        self._results: deque[tuple[DeliveryCallback, BrokerError | None]] = deque()
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()

    def put(self, queued: _Queued) -> None:
        with self._changed:
            if self._closed.is_set():
                raise BrokerUnavailable(_CLOSED)
            self._waiting.append(queued)
            self.unreported += 1
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="log-producer", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def report(self, timeout: float) -> None:
        """Makes the reports that are due. It waits for one, or for another thread to make it."""
        with self._changed:
            before = self.unreported
            self._changed.wait_for(lambda: self._results or self.unreported < before, timeout)
            results, self._results = self._results, deque()
        try:
            for report, error in results:
                report(error)
        finally:
            if results:
                with self._changed:
                    self.unreported -= len(results)
                    self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
            thread = self._thread
        if thread is not None:
            thread.join(_CLOSE_TIMEOUT)
        with self._changed:
            self._finish(len(self._waiting), BrokerUnavailable(_CLOSED))
        self.report(0)

    def _run(self) -> None:
        with self._pool.kept_open():
            while batch := self._next_batch():
                self._deliver(batch)

    def _next_batch(self) -> list[_Queued]:
        batch: list[_Queued] = []
        with self._changed:
            self._changed.wait_for(
                lambda: self._waiting or self._closed.is_set(), _IDLE_THREAD_ENDS_AFTER
            )
            if self._closed.is_set() or not self._waiting:
                self._thread = None
                return []
            room = _BYTES_A_TRANSACTION
            for queued in self._waiting:
                batch.append(queued)
                room -= records.size_of(queued.record)
                if room < 0 or len(batch) == _RECORDS_A_TRANSACTION:
                    break
        return batch

    def _deliver(self, batch: Sequence[_Queued]) -> None:
        try:
            self._append(batch)
        except (BrokerUnavailable, LogUnusable) as error:
            self._finish(len(batch), error)
        except Exception as error:
            if len(batch) == 1:
                self._finish(1, BrokerError(first_line(error)))
                return
            # In halves, so that a record which is refused ends up alone.
            half = len(batch) // 2
            self._deliver(batch[:half])
            self._deliver(batch[half:])
        else:
            self._finish(len(batch), None)

    def _append(self, batch: Sequence[_Queued]) -> None:
        """Retries through an outage. An attempt whose commit went unanswered is not repeated."""
        outgoing = [queued.record for queued in batch]
        attempted: list[tuple[Partition, int, int]] = []

        def append(log: LockedLog) -> None:
            if attempted and _is_stored(log, outgoing[-1], *attempted[-1]):
                return
            attempted.append((*self._appender.append(log, outgoing), log.locked_at))
            # Last, since whoever closes it relies on nothing being appended afterwards.
            if self._closed.is_set():
                raise BrokerUnavailable(_CLOSED)

        failures = 0
        while True:
            try:
                return change_log(self._pool, append)
            except BrokerUnavailable:
                failures += 1
                is_late = time.monotonic() > batch[0].give_up_at
                if is_late or self._closed.wait(backoff(failures, 0.05, 1.0)):
                    raise

    def _finish(self, count: int, error: BrokerError | None) -> None:
        with self._changed:
            # `close` may have failed them already.
            for _ in range(min(count, len(self._waiting))):
                self._results.append((self._waiting.popleft().report, error))
            self._changed.notify_all()


def _is_stored(
    log: LockedLog, record: OutgoingRecord, partition: Partition, offset: int, written_at: int
) -> bool:
    found = records.read(log.db, {partition: OffsetRange(offset, offset + 1)})[partition]
    wanted = (written_at, record.key, record.value)
    return any((each.timestamp, each.key, each.value) == wanted for each in found)
