"""Apache Kafka, as one KRaft node."""

import contextlib
import subprocess
import uuid

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaException,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from tests.services.kafka_jars import jars, java
from tests.services.service import Service, free_port
from tests.waiting import wait_until

CLUSTER_ID = "ZXZlbnRidXMtdGVzdHMtMQ"
TIMEOUT = 60
QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")
PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": 2,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 500,
    # Under group.protocol=consumer the broker, not the client, sets these.
    "group.consumer.min.session.timeout.ms": 1000,
    "group.consumer.session.timeout.ms": 10_000,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 500,
    "log.initial.task.delay.ms": 500,
    "log.retention.check.interval.ms": 1000,
    # Otherwise that check would delete a test's back-dated records within a second.
    "log.retention.ms": -1,
    "log.cleaner.backoff.ms": 500,
    "log.cleaner.dedupe.buffer.size": 8 * 2**20,
    "log.index.size.max.bytes": 2**20,
}


class Kafka(Service):
    """A broker with a plaintext listener at `bootstrap`.

    `listeners` adds more, as names and security protocols: after
    `Kafka(listeners={"SECURE": "SASL_SSL"})`, clients reach it at `listener("SECURE")`.
    `properties` are broker settings, and `format_arguments` go to the storage tool
    (`--add-scram`, for example).
    """

    name = "kafka"
    url_template = "kafka://{}"
    ready_line = "Kafka Server started"

    def __init__(
        self,
        *,
        port=None,
        heap="512m",
        properties=None,
        listeners=None,
        format_arguments=(),
        jvm_options=QUICK_START,
    ):
        super().__init__(port=port)
        self.heap = heap
        self.properties = {**PROPERTIES, **(properties or {})}
        self.format_arguments = format_arguments
        self.jvm_options = jvm_options
        self._protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self._ports = {name: free_port() for name in self._protocols} | {"PLAINTEXT": self.port}

    @property
    def bootstrap(self):
        return self.address

    def listener(self, name):
        return f"{self.host}:{self._ports[name]}"

    def prepare(self):
        self._write_properties()
        arguments = ["format", "--cluster-id", CLUSTER_ID, "--config", "server.properties"]
        self.run(self._java("kafka.tools.StorageTool", *arguments, *self.format_arguments))

    def command(self):
        self._write_properties()
        return self._java("kafka.Kafka", "server.properties", log_level="info")

    def warm_up(self):
        """The first group request creates or loads the offsets topic, which takes a while."""
        self.committed("warm-up")

    def run_tool(self, class_name, *arguments, input="", timeout=120):
        """Run one of Kafka's own tools, such as `org.apache.kafka.tools.ConsoleProducer`.

        Returns its standard output.
        """
        command = [str(word) for word in self._java(class_name, *arguments)]
        result = subprocess.run(
            command, input=input, capture_output=True, encoding="utf-8", timeout=timeout
        )
        assert result.returncode == 0, f"{class_name} failed:\n{result.stdout}{result.stderr}"
        return result.stdout

    def admin(self):
        """Keep it in a variable while its futures are pending."""
        return AdminClient({"bootstrap.servers": self.bootstrap, "log_level": 2})

    def create_topic(self, name=None, partitions=1, config=None):
        """Returns the name, a unique one by default, once every partition has its leader."""
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        settings = {key: str(value) for key, value in (config or {}).items()}
        admin = self.admin()
        admin.create_topics([NewTopic(name, partitions, 1, config=settings)])[name].result(TIMEOUT)
        answer(lambda: _end_offsets(admin, name, range(partitions)))
        return name

    def end_offsets(self, topic):
        """{partition: the offset that its next record will get}"""
        admin = self.admin()
        partitions = admin.list_topics(topic, timeout=TIMEOUT).topics[topic].partitions
        assert partitions, f"There is no topic {topic!r}"
        return answer(lambda: _end_offsets(admin, topic, sorted(partitions)))

    def committed(self, group, topic=None):
        """{partition: offset} of a topic, or {(topic, partition): offset} of all topics."""
        commits = self.commits(group)
        if topic is None:
            return {(each.topic, each.partition): each.offset for each in commits}
        return {each.partition: each.offset for each in commits if each.topic == topic}

    def commits(self, group):
        """A group's commits as TopicPartitions, with their metadata."""
        # The admin client crashes the process if the coordinator is not ready. A consumer waits.
        onlooker = Consumer(
            {"bootstrap.servers": self.bootstrap, "group.id": group, "log_level": 2}
        )
        with contextlib.closing(onlooker):
            answer(lambda: onlooker.committed([TopicPartition("any", 0)], TIMEOUT))
        admin = self.admin()
        request = [ConsumerGroupTopicPartitions(group)]
        found = answer(lambda: admin.list_consumer_group_offsets(request)[group].result(TIMEOUT))
        return [each for each in found.topic_partitions if each.offset >= 0]

    def _java(self, class_name, *arguments, log_level="warn"):
        return [
            java(),
            f"-Xmx{self.heap}",
            *self.jvm_options,
            "-Dfile.encoding=UTF-8",
            f"-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}",
            "-Dorg.slf4j.simpleLogger.showDateTime=true",
            "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
            *("-cp", jars() / "*", class_name, *arguments),
        ]

    def _write_properties(self):
        listeners = {name: f"{name}://{self.listener(name)}" for name in self._protocols}
        properties = {
            "log.dirs": self.folder / "data",
            "listeners": ",".join(listeners.values()),
            "advertised.listeners": ",".join(listeners.values()),
            "listener.security.protocol.map": ",".join(map(":".join, self._protocols.items())),
            "controller.quorum.voters": f"1@{self.listener('CONTROLLER')}",
            **self.properties,
        }
        lines = [f"{name}={value}\n" for name, value in properties.items()]
        (self.folder / "server.properties").write_text("".join(lines))


def _end_offsets(admin, topic, partitions):
    request = {TopicPartition(topic, partition): OffsetSpec.latest() for partition in partitions}
    futures = admin.list_offsets(request, isolation_level=IsolationLevel.READ_UNCOMMITTED)
    return {each.partition: future.result(TIMEOUT).offset for each, future in futures.items()}


def answer(ask):
    """Ask until the broker answers: new leaders and coordinators refuse for a moment."""
    errors = []

    def attempt():
        try:
            return [ask()]
        except KafkaException as error:
            errors.append(error)
            return None

    return wait_until(attempt, TIMEOUT, lambda: f"Kafka keeps answering {errors[-1]}")[0]
