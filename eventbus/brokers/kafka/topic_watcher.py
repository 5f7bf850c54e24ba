"""Logs why consumers get nothing, and notices recreated topics, once for the process."""

import contextlib
import threading
from collections.abc import Sequence

from eventbus.brokers.base import BrokerError, missing_topic_line
from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.errors import (
    KafkaUnreachable,
    NotAllowed,
    report_outage,
    report_recovery,
)
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.troubles import Troubles

_TIMEOUT = 4.0
_RETRY_INTERVAL = 1.0
_CHECK_INTERVAL = 30.0


class TopicWatcher:
    """Asks about the consumers' topics on its own thread, which lives as long as they do.

    A consumer's own errors only start a check: they also come when an idle connection is closed.
    """

    def __init__(self, admin: KafkaAdmin, settings: ClientSettings, troubles: Troubles) -> None:
        self.troubles = troubles
        self.unreachable: KafkaUnreachable | None = None
        self.forbidden: frozenset[str] = frozenset()
        """The topics that the cluster's access rules hide from us."""
        self.replaced_ids: frozenset[str] = frozenset()
        """The ids of topics that have been deleted and made again."""
        self._ids: dict[str, str] = {}
        self._admin = admin
        self._address = settings.address
        self._topics: dict[object, Sequence[str]] = {}
        self._changed = threading.Condition()
        self._check_requested = False
        self._running = False

    def add(self, consumer: object, topics: Sequence[str]) -> None:
        with self._changed:
            self._topics[consumer] = topics
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="eventbus-kafka-watch", daemon=True).start()
        self.check_now()

    def remove(self, consumer: object) -> None:
        with self._changed:
            self._topics.pop(consumer, None)
            self._changed.notify()

    def check_now(self) -> None:
        with self._changed:
            self._check_requested = True
            self._changed.notify()

    def _run(self) -> None:
        healthy = True
        while True:
            with self._changed:
                if healthy:
                    self._changed.wait_for(
                        lambda: self._check_requested or not self._topics, _CHECK_INTERVAL
                    )
                else:
                    self._changed.wait_for(lambda: not self._topics, _RETRY_INTERVAL)
                self._check_requested = False
                if not self._topics:
                    self._running, self.unreachable = False, None
                    return
                topics = sorted({topic for each in self._topics.values() for topic in each})
            try:
                found = [self._look_at(topic) for topic in topics]
                self._note_ids(topics)
            except KafkaUnreachable as error:
                self.unreachable, healthy = error, False
                if self._topics:
                    report_outage(self.troubles, error)
            else:
                healthy = all(found)

    def _note_ids(self, topics: Sequence[str]) -> None:
        with contextlib.suppress(BrokerError):
            ids = self._admin.topic_ids(topics, _TIMEOUT)
            if gone := {old for name, old in self._ids.items() if ids.get(name, old) != old}:
                self.replaced_ids |= gone
            self._ids |= ids

    def _look_at(self, topic: str) -> bool:
        """Log any change in the topic's availability, and return whether it is there."""
        try:
            leaders = self._admin.topics([topic], _TIMEOUT).complete().leaders
        except KafkaUnreachable:
            raise
        except BrokerError as error:
            problem = f"{error} Waiting for it."
            if isinstance(error, NotAllowed):
                self.forbidden |= {topic}
        else:
            problem = "" if leaders else missing_topic_line(topic)
            self.forbidden -= {topic}
        self.unreachable = None
        report_recovery(self.troubles, self._address)
        if problem:
            self.troubles.begin(f"topic {topic}", problem, kind=problem)
        else:
            self.troubles.end(f"topic {topic}", f'The topic "{topic}" is there now.')
        return not problem
