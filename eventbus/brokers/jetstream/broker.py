"""The JetStream adapter, and what it supports."""

from eventbus.brokers.jetstream.admin import JetStreamAdmin
from eventbus.brokers.jetstream.consumer import JetStreamConsumer
from eventbus.brokers.jetstream.link import logger
from eventbus.brokers.jetstream.producer import JetStreamProducer
from eventbus.brokers.jetstream.settings import read_settings
from eventbus.brokers.jetstream.streams import SETTINGS
from eventbus.brokers.troubles import Troubles
from eventbus.conf import Connection
from eventbus.ports.broker import Capabilities, Listener, Membership


class JetStreamBroker:
    capabilities = Capabilities(
        commit_metadata=0,
        acks_each=True,
        compaction=False,
        max_partitions=1,
        topic_settings=SETTINGS,
    )

    def __init__(self, connection: Connection) -> None:
        self._settings = read_settings(connection)
        self._troubles = Troubles(logger)
        self._admin = JetStreamAdmin(self._settings)

    def consumer(self, membership: Membership, listener: Listener) -> JetStreamConsumer:
        return JetStreamConsumer(self._settings, self._troubles, membership, listener)

    def producer(self) -> JetStreamProducer:
        return JetStreamProducer(self._settings, self._troubles)

    def admin(self) -> JetStreamAdmin:
        return self._admin
