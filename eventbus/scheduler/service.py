"""The scheduler, which publishes each schedule's event when its time has come."""

import contextlib
import dataclasses
import logging
import threading
from collections import deque
from concurrent.futures import Future

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.clock import uptime
from eventbus.conf import Connection, aliases, get_connection
from eventbus.core.records import Partition
from eventbus.outbox.topics import (
    compaction_danger,
    count_partitions,
    create_if_missing,
    schedule_specs,
    schedule_topic,
    schedule_topics,
)
from eventbus.processes.supervisor import Service
from eventbus.scheduler.consumer import TIMEOUT, SchedulerConsumer
from eventbus.scheduler.database import MalformedRecords, SchedulerDatabaseThread
from eventbus.scheduler.journal import ScheduleRecorder
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.scheduler")

_TOPIC_CHECK_INTERVAL = 5.0
_STOP_CHECK_INTERVAL = 0.25
_CATCHING_UP_POLL = 0.01


def schedulers() -> list[Service]:
    """A scheduler for each schedule topic of each connection."""
    return [
        Scheduler(connection, topic)
        for connection in map(get_connection, aliases())
        for topic in schedule_topics(connection)
    ]


class Scheduler:
    """The service for one schedule topic. Until the topic exists, it only checks for it."""

    def __init__(self, connection: Connection, topic: str | None = None) -> None:
        self._connection = connection
        self._topic = schedule_topic(connection, topic)
        self._consumer: SchedulerConsumer | None = None
        self._troubles = Troubles(logger, repeat_after=REMINDER)
        self._malformed = MalformedRecords(connection.database)
        self._stopping = False
        self._paused = self._was_paused = False
        self._wake = threading.Event()
        self._idle_checks: deque[Future[dict[Partition, int] | None]] = deque(maxlen=100)
        """Other threads' requests for `SchedulerConsumer.finished`."""

    @property
    def name(self) -> str:
        return f'The scheduler of "{self._topic.name}"'

    def run(self) -> None:
        recorder = None
        if self._connection.journal_days:
            recorder = ScheduleRecorder(self._connection, self._topic.name)
        try:
            while not self._stopping:
                if consumer := self._join():
                    consumer.recorder = recorder
                    consumer.start_guard(self.name)
                    self._serve(consumer)
                else:
                    self._wake.wait(_TOPIC_CHECK_INTERVAL)
                    self._wake.clear()
        finally:
            self.close()
            if recorder:
                recorder.close()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def set_paused(self, paused: bool) -> None:
        """While paused, the scheduler reads but sends nothing. Any thread may call this."""
        self._paused = paused

    def is_idle(self) -> bool:
        """Whether its partitions are read to their ends, and hold only future schedules."""
        try:
            if self._consumer is None:
                if not self._partition_count():
                    return True
                self._wake.set()
                return False
            check = Future[dict[Partition, int] | None]()
            self._idle_checks.append(check)
            if (positions := check.result(TIMEOUT)) is None:
                return False
            ranges = broker_for(self._connection).admin().offset_ranges([self._topic.name], TIMEOUT)
        except (BrokerError, TimeoutError):
            return False
        return all(p in ranges and ranges[p].end <= read for p, read in positions.items())

    def step(self) -> int:
        """Reads what has arrived and sends what is due by `clock.now()`, on the caller's thread.

        It is for tests, which then call `close()`. Returns how many records it read and sent.
        """
        if (consumer := self._join()) is None:
            return 0
        paused = self._notice_pause(consumer)
        count = consumer.read(0)
        consumer.report(paused=paused)
        while more := consumer.read(0):
            count += more
        if not paused:
            count += consumer.fire()
        consumer.report(paused=paused)
        self._malformed.store()
        return count

    def close(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close()

    def _join(self) -> SchedulerConsumer | None:
        if self._consumer is not None:
            return self._consumer
        try:
            if partitions := self._partition_count():
                self._prepare_topics(partitions)
                self._consumer = SchedulerConsumer(self._connection, self._topic, self._malformed)
        except BrokerError as error:
            if self._topic.configured:
                self._troubles.begin("topic", f"{self.name} is waiting for the broker: {error}")
        return self._consumer

    def _serve(self, consumer: SchedulerConsumer) -> None:
        database = SchedulerDatabaseThread(
            self._connection, self._topic, self._malformed, self.set_paused
        )
        database.start()
        with contextlib.closing(database):
            while not (database.has_read_pause.wait(_STOP_CHECK_INTERVAL) or self._stopping):
                pass
            next_tick = uptime()
            while not self._stopping:
                shortest = _CATCHING_UP_POLL if consumer.is_catching_up else 0
                consumer.read(max(shortest, min(next_tick - uptime(), _STOP_CHECK_INTERVAL)))
                now, paused = uptime(), self._notice_pause(consumer)
                if now >= next_tick:
                    found_work = not paused and (consumer.fire() or consumer.is_catching_up)
                    # A tick that found work is followed at once by another.
                    if not found_work:
                        next_tick = now + self._topic.tick
                consumer.report(paused=paused)
                while self._idle_checks:
                    self._idle_checks.popleft().set_result(consumer.finished())

    def _notice_pause(self, consumer: SchedulerConsumer) -> bool:
        paused = self._paused
        if self._was_paused and not paused:
            consumer.mark_ends_stale()
        self._was_paused = paused
        return paused

    def _partition_count(self) -> int:
        """0 until the first schedule creates the topic. Raises `BrokerError`."""
        try:
            return count_partitions(broker_for(self._connection).admin(), self._topic.name, TIMEOUT)
        except BrokerError as error:
            if self._topic.configured or isinstance(error, BrokerUnavailable):
                raise
            # A project that schedules nothing has no reason to be allowed to see the topic.
            logger.debug("No scheduler runs: %s", error)
            return 0

    def _prepare_topics(self, partitions: int) -> None:
        """Creates the states topic, and logs any setting that can lose schedules."""
        broker, name = broker_for(self._connection), self._topic.name
        compaction = broker.capabilities.compaction
        if not compaction:
            logger.warning(
                'This broker cannot compact "%s": a schedule lasts only as long as its record is '
                "kept, and every start replays all that are.",
                name,
            )
        if not broker.capabilities.manages_topics:
            return
        try:
            found = broker.admin().describe_topics([name], TIMEOUT).get(name)
            if compaction and found and (danger := compaction_danger(found)):
                logger.error("%s", danger)
        except BrokerError as error:
            logger.warning('Could not check that "%s" is compacted: %s', name, error)
        _, states = schedule_specs(self._connection, self._topic, compaction=compaction)
        try:
            create_if_missing(broker, dataclasses.replace(states, partitions=partitions), TIMEOUT)
        except BrokerError as error:
            logger.warning('Could not create "%s": %s', states.name, error)
