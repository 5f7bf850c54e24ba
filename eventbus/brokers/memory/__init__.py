"""A broker in this process's memory, for tests. Connections with one URL share a cluster."""

from eventbus.brokers.base import Capabilities, Membership, RebalanceListener
from eventbus.brokers.memory.admin import MemoryAdmin
from eventbus.brokers.memory.cluster import MemoryCluster
from eventbus.brokers.memory.consumer import MemoryConsumer
from eventbus.brokers.memory.producer import MemoryProducer
from eventbus.conf import Connection

__all__ = ["MemoryBroker", "connect"]

_clusters: dict[str, MemoryCluster] = {}


class MemoryBroker:
    capabilities = Capabilities(loses_commits=False)

    def __init__(self, cluster: MemoryCluster) -> None:
        self._cluster = cluster

    def consumer(self, membership: Membership, listener: RebalanceListener) -> MemoryConsumer:
        return MemoryConsumer(self._cluster, membership, listener)

    def producer(self) -> MemoryProducer:
        return MemoryProducer(self._cluster)

    def admin(self) -> MemoryAdmin:
        return MemoryAdmin(self._cluster)

    def reset(self) -> None:
        """Forgets every topic and group. Open consumers lose their partitions and join again."""
        self._cluster.reset()


def connect(connection: Connection) -> MemoryBroker:
    return MemoryBroker(_clusters.setdefault(connection.url, MemoryCluster()))
