"""Turns librdkafka's errors into `BrokerError`s."""

import logging
import re
from collections.abc import Callable

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from eventbus.brokers.base import BrokerError, BrokerUnavailable, MetadataTooLarge
from eventbus.troubles import Troubles

logger = logging.getLogger("eventbus.kafka")

CONNECTION = "connection"
_REFUSALS = {KafkaError._AUTHENTICATION, KafkaError.SASL_AUTHENTICATION_FAILED}
_CAUSES = {KafkaError._TRANSPORT, KafkaError._RESOLVE, KafkaError._SSL, *_REFUSALS}
_UNREACHABLE = {
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._MSG_TIMED_OUT,
    KafkaError._WAIT_COORD,
    *_CAUSES,
}
_TRANSIENT = {
    KafkaError._QUEUE_FULL,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.NOT_ENOUGH_REPLICAS,
    KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND,
}
_BROKER_AND_TIMING = re.compile(r"^\S+/(bootstrap|-?\d+): | \(after \d+ms in state .*")


class KafkaUnreachable(BrokerUnavailable):
    """No broker answered, or none let us in."""

    refused = False


class NotAllowed(BrokerError):
    """The cluster's access rules forbid this use of a topic."""


class ErrorTranslator:
    """Explains a client's failures. A call says only "timed out", so `note` keeps the cause."""

    def __init__(self, address: str, safe: Callable[[str], str]) -> None:
        self._address = address
        self._safe = safe
        self._cause: KafkaError | None = None

    @property
    def refused(self) -> bool:
        return self._cause is not None and self._cause.code() in _REFUSALS

    def note(self, error: KafkaError) -> None:
        logger.debug("%s", self._safe(error.str()))
        # A broker hangs up after refusing a login, and that must not hide the refusal.
        if error.code() in (_REFUSALS if self.refused else _CAUSES):
            self._cause = error

    def clear(self) -> None:
        self._cause = None

    def unreachable(self) -> KafkaUnreachable:
        cause = self._cause
        reason = _BROKER_AND_TIMING.sub("", self._safe(cause.str())) if cause else "no answer"
        what = "refused the login" if self.refused else "is unreachable"
        error = KafkaUnreachable(f"Kafka at {self._address} {what}: {reason}.")
        error.refused = self.refused
        return error

    def explain(self, error: KafkaError, doing: str) -> BrokerError:
        code = error.code()
        if code in _UNREACHABLE:
            return self.unreachable()
        line = f"Kafka could not {doing}: {self._safe(error.str())}."
        if code == KafkaError.OFFSET_METADATA_TOO_LARGE:
            return MetadataTooLarge(line)
        if code == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return NotAllowed(line)
        return BrokerUnavailable(line) if code in _TRANSIENT else BrokerError(line)


def checked(answers: list[TopicPartition]) -> list[TopicPartition]:
    """Raises the first partition's error, as `KafkaException`."""
    for answer in answers:
        if answer.error is not None:
            raise KafkaException(answer.error)
    return answers


def report_outage(troubles: Troubles, error: KafkaUnreachable) -> None:
    troubles.begin(CONNECTION, f"{error} Retrying.", kind="login" if error.refused else "")


def report_recovery(troubles: Troubles, address: str) -> None:
    troubles.end(CONNECTION, f"Kafka at {address} is reachable again.")
