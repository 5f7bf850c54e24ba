"""librdkafka's mock cluster, which is not a public API."""

import contextlib

from eventbus.brokers.embedded import Address
from eventbus.brokers.embedded.cluster import MockCluster


def test_this_librdkafka_has_a_mock_cluster_that_starts():
    with contextlib.closing(MockCluster(Address("127.0.0.1", 1))) as cluster:
        assert cluster.address.host == "127.0.0.1"
        assert cluster.address.port > 1
