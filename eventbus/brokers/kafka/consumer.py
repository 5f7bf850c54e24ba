"""One member of a Kafka group."""

import contextlib
import sys
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from eventbus.brokers.forks import PerProcess
from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.errors import Diagnosis, Unreachable, logger
from eventbus.brokers.kafka.messages import Appetite, Run, sort_into_runs
from eventbus.brokers.kafka.session import GroupSession
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.brokers.kafka.starts import Starts
from eventbus.brokers.kafka.watch import Watch
from eventbus.brokers.offsets import report_jump
from eventbus.core.records import Checkpoint, Partition
from eventbus.ports.broker import (
    Assignment,
    BrokerError,
    Fetched,
    Listener,
    Membership,
    MetadataTooLarge,
)
from eventbus.ports.clock import uptime

_RETRY_SECONDS = 0.5
_SPARE_AFTER = 2.0
_WATCHED = {
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNKNOWN_TOPIC_ID,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
}


class KafkaConsumer:
    """`_next` says where each owned partition goes on; librdkafka's own position is not trusted.

    A pause or a rebalance throws away prefetched records, and librdkafka may then go on from
    either side of them. Such a partition is adrift: nothing of it is returned until a seek.
    """

    def __init__(
        self,
        settings: ClientSettings,
        admin: KafkaAdmin,
        watch: Watch,
        membership: Membership,
        listener: Listener,
    ) -> None:
        self._group = group = membership.group
        self._cooperative = settings.cooperative
        self._listener = listener
        self._watch = watch
        self._starts = Starts(admin, membership)
        self._session = GroupSession(settings, admin, group)
        self._diagnosis = Diagnosis(settings.address, settings.safe)
        self._next: dict[Partition, int] = {}
        self._paused: set[Partition] = set()
        self._adrift: set[Partition] = set()
        self._waiting: set[Partition] = set()
        """Given to us, but not to the listener: their look-ups have failed so far."""
        self._retry_at = 0.0
        self._appetite = Appetite()
        self._announced = settings.classic
        self._in_group_since: float | None = None
        self._cut_off = False
        self._closing = False
        self._holder: PerProcess[Consumer] = PerProcess(
            lambda: settings.build(Consumer, settings.consumer(group), self._on_client_error)
        )
        self._holder.get().subscribe(
            list(membership.topics),
            on_assign=self._on_assign,
            on_revoke=partial(self._on_revoke, lost=False),
            on_lost=partial(self._on_revoke, lost=True),
        )
        watch.add(self, membership.topics)

    @property
    def _client(self) -> Consumer:
        if (client := self._holder.current) is None:
            raise BrokerError(f"This consumer of {self._group} is closed, or is another process's.")
        return client

    def poll(self, timeout: float) -> list[Fetched]:
        client = self._client
        self._session.polled()
        try:
            if self._waiting and time.monotonic() >= self._retry_at:
                self._retry_look_ups()
            if not self._announced:
                self._announce_if_spare()
            if self._adrift:
                self._seek_adrift()
            # `consume` alone would wait out its timeout for a full batch.
            if (first := client.poll(timeout)) is None:
                return []
            messages = client.consume(self._appetite.now() - 1, 0)
        except KafkaException as error:
            raise self._diagnosis.explain(error.args[0], f"serve {self._group}") from None
        messages.insert(0, first)
        fetched: list[Fetched] = []
        for partition, run in sort_into_runs(messages, self._on_fetch_error).items():
            if partition in self._next and partition not in self._adrift:
                fetched += self._accept(partition, run)
        if fetched:
            self._cut_off = False
        return fetched

    def commit(self, checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, BrokerError]:
        owned = {each: point for each, point in checkpoints.items() if each in self._next}
        return self._commit(owned) | {
            each: BrokerError(f"This member of {self._group} does not own {each}.")
            for each in checkpoints.keys() - owned.keys()
        }

    def confirm_ownership(self) -> dict[Partition, float]:
        return self._session.confirm(self._commit)

    def pause(self, partition: Partition) -> None:
        if partition in self._next and partition not in self._paused:
            self._paused.add(partition)
            self._client.pause(_listed([partition]))

    def resume(self, partition: Partition) -> None:
        if partition in self._paused:
            self._paused.remove(partition)
            self._adrift.add(partition)
            self._client.resume(_listed([partition]))

    def seek(self, partition: Partition, offset: int) -> None:
        if partition in self._next:
            self._next[partition] = offset
            self._adrift.add(partition)

    def close(self) -> None:
        if (client := self._holder.current) is None or self._closing:
            return
        self._closing = True
        try:
            # Before librdkafka starts to close, while every call still works.
            self._release(list(self._next), lost=False)
        finally:
            self._watch.remove(self)
            with contextlib.suppress(KafkaException):
                client.close()
            self._holder.discard(client)

    def _accept(self, partition: Partition, run: Run) -> list[Fetched]:
        expected, records = self._next[partition], run.records
        pieces, first = [], 0
        if records and not (run.even and records[0].offset == expected):
            log_start = self._log_start(partition)
            for index, record in enumerate(records):
                if record.offset != expected:
                    self._report_jump(partition, expected, record.offset, log_start)
                    if record.offset < expected and index:
                        pieces.append(Fetched(partition, records[first:index]))
                        first = index
                expected = record.offset + 1
            records = records[first:]
        elif records:
            expected = records[-1].offset + 1
        if run.end is not None and run.end != expected:
            self._report_jump(partition, expected, run.end, self._log_start(partition))
            expected = run.end
        self._next[partition] = expected
        return [*pieces, Fetched(partition, records, run.end)]

    def _report_jump(self, partition: Partition, expected: int, found: int, log_start: int) -> None:
        # A gap above the log's start is compaction or a transaction, and nothing was missed.
        if found < expected or expected < log_start:
            resumed = found if found < expected else min(found, log_start)
            report_jump(logger, self._group, partition, expected, resumed)

    def _log_start(self, partition: Partition) -> int:
        """As of the last fetch."""
        try:
            return self._client.get_watermark_offsets(TopicPartition(*partition), cached=True)[0]
        except KafkaException:
            return -1

    def _seek_adrift(self) -> None:
        for partition in self._adrift - self._paused:
            # It fails until librdkafka has started the partition. The next poll tries again.
            with contextlib.suppress(KafkaException):
                self._client.seek(TopicPartition(*partition, self._next[partition]))
                self._adrift.remove(partition)

    def _commit(self, checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, BrokerError]:
        if not checkpoints:
            return {}
        if self._cut_off and (outage := self._watch.unreachable):
            # librdkafka would block for a whole session timeout first.
            return dict.fromkeys(checkpoints, outage)
        offsets = [
            TopicPartition(*partition, point.level, point.metadata)
            for partition, point in checkpoints.items()
        ]
        doing, sent_at = f"commit for {self._group}", uptime()
        try:
            answers = self._client.commit(offsets=offsets, asynchronous=False)
        except KafkaException as error:
            refusal = self._diagnosis.explain(error.args[0], doing)
            if isinstance(refusal, MetadataTooLarge) and len(checkpoints) > 1:
                # The client does not say whose.
                alone = [self._commit({each: point}) for each, point in checkpoints.items()]
                return {each: why for refused in alone for each, why in refused.items()}
            return dict.fromkeys(checkpoints, refusal)
        self._diagnosis.clear()
        refused = {
            Partition(each.topic, each.partition): self._diagnosis.explain(each.error, doing)
            for each in answers
            if each.error is not None
        }
        self._session.accepted({p: c for p, c in checkpoints.items() if p not in refused}, sent_at)
        return refused

    def _on_assign(self, client: Consumer, given: list[TopicPartition]) -> None:
        partitions = [Partition(each.topic, each.partition) for each in given]
        self._announced = True
        assignments = None if self._closing else self._look_up(partitions)
        offsets = {each.partition: each.offset for each in assignments or ()}
        # Never a logical offset: librdkafka's late answer to one would undo a seek.
        starts = [TopicPartition(*each, offsets.get(each, 0)) for each in partitions]
        (client.incremental_assign if self._cooperative else client.assign)(starts)
        self._adrift.update(self._next)
        if assignments is None:
            client.pause(_listed(partitions))
            self._waiting.update(partitions)
        else:
            self._own(assignments)

    def _announce_if_spare(self) -> None:
        """Under `group.protocol=consumer`, no callback comes for an empty first assignment."""
        if self._in_group_since is None:
            if _member_epoch(self._client) > 0:
                self._in_group_since = time.monotonic()
        elif time.monotonic() > self._in_group_since + _SPARE_AFTER:
            self._announced = True
            self._listener.assigned([])

    def _retry_look_ups(self) -> None:
        if assignments := self._look_up(sorted(self._waiting)):
            self._waiting.clear()
            self._own(assignments)

    def _look_up(self, partitions: list[Partition]) -> list[Assignment] | None:
        troubles, subject = self._watch.troubles, f"group {self._group}"
        try:
            assignments = self._starts.look_up(partitions, self._commit)
        except Unreachable:
            self._watch.prompt()
        except BrokerError as error:
            # One failure is ordinary, while a group forms or a new topic finds its leaders.
            if self._waiting:
                troubles.begin(subject, f"{self._group} cannot start yet. {error} Retrying.")
        else:
            if assignments:
                troubles.end(subject, f"{self._group} is consuming now.")
            return assignments
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        return None

    def _own(self, assignments: list[Assignment]) -> None:
        offsets = {each.partition: each.offset for each in assignments}
        self._next |= offsets
        self._adrift.update(offsets)
        self._session.add(assignments)
        # librdkafka remembers a pause from an earlier assignment.
        self._client.resume(_listed(offsets))
        self._listener.assigned(assignments)

    def _on_revoke(self, _: Any, taken: list[TopicPartition], *, lost: bool) -> None:
        partitions = [Partition(each.topic, each.partition) for each in taken]
        self._waiting.difference_update(partitions)
        self._adrift.update(self._next)
        self._release([each for each in partitions if each in self._next], lost=lost)

    def _release(self, partitions: list[Partition], *, lost: bool) -> None:
        try:
            if partitions:
                self._listener.revoked(partitions, lost=lost)
        finally:
            for partition in partitions:
                del self._next[partition]
            self._session.remove(partitions)
            self._paused.difference_update(partitions)
            self._adrift.difference_update(partitions)

    def _on_client_error(self, error: KafkaError) -> None:
        self._diagnosis.note(error)
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._cut_off = True
        self._watch.prompt()

    def _on_fetch_error(self, error: KafkaError) -> None:
        explained = self._diagnosis.explain(error, f"serve {self._group}")
        if error.fatal() or error.code() == KafkaError._FATAL:
            raise explained
        if error.code() in _WATCHED or isinstance(explained, Unreachable):
            self._on_client_error(error)
        else:
            line = f"{explained} Retrying."
            self._watch.troubles.begin(f"group {self._group}", line, kind=error.name())


def _member_epoch(client: Consumer) -> int:
    """confluent-kafka shows it only in librdkafka's serialized form: "CGMDv2:", then an int32."""
    serialized: bytes = client.consumer_group_metadata()
    return int.from_bytes(serialized.partition(b":")[2][:4], sys.byteorder, signed=True)


def _listed(partitions: Iterable[Partition]) -> list[TopicPartition]:
    return [TopicPartition(*partition) for partition in partitions]
