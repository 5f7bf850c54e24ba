"""One member of a scheduler group: it joins timetables to a consumer and a producer."""

import functools
import hashlib
import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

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
from eventbus.scheduler.records import microseconds
from eventbus.scheduler.states import REPORT_EVERY, SchedulerState, write_state
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.scheduler")

TIMEOUT = 3.0
_REPORT_CHANGES_EVERY = 1.0
_COMMIT_EVERY = 5.0
_ASK_LEADERLESS_EVERY = 5.0


@dataclass(eq=False)
class _SchedulePartition:
    timetable: ScheduleIndex | None = None
    """None until the log's bounds are known."""
    unsure: bool = True
    """The log may have grown unseen, so its end must be looked up before anything fires."""
    look_up_at: float = 0.0
    """Later than now while it has no leader: each look-up then keeps the others waiting."""
    confirmed_until: float | None = None
    """By `uptime`. Until then, no other scheduler can be given the partition."""
    unreported: int = 0
    """Its orders that are with the producer."""
    committed: int | None = None
    unacked: list[int] = field(default_factory=list)
    reported: SchedulerState | None = None
    reported_at: float = 0.0
    touched: bool = True

    @property
    def is_confirmed(self) -> bool:
        return self.confirmed_until is not None and uptime() < self.confirmed_until


class SchedulerConsumer:
    """Every assignment replays its partition from the start. One thread uses it.

    It sends only while its consumer confirms that no other member can own its partitions.
    """

    def __init__(
        self, connection: Connection, topic: ScheduleTopic, malformed: MalformedRecords
    ) -> None:
        self._topic = topic
        self._malformed = malformed
        self._broker = broker_for(connection)
        self._troubles = Troubles(logger, repeat_after=REMINDER)
        self._owned: dict[Partition, _SchedulePartition] = {}
        self._reports: deque[tuple[Partition, ScheduleIndex, SendCommand, BrokerError | None]] = (
            deque()
        )
        self._owed = 0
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
        timetables = (owned.timetable for owned in self._owned.values() if not owned.unsure)
        return any(each and each.loaded and not each.caught_up for each in timetables)

    def start_guard(self, name: str) -> None:
        """Until `close`, takes back unsent records as soon as ownership is in doubt."""
        line = f"{name} cannot confirm that it owns its partitions, and fires nothing until it can."
        self._producer.start_guard(name, lambda: logger.warning("%s", line))

    def assigned(self, assignments: Sequence[Assignment]) -> None:
        self._joined = True
        for assignment in assignments:
            self._owned[assignment.partition] = _SchedulePartition()

    def revoked(self, partitions: Sequence[Partition], *, lost: bool) -> None:
        if not lost:
            # The tombstones of what has just fired spare the next owner a repeat.
            self._collect(TIMEOUT)
            self._erase_fired(partitions)
            self._collect(TIMEOUT)
        gone = [self._owned.pop(each) for each in partitions if each in self._owned]
        if any(owned.unreported for owned in gone):
            # The next owner may read a cancellation of what the producer is still trying to send.
            self._producer.cut_off()
        for owned in gone:
            if owned.timetable:
                owned.timetable.close()

    def read(self, timeout: float) -> int:
        """Returns how many records it read."""
        count = 0
        for fetched in self._consumer.poll(min(timeout, 0.01) if self._owed else timeout):
            self._take(fetched)
            count += len(fetched.records)
        self._confirm_ownership()
        self._look_up_bounds()
        self._collect(0)
        return count

    def doubt(self) -> None:
        """After a pause: a cancellation may have been written meanwhile."""
        for owned in self._owned.values():
            owned.unsure = True

    def fire(self) -> int:
        """Sends what is due. Returns how many records it sent, tombstones included."""
        now, count = microseconds(clock.now()), 0
        for owned in self._owned.values():
            # Asking also shows that the broker answers. What is sent to a silent one may arrive
            # long afterwards, when another scheduler has seen it cancelled.
            if owned.timetable and owned.timetable.needs_end(now):
                owned.unsure = True
        self._look_up_bounds()
        for partition, owned in self._owned.items():
            if owned.timetable and owned.is_confirmed and not owned.unsure:
                for order in owned.timetable.orders(now):
                    self._send(partition, owned.timetable, order)
                    count += 1
        if count:
            self._collect(0.05)
        return count

    def report(self, *, paused: bool) -> None:
        """States on the companion topic, and commits, which serve only those who watch lag."""
        now = time.monotonic()
        for partition, owned in self._owned.items():
            self._report_state(partition, owned, paused, now)
        if now >= self._next_commit or self._broker.capabilities.acks_each:
            self._next_commit = now + _COMMIT_EVERY
            self._commit()

    def finished(self) -> dict[Partition, int] | None:
        """How far each log has been read, if nothing in that much of it is due."""
        now, positions = microseconds(clock.now()), {}
        for partition, owned in self._owned.items():
            if owned.unsure or not (owned.timetable and owned.timetable.is_done(now)):
                return None
            positions[partition] = owned.timetable.position
        return positions if self._joined else None

    def close(self) -> None:
        try:
            self._consumer.close()
            self._producer.flush(1)
        finally:
            self._producer.close()

    def _take(self, fetched: FetchResult) -> None:
        owned = self._owned.get(fetched.partition)
        if owned is None or (timetable := owned.timetable) is None:
            return
        first = fetched.records[0].offset if fetched.records else fetched.end
        if first is not None and first < timetable.position:
            logger.warning("%s was reset, and is replayed from its start.", fetched.partition)
            timetable.close()
            self._owned[fetched.partition] = _SchedulePartition(
                confirmed_until=owned.confirmed_until
            )
            return
        if malformed := timetable.read(fetched.records, fetched.end):
            self._malformed.add(malformed)
        if self._broker.capabilities.acks_each:
            owned.unacked += [record.offset for record in fetched.records]
        owned.touched = True

    def _confirm_ownership(self) -> None:
        confirmed = self._consumer.confirm_ownership()
        for partition, owned in self._owned.items():
            # Even if it is confirmed again now: nothing may have been read for a long time.
            owned.unsure |= not owned.is_confirmed
            owned.confirmed_until = confirmed.get(partition, owned.confirmed_until)
        times = (owned.confirmed_until for owned in self._owned.values())
        self._confirmed_until = min((each for each in times if each is not None), default=math.inf)

    def _look_up_bounds(self) -> None:
        unsure = {
            p: owned for p, owned in self._owned.items() if owned.unsure and owned.is_confirmed
        }
        if all(time.monotonic() < owned.look_up_at for owned in unsure.values()):
            return
        asked_at = microseconds(clock.now())
        try:
            spans = self._broker.admin().offset_ranges([self._topic.name], TIMEOUT)
        except PartialAnswer as partial:
            spans = partial.offset_ranges
            for partition in unsure.keys() - spans.keys():
                unsure[partition].look_up_at = time.monotonic() + _ASK_LEADERLESS_EVERY
                self._troubles.begin(
                    str(partition), f"The schedules of {partition} wait: {partial}"
                )
        except BrokerError as error:
            self._troubles.begin("bounds", f"The scheduler is waiting for the broker: {error}")
            return
        for partition, owned in unsure.items():
            if (span := spans.get(partition)) is None:
                continue
            if owned.timetable is None:
                owned.timetable = ScheduleIndex(span.start, span.end)
                self._consumer.seek(partition, span.start)
            owned.timetable.catch_up_to(span.end, asked_at)
            owned.unsure = False

    def _erase_fired(self, partitions: Sequence[Partition]) -> None:
        for partition in partitions:
            if (owned := self._owned.get(partition)) and owned.timetable:
                for order in owned.timetable.erasures(microseconds(clock.now())):
                    self._send(partition, owned.timetable, order)

    def _send(self, partition: Partition, timetable: ScheduleIndex, order: SendCommand) -> None:
        if order.record is None:
            record = OutgoingRecord(partition.topic, order.key, None, partition=partition.number)
        else:
            repeat_id = hashlib.blake2b(order.key, digest_size=16).hexdigest()
            record = msgspec.structs.replace(order.record, id=repeat_id)
        self._owed += 1
        self._owned[partition].unreported += 1

        def report(error: BrokerError | None) -> None:
            self._reports.append((partition, timetable, order, error))

        if not self._producer.send(record, report):
            report(BrokerUnavailable("It cannot confirm that it still owns the schedule."))

    def _collect(self, timeout: float) -> None:
        self._producer.flush(timeout if self._owed else 0)
        while self._reports:
            partition, timetable, order, error = self._reports.popleft()
            self._owed -= 1
            owned = self._owned.get(partition)
            if owned is None or owned.timetable is not timetable:
                continue
            owned.unreported -= 1
            owned.touched = True
            if error is None:
                timetable.succeeded(order)
            else:
                timetable.failed(order, microseconds(clock.now()))
                target = order.record.topic if order.record else partition.topic
                self._troubles.begin(
                    target, f'The scheduler could not send to "{target}", and will retry: {error}'
                )

    def _report_state(
        self, partition: Partition, owned: _SchedulePartition, paused: bool, now: float
    ) -> None:
        if (timetable := owned.timetable) is None or not owned.is_confirmed:
            return
        last, age = owned.reported, now - owned.reported_at
        turned = last is None or (last.state == "loaded", last.paused) != (timetable.loaded, paused)
        if not (turned or age >= (_REPORT_CHANGES_EVERY if owned.touched else REPORT_EVERY)):
            return
        owned.touched = False
        daily = timetable.days() if timetable.loaded else {}
        if last and not turned and daily == last.daily and age < REPORT_EVERY:
            return
        owned.reported_at = now
        owned.reported = SchedulerState(
            topic=partition.topic,
            partition=partition.number,
            state="loaded" if timetable.loaded else "loading",
            paused=paused,
            reported_at=clock.now(),
            daily=daily,
        )
        self._producer.send(
            write_state(owned.reported, self._topic), functools.partial(self._state_sent, owned)
        )

    def _state_sent(self, owned: _SchedulePartition, error: BrokerError | None) -> None:
        if error is not None:
            owned.reported_at = min(owned.reported_at, time.monotonic() - REPORT_EVERY + 5)
            self._troubles.begin("states", f"The scheduler could not report its state: {error}")

    def _commit(self) -> None:
        points = {
            partition: Checkpoint(owned.timetable.position, finished=owned.unacked)
            for partition, owned in self._owned.items()
            if owned.timetable and owned.timetable.position != owned.committed
        }
        refused = self._consumer.commit(points) if points else {}
        for partition in points.keys() - refused.keys():
            if owned := self._owned.get(partition):
                owned.committed, owned.unacked = points[partition].level, []
