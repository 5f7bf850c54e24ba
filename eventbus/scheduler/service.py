"""The scheduler: it publishes each schedule's event when its time has come."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator

from django.db import Error, connections

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.clock import uptime
from eventbus.conf import Connection, aliases, get_connection
from eventbus.core.records import Partition
from eventbus.database.waits import use_own_connections
from eventbus.outbox.topics import (
    ScheduleTopic,
    compaction_danger,
    count_partitions,
    create_if_missing,
    schedule_specs,
    schedule_topic,
    schedule_topics,
)
from eventbus.processes.supervisor import Service
from eventbus.scheduler.consumer import TIMEOUT, SchedulerConsumer
from eventbus.scheduler.database import MalformedRecords, PauseWatcher
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.scheduler")

_TOPIC_CHECK_INTERVAL = 5.0
_STOP_CHECK_INTERVAL = 0.25
_CATCHING_UP_POLL = 0.01
_USE_DATABASE_EVERY = 1.0
_LAST_WRITE_TIMEOUT = 3.0


def schedulers() -> list[Service]:
    """One for each schedule topic of each connection."""
    return [
        Scheduler(connection, topic)
        for connection in map(get_connection, aliases())
        for topic in schedule_topics(connection)
    ]


class Scheduler:
    """Until its topic exists it has no consumer, group or producer: it only asks, now and then."""

    def __init__(self, connection: Connection, topic: str | None = None) -> None:
        self._connection = connection
        self._topic = schedule_topic(connection, topic)
        self._consumer: SchedulerConsumer | None = None
        self._troubles = Troubles(logger, repeat_after=REMINDER)
        self._malformed = MalformedRecords(connection.database)
        self._stopping = False
        self._paused = self._was_paused = False
        self._wake = threading.Event()
        self._finished: dict[Partition, int] | None = None
        self._finished_asked = threading.Event()
        self._finished_answered = threading.Event()

    @property
    def name(self) -> str:
        return f'The scheduler of "{self._topic.name}"'

    def run(self) -> None:
        try:
            while not self._stopping:
                if consumer := self._join():
                    consumer.start_guard(self.name)
                    with self._database_thread():
                        self._serve(consumer)
                else:
                    self._wake.wait(_TOPIC_CHECK_INTERVAL)
                    self._wake.clear()
        finally:
            self.close()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def set_paused(self, paused: bool) -> None:
        """Paused, it only reads; it fires again once it has caught up. Any thread may call it."""
        self._paused = paused

    def is_idle(self) -> bool:
        """Whether its partitions are read to their ends, and hold only future schedules."""
        try:
            if self._consumer is None:
                if not partition_count(self._connection, self._topic):
                    return True
                self._wake.set()
                return False
            self._finished_answered.clear()
            self._finished_asked.set()
            if not self._finished_answered.wait(TIMEOUT):
                return False
            return self._is_at_end(self._finished)
        except BrokerError:
            return False

    def step(self) -> int:
        """Reads what has arrived and sends what is due by `clock.now()`, on the caller's thread.

        Returns how many records it read and sent. Call `close()` after the last step.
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
            if partitions := partition_count(self._connection, self._topic):
                prepare(self._connection, self._topic, partitions)
                self._consumer = SchedulerConsumer(self._connection, self._topic, self._malformed)
        except BrokerError as error:
            if self._topic.configured:
                self._troubles.begin("topic", f"{self.name} is waiting for the broker: {error}")
        return self._consumer

    @contextlib.contextmanager
    def _database_thread(self) -> Iterator[None]:
        """Enters once it is known whether the topic is paused, or that this cannot be known."""
        looked, ended = threading.Event(), threading.Event()
        thread = threading.Thread(
            target=self._use_database,
            args=[looked, ended],
            name=f"{self.name}'s database thread",
            daemon=True,
        )
        thread.start()
        try:
            while not (looked.wait(_STOP_CHECK_INTERVAL) or self._stopping):
                pass
            yield
        finally:
            ended.set()
            thread.join(_LAST_WRITE_TIMEOUT)

    def _use_database(self, looked: threading.Event, ended: threading.Event) -> None:
        """All of the scheduler's SQL runs here, so that a slow database delays no schedule."""
        use_own_connections()
        database = connections[self._connection.database]
        pause = PauseWatcher(self._connection, self._topic, self.set_paused)
        is_sound = pause.look()
        looked.set()
        while not ended.is_set():
            if not is_sound:
                with contextlib.suppress(Error):
                    database.close()
            database.queries_log.clear()
            ended.wait(_USE_DATABASE_EVERY)
            is_sound = self._malformed.store()
            is_sound &= pause.look()
        self._malformed.store()
        with contextlib.suppress(Error):
            database.close()

    def _serve(self, consumer: SchedulerConsumer) -> None:
        next_tick = uptime()
        while not self._stopping:
            shortest = _CATCHING_UP_POLL if consumer.is_catching_up else 0
            consumer.read(max(shortest, min(next_tick - uptime(), _STOP_CHECK_INTERVAL)))
            now = uptime()
            paused = self._notice_pause(consumer)
            # A tick that found work is followed at once by another, until none is left.
            if now >= next_tick and (paused or not (consumer.fire() or consumer.is_catching_up)):
                next_tick = now + self._topic.tick
            consumer.report(paused=paused)
            if self._finished_asked.is_set():
                self._finished_asked.clear()
                self._finished = consumer.finished()
                self._finished_answered.set()

    def _notice_pause(self, consumer: SchedulerConsumer) -> bool:
        paused = self._paused
        if self._was_paused and not paused:
            consumer.mark_ends_stale()
        self._was_paused = paused
        return paused

    def _is_at_end(self, positions: dict[Partition, int] | None) -> bool:
        if positions is None:
            return False
        spans = broker_for(self._connection).admin().offset_ranges([self._topic.name], TIMEOUT)
        return all(p in spans and spans[p].end <= read for p, read in positions.items())


def partition_count(connection: Connection, topic: ScheduleTopic) -> int:
    """0 until the first schedule. Raises `BrokerError`."""
    try:
        return count_partitions(broker_for(connection).admin(), topic.name, TIMEOUT)
    except BrokerError as error:
        if topic.configured or isinstance(error, BrokerUnavailable):
            raise
        # A project that schedules nothing has no reason to be allowed to see the topic.
        logger.debug("No scheduler runs: %s", error)
        return 0


def prepare(connection: Connection, topic: ScheduleTopic, partitions: int) -> None:
    """Creates the companion topic, and reports what endangers schedules. It never raises."""
    broker = broker_for(connection)
    compaction = broker.capabilities.compaction
    if not compaction:
        logger.warning(
            'This broker cannot compact "%s": a schedule lasts only as long as its record is '
            "kept, and every start replays all that are.",
            topic.name,
        )
    if not broker.capabilities.manages_topics:
        return
    try:
        found = broker.admin().describe_topics([topic.name], TIMEOUT).get(topic.name)
        if compaction and found and (danger := compaction_danger(found)):
            logger.error("%s", danger)
    except BrokerError as error:
        logger.warning('Could not check that "%s" is compacted: %s', topic.name, error)
    _, states = schedule_specs(connection, topic, compaction=compaction)
    try:
        create_if_missing(broker, dataclasses.replace(states, partitions=partitions), TIMEOUT)
    except BrokerError as error:
        logger.warning('Could not create "%s": %s', states.name, error)
