"""An idempotent producer that survives forks and its own fatal errors."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from eventbus.brokers.forks import PerProcess
from eventbus.brokers.kafka.errors import (
    CONNECTION,
    Diagnosis,
    logger,
    report_outage,
    report_recovery,
)
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.brokers.troubles import Troubles
from eventbus.ports.broker import BrokerError, BrokerUnavailable, Outgoing

Report = Callable[[BrokerError | None], None]

_ANY_PARTITION = -1
_NO_TOPIC = {KafkaError._UNKNOWN_TOPIC, KafkaError.UNKNOWN_TOPIC_OR_PART}
_DROPPED = {KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT, KafkaError._FATAL}


class KafkaProducer:
    def __init__(self, settings: ClientSettings, troubles: Troubles) -> None:
        self._settings = settings
        self._troubles = troubles
        self._diagnosis = Diagnosis(settings.address, settings.safe)
        self._client: PerProcess[Producer] = PerProcess(
            lambda: settings.build(Producer, settings.producer(), self._on_error)
        )
        self._closed = False

    def send(self, record: Outgoing, report: Report) -> None:
        if self._closed:
            report(BrokerUnavailable("The producer is closed."))
            return
        try:
            produce(self._client.get(), record, partial(self._on_delivery, record.topic, report))
        except BufferError:
            report(BrokerUnavailable("Too many records are waiting to be sent to Kafka."))
        except KafkaException as error:
            report(explain_send(error.args[0], record.topic, self._diagnosis))
        except BrokerError as error:
            report(error)

    def poll(self, timeout: float) -> None:
        if not self._closed:
            client = self._client.get()
            try:
                client.poll(timeout)
            except KafkaException as error:
                self._replace(client, error)

    def flush(self, timeout: float) -> int:
        if (client := self._client.current) is None:
            return 0
        try:
            return client.flush(timeout)
        except KafkaException as error:
            self._replace(client, error)
            return 0

    def close(self) -> None:
        self._closed = True
        if (client := self._client.current) is not None:
            self._drop(client)

    def _replace(self, client: Producer, error: KafkaException) -> None:
        if not error.args[0].fatal():
            raise error
        logger.warning("Starting a new producer: %s.", self._settings.safe(error.args[0].str()))
        self._drop(client)

    def _drop(self, client: Producer) -> None:
        self._client.discard(client)
        with contextlib.suppress(KafkaException):
            client.purge()
            client.flush(5)

    def _on_delivery(self, topic: str, report: Report, error: KafkaError | None, _: Any) -> None:
        if error is not None:
            report(explain_send(error, topic, self._diagnosis))
            return
        if CONNECTION in self._troubles:
            self._diagnosis.clear()
            report_recovery(self._troubles, self._settings.address)
        report(None)

    def _on_error(self, error: KafkaError) -> None:
        self._diagnosis.note(error)
        if self._diagnosis.refused:
            report_outage(self._troubles, self._diagnosis.unreachable())


def produce(client: Producer, record: Outgoing, on_delivery: Callable[..., None]) -> None:
    client.produce(
        record.topic,
        record.value,
        record.key,
        _ANY_PARTITION if record.partition is None else record.partition,
        on_delivery=on_delivery,
        headers=list(record.headers),
    )


def explain_send(error: KafkaError, topic: str, diagnosis: Diagnosis) -> BrokerError:
    if error.code() in _NO_TOPIC:
        return BrokerError(f'The topic "{topic}" does not exist.')
    if error.code() in _DROPPED:
        return BrokerUnavailable("The producer was closed before Kafka confirmed the record.")
    return diagnosis.explain(error, f'write to "{topic}"')
