"""One admin client for the process, and calls to it that end by a deadline."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from eventbus.brokers.base import BrokerError
from eventbus.brokers.forks import PerProcess
from eventbus.brokers.kafka.errors import ErrorTranslator, KafkaUnreachable
from eventbus.brokers.kafka.settings import ClientSettings

T_co = TypeVar("T_co", covariant=True)

_FIRST_TRY = 1.0
_ASK_ELSEWHERE_AFTER = 0.2


class _Request(Protocol[T_co]):
    def __call__(self, *, timeout: float) -> T_co: ...


class AdminCall:
    """Requests that share a deadline."""

    def __init__(
        self,
        client: AdminClient,
        commit_reader: Callable[[str], Consumer],
        translator: ErrorTranslator,
        doing: str,
        timeout: float,
    ) -> None:
        self.client = client
        self.commit_reader = commit_reader
        self._translator = translator
        self._doing = doing
        self._deadline = time.monotonic() + timeout

    @property
    def left(self) -> float:
        # To librdkafka, none at all would mean its default or for ever.
        return max(self._deadline - time.monotonic(), 0.01)

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._deadline

    def result(self, future: Future[Any]) -> Any:
        return future.result(self.left + 0.5)

    def explain(self, error: KafkaError, doing: str = "") -> BrokerError:
        return self._translator.explain(error, doing or self._doing)

    def wait_for_controller(
        self, futures: Collection[Future[Any]], topic: str, timeout: float
    ) -> None:
        """For requests that go to the broker that Kafka's metadata names as the controller.

        KRaft names any broker, at random. If the client cannot connect to that one, new metadata
        (of any `topic`) sends the requests to another.
        """
        while concurrent.futures.wait(futures, _ASK_ELSEWHERE_AFTER).not_done and not self.expired:
            self.client.list_topics(topic, timeout=min(timeout, self.left))

    def ask_any_broker(self, request: _Request[T_co]) -> T_co:
        """Tries again after a short timeout, since the client may have picked a silent broker."""
        timeout = _FIRST_TRY
        while True:
            try:
                return request(timeout=min(timeout, self.left))
            except KafkaException as error:
                if self.expired or not isinstance(self.explain(error.args[0]), KafkaUnreachable):
                    raise
            time.sleep(0.05)
            timeout *= 1.5


class Calls:
    def __init__(self, settings: ClientSettings) -> None:
        self.translator = ErrorTranslator(settings.address, settings.safe)
        self._client = PerProcess(
            lambda: settings.build(AdminClient, settings.admin(), self.translator.note)
        )
        self._settings = settings
        self._commit_readers: dict[str, PerProcess[Consumer]] = {}

    @contextlib.contextmanager
    def to(self, doing: str, timeout: float) -> Iterator[AdminCall]:
        """Whatever fails inside is raised as a `BrokerError`."""
        client = self._client.get()
        try:
            try:
                client.poll(0)
                yield AdminCall(client, self._commit_reader, self.translator, doing, timeout)
            finally:
                # Callbacks run only in a poll, and they bring the cause of a failure.
                client.poll(0)
        except KafkaException as error:
            raise self.translator.explain(error.args[0], doing) from None
        except TimeoutError:
            raise self.translator.unreachable() from None
        self.translator.clear()

    def _commit_reader(self, group: str) -> Consumer:
        """A consumer that never joins its group, and only reads its commits.

        The admin client's own request for them crashes the process when a broker answers "not
        coordinator", as one does just after it starts: confluentinc/librdkafka issue 5040.
        """

        def make() -> Consumer:
            settings = self._settings.consumer(group)
            settings["topic.metadata.refresh.interval.ms"] = 300_000
            return self._settings.build(Consumer, settings, self.translator.note)

        return self._commit_readers.setdefault(group, PerProcess(make)).get()


T = TypeVar("T")


def in_background(name: str, call: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"eventbus-kafka-{name}", daemon=True).start()
    return future
