"""An idempotent producer that survives forks and its own fatal errors."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from eventbus.brokers.base import BrokerError, BrokerUnavailable, DeliveryCallback, OutgoingRecord
from eventbus.brokers.forks import PerProcess
from eventbus.brokers.kafka.errors import (
    CONNECTION,
    ErrorTranslator,
    logger,
    report_outage,
    report_recovery,
)
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.troubles import Troubles

_OnDelivery = Callable[[KafkaError | None], None]

_ANY_PARTITION = -1
_PURGE_TIMEOUT = 5.0
UNCONFIRMED = "The producer was closed before Kafka confirmed the record."
_NO_TOPIC = {KafkaError._UNKNOWN_TOPIC, KafkaError.UNKNOWN_TOPIC_OR_PART}
_DROPPED = {KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT, KafkaError._FATAL}

CLIENT_FAILURES: Any = (KafkaException, KafkaError, SystemError)
"""How a fatal error comes out of confluent-kafka. `KafkaError` is not even a `BaseException`.

The client goes on calling back with the error pending, so those callbacks may be cut short.
"""


class _TrackedClient:
    """A librdkafka producer, and the delivery reports that it owes.

    librdkafka's callback only stores a result. Reports are made afterwards, where a fatal error
    cannot cut them short, and `drop` makes those whose results never came.
    """

    def __init__(self, producer: Producer) -> None:
        self.producer = producer
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._owed: dict[int, _OnDelivery] = {}
        self._results: deque[tuple[int, KafkaError | None]] = deque()
        self._is_dropped = False

    def send(self, record: OutgoingRecord, on_delivery: _OnDelivery) -> bool:
        """False if this client has failed or been dropped, and did not take the record."""
        with self._lock:
            if self._is_dropped:
                return False
            number = next(self._numbers)
            try:
                produce(self.producer, record, partial(_store_result, self._results, number))
            except KafkaException as error:
                if error.args[0].code() != KafkaError._FATAL:
                    raise
                return False
            self._owed[number] = on_delivery
            return True

    def make_reports(self) -> int:
        """Returns how many are still owed. If one of them raises, the others are made first."""
        raised = None
        with self._lock:
            while self._results:
                number, error = self._results.popleft()
                try:
                    if on_delivery := self._owed.pop(number, None):
                        on_delivery(error)
                except Exception as failure:
                    raised = raised or failure
            if raised is not None:
                raise raised
            return len(self._owed)

    def drop(self) -> None:
        """Takes back what is not sent yet, and makes every report."""
        with self._lock:
            self._is_dropped = True
        purge(self.producer, _PURGE_TIMEOUT)
        with self._lock:
            unknown = KafkaError(KafkaError._PURGE_INFLIGHT)
            self._results.extend((number, unknown) for number in self._owed)
            self.make_reports()


def _store_result(
    results: deque[tuple[int, KafkaError | None]], number: int, error: KafkaError | None
) -> None:
    results.append((number, error))


class KafkaProducer:
    def __init__(self, settings: ClientSettings, troubles: Troubles) -> None:
        self._settings = settings
        self._troubles = troubles
        self._translator = ErrorTranslator(settings.address, settings.safe)
        self._client = PerProcess(
            lambda: _TrackedClient(settings.build(Producer, settings.producer(), self._on_error))
        )
        self._closed = False

    def send(self, record: OutgoingRecord, report: DeliveryCallback) -> None:
        try:
            self._send(record, partial(self._on_delivery, record.topic, report))
        except BufferError:
            report(BrokerUnavailable("Too many records are waiting to be sent to Kafka."))
        except KafkaException as error:
            report(explain_send(error.args[0], record.topic, self._translator))
        except BrokerError as error:
            report(error)

    def poll(self, timeout: float) -> None:
        if not self._closed:
            client = self._client.get()
            self._serve(client, client.producer.poll, timeout)

    def flush(self, timeout: float) -> int:
        if (client := self._client.current) is None:
            return 0
        return self._serve(client, client.producer.flush, timeout)

    def close(self) -> None:
        self._closed = True
        if (client := self._client.current) is not None:
            self._drop(client)

    def _send(self, record: OutgoingRecord, on_delivery: _OnDelivery) -> None:
        # A client that has failed since the last poll refuses the record, and a new one takes it.
        for _ in range(2):
            if self._closed:
                raise BrokerUnavailable("The producer is closed.")
            client = self._client.get()
            if client.send(record, on_delivery):
                return
            # The poll brings the fatal error's cause, for the log.
            self._serve(client, client.producer.poll, 0)
            self._drop(client)
        raise BrokerUnavailable("The producer has failed, and so has its replacement.")

    def _serve(self, client: _TrackedClient, wait: Callable[[float], int], timeout: float) -> int:
        """Runs the client's callbacks, and replaces it if it has failed. Returns what is owed."""
        cause = None
        try:
            wait(timeout)
        except CLIENT_FAILURES as error:
            if isinstance(error, KafkaException) and not error.args[0].fatal():
                raise
            cause = describe_failure(error)
        if cause is not None:
            logger.warning("Starting a new producer: %s.", self._settings.safe(cause))
            self._drop(client)
        return client.make_reports()

    def _drop(self, client: _TrackedClient) -> None:
        self._client.discard(client)
        client.drop()

    def _on_delivery(self, topic: str, report: DeliveryCallback, error: KafkaError | None) -> None:
        if error is not None:
            report(explain_send(error, topic, self._translator))
            return
        if CONNECTION in self._troubles:
            self._translator.clear()
            report_recovery(self._troubles, self._settings.address)
        report(None)

    def _on_error(self, error: KafkaError) -> None:
        self._translator.note(error)
        if self._translator.refused:
            report_outage(self._troubles, self._translator.unreachable())


def produce(client: Producer, record: OutgoingRecord, on_delivery: _OnDelivery) -> None:
    client.produce(
        record.topic,
        record.value,
        record.key,
        _ANY_PARTITION if record.partition is None else record.partition,
        on_delivery=partial(_require_offset, on_delivery),
        headers=list(record.headers),
    )


def _require_offset(on_delivery: _OnDelivery, error: KafkaError | None, message: Any) -> None:
    """A success that has no offset is librdkafka's guess, from the success of a later record.

    The guess is wrong for a producer that is new to the partition, whose first sequence number
    Kafka does not check (KAFKA-15591). A new topic or a change of leader would lose the record.
    """
    if error is None and message.offset() is None:
        error = KafkaError(KafkaError._GAPLESS_GUARANTEE)
    on_delivery(error)


def purge(client: Producer, timeout: float) -> None:
    """Fails the records that are not confirmed yet, and runs their delivery callbacks."""
    # Twice, because a fatal error that is still queued ends the first flush.
    for _ in range(2):
        with contextlib.suppress(*CLIENT_FAILURES):
            client.purge()
            client.flush(timeout)
            return


def describe_failure(error: object) -> str:
    """The text of one of `CLIENT_FAILURES`."""
    while isinstance(error, SystemError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, KafkaException):
        error = error.args[0]
    return error.str() if isinstance(error, KafkaError) else str(error)


def explain_send(error: KafkaError, topic: str, translator: ErrorTranslator) -> BrokerError:
    if error.code() in _NO_TOPIC:
        return BrokerError(f'The topic "{topic}" does not exist.')
    if error.code() == KafkaError._GAPLESS_GUARANTEE and not error.fatal():
        return BrokerUnavailable("Kafka confirmed a later record, but not this one.")
    if error.code() in _DROPPED:
        return BrokerUnavailable(UNCONFIRMED)
    return translator.explain(error, f'write to "{topic}"')
