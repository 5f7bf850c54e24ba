"""A member of the schedulers' group: it indexes its partitions, and sends what is due."""

import hashlib
import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

import msgspec

from eventbus import clock
from eventbus.brokers import broker_for
from eventbus.brokers.base import (
    Assignment,
    BrokerError,
    BrokerUnavailable,
    FetchResult,
    Membership,
    OutgoingRecord,
    PartialAnswer,
)
from eventbus.clock import uptime
from eventbus.conf import Connection
from eventbus.core.records import Checkpoint, Partition
from eventbus.outbox.guarded import GuardedProducer
from eventbus.outbox.topics import ScheduleTopic
from eventbus.scheduler.database import MalformedRecords
from eventbus.scheduler.index import ScheduleIndex, SendCommand
from eventbus.scheduler.journal import ScheduleRecorder
from eventbus.scheduler.records import microseconds
from eventbus.scheduler.states import REPORT_EVERY, SchedulerState, write_state
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.scheduler")

TIMEOUT = 3.0
_REPORT_CHANGES_INTERVAL = 1.0
_COMMIT_INTERVAL = 5.0
_LATE_AFTER = 5.0
_LEADERLESS_RETRY_INTERVAL = 5.0


@dataclass(eq=False)
class _SchedulePartition:
    partition: Partition
    first_unread: int = 0
    """The commit that an earlier owner left, which had read what lies below it."""
    index: ScheduleIndex | None = None
    """None until the log's bounds are known."""
    end_is_stale: bool = True
    """The log may have grown unseen, so its end must be looked up before anything fires."""
    look_up_at: float = 0.0
    """When to ask again for the bounds of a partition that has no leader. Asking blocks."""
    confirmed_until: float | None = None
    """By `uptime`. Until then, no other scheduler can be given the partition."""
    in_flight: int = 0
    """How many of its commands are with the producer."""
    committed: int | None = None
    unacked: list[int] = field(default_factory=list)
    reported: SchedulerState | None = None
    reported_at: float = 0.0
    may_have_changed: bool = True

    @property
    def is_confirmed(self) -> bool:
        return self.confirmed_until is not None and uptime() < self.confirmed_until


class SchedulerConsumer:
    """Replays each assigned partition from its start. Only the scheduler's thread calls it.

    It sends only while the broker confirms that no other member can own its partitions.
    """

    def __init__(
        self, connection: Connection, topic: ScheduleTopic, malformed: MalformedRecords
    ) -> None:
        self.recorder: ScheduleRecorder | None = None
        self._topic = topic
        self._malformed = malformed
        self._broker = broker_for(connection)
        self._troubles = Troubles(logger, repeat_after=REMINDER)
        self._owned: dict[Partition, _SchedulePartition] = {}
        self._reports: deque[tuple[_SchedulePartition, SendCommand, BrokerError | None]] = deque()
        self._in_flight = 0
        self._joined = False
        self._next_commit = 0.0
        self._confirmed_until = math.inf
        self._producer = GuardedProducer(self._broker.producer, lambda: self._confirmed_until)
        self._consumer = self._broker.consumer(
            Membership(group=topic.group, topics=[topic.name]), self
        )

    @property
    def is_catching_up(self) -> bool:
        """Whether schedules that are due wait for the log's last records to be read."""
        indexes = (owned.index for owned in self._owned.values() if not owned.end_is_stale)
        return any(each and each.loaded and not each.caught_up for each in indexes)

    def start_guard(self, name: str) -> None:
        """Until `close`, drops unsent records as soon as ownership is no longer confirmed."""
        line = f"{name} cannot confirm that it owns its partitions, and fires nothing until it can."
        self._producer.start_guard(name, lambda: logger.warning("%s", line))

    def assigned(self, assignments: Sequence[Assignment]) -> None:
        self._joined = True
        for assignment in assignments:
            partition = assignment.partition
            self._owned[partition] = _SchedulePartition(partition, assignment.offset)

    def revoked(self, partitions: Sequence[Partition], *, lost: bool) -> None:
        if not lost:
            # The tombstones of what has just fired spare the next owner a repeat.
            self._collect(TIMEOUT)
            self._send_tombstones(partitions)
            self._collect(TIMEOUT)
            self._commit()
        gone = [self._owned.pop(each) for each in partitions if each in self._owned]
        if any(owned.in_flight for owned in gone):
            # The next owner may read a cancellation of what the producer is still trying to send.
            self._producer.abort()
        for owned in gone:
            if owned.index:
                owned.index.close()

    def read(self, timeout: float) -> int:
        """Polls the broker once. Returns how many records it read."""
        count = 0
        for fetched in self._consumer.poll(min(timeout, 0.01) if self._in_flight else timeout):
            self._apply(fetched)
            count += len(fetched.records)
        self._confirm_ownership()
        self._look_up_bounds()
        self._collect(0)
        return count

    def mark_ends_stale(self) -> None:
        """Call it after a pause, since a cancellation may have been written meanwhile."""
        for owned in self._owned.values():
            owned.end_is_stale = True

    def fire(self) -> int:
        """Sends what is due. Returns how many records it sent, tombstones included."""
        now, count = microseconds(clock.now()), 0
        for owned in self._owned.values():
            # Asking also shows that the broker answers. What is sent to a silent one may arrive
            # long afterwards, when another scheduler has seen it cancelled.
            if owned.index and owned.index.needs_end(now):
                owned.end_is_stale = True
        self._look_up_bounds()
        for owned in self._owned.values():
            if owned.index and owned.is_confirmed and not owned.end_is_stale:
                for command in owned.index.commands(now):
                    self._send(owned, command)
                    count += 1
        if count:
            self._collect(0.05)
        return count

    def report(self, *, paused: bool) -> None:
        """Writes to the states topic, and commits. No scheduler resumes from either.

        Both are for monitoring, and the database broker compacts only below the commit.
        """
        now = time.monotonic()
        for owned in self._owned.values():
            self._report_state(owned, paused, now)
        if now >= self._next_commit or self._broker.capabilities.acks_each:
            self._next_commit = now + _COMMIT_INTERVAL
            self._commit()

    def finished(self) -> dict[Partition, int] | None:
        """The offset reached in each partition, or None while anything is left to send."""
        now, positions = microseconds(clock.now()), {}
        for partition, owned in self._owned.items():
            if owned.end_is_stale or not (owned.index and owned.index.is_done(now)):
                return None
            positions[partition] = owned.index.position
        return positions if self._joined else None

    def close(self) -> None:
        try:
            self._consumer.close()
            self._producer.flush(1)
        finally:
            self._producer.close()

    def _apply(self, fetched: FetchResult) -> None:
        owned = self._owned.get(fetched.partition)
        if owned is None or (index := owned.index) is None:
            return
        first = fetched.records[0].offset if fetched.records else fetched.end
        if first is not None and first < index.position:
            logger.warning("%s was reset, and is replayed from its start.", fetched.partition)
            index.close()
            fresh = _SchedulePartition(owned.partition, confirmed_until=owned.confirmed_until)
            self._owned[owned.partition] = fresh
            return
        if malformed := index.read(fetched.records, fetched.end):
            self._malformed.add(malformed)
        if self.recorder:
            self.recorder.read(fetched.records, owned.first_unread)
        if self._broker.capabilities.acks_each:
            owned.unacked += [record.offset for record in fetched.records]
        owned.may_have_changed = True

    def _confirm_ownership(self) -> None:
        confirmed = self._consumer.confirm_ownership()
        for partition, owned in self._owned.items():
            # Even if it is confirmed again now: nothing may have been read for a long time.
            owned.end_is_stale |= not owned.is_confirmed
            owned.confirmed_until = confirmed.get(partition, owned.confirmed_until)
        times = (owned.confirmed_until for owned in self._owned.values())
        self._confirmed_until = min((each for each in times if each is not None), default=math.inf)

    def _look_up_bounds(self) -> None:
        stale = [each for each in self._owned.values() if each.end_is_stale and each.is_confirmed]
        if all(time.monotonic() < owned.look_up_at for owned in stale):
            return
        asked_at, why_missing = microseconds(clock.now()), None
        try:
            ranges = self._broker.admin().offset_ranges([self._topic.name], TIMEOUT)
        except PartialAnswer as partial:
            ranges, why_missing = partial.offset_ranges, partial
        except BrokerError as error:
            self._troubles.begin("bounds", f"The scheduler is waiting for the broker: {error}")
            return
        for owned in stale:
            partition = owned.partition
            if offsets := ranges.get(partition):
                if owned.index is None:
                    owned.index = ScheduleIndex(offsets.start, offsets.end)
                    self._consumer.seek(partition, offsets.start)
                owned.index.catch_up_to(offsets.end, asked_at)
                owned.end_is_stale = False
            elif why_missing:
                owned.look_up_at = time.monotonic() + _LEADERLESS_RETRY_INTERVAL
                self._troubles.begin(partition, f"The schedules of {partition} wait: {why_missing}")

    def _send_tombstones(self, partitions: Sequence[Partition]) -> None:
        for partition in partitions:
            if (owned := self._owned.get(partition)) and owned.index:
                for command in owned.index.tombstones(microseconds(clock.now())):
                    self._send(owned, command)

    def _send(self, owned: _SchedulePartition, command: SendCommand) -> None:
        if command.record is None:
            topic, number = owned.partition
            record = OutgoingRecord(topic, command.key, None, partition=number)
        else:
            dedupe_id = hashlib.blake2b(command.key, digest_size=16).hexdigest()
            record = msgspec.structs.replace(command.record, id=dedupe_id)
        self._in_flight += 1
        owned.in_flight += 1

        def report(error: BrokerError | None) -> None:
            self._reports.append((owned, command, error))

        if not self._producer.send(record, report):
            report(BrokerUnavailable("It cannot confirm that it still owns the schedule."))

    def _collect(self, timeout: float) -> None:
        """Passes delivery reports to the indexes. Those of an earlier assignment are dropped."""
        self._producer.flush(timeout if self._in_flight else 0)
        while self._reports:
            owned, command, error = self._reports.popleft()
            self._in_flight -= 1
            if owned.index is None or self._owned.get(owned.partition) is not owned:
                continue
            owned.in_flight -= 1
            owned.may_have_changed = True
            if error is None:
                owned.index.succeeded(command)
                if self.recorder and command.record:
                    self.recorder.fired(command.key, command.record)
            else:
                owned.index.failed(command, microseconds(clock.now()))
                target = command.record.topic if command.record else owned.partition.topic
                line = f'The scheduler could not send to "{target}", and will retry: {error}'
                self._troubles.begin(target, line)

    def _report_state(self, owned: _SchedulePartition, paused: bool, now: float) -> None:
        if (index := owned.index) is None or not owned.is_confirmed:
            return
        last, age = owned.reported, now - owned.reported_at
        state: Literal["loading", "loaded"] = "loaded" if index.loaded else "loading"
        status_changed = last is None or (last.state, last.paused) != (state, paused)
        interval = _REPORT_CHANGES_INTERVAL if owned.may_have_changed else REPORT_EVERY
        if age < interval and not status_changed:
            return
        owned.may_have_changed = False
        daily = index.days() if index.loaded else {}
        if last and not status_changed and daily == last.daily and age < REPORT_EVERY:
            return
        owned.reported_at = now
        overdue, next_due = self._lateness(index, paused) if index.loaded else (0, None)
        owned.reported = SchedulerState(
            topic=owned.partition.topic,
            partition=owned.partition.number,
            state=state,
            paused=paused,
            reported_at=clock.now(),
            daily=daily,
            overdue=overdue,
            next_due=next_due,
            report_every=REPORT_EVERY,
        )
        record = write_state(owned.reported, self._topic)
        self._producer.send(record, self._state_sent)

    def _lateness(self, index: ScheduleIndex, paused: bool) -> tuple[int, datetime | None]:
        """How many schedules are overdue, and when the next is due."""
        now, due = clock.now(), index.next_due()
        allowed = timedelta(seconds=0 if paused else self._topic.tick + _LATE_AFTER)
        overdue = index.overdue(microseconds(now - allowed), microseconds(now))
        if due is None:
            return overdue, None
        return overdue, now + timedelta(microseconds=due - microseconds(now))

    def _state_sent(self, error: BrokerError | None) -> None:
        if error is not None:
            self._troubles.begin("states", f"The scheduler could not report its state: {error}")

    def _commit(self) -> None:
        points = {
            partition: Checkpoint(owned.index.position, finished=owned.unacked)
            for partition, owned in self._owned.items()
            if owned.index and owned.index.position != owned.committed
        }
        refused = self._consumer.commit(points) if points else {}
        for partition in points.keys() - refused.keys():
            if owned := self._owned.get(partition):
                owned.committed, owned.unacked = points[partition].level, []
