"""Apache Kafka, through confluent-kafka."""

from collections.abc import Callable, Mapping
from dataclasses import replace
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

__all__ = ["KafkaBroker", "connect"]

# The broker takes 4,096 characters, and confluent-kafka sends a closing NUL as one of them.
_CAPABILITIES = Capabilities(commit_metadata=4095)


class KafkaBroker:
    """`defaults` are librdkafka settings for every client, above ours and under `OPTIONS`."""

    def __init__(
        self,
        connection: Connection,
        *,
        defaults: Mapping[str, Any] | None = None,
        capabilities: Capabilities | None = None,
    ) -> None:
        self.capabilities = capabilities or _CAPABILITIES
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


def connect(connection: Connection) -> KafkaBroker:
    return KafkaBroker(connection, capabilities=replace(_CAPABILITIES, fencing=True))
