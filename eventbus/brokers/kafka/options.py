"""Which URLs and `OPTIONS` are refused, and why. Nothing here touches the network."""

from collections.abc import Mapping
from typing import Any

from confluent_kafka import KafkaException, Producer

from eventbus.brokers.hosts import check_hosts
from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError

_OFF, _ON = ("false", "f", "0"), ("true", "t", "1")
_EARLY = "offsets would be committed before their handlers finish, and a crash would lose events"
_URL = 'the brokers come from "URL"'
_ACKS = "a published event could be lost when a broker fails"
_OURS = "eventbus sets this callback itself"
_NO_SUCH_SETTING = "eventbus.end.of.options"

# Each setting's harmless values, and what any other would do.
_GUARDED: dict[str, tuple[tuple[str, ...], str]] = {
    "enable.auto.commit": (_OFF, _EARLY),
    "auto.commit.enable": (_OFF, _EARLY),
    "enable.auto.offset.store": (_OFF, _EARLY),
    "auto.offset.reset": (
        ("earliest", "smallest", "beginning"),
        "events could be skipped; Subscriber(start=...) says where a new subscriber begins",
    ),
    "isolation.level": (("read_committed",), "events of aborted transactions would be handled"),
    "enable.partition.eof": (_ON, "a consumer could not tell that it has caught up"),
    "group.id": ((), "every subscriber needs its own group; name one with Subscriber(group=...)"),
    "enable.idempotence": (_ON, "a retried send could repeat or reorder an aggregate's events"),
    "acks": (("all", "-1"), _ACKS),
    "request.required.acks": (("all", "-1"), _ACKS),
    "partitioner": (
        ("murmur2_random", "murmur2"),
        "an aggregate's events would go to another partition than Java producers pick",
    ),
    "transactional.id": ((), "eventbus opens no Kafka transactions, so every send would fail"),
    "delivery.report.only.error": (_OFF, "the outbox would never learn that an event was sent"),
    "bootstrap.servers": ((), _URL),
    "metadata.broker.list": ((), _URL),
    "default.topic.config": ((), "its settings belong directly in OPTIONS"),
    "error_cb": ((), _OURS),
    "on_commit": ((), _OURS),
    "on_delivery": ((), _OURS),
    "logger": ((), 'librdkafka logs to the "eventbus.kafka" logger, at debug level'),
}


def check_url(connection: Connection) -> None:
    setting = f'EVENTBUS["{connection.alias}"]["URL"]'
    if "@" in connection.url:
        raise ConfigurationError(
            "E003",
            f"{setting} holds a login, which Kafka does not take from the URL.",
            'Put "security.protocol", "sasl.mechanism", "sasl.username" and "sasl.password" '
            'in "OPTIONS".',
        )
    check_hosts(connection, example="kafka://host1:9092,host2:9092")


def check_options(connection: Connection) -> None:
    """Never quotes a value, since any might be a secret."""
    for name, value in connection.options.items():
        setting = f'EVENTBUS["{connection.alias}"]["OPTIONS"]["{name}"]'
        # librdkafka also takes a topic's settings under this prefix.
        if guard := _GUARDED.get(name.removeprefix("topic.")):
            harmless, reason = guard
            if str(value).lower() not in harmless:
                raise ConfigurationError("E007", f"{setting} is refused: {reason}.", "Remove it.")
        elif problem := _objection({name: value}):
            raise ConfigurationError(
                "E003",
                f"{setting} {problem}.",
                "See librdkafka's CONFIGURATION.md for the choices.",
            )


def _objection(option: Mapping[str, Any]) -> str | None:
    # Settings are applied in order, so the unknown last one stops it before a client is started.
    try:
        Producer({**option, _NO_SUCH_SETTING: ""})
    except (KafkaException, TypeError, ValueError) as error:
        if _NO_SUCH_SETTING in str(error):
            return None
        if "No such configuration property" in str(error):
            return "is not a setting of librdkafka"
    return "has a value that this librdkafka does not accept"
