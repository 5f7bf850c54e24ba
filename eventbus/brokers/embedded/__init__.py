"""A Kafka broker for development, with nothing to install: librdkafka's mock cluster.

This is the clients' side. `manage.py eventbus broker` runs server.py, a proxy to cluster.py.
"""

import contextlib
import ipaddress
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from confluent_kafka import TopicPartition

from eventbus.brokers.base import BrokerError, Capabilities
from eventbus.brokers.kafka import KafkaBroker
from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.errors import CONNECTION, logger
from eventbus.brokers.kafka.settings import check_options
from eventbus.conf import Connection
from eventbus.core.records import Partition
from eventbus.declare.errors import ConfigurationError
from eventbus.troubles import Troubles

DEFAULT_URL = "embedded://127.0.0.1:9192"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def address_of(connection: Connection) -> Address:
    setting = connection.setting("URL")
    host, _, port = connection.address.partition(":")
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ConfigurationError(
            "E003",
            f"{setting} needs one IPv4 host, and a port from 1 to 65535.",
            f'Write it as "{DEFAULT_URL}".',
        )
    with contextlib.suppress(ValueError):
        ip = ipaddress.IPv4Address("127.0.0.1" if host == "localhost" else host)
        if ip.is_loopback:
            return Address(str(ip), int(port))
    raise ConfigurationError(
        "E003",
        f'{setting} has the host "{host}", but the embedded broker has no login, '
        "so it listens only on loopback.",
        f'Write it as "{DEFAULT_URL}", or use a real broker with "kafka://".',
    )


_DEFAULTS = {
    # Under the classic protocol, the mock makes every restart wait out a session.
    "group.protocol": "consumer",
    # It holds an empty fetch for all of this time, so this is also an event's latency.
    "fetch.wait.max.ms": 25,
    "reconnect.backoff.max.ms": 500,
    # After bootstrapping again from a restarted mock, an admin client's group requests hang.
    "metadata.recovery.strategy": "none",
}
# Meant for the real cluster. Leaving them out lets one settings file serve both.
_IGNORED_OPTIONS = (
    "security.protocol",
    "sasl.",
    "ssl.",
    "oauth_cb",
    "group.protocol",
    "group.instance.id",
    "partition.assignment.strategy",
    "session.timeout.ms",
    "heartbeat.interval.ms",
)


class EmbeddedBroker(KafkaBroker):
    capabilities = Capabilities(compaction=False, seek_by_time=False, manages_topics=False)

    def __init__(self, connection: Connection) -> None:
        check_options(connection)
        given = connection.options
        options = {name: given[name] for name in given if not name.startswith(_IGNORED_OPTIONS)}
        url = f"embedded://{address_of(connection)}"
        super().__init__(msgspec.structs.replace(connection, url=url, options=options), _DEFAULTS)
        self._admin = _EmbeddedAdmin(self._settings, self.capabilities)
        self._troubles = _EmbeddedTroubles(logger)


class _EmbeddedTroubles(Troubles):
    def begin(self, subject: object, line: str, *, kind: str = "", source: str = "") -> None:
        if str(subject).startswith("topic "):
            return  # A missing topic is no trouble here: joining is about to create it.
        if subject == CONNECTION:
            line += ' Is "manage.py eventbus broker" running?'
        super().begin(subject, line, kind=kind, source=source)


class _EmbeddedAdmin(KafkaAdmin):
    def set_offsets(self, group: str, offsets: Mapping[Partition, int], timeout: float) -> None:
        """Join the group, as the mock requires. Getting every partition shows it was empty."""
        if not offsets:
            return
        topics = sorted({partition.topic for partition in offsets})
        with self._call(f"move {group}", timeout) as call:
            partitions = self.topics(topics, call.left).complete().leaders
            if unknown := offsets.keys() - partitions:
                raise BrokerError(f"{min(unknown)} does not exist, so {group} cannot move there.")
            with contextlib.closing(self._consumer(group, {})) as member:
                member.subscribe(topics)
                while not (member.assignment() or call.expired):
                    member.poll(0.02)
                if len(member.assignment()) < len(partitions):
                    raise BrokerError(f"{group} has members. Stop its consumers first.")
                moves = [TopicPartition(*each, offset) for each, offset in offsets.items()]
                for answer in member.commit(offsets=moves, asynchronous=False):
                    if answer.error is not None:
                        raise self._translator.explain(answer.error, f"move {group}")


connect = EmbeddedBroker
