"""A producer that Kafka itself shuts out, once another of the same name has started."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Producer

from eventbus.brokers.base import BrokerError, BrokerUnavailable, DeliveryCallback, OutgoingRecord
from eventbus.brokers.kafka.errors import ErrorTranslator
from eventbus.brokers.kafka.producer import (
    CLIENT_FAILURES,
    UNCONFIRMED,
    describe_failure,
    explain_send,
    produce,
    purge,
)
from eventbus.brokers.kafka.settings import ClientSettings

_TIMEOUT = 10.0
_ABORTED_WITH_OTHERS = {KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT, KafkaError._STATE}

Batch = dict[int, OutgoingRecord]


class FencedProducer:
    """What was sent before a `poll` or `flush` is one transaction, and is reported when it ends.

    A refused record fails alone: the rest of its transaction is sent again without it.
    """

    def __init__(self, settings: ClientSettings, name: str, is_current: Callable[[], bool]) -> None:
        self._settings = settings
        self._name = name
        self._is_current = is_current
        self._translator = ErrorTranslator(settings.address, settings.safe)
        self._client: Producer | None = None
        self._changed = threading.Condition()
        self._count = 0
        self._unsent: Batch = {}
        self._owed: dict[int, DeliveryCallback] = {}
        self._outcomes: dict[int, BrokerError | None] = {}
        self._asked = self._closed = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def send(self, record: OutgoingRecord, report: DeliveryCallback) -> None:
        with self._changed:
            if not self._closed:
                self._count += 1
                self._unsent[self._count], self._owed[self._count] = record, report
                return
        report(BrokerUnavailable("The producer is closed."))

    def poll(self, timeout: float) -> None:
        self._report_when(lambda: bool(self._outcomes), timeout)

    def flush(self, timeout: float) -> int:
        return self._report_when(lambda: len(self._outcomes) == len(self._owed), timeout)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            failed = dict.fromkeys(self._owed, BrokerUnavailable(UNCONFIRMED))
            self._outcomes = failed | self._outcomes
            self._changed.notify_all()
            self.flush(0)
        self._thread.join(0.5)

    def _report_when(self, ready: Callable[[], bool], timeout: float) -> int:
        with self._changed:
            if self._unsent:
                self._asked = True
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or ready(), timeout)
            outcomes, self._outcomes = self._outcomes, {}
            for number, error in outcomes.items():
                self._owed.pop(number)(error)
            return len(self._owed)

    def _work(self) -> None:
        while batch := self._take():
            batches = [batch]
            while batches:
                batch = batches.pop()
                try:
                    batches += self._transact(batch)
                except (Exception, *CLIENT_FAILURES) as error:
                    # The next client's start ends this transaction, one way or the other.
                    self._drop_client()
                    self._settle(dict.fromkeys(batch, self._outage(error)))
        self._drop_client()

    def _take(self) -> Batch:
        with self._changed:
            self._changed.wait_for(lambda: self._asked or self._closed)
            batch, self._unsent, self._asked = self._unsent, {}, False
            return {} if self._closed else batch

    def _transact(self, batch: Batch) -> list[Batch]:
        """Send a batch as one transaction, and return what must be sent again."""
        if (client := self._client) is None:
            self._require_current()
            settings = self._settings.fenced_producer(self._name)
            client = self._client = self._settings.build(Producer, settings, self._translator.note)
            # confluent-kafka 2.12 fetches an OAuth token only in a poll.
            client.poll(0)
            client.init_transactions(_TIMEOUT)
        # Checked again: a relay that froze before `init_transactions` has fenced its successor.
        self._require_current()
        errors: dict[int, KafkaError] = {}

        def note(number: int, error: KafkaError | None) -> None:
            if error is not None:
                errors[number] = error

        client.begin_transaction()
        for number, record in batch.items():
            try:
                produce(client, record, partial(note, number))
            except BufferError:
                note(number, KafkaError(KafkaError._QUEUE_FULL))
            except KafkaException as error:
                note(number, error.args[0])
        try:
            client.commit_transaction(_TIMEOUT)
        except KafkaException as error:
            if not error.args[0].txn_requires_abort():
                raise
            client.abort_transaction(_TIMEOUT)
            # A refusal leaves a gap in its sequence numbers, which would fail the next record.
            self._drop_client()
            culprits = {
                n: each for n, each in errors.items() if each.code() not in _ABORTED_WITH_OTHERS
            }
            return self._after_abort(batch, culprits, error.args[0])
        self._translator.clear()
        self._settle(dict.fromkeys(batch) | self._explained(batch, errors))
        return []

    def _after_abort(
        self, batch: Batch, culprits: dict[int, KafkaError], cause: KafkaError
    ) -> list[Batch]:
        # Topic by topic, since a missing permission is not reported for any one record.
        by_topic: defaultdict[str, Batch] = defaultdict(dict)
        for number, record in batch.items():
            if number not in culprits:
                by_topic[record.topic][number] = record
        if not culprits and len(by_topic) == 1:
            culprits = dict.fromkeys(by_topic.popitem()[1], cause)
        self._settle(self._explained(batch, culprits))
        return list(by_topic.values())

    def _explained(
        self, batch: Batch, errors: dict[int, KafkaError]
    ) -> dict[int, BrokerError | None]:
        return {n: explain_send(e, batch[n].topic, self._translator) for n, e in errors.items()}

    def _outage(self, error: object) -> BrokerError:
        if isinstance(error, KafkaException):
            error = self._translator.explain(error.args[0], f'run the transaction "{self._name}"')
        if isinstance(error, BrokerError):
            return BrokerUnavailable(str(error))
        cause = self._settings.safe(describe_failure(error))
        return BrokerUnavailable(f'The producer "{self._name}" has failed: {cause}.')

    def _require_current(self) -> None:
        if self._closed or not self._is_current():
            raise BrokerUnavailable(UNCONFIRMED)

    def _settle(self, outcomes: dict[int, BrokerError | None]) -> None:
        with self._changed:
            if not self._closed:
                self._outcomes |= outcomes
                self._changed.notify_all()

    def _drop_client(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            purge(client, 1)
