"""One member of a Kafka group."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from eventbus.brokers.base import (
    Assignment,
    BrokerError,
    FetchResult,
    Membership,
    RebalanceListener,
    SavedCommit,
)
from eventbus.brokers.forks import PerProcess, in_background
from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.commit_readers import MemberReader
from eventbus.brokers.kafka.commits import Commit, CommitSender, ReadPosition, Refusals
from eventbus.brokers.kafka.errors import ErrorTranslator, KafkaUnreachable, NotAllowed, logger
from eventbus.brokers.kafka.fetch_turns import FetchTurns, backlog_turns
from eventbus.brokers.kafka.messages import Jump, PartitionBatch, PollSizer, group_by_partition
from eventbus.brokers.kafka.private_api import member_epoch
from eventbus.brokers.kafka.session import GroupSession
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.brokers.kafka.starts import PartitionStart, StartOffsets
from eventbus.brokers.kafka.topic_watcher import TopicWatcher
from eventbus.brokers.kafka.waiting import WaitingPartitions
from eventbus.brokers.offsets import report_jump
from eventbus.brokers.shortcuts import Shortcuts, ShortFetchResult
from eventbus.clock import uptime
from eventbus.core.records import Checkpoint, Partition

_STANDBY_AFTER = 2.0
_CLOSE_TIMEOUT = 5.0
# A poll cannot be woken, so it is this short while a look-up or a seek is under way.
_SHORT_POLL = 0.01
_LATEST_ANSWER = 120.0
"""Seconds after a rebalance within which librdkafka may still reset a partition."""
_TOPIC_ERRORS = {
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNKNOWN_TOPIC_ID,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
}


class KafkaConsumer:
    """Tracks each owned partition's position itself, because librdkafka's cannot be trusted.

    A pause or a rebalance throws away prefetched records, and librdkafka may then go on from
    either side of them. Nothing of such a partition is returned while it is in `_needs_seek`.
    """

    def __init__(
        self,
        settings: ClientSettings,
        admin: KafkaAdmin,
        watcher: TopicWatcher,
        membership: Membership,
        listener: RebalanceListener,
    ) -> None:
        self._group = group = membership.group
        self._topics = list(membership.topics)
        self._shortcuts = Shortcuts()
        self._has_backlog = False
        self._classic, self._cooperative = settings.classic, settings.cooperative
        self._listener = listener
        self._watcher = watcher
        self._starts = StartOffsets(admin, membership)
        self._waiting = WaitingPartitions(self._starts, watcher)
        self._session = GroupSession(settings, admin, membership)
        self._translator = ErrorTranslator(settings.address, settings.safe)
        self._sender = CommitSender(group, self._translator)
        self._positions: dict[Partition, ReadPosition] = {}
        self._log_ids: dict[Partition, str] = {}
        self._checked_epochs: dict[Partition, int | None] = {}
        self._paused: set[Partition] = set()
        self._paused_in_client: set[Partition] = set()
        """Only `poll` pauses and resumes: the client may be busy with a commit at other times."""
        self._needs_seek: set[Partition] = set()
        self._rebalanced_at: dict[Partition, float] = {}
        """For the partitions that were kept through a rebalance."""
        self._poll_sizer = PollSizer(settings.consumer(group))
        self._turns = FetchTurns(self._behind)
        self._announced = settings.classic
        self._in_group_since: float | None = None
        self._forbidden: frozenset[str] = frozenset()
        self._unreadable: set[str] = set()
        self._replaced_ids = watcher.replaced_ids
        self._all_brokers_down = False
        self._in_callback = False
        self._closing = False
        self._holder: PerProcess[Consumer] = PerProcess(
            lambda: settings.build(Consumer, settings.consumer(group), self._on_client_error)
        )
        self._reader = MemberReader(self._holder.get())
        self._subscribe(self._topics)
        self._readers = admin.commit_readers.get()
        self._readers.add_member(group, self._reader)
        watcher.add(self, membership.topics)

    @property
    def _client(self) -> Consumer:
        if (client := self._holder.current) is None:
            raise BrokerError(f"This consumer of {self._group} is closed, or is another process's.")
        return client

    def poll(self, timeout: float) -> list[FetchResult]:
        client = self._client
        self._reader.polling_thread = threading.get_ident()
        if not self._sender.wait_for_client(timeout):
            return []
        if self._watcher.replaced_ids != self._replaced_ids:
            self._replaced_ids = gone = self._watcher.replaced_ids
            self._look_up_again([each for each, log_id in self._log_ids.items() if log_id in gone])
        if self._waiting and (ready := self._waiting.take_ready(self._commit, self._positions)):
            self._own(ready)
        # The listener or a look-up may have committed just now.
        if not self._sender.wait_for_client(0):
            return []
        try:
            if not (self._announced or self._waiting):
                self._announce_if_standby()
            if not self._classic and self._watcher.forbidden != self._forbidden:
                self._leave_out_forbidden_topics()
            if self._needs_seek:
                self._pause_and_seek()
            if self._waiting.is_looking_up or not self._needs_seek <= self._stopped:
                timeout = min(timeout, _SHORT_POLL)
            elif self._waiting:
                timeout = min(timeout, 10 * _SHORT_POLL)
            began_at = uptime()
            first = client.poll(timeout)
            self._session.polled(began_at)
            if first is None:
                self._turns.polled({}, is_full=False)
                return []
            batches = self._take_with(first)
        except KafkaException as error:
            raise self._translator.explain(error.args[0], f"serve {self._group}") from None
        fetched: list[FetchResult] = []
        for partition, batch in batches.items():
            if partition in self._positions and partition not in self._needs_seek:
                fetched += self._accept(partition, batch)
        self._turns.polled(batches, is_full=self._has_backlog)
        self._needs_seek |= self._turns.resting & self._positions.keys()
        if fetched:
            self._all_brokers_down = False
        return fetched

    def take_shortcuts(self, shortcuts: Shortcuts) -> None:
        self._shortcuts = shortcuts

    def commit(self, checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, BrokerError]:
        owned = {
            each: self._positions[each].commit_for(point)
            for each, point in checkpoints.items()
            if each in self._positions
        }
        return self._commit(owned) | {
            each: BrokerError(f"This member of {self._group} does not own {each}.")
            for each in checkpoints.keys() - owned.keys()
        }

    def confirm_ownership(self) -> dict[Partition, float]:
        return self._session.confirm(self._commit)

    def pause(self, partition: Partition) -> None:
        if partition in self._positions:
            self._paused.add(partition)
            self._needs_seek.add(partition)

    def resume(self, partition: Partition) -> None:
        self._paused.discard(partition)

    def seek(self, partition: Partition, offset: int) -> None:
        if partition in self._positions:
            self._positions[partition].seek(offset)
            self._needs_seek.add(partition)

    def close(self) -> None:
        if (client := self._holder.current) is None or self._closing:
            return
        self._closing = True
        try:
            # Before librdkafka starts to close, while every call still works.
            self._release(list(self._positions), lost=False)
        finally:
            self._watcher.remove(self)
            self._readers.remove_member(self._reader)
            # Leaving waits for the coordinator. If that is silent, the session ends by itself.
            closed = in_background("kafka-close", partial(self._close_client, client))
            concurrent.futures.wait([closed], _CLOSE_TIMEOUT)
            self._holder.discard(client)

    def _close_client(self, client: Consumer) -> None:
        self._reader.close()
        self._sender.wait_for_client(None)
        client.close()

    def _subscribe(self, topics: list[str]) -> None:
        self._client.subscribe(
            topics,
            on_assign=self._on_assign,
            on_revoke=partial(self._on_revoke, lost=False),
            on_lost=partial(self._on_revoke, lost=True),
        )

    def _leave_out_forbidden_topics(self) -> None:
        """Under group.protocol=consumer, one of them makes Kafka refuse the whole member."""
        self._forbidden = self._watcher.forbidden
        if allowed := [each for each in self._topics if each not in self._forbidden]:
            self._subscribe(allowed)

    def _take_with(self, first: Any) -> dict[Partition, PartitionBatch]:
        """That message and those behind it. It notes whether they are part of a backlog."""
        size = self._poll_sizer.next_size(len(first))
        with backlog_turns.get().take() if self._has_backlog else contextlib.nullcontext():
            # `consume` alone would wait out its timeout for a full batch.
            messages = [first, *self._client.consume(size - 1, 0)]
            self._poll_sizer.took(messages)
            count = len(messages)
            self._has_backlog = count == size or self._poll_sizer.would_fill_queue(count)
            return group_by_partition(
                messages, self._on_fetch_error, self._shortcuts, self._needs_every_record
            )

    def _needs_every_record(self, partition: Partition) -> bool:
        return partition in self._positions and self._positions[partition].needs_every_record

    def _accept(self, partition: Partition, batch: PartitionBatch) -> list[FetchResult]:
        """Advance the position. The batch is split wherever its offsets go back."""
        position = self._positions[partition]
        expected, start = position.next, batch.first_offset
        is_suspect = start is not None and position.may_skip_new_records(start, batch.epoch)
        # Once for each leader, or a broker that lists a wrong epoch would never be read.
        if is_suspect and self._checked_epochs.get(partition) != batch.epoch:
            self._checked_epochs[partition] = batch.epoch
            self._look_up_again([partition])
            return []
        if start is not None and partition.topic in self._unreadable:
            self._unreadable.remove(partition.topic)
            line = f'{self._group} may read "{partition.topic}" again.'
            self._watcher.troubles.end(f"group {self._group} {partition.topic}", line)
        pieces, first = [], 0
        if start is not None:
            if start != expected:
                batch.jumps.insert(0, Jump(0, expected, start))
            expected = batch.next_offset
        if batch.jumps and self._may_be_false_reset(partition, batch.jumps):
            del self._rebalanced_at[partition]
            self._needs_seek.add(partition)
            return []
        log_start = self._log_start(partition) if batch.jumps else -1
        for jump in batch.jumps:
            self._note_jump(partition, jump.expected, jump.found, log_start)
            if jump.found < jump.expected and jump.place > first:
                batch.keep_as_records()
                pieces.append(FetchResult(partition, batch.records[first : jump.place]))
                first = jump.place
        position.advance(expected, batch.epoch)
        if batch.end is not None and batch.end != expected:
            self._note_jump(partition, expected, batch.end, self._log_start(partition))
            position.advance(batch.end, None)
        records = batch.records[first:] if first else batch.records
        if not (batch.events or batch.left_out):
            return [*pieces, FetchResult(partition, records, batch.end)]
        last = ShortFetchResult(
            partition,
            records,
            batch.end,
            events=batch.events,
            left_out=batch.left_out,
            next_offset=position.next,
        )
        return [*pieces, last]

    def _may_be_false_reset(self, partition: Partition, jumps: list[Jump]) -> bool:
        """Whether to seek once more, before believing that the log went back.

        A rebalance pauses and resumes every partition. librdkafka then asks for the log's start of
        each that has had no record since its last seek, and a late answer undoes our next seek.
        """
        rebalanced_at = self._rebalanced_at.get(partition)
        if rebalanced_at is None or time.monotonic() > rebalanced_at + _LATEST_ANSWER:
            return False
        end = self._watermarks(partition)[1]
        return any(jump.found < jump.expected <= end for jump in jumps)

    def _seek_after_rebalance(self) -> None:
        self._needs_seek.update(self._positions)
        self._rebalanced_at = dict.fromkeys(self._positions, time.monotonic())

    def _look_up_again(self, partitions: list[Partition]) -> None:
        """Revoke and reassign partitions whose log is no longer the one that was assigned."""
        if partitions:
            self._pause_in_client(partitions)
            self._release(partitions, lost=True)
            self._waiting.add(partitions)

    def _note_jump(self, partition: Partition, expected: int, found: int, log_start: int) -> None:
        if found < expected:
            self._positions[partition].log_went_back(expected)
            # It may be another topic of the same name, which we are now reading from its start.
            self._log_ids[partition] = ""
        # A gap above the log's start is compaction or a transaction, and nothing was missed.
        if found < expected or expected < log_start:
            resumed = found if found < expected else min(found, log_start)
            report_jump(logger, self._group, partition, expected, resumed)

    def _log_start(self, partition: Partition) -> int:
        """The log's first offset as of the last fetch, or -1."""
        return self._watermarks(partition)[0]

    def _watermarks(self, partition: Partition) -> tuple[int, int]:
        try:
            return self._client.get_watermark_offsets(TopicPartition(*partition), cached=True)
        except KafkaException:
            return -1, -1

    def _behind(self) -> set[Partition]:
        unpaused = self._positions.keys() - self._paused
        return {each for each in unpaused if self._positions[each].next < self._watermarks(each)[1]}

    @property
    def _stopped(self) -> set[Partition]:
        """The owned partitions that must not be fetched now."""
        return self._paused | (self._turns.resting & self._positions.keys())

    def _pause_and_seek(self) -> None:
        stopped = self._stopped
        if to_pause := stopped - self._paused_in_client:
            self._pause_in_client(to_pause)
        for partition in self._needs_seek - stopped:
            position = self._positions[partition]
            target = TopicPartition(*partition, position.next)
            if position.next and position.epoch is not None:
                # librdkafka then checks that the log was not cut short during the pause.
                target = TopicPartition(*partition, position.next, leader_epoch=position.epoch)
            # It fails until librdkafka has started the partition. The next poll tries again.
            with contextlib.suppress(KafkaException):
                self._client.seek(target)
                if partition in self._paused_in_client:
                    self._client.resume([target])
                    self._paused_in_client.remove(partition)
                    # Without a seek, the first fetch after a resume can take a second.
                    self._client.seek(target)
                self._needs_seek.remove(partition)

    def _pause_in_client(self, partitions: Collection[Partition]) -> None:
        self._client.pause([TopicPartition(*each) for each in partitions])
        self._paused_in_client.update(partitions)

    def _commit(self, commits: Mapping[Partition, Commit]) -> Refusals:
        if not commits:
            return {}
        if self._all_brokers_down and (outage := self._watcher.unreachable):
            # librdkafka would wait for a whole session timeout first.
            return dict.fromkeys(commits, outage)
        sent_at = uptime()
        refused = self._sender.send(self._client, commits, in_callback=self._in_callback)
        if accepted := {each: commit for each, commit in commits.items() if each not in refused}:
            self._all_brokers_down = False
            self._session.accepted(accepted, sent_at)
            self._remember(accepted)
        return refused

    def _remember(self, commits: Mapping[Partition, Commit]) -> None:
        for partition in commits.keys() & self._log_ids.keys():
            saved = SavedCommit(commits[partition].level, self._log_ids[partition])
            self._starts.last_commits[partition] = saved

    def _on_assign(self, client: Consumer, given: list[TopicPartition]) -> None:
        partitions = [Partition(each.topic, each.partition) for each in given]
        # Nothing may be fetched before the look-up: an offset outside the log, like a logical one,
        # makes librdkafka ask for another, and its late answer would undo a seek. It can pause
        # only a partition that it knows, as it does once it has been asked for the log's start.
        for partition in partitions:
            self._log_start(partition)
        self._pause_in_client(partitions)
        starts = [TopicPartition(*each, 0) for each in partitions]
        assign = client.incremental_assign if self._cooperative else client.assign
        assign(starts)
        if self._closing:
            return
        self._seek_after_rebalance()
        self._waiting.add(partitions)
        if self._waiting:
            self._session.learn_timeouts()
        else:
            with self._callback():
                self._announce([])

    def _announce(self, assignments: list[Assignment]) -> None:
        self._announced = True
        self._listener.assigned(assignments)

    def _announce_if_standby(self) -> None:
        """Under `group.protocol=consumer`, no callback comes for an empty first assignment."""
        if self._in_group_since is None:
            if member_epoch(self._client) > 0:
                self._in_group_since = time.monotonic()
        elif time.monotonic() > self._in_group_since + _STANDBY_AFTER:
            self._announce([])

    def _own(self, starts: list[PartitionStart]) -> None:
        commits = {each.assignment.partition: each.commit for each in starts}
        self._positions |= {each: ReadPosition(commit) for each, commit in commits.items()}
        self._log_ids |= {each.assignment.partition: each.assignment.log_id for each in starts}
        self._needs_seek.update(commits)
        self._session.add(commits)
        self._remember(commits)
        # A topic may have been replaced during its look-up, so the next poll checks again.
        self._replaced_ids = frozenset()
        self._announce([each.assignment for each in starts])

    def _on_revoke(self, _: Any, taken: list[TopicPartition], *, lost: bool) -> None:
        partitions = [Partition(each.topic, each.partition) for each in taken]
        self._waiting.remove(partitions)
        self._paused_in_client.difference_update(partitions)
        self._seek_after_rebalance()
        with self._callback():
            self._release([each for each in partitions if each in self._positions], lost=lost)

    @contextlib.contextmanager
    def _callback(self) -> Iterator[None]:
        self._in_callback = True
        try:
            yield
        finally:
            self._in_callback = False

    def _release(self, partitions: list[Partition], *, lost: bool) -> None:
        if lost:
            # There is nothing left to prove, and a commit could only wait or be refused.
            self._session.remove(partitions)
        try:
            if partitions:
                self._listener.revoked(partitions, lost=lost)
        finally:
            for partition in partitions:
                del self._positions[partition], self._log_ids[partition]
            self._session.remove(partitions)
            self._paused.difference_update(partitions)
            self._needs_seek.difference_update(partitions)

    def _on_client_error(self, error: KafkaError) -> None:
        self._translator.note(error)
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._all_brokers_down = True
        self._watcher.check_now()

    def _on_fetch_error(self, message: Any) -> None:
        error: KafkaError = message.error()
        explained = self._translator.explain(error, f"serve {self._group}")
        if error.fatal() or error.code() == KafkaError._FATAL:
            raise explained
        partition = Partition(message.topic(), message.partition())
        if isinstance(explained, NotAllowed) and partition in self._positions:
            # The watcher would not notice: a topic may be visible, and yet not readable.
            self._unreadable.add(partition.topic)
            line = f'{self._group} may not read "{partition.topic}". {explained} Retrying.'
            self._watcher.troubles.begin(f"group {self._group} {partition.topic}", line)
        if error.code() in _TOPIC_ERRORS or isinstance(explained, KafkaUnreachable):
            self._on_client_error(error)
        else:
            line = f"{explained} Retrying."
            self._watcher.troubles.begin(f"group {self._group}", line, kind=error.name())
