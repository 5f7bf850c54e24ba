"""Asks Kafka about topics and offsets, so that a broker's trouble hides only its partitions."""

import concurrent.futures
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from confluent_kafka import (
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec, TopicMetadata  # type: ignore[attr-defined]

from eventbus.brokers.base import BrokerError, BrokerUnavailable, OffsetRange
from eventbus.brokers.kafka.errors import ErrorTranslator, KafkaUnreachable
from eventbus.core.records import Partition

T = TypeVar("T")

NO_LEADER = -1
RETRY_SECONDS = 0.05
# If `list_offsets` times out before its own call has returned, librdkafka frees the request under
# the calling thread and corrupts the heap. So it gets ample time, and we stop waiting earlier.
_LIST_OFFSETS_MARGIN = 10.0
_FIRST_TRY = 1.0
_ASK_ELSEWHERE_AFTER = 0.2


class AdminCall:
    """Requests that share a deadline. `doing` completes the error "Kafka could not ..."."""

    def __init__(
        self, client: AdminClient, translator: ErrorTranslator, doing: str, timeout: float
    ) -> None:
        self.client = client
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

    def ask_any_broker(self, request: Callable[..., T]) -> T:
        """Retry `request(timeout=...)` early, since the client may have picked a silent broker."""
        timeout = _FIRST_TRY
        while True:
            try:
                return request(timeout=min(timeout, self.left))
            except KafkaException as error:
                if self.expired or not isinstance(self.explain(error.args[0]), KafkaUnreachable):
                    raise
            time.sleep(RETRY_SECONDS)
            timeout *= 1.5


_WORTH_ASKING_AGAIN = {
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._TRANSPORT,
    KafkaError._TIMED_OUT,
}
_EARLIEST, _LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


@dataclass
class TopicListing:
    """The metadata of some topics. One that does not exist is in neither field."""

    found: dict[str, TopicMetadata] = field(default_factory=dict)
    refused: dict[str, BrokerError] = field(default_factory=dict)

    @property
    def leaders(self) -> dict[Partition, int]:
        """Every partition, in order, with its leader's id or `NO_LEADER`."""
        return {
            Partition(name, number): topic.partitions[number].leader
            for name, topic in self.found.items()
            for number in sorted(topic.partitions)
        }

    def complete(self) -> "TopicListing":
        """Raise if Kafka refused any topic."""
        raise_first(self.refused.values())
        return self


@dataclass
class LogOffsets:
    """The offsets that partitions hold. One that has been deleted meanwhile is in no field."""

    ranges: dict[Partition, OffsetRange]
    epochs: dict[Partition, int]
    """The epoch of each partition's leader, where the broker tells it."""
    failures: dict[Partition, BrokerError]


def list_topics(call: AdminCall, names: Iterable[str]) -> TopicListing:
    topics = TopicListing()
    for name in dict.fromkeys(names):
        topic = call.ask_any_broker(partial(call.client.list_topics, name)).topics[name]
        if topic.error is None:
            if topic.partitions:
                topics.found[name] = topic
        elif topic.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            topics.refused[name] = call.explain(topic.error, f'look up "{name}"')
    return topics


def topic_ids(call: AdminCall, names: Collection[str]) -> dict[str, str]:
    """The cluster's id, a space and the topic's. Before Kafka 2.8, topics have none."""

    def describe(timeout: float) -> dict[str, str]:
        futures = call.client.describe_topics(TopicCollection([*names]), request_timeout=timeout)
        call.wait_for_controller(futures.values(), min(names), timeout)
        ids = {}
        for name, future in futures.items():
            try:
                topic_id = call.result(future).topic_id
            except KafkaException as error:
                if isinstance(call.explain(error.args[0]), BrokerUnavailable):
                    raise
            else:
                if topic_id.get_most_significant_bits() or topic_id.get_least_significant_bits():
                    ids[name] = f"{cluster.cluster_id} {topic_id}"
        return ids

    if not names:
        return {}
    cluster = call.ask_any_broker(partial(call.client.list_topics, min(names)))
    # The embedded broker has no controller to ask.
    return call.ask_any_broker(describe) if cluster.controller_id in cluster.brokers else {}


def list_logs(
    call: AdminCall,
    leaders: Mapping[Partition, int],
    slow_leader_timeout: float,
    commits: Iterable[tuple[Partition, int]] = (),
) -> LogOffsets:
    """List the start and end of each partition. One slow leader does not fail the others.

    The end is the last stable offset, or one of `commits` that lies inside an open transaction:
    other clients make those, and they must not pass for a recreated topic.
    """
    query = _OffsetQuery(call, leaders, slow_leader_timeout)
    starts = query.ask(leaders, _EARLIEST)
    latest = query.ask(starts, _LATEST)
    ends = {partition: answer.offset for partition, answer in latest.items()}
    above = [(each, level) for each, level in commits if level > ends.get(each, level)]
    written = query.ask({each for each, _ in above}, _LATEST, IsolationLevel.READ_UNCOMMITTED)
    for partition, level in above:
        if partition not in written:
            ends.pop(partition, None)
        elif ends[partition] < level <= written[partition].offset:
            ends[partition] = level
    return LogOffsets(
        ranges={
            each: OffsetRange(starts[each].offset, max(starts[each].offset, ends[each]))
            for each in leaders
            if each in ends
        },
        epochs={
            each: answer.leader_epoch
            for each, answer in latest.items()
            if answer.leader_epoch is not None and answer.leader_epoch >= 0
        },
        failures=query.failures,
    )


def offsets_at(
    call: AdminCall, leaders: Mapping[Partition, int], moment: datetime
) -> dict[Partition, int]:
    """The first offset written at or after `moment`, or the end. It raises if one is missing."""
    query = _OffsetQuery(call, leaders, call.left / 2)
    ends = query.ask(leaders, _LATEST)
    # Negative timestamps are Kafka's codes for other questions.
    milliseconds = max(round(moment.timestamp() * 1_000_000) // 1000, 0)
    found = query.ask(ends, OffsetSpec.for_timestamp(milliseconds))
    raise_first(query.failures.values())
    offsets = {each: found[each].offset for each in leaders if each in found}
    return {each: ends[each].offset if at < 0 else at for each, at in offsets.items()}


def raise_first(errors: Iterable[BrokerError]) -> None:
    if error := next(iter(errors), None):
        raise error


class _OffsetQuery:
    """Makes a request for each leader: librdkafka answers one only when all of it is done."""

    def __init__(
        self, call: AdminCall, leaders: Mapping[Partition, int], slow_leader_timeout: float
    ) -> None:
        self.failures: dict[Partition, BrokerError] = {}
        self._call = call
        self._leaders = dict(leaders)
        self._slow_leader_timeout = slow_leader_timeout

    def ask(
        self,
        partitions: Collection[Partition],
        spec: Any,
        isolation: IsolationLevel = IsolationLevel.READ_COMMITTED,
    ) -> dict[Partition, Any]:
        """Returns the answers, and adds the other partitions to `failures`."""
        answers: dict[Partition, Any] = {}
        give_up_at = time.monotonic() + min(self._slow_leader_timeout, self._call.left / 2)
        while True:
            futures = self._send(partitions, spec, isolation)
            self._wait(futures.values(), give_up_at, has_answers=bool(answers))
            again = [each for each in partitions if self._read(each, futures.get(each), answers)]
            if not again or time.monotonic() >= give_up_at:
                return answers
            time.sleep(RETRY_SECONDS)
            topics = list_topics(self._call, [each.topic for each in again])
            leaders = topics.leaders
            self._leaders |= leaders
            partitions = [each for each in again if each in leaders]
            for each in again:
                del self.failures[each]
                if each.topic in topics.refused:
                    self.failures[each] = topics.refused[each.topic]

    def _send(
        self, partitions: Iterable[Partition], spec: Any, isolation: IsolationLevel
    ) -> dict[Partition, Future[Any]]:
        requests: dict[int, dict[TopicPartition, Any]] = defaultdict(dict)
        for partition in partitions:
            if (leader := self._leaders[partition]) != NO_LEADER:
                requests[leader][TopicPartition(*partition)] = spec
        client, timeout = self._call.client, self._call.left + _LIST_OFFSETS_MARGIN
        futures: dict[TopicPartition, Future[Any]] = {}
        for request in requests.values():
            futures |= client.list_offsets(
                request, isolation_level=isolation, request_timeout=timeout
            )
        return {Partition(each.topic, each.partition): future for each, future in futures.items()}

    def _wait(self, futures: Collection[Future[Any]], give_up_at: float, has_answers: bool) -> None:
        done, pending = concurrent.futures.wait(futures, max(give_up_at - time.monotonic(), 0.2))
        if pending and not (done or has_answers):
            # With nothing to show yet, it may be our own network that is slow.
            concurrent.futures.wait(pending, self._call.left, concurrent.futures.FIRST_COMPLETED)
            concurrent.futures.wait(pending, 0.2)

    def _read(
        self, partition: Partition, future: Future[Any] | None, answers: dict[Partition, Any]
    ) -> bool:
        """Files the outcome under `answers` or `failures`. True if asking again may help."""
        if future is None:
            self.failures[partition] = BrokerUnavailable(f"{partition} has no leader.")
            return True
        silence = f"Broker {self._leaders[partition]}, the leader of {partition}, does not answer."
        try:
            answers[partition] = future.result(0)
        except TimeoutError:
            self.failures[partition] = BrokerUnavailable(silence)
        except KafkaException as error:
            cause = error.args[0]
            failure = self._call.explain(cause, f"list the offsets of {partition}")
            is_silent = isinstance(failure, KafkaUnreachable)
            self.failures[partition] = BrokerUnavailable(silence) if is_silent else failure
            return cause.code() in _WORTH_ASKING_AGAIN
        return False
