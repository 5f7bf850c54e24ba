"""Apache Kafka, through confluent-kafka. Start with consumer.py, producer.py or admin.py.

A consumer learns where to begin a partition from starts.py (run in the background by waiting.py),
commits through commits.py, and proves that it is still in its group with session.py. The rest
of its questions go through the process's one admin client, but see commit_readers.py.
"""

from collections.abc import Callable, Mapping
from typing import Any

from eventbus.brokers.base import Capabilities, Membership, RebalanceListener
from eventbus.brokers.forks import PerProcess
from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.consumer import KafkaConsumer
from eventbus.brokers.kafka.errors import logger
from eventbus.brokers.kafka.fenced import FencedProducer
from eventbus.brokers.kafka.producer import KafkaProducer
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.brokers.kafka.topic_watcher import TopicWatcher
from eventbus.conf import Connection
from eventbus.troubles import Troubles


class KafkaBroker:
    """`defaults` are librdkafka settings for every client, above ours and under `OPTIONS`."""

    # The broker takes 4,096 characters, and confluent-kafka sends a closing NUL as one of them.
    capabilities = Capabilities(commit_metadata=4095, fencing=True)

    def __init__(self, connection: Connection, defaults: Mapping[str, Any] | None = None) -> None:
        self._settings = ClientSettings(connection, defaults or {})
        self._troubles = Troubles(logger)
        self._admin = KafkaAdmin(self._settings, self.capabilities)
        self._watcher = PerProcess(
            lambda: TopicWatcher(self._admin, self._settings, self._troubles)
        )

    def consumer(self, membership: Membership, listener: RebalanceListener) -> KafkaConsumer:
        return KafkaConsumer(self._settings, self._admin, self._watcher.get(), membership, listener)

    def producer(self) -> KafkaProducer:
        return KafkaProducer(self._settings, self._troubles)

    def fenced_producer(self, name: str, is_current: Callable[[], bool]) -> FencedProducer:
        return FencedProducer(self._settings, name, is_current)

    def admin(self) -> KafkaAdmin:
        return self._admin


connect = KafkaBroker
