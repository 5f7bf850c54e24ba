"""The one private API of nats-py that the adapter uses."""

import contextlib

from eventbus.brokers.jetstream.connection import NatsConnection, read_settings
from tests.brokers.world import TIMEOUT, connection_to


def test_a_session_knows_its_servers_id(nats):
    """Without it, a restart would go unnoticed, and the acks that it lost would not be resent."""
    with contextlib.closing(NatsConnection(read_settings(connection_to(nats.url)))) as connection:
        assert connection.run(connection.session(), TIMEOUT).server
