"""NATS JetStream, through nats-py. A topic is a stream, and has one partition.

Start with consumer.py. To own a topic, a consumer takes its lease (lease.py), finds what the last
owner left unacked (takeover.py), and then pulls and acks (pull_consumer.py). A "durable" is
JetStream's durable consumer, which holds one group's acks for one stream.
"""

from eventbus.brokers.base import Capabilities, Membership, RebalanceListener
from eventbus.brokers.jetstream.admin import SETTINGS, JetStreamAdmin
from eventbus.brokers.jetstream.connection import logger, read_settings
from eventbus.brokers.jetstream.consumer import JetStreamConsumer
from eventbus.brokers.jetstream.producer import JetStreamProducer
from eventbus.conf import Connection
from eventbus.troubles import Troubles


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

    def consumer(self, membership: Membership, listener: RebalanceListener) -> JetStreamConsumer:
        return JetStreamConsumer(self._settings, self._troubles, membership, listener)

    def producer(self) -> JetStreamProducer:
        return JetStreamProducer(self._settings, self._troubles)

    def admin(self) -> JetStreamAdmin:
        return self._admin


connect = JetStreamBroker
