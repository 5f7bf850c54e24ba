"""The librdkafka settings of each kind of client, and the check of the user's `OPTIONS`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException, Producer

from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.brokers.kafka.errors import logger
from eventbus.conf import Connection, check_hosts
from eventbus.declare.errors import ConfigurationError
from eventbus.troubles import Troubles

Client = TypeVar("Client")

_SESSION_MS = 10_000
_MAX_POLL_INTERVAL_MS = 300_000
_SECRET_WORDS = ("password", "secret", "passphrase", "key.pem", "oauthbearer.config")
_FETCH_BYTES = 2**20
_PARTITION_FETCH_BYTES = {"max.partition.fetch.bytes", "fetch.message.max.bytes"}
_SYNONYMS = [
    {"linger.ms", "queue.buffering.max.ms"},
    {"delivery.timeout.ms", "message.timeout.ms"},
    _PARTITION_FETCH_BYTES,
]
_COMMON = {"reconnect.backoff.max.ms": 2000, "socket.keepalive.enable": True}
_CONSUMER = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "earliest",
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
    # A resumed partition waits for the fetch in flight, which an idle one holds for this long.
    "fetch.wait.max.ms": 100,
    "queued.min.messages": 20_000,
    "queued.max.messages.kbytes": 8192,
    "fetch.queue.backoff.ms": 5,
    # librdkafka decompresses a whole fetch at once, and only then looks at the queue's limits.
    # Kafka still sends a batch that is larger than this, one to a fetch.
    "max.partition.fetch.bytes": 32 * 1024,
    # How soon a new topic or partition is noticed.
    "topic.metadata.refresh.interval.ms": 3000,
    "metadata.max.age.ms": 900_000,
    # Bounds a commit to a broker that has gone silent.
    "socket.timeout.ms": 15_000,
}
_PRODUCER = {
    "enable.idempotence": True,
    "partitioner": "murmur2_random",
    "linger.ms": 1,
    "socket.nagle.disable": True,
    "delivery.timeout.ms": 30_000,
    "topic.metadata.refresh.interval.ms": 30_000,
    "metadata.max.age.ms": 900_000,
    # How long a send waits for a topic that the broker does not know.
    "topic.metadata.propagation.max.ms": 3000,
}


class _DebugLog:
    """Takes librdkafka's lines, which repeat at every retry, down to debug level."""

    def log(self, level: int, message: str, *arguments: object) -> None:
        logger.debug(message, *arguments)


class ClientSettings:
    def __init__(self, connection: Connection, defaults: Mapping[str, Any]) -> None:
        check_url(connection)
        check_options(connection)
        self.address = connection.address
        self._setting = connection.setting
        self._service = connection.service
        self._given = {**defaults, **connection.options}
        self._troubles = Troubles(logger)
        self._secrets = [
            str(value)
            for name, value in self._given.items()
            if value and any(word in name for word in _SECRET_WORDS)
        ]
        self.classic = str(self._given.get("group.protocol", "classic")).lower() == "classic"
        strategy = self._given.get("partition.assignment.strategy", "cooperative-sticky")
        self.cooperative = not self.classic or "cooperative" in strategy

    @property
    def max_poll_interval(self) -> float:
        return int(self._given.get("max.poll.interval.ms", _MAX_POLL_INTERVAL_MS)) / 1000

    def consumer(self, group: str) -> dict[str, Any]:
        ours = {**_CONSUMER, "group.id": group}
        if self._given.keys().isdisjoint(_PARTITION_FETCH_BYTES):
            # librdkafka refuses a fetch that is smaller than a message.
            ours["fetch.max.bytes"] = max(
                _FETCH_BYTES, int(self._given.get("message.max.bytes", 0))
            )
        if self.classic:
            # librdkafka refuses a session that is longer than the poll interval.
            longest = min(_SESSION_MS, int(self._given.get("max.poll.interval.ms", _SESSION_MS)))
            session = int(self._given.get("session.timeout.ms", longest))
            ours["session.timeout.ms"] = session
            ours["heartbeat.interval.ms"] = max(1, min(1000, session // 3))
            ours["partition.assignment.strategy"] = "cooperative-sticky"
        return self._with_options(ours)

    def producer(self) -> dict[str, Any]:
        return self._with_options(_PRODUCER)

    def fenced_producer(self, name: str) -> dict[str, Any]:
        # A whole transaction waits for a missing topic, and for each pause between retries.
        quick = {"topic.metadata.propagation.max.ms": 100, "retry.backoff.ms": 10}
        return self._with_options(_PRODUCER | quick) | {"transactional.id": name}

    def admin(self) -> dict[str, Any]:
        # Until a request times out, the client goes on picking a broker that has fallen silent.
        return self._with_options({"socket.timeout.ms": 10_000}) | {
            "allow.auto.create.topics": False
        }

    def build(
        self,
        kind: Callable[[dict[str, Any]], Client],
        settings: Mapping[str, Any],
        on_error: Callable[[KafkaError], None],
    ) -> Client:
        callbacks = {"error_cb": on_error, "logger": _DebugLog()}
        if "oauth_cb" in settings:
            callbacks["oauth_cb"] = self._token_source()
        try:
            return kind({**settings, **callbacks})
        except (KafkaException, SystemError) as error:
            # A consumer that gets no usable token runs its callbacks with the exception pending.
            cause = error.__cause__ if isinstance(error, SystemError) else error
            if not isinstance(cause, KafkaException):
                raise
            setting, reason = self._setting("OPTIONS"), self.safe(cause.args[0].str())
            raise BrokerError(f"No Kafka client can be made from {setting}: {reason}.") from None

    def safe(self, text: str) -> str:
        """Return `text` on one line, without any secret that a broker has echoed."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text.split()).rstrip(".")

    def _token_source(self) -> Callable[[str | None], Any]:
        """Fetches the first token now: confluent-kafka would hide why it failed, after 10 s."""
        unused = [self._token(self._given.get("sasl.oauthbearer.config"))]

        def next_token(config: str | None) -> Any:
            try:
                return unused.pop() if unused else self._token(config)
            except BrokerUnavailable as error:
                self._troubles.begin("token", f"{error} Retrying.")
                raise

        return next_token

    def _token(self, config: str | None) -> Any:
        setting = self._setting("OPTIONS", "oauth_cb")
        try:
            token = self._given["oauth_cb"](config)
        except Exception as error:
            reason = self.safe(f"{type(error).__name__}: {error}")
            raise BrokerUnavailable(f"{setting} gave no token. It raised {reason}.") from None
        self._troubles.end("token", f"{setting} gives tokens again.")
        return token

    def _with_options(self, ours: Mapping[str, Any]) -> dict[str, Any]:
        replaced = {name for names in _SYNONYMS if names & self._given.keys() for name in names}
        return {
            "bootstrap.servers": self.address,
            "client.id": self._service,
            **_COMMON,
            **{name: value for name, value in ours.items() if name not in replaced},
            **self._given,
        }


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
    if "@" in connection.url:
        raise ConfigurationError(
            "E003",
            f"{connection.setting('URL')} holds a login, which Kafka does not take from the URL.",
            'Put "security.protocol", "sasl.mechanism", "sasl.username" and "sasl.password" '
            'in "OPTIONS".',
        )
    check_hosts(connection, example="kafka://host1:9092,host2:9092")


def check_options(connection: Connection) -> None:
    """Refuse unknown and unsafe `OPTIONS`, never quoting a value: any might be a secret."""
    for name, value in connection.options.items():
        setting = connection.setting("OPTIONS", name)
        # librdkafka also takes a topic's settings under this prefix.
        if guard := _GUARDED.get(name.removeprefix("topic.")):
            harmless, reason = guard
            if str(value).lower() not in harmless:
                raise ConfigurationError("E007", f"{setting} is refused: {reason}.", "Remove it.")
        elif problem := _problem_with({name: value}):
            fix = "See librdkafka's CONFIGURATION.md for the choices."
            raise ConfigurationError("E003", f"{setting} {problem}.", fix)


def _problem_with(option: Mapping[str, Any]) -> str | None:
    # Settings are applied in order, so the unknown last one stops it before a client is started.
    try:
        Producer({**option, _NO_SUCH_SETTING: ""})
    except (KafkaException, TypeError, ValueError) as error:
        if _NO_SUCH_SETTING in str(error):
            return None
        if "No such configuration property" in str(error):
            return "is not a setting of librdkafka"
    return "has a value that this librdkafka does not accept"
