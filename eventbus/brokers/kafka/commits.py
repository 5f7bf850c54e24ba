"""Sends a member's commits, and gives up on an answer that is too long in coming."""

import concurrent.futures
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaException, TopicPartition

from eventbus.brokers.base import BrokerError, BrokerUnavailable, MetadataTooLarge
from eventbus.brokers.forks import in_background
from eventbus.brokers.kafka.errors import ErrorTranslator, NotAllowed
from eventbus.brokers.kafka.private_api import CAN_SHARE_CONSUMER, call_as, member_epoch
from eventbus.core import metadata
from eventbus.core.records import Checkpoint, Partition

# Under the classic protocol a commit waits for a rebalance, which may wait 10 s for a dead member.
_TIMEOUT = 12.0


class Commit(NamedTuple):
    """What Kafka stores for a group and a partition."""

    level: int
    metadata: str = ""
    epoch: int | None = None
    """A leader epoch whose log held every record that `level` and `metadata` call finished."""


Refusals = dict[Partition, BrokerError]
Committer = Callable[[Mapping[Partition, Commit]], Refusals]


class CommitSender:
    """Commits on another thread, because librdkafka's commit takes no timeout.

    The client may admit one thread at a time, so it must not be called while one is unanswered.
    """

    def __init__(self, group: str, translator: ErrorTranslator) -> None:
        self._group = group
        self._translator = translator
        self._unanswered: Future[Refusals] | None = None

    def wait_for_client(self, timeout: float | None) -> bool:
        """True if the client may be called."""
        if self._unanswered and concurrent.futures.wait([self._unanswered], timeout).done:
            self._unanswered = None
        return self._unanswered is None

    def send(
        self, client: Consumer, commits: Mapping[Partition, Commit], *, in_callback: bool
    ) -> Refusals:
        """Returns within the timeout, and at once while an earlier commit is unanswered."""
        if in_callback and not CAN_SHARE_CONSUMER:
            # A later release that has no such variable. Waiting long is better than not committing.
            return self._commit_as_member(client, commits)
        commit = partial(self._commit_as_member, client, commits)
        if self.wait_for_client(0):
            answer = in_background("kafka-commit", partial(call_as, threading.get_ident(), commit))
            try:
                return answer.result(_TIMEOUT)
            except TimeoutError:
                self._unanswered = answer
        silence = f"The coordinator of {self._group} has not answered a commit in {_TIMEOUT:.0f} s."
        return dict.fromkeys(commits, BrokerUnavailable(silence))

    def _commit_as_member(self, client: Consumer, commits: Mapping[Partition, Commit]) -> Refusals:
        # Kafka takes a commit without a member epoch from anybody, if the group is empty.
        if member_epoch(client) > 0:
            refused = self._commit(client, commits)
            if refused.keys() == commits.keys() or member_epoch(client) > 0:
                return refused
        return dict.fromkeys(commits, BrokerError(f"This consumer has left {self._group}."))

    def _commit(self, client: Consumer, commits: Mapping[Partition, Commit]) -> Refusals:
        offsets = [
            TopicPartition(*partition, level, metadata, -1 if epoch is None else epoch)
            for partition, (level, metadata, epoch) in commits.items()
        ]
        doing = f"commit for {self._group}"
        try:
            answers = client.commit(offsets=offsets, asynchronous=False)
        except KafkaException as error:
            refusal = self._translator.explain(error.args[0], doing)
            if isinstance(refusal, (MetadataTooLarge, NotAllowed)) and len(commits) > 1:
                # The client does not say which partition was refused.
                alone = [self._commit(client, {each: commit}) for each, commit in commits.items()]
                return {each: why for refused in alone for each, why in refused.items()}
            return dict.fromkeys(commits, refusal)
        self._translator.clear()
        return {
            Partition(each.topic, each.partition): self._translator.explain(each.error, doing)
            for each in answers
            if each.error is not None
        }


def finished_below(commit: Commit) -> int:
    """One more than the highest offset that the commit calls finished."""
    ranges = metadata.decode(commit.level, commit.metadata).ranges
    return ranges[-1].stop if ranges else commit.level


class ReadPosition:
    """A partition's `next` offset to read, and a leader `epoch` whose log held all before it.

    Kafka can tell where an epoch's log ends. If that is below an offset that we stored with the
    epoch, the log has been cut short, and other records may have taken those offsets.
    """

    def __init__(self, start: Commit) -> None:
        self.next = start.level
        self.epoch = start.epoch
        self._start_epoch = start.epoch
        self._inherited_below = finished_below(start)
        self._committed = start
        self._listed_below = self._inherited_below
        """Like `_inherited_below`, but a seek starts again from the last commit."""
        self._lost_log: tuple[int, int | None] | None = None
        """`next` and `epoch` as they were when the log went back, until the commits follow it."""

    @property
    def needs_every_record(self) -> bool:
        """Whether the commit that reading began from lists offsets that are still to come.

        The caller trusts that list by the record at the level, and until the log goes back.
        """
        return self.next < self._listed_below

    def may_skip_new_records(self, offset: int, epoch: int | None) -> bool:
        """Whether a newer leader may have written over offsets that the first commit lists."""
        if epoch is None or self._start_epoch is None:
            return False
        return epoch > self._start_epoch and self.next <= offset < self._inherited_below

    def advance(self, offset: int, epoch: int | None) -> None:
        """After a fetch, with the epoch of its last record."""
        self.next = offset
        if epoch is not None and (self.epoch is None or epoch > self.epoch):
            self.epoch = epoch

    def log_went_back(self, from_offset: int) -> None:
        end, epoch = self._lost_log or (from_offset, self.epoch)
        self._lost_log = max(end, from_offset), epoch
        self.epoch, self._inherited_below, self._listed_below = None, 0, 0

    def seek(self, offset: int) -> None:
        if offset > self.next:
            self.epoch = None
        self.next = offset
        is_from_commit = offset == self._committed.level
        self._listed_below = finished_below(self._committed) if is_from_commit else 0

    def commit_for(self, checkpoint: Checkpoint) -> Commit:
        level = checkpoint.level
        # After a truncation, the caller still finishes and commits what it read of the old log.
        if self._lost_log and not self._committed.level <= level <= self._lost_log[0]:
            self._lost_log = None
        epoch = self.epoch if level <= self.next else None
        self._committed = Commit(
            level, checkpoint.metadata, self._lost_log[1] if self._lost_log else epoch
        )
        return self._committed
