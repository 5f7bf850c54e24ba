"""Apache Kafka, as three brokers and a KRaft controller of their own."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from confluent_kafka.admin import NewTopic

from tests.services.kafka import TIMEOUT, Kafka, answer
from tests.services.proxy import Proxy
from tests.waiting import wait_until

BROKER_IDS = (1, 2, 3)
CONTROLLER_ID = 9
PROPERTIES = {
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    # How soon a killed broker's partitions get other leaders.
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 400,
    "auto.leader.rebalance.enable": "false",
    "unclean.leader.election.interval.ms": 500,
}


class _Node(Kafka):
    def warm_up(self):
        """No node can answer for a group until the others are up."""


class KafkaCluster:
    """`brokers` are `Kafka` services by id, to stop, kill and start. The controller stays up.

    A client of `proxied_url` reaches each broker through its own proxy, in `proxies`.
    """

    name = "kafka"

    def __init__(self):
        self._stack = contextlib.ExitStack()
        self._controller = _Node(heap="256m")
        voter = self._controller.listener("CONTROLLER")
        shared = PROPERTIES | {"controller.quorum.voters": f"{CONTROLLER_ID}@{voter}"}
        self._controller.properties |= shared | {
            "process.roles": "controller",
            "node.id": CONTROLLER_ID,
            "listeners": f"CONTROLLER://{voter}",
            "advertised.listeners": f"CONTROLLER://{voter}",
        }
        self.brokers, self.proxies = {}, {}
        for number in BROKER_IDS:
            broker = self.brokers[number] = _Node(heap="384m", listeners={"PROXIED": "PLAINTEXT"})
            proxy = self.proxies[number] = self._proxy_to(broker.listener("PROXIED"))
            direct = f"PLAINTEXT://{broker.address}"
            broker.properties |= shared | {
                "process.roles": "broker",
                "node.id": number,
                "listeners": f"{direct},PROXIED://{broker.listener('PROXIED')}",
                "advertised.listeners": f"{direct},PROXIED://{proxy.address}",
            }
        self.url = "kafka://" + ",".join(each.address for each in self.brokers.values())
        self.proxied_url = "kafka://" + ",".join(each.address for each in self.proxies.values())

    def __enter__(self):
        with self._stack as stack:
            nodes = [self._controller, *self.brokers.values()]
            for node in nodes:
                stack.callback(node.close)
            _start_together(nodes)
            self.heal()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    @property
    def any(self):
        """A running broker, for the helpers of `Kafka` such as `committed`."""
        return next(each for each in self.brokers.values() if each.running)

    def heal(self):
        """Undoes what a test has done, and returns once the groups have three replicas again."""
        for proxy in self.proxies.values():
            proxy.silent = False
        _start_together(self.brokers.values())
        self.any.committed("warm-up")
        self.wait_until_in_sync("__consumer_offsets")

    def create_topic(self, replicas, name=None, config=None):
        """`replicas` has the broker ids of each partition, with its first leader in front."""
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        admin = self.any.admin()
        topic = NewTopic(name, len(replicas), replica_assignment=replicas, config=config or {})
        admin.create_topics([topic])[name].result(TIMEOUT)
        self.wait_until_in_sync(name)
        self.any.end_offsets(name)
        return name

    def leaders(self, topic):
        """The id of each partition's leader, or -1."""
        return [each.leader for each in self._partitions(topic)]

    def coordinator(self, group):
        admin = self.any.admin()
        found = answer(lambda: admin.describe_consumer_groups([group])[group].result(TIMEOUT))
        return found.coordinator.id

    def wait_until_in_sync(self, topic):
        def is_in_sync():
            partitions = self._partitions(topic)
            return partitions and all(
                each.leader >= 0 and len(each.isrs) == len(each.replicas) for each in partitions
            )

        wait_until(is_in_sync, 120, f"every replica of {topic} is in sync", interval=0.2)

    def _partitions(self, topic):
        admin = self.any.admin()
        found = answer(lambda: admin.list_topics(topic, timeout=5)).topics[topic].partitions
        return [found[number] for number in sorted(found)]

    def _proxy_to(self, address):
        host, port = address.split(":")
        target = SimpleNamespace(name="listener", host=host, port=int(port), url_template="{}")
        return self._stack.enter_context(contextlib.closing(Proxy(target, record=False)))


def _start_together(nodes):
    with ThreadPoolExecutor() as pool:
        list(pool.map(Kafka.start, nodes))
