"""The thread that polls and commits. A broker's consumer may be used by only one thread."""

import contextlib
import itertools
import logging
import math
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from eventbus import signals
from eventbus.brokers.base import (
    Assignment,
    Broker,
    BrokerError,
    Consumer,
    FetchResult,
    Membership,
    MetadataTooLarge,
    SavedCommit,
    WakeableConsumer,
)
from eventbus.brokers.offsets import known_offset_ranges
from eventbus.brokers.shortcuts import ShortcutConsumer, Shortcuts
from eventbus.clock import uptime
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.seeking import skipped_to
from eventbus.consumer.store_thread import StoreThread
from eventbus.core.commands import SetPaused
from eventbus.core.records import Checkpoint, Partition
from eventbus.database.retrying import close_connections

logger = logging.getLogger("eventbus")


class Committer:
    """Keeps each partition's newest checkpoint until the broker has accepted it."""

    def __init__(
        self,
        subscriber: str,
        metadata_limit: int,
        on_accepted: Callable[[Mapping[Partition, int]], None],
    ) -> None:
        self.metadata_limit = metadata_limit
        self.committed: dict[Partition, Checkpoint] = {}
        self._subscriber = subscriber
        self._on_accepted = on_accepted
        self._unsent: dict[Partition, Checkpoint] = {}
        self._failures = 0

    def offer(self, partition: Partition, checkpoint: Checkpoint) -> None:
        earlier = self._unsent.pop(partition, None)
        if earlier is not None and earlier.finished:
            finished = [*earlier.finished, *checkpoint.finished]
            checkpoint = Checkpoint(checkpoint.level, checkpoint.metadata, finished)
        if checkpoint != self.committed[partition]:
            self._unsent[partition] = checkpoint

    def forget(self, partition: Partition) -> None:
        self.committed.pop(partition, None)
        self._unsent.pop(partition, None)

    def flush(self, consumer: Consumer) -> bool:
        """Commits, waiting for the broker. Returns whether nothing is left to send."""
        if not self._unsent:
            return True
        try:
            refused = self._send(consumer)
        finally:
            if signals.pre_commit.receivers or signals.post_commit.receivers:
                close_connections()
        self._failures = self._failures + 1 if refused else 0
        # One refusal is usual during a rebalance.
        if self._failures == 3:
            error = next(iter(refused.values()))
            logger.warning("%s cannot commit, and keeps trying: %s", self._subscriber, error)
        return not self._unsent

    def _send(self, consumer: Consumer) -> dict[Partition, BrokerError]:
        sending = dict(self._unsent)
        answers = signals.pre_commit.send_robust(self._subscriber, offsets=_levels(sending))
        if any(isinstance(answer, Exception) for _, answer in answers):
            return dict.fromkeys(sending, BrokerError("A receiver of pre_commit has raised."))
        refused = consumer.commit(sending)
        if oversized := [p for p, error in refused.items() if isinstance(error, MetadataTooLarge)]:
            self.metadata_limit = min(len(sending[each].metadata) for each in oversized) // 2
            bare = {each: Checkpoint(sending[each].level) for each in oversized}
            sending |= bare
            refused = {p: e for p, e in refused.items() if p not in bare} | consumer.commit(bare)
        accepted = {each: sent for each, sent in sending.items() if each not in refused}
        for partition, sent in accepted.items():
            self.committed[partition] = Checkpoint(sent.level, sent.metadata)
            del self._unsent[partition]
        if accepted:
            self._on_accepted(_levels(accepted))
            signals.post_commit.send_robust(self._subscriber, offsets=_levels(accepted))
        return refused


def _levels(checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, int]:
    return {partition: checkpoint.level for partition, checkpoint in checkpoints.items()}


BrokerRequest = Callable[[], None]
Checkpoints = Mapping[Partition, Checkpoint]

IDLE_POLL = 0.2
_WAKEABLE_POLL = 2.0
_POLL_ANYWAY_AFTER = 0.1
_CONFIRM_EVERY = 0.1
_LAST_COMMIT_TRIES = 3
RELEASE_GRACE = 2.0
"""Seconds that a revoke waits for the database, after the wait for handlers."""


class BrokerListener(Protocol):
    """The loop. The broker thread calls only `post`; other calls are posted."""

    shortcuts: Shortcuts

    def post(self, action: BrokerRequest) -> None: ...
    def assigned(self, assignments: Mapping[int, Assignment]) -> None: ...
    def confirmed(self, proofs: Mapping[Partition, float]) -> None: ...
    def fetched(self, batches: Sequence[FetchResult]) -> None: ...
    def revoke(
        self,
        partitions: Sequence[Partition],
        timeout: float,
        on_done: Callable[[Checkpoints], None],
    ) -> None: ...


class BrokerThread:
    """Polls when the loop asks for more, and often enough anyway to stay in the group.

    The methods down to `close` are for any thread: they queue a request, which is served between
    polls. Each assignment gets a new epoch, and a request for an earlier one is dropped.
    """

    def __init__(
        self, config: SubscriberConfig, broker: Broker, loop: BrokerListener, store: StoreThread
    ) -> None:
        self.poll_timeout = IDLE_POLL
        self.committer = Committer(config.name, broker.capabilities.commit_metadata, self._save)
        self.in_call_since: float | None = None
        """When it last stopped waiting for requests; None while it waits."""
        self.has_loop = True
        """False once the loop has ended, and so will answer no revoke."""
        self._config = config
        self._broker = broker
        self._loop = loop
        self._store = store
        self._log_ids: dict[Partition, str] = {}
        self._proofs: dict[Partition, float] = {}
        self._requests: queue.SimpleQueue[BrokerRequest] = queue.SimpleQueue()
        self._restarts: list[BrokerRequest] = []
        self._epochs: dict[Partition, int] = {}
        self._epoch_numbers = itertools.count(1)
        self._is_poll_wanted = True
        self._is_commit_due = self._is_closing = False
        self._consumer: Consumer
        self._wakeable: WakeableConsumer | None = None

    def poll_again(self) -> None:
        """The loop has room for more records."""

        def request() -> None:
            self._is_poll_wanted = True

        self._request(request)

    def set_paused(self, command: SetPaused) -> None:
        def request() -> None:
            if self._epochs.get(command.partition) == command.epoch:
                act = self._consumer.pause if command.paused else self._consumer.resume
                act(command.partition)

        self._request(request)

    def commit(self, checkpoints: Sequence[tuple[Partition, int, Checkpoint]]) -> None:
        def request() -> None:
            for partition, epoch, checkpoint in checkpoints:
                if self._epochs.get(partition) == epoch:
                    self.committer.offer(partition, checkpoint)
            self._is_commit_due = True

        self._request(request)

    def restart(
        self,
        partition: Partition,
        epoch: int,
        offset: int | None = None,
        *,
        forward_only: bool = False,
    ) -> Future[None]:
        """Revokes the partition and assigns it again: from `offset`, or else from its commit.

        With `forward_only`, what is finished at `offset` and above stays finished.
        The future fails with `BrokerError` if the broker no longer takes us for its owner.
        """
        done: Future[None] = Future()
        # Put aside for `run`, since requests are also served in the middle of a revoke.
        restart = partial(self._restart, partition, epoch, offset, forward_only, done)
        self._request(partial(self._restarts.append, restart))
        return done

    def close(self) -> None:
        def request() -> None:
            self._is_closing = True

        self._request(request)

    def _request(self, request: BrokerRequest) -> None:
        self._requests.put(request)
        if self._wakeable is not None:
            self._wakeable.wake()

    def run(self) -> None:
        config, subscriber = self._config, self._config.subscriber
        membership = Membership(
            group=config.group,
            topics=list(config.topics),
            start=subscriber.start,
            max_pending=subscriber.max_pending,
            saved_commits=self._store.saved_commits,
        )
        self._consumer = self._broker.consumer(membership, self)
        if isinstance(self._consumer, ShortcutConsumer):
            self._consumer.take_shortcuts(self._loop.shortcuts)
        if isinstance(self._consumer, WakeableConsumer):
            self._wakeable = self._consumer
        with contextlib.closing(self._consumer):
            while not self._is_closing:
                while self._restarts:
                    self._restarts.pop(0)()
                self._poll()
                self._serve_until(lambda: self._is_poll_wanted, _POLL_ANYWAY_AFTER)
            self.revoked(list(self._epochs), lost=False)

    def _poll(self) -> None:
        if batches := self._consumer.poll(self._timeout()):
            self._is_poll_wanted = False
            self._loop.post(partial(self._loop.fetched, batches))

    def _timeout(self) -> float:
        if not (self._is_poll_wanted and self._requests.empty()):
            return 0
        return self.poll_timeout if self._wakeable is None else _WAKEABLE_POLL

    # Called by the consumer, inside `poll`

    def assigned(self, assignments: Sequence[Assignment]) -> None:
        numbered = {next(self._epoch_numbers): assignment for assignment in assignments}
        for epoch, each in numbered.items():
            self._epochs[each.partition] = epoch
            self._log_ids[each.partition] = each.log_id
            self.committer.committed[each.partition] = Checkpoint(each.offset, each.metadata)
        self._save({each.partition: each.offset for each in assignments})
        self._loop.post(partial(self._loop.assigned, numbered))

    def revoked(self, partitions: Sequence[Partition], *, lost: bool) -> None:
        """Blocks the rebalance until the loop has given the partitions up."""
        partitions = [each for each in partitions if each in self._epochs]
        if not partitions:
            return
        if lost:
            text = "%s has lost %s to its group. What it had not committed will be delivered again."
            logger.warning(text, self._config.name, ", ".join(map(str, partitions)))
            for partition in partitions:
                self._proofs.pop(partition, None)
        last = self._revoke_in_loop(
            partitions, 0 if lost else self._config.connection.drain_timeout
        )
        if not lost:
            self._commit_last(last)
        for partition in partitions:
            self.committer.forget(partition)
            self._proofs.pop(partition, None)

    def _save(self, offsets: Mapping[Partition, int]) -> None:
        saved = {each: SavedCommit(offset, self._log_ids[each]) for each, offset in offsets.items()}
        self._store.save_commits(saved)

    def _confirm(self) -> None:
        if proofs := self._consumer.confirm_ownership():
            self._proofs.update(proofs)
            self._loop.post(partial(self._loop.confirmed, proofs))

    def _revoke_in_loop(self, partitions: Sequence[Partition], timeout: float) -> Checkpoints:
        answers: list[Checkpoints] = []

        def on_done(checkpoints: Checkpoints) -> None:
            self._requests.put(partial(answers.append, checkpoints))

        self._loop.post(partial(self._loop.revoke, partitions, timeout, on_done))
        self._serve_until(lambda: answers, timeout + 2 * RELEASE_GRACE)
        # The loop may still be writing leases. While the partitions are ours, no one can overtake.
        while not answers and self.has_loop and self._surely_owns(partitions):
            self._serve_until(lambda: answers, _CONFIRM_EVERY)
        for partition in partitions:
            del self._epochs[partition]
        return answers[0] if answers else {}

    def _surely_owns(self, partitions: Sequence[Partition]) -> bool:
        return any(self._proofs.get(each, 0) > uptime() for each in partitions)

    def _commit_last(self, checkpoints: Checkpoints) -> None:
        for partition, checkpoint in checkpoints.items():
            self.committer.offer(partition, checkpoint)
        give_up_at = math.inf
        for _ in range(_LAST_COMMIT_TRIES):
            if self.committer.flush(self._consumer):
                return
            # From the first refusal: a commit that waits out a rebalance is refused only once.
            give_up_at = min(give_up_at, time.monotonic() + RELEASE_GRACE)
            if time.monotonic() > give_up_at:
                break
            time.sleep(0.1)
        logger.warning(
            "%s could not make its last commit, so some events will be delivered again.",
            self._config.name,
        )

    def _restart(
        self,
        partition: Partition,
        epoch: int,
        offset: int | None,
        forward_only: bool,
        done: Future[None],
    ) -> None:
        try:
            if self._epochs.get(partition) != epoch:
                raise BrokerError(f"{partition} has been assigned anew.")
            span = known_offset_ranges(self._broker.admin(), partition.topic, 5).get(partition)
            at = self.committer.committed[partition]
            # Only the owner may commit, so a dropped member finds the partition among the refused.
            if span is None or partition in self._consumer.commit({partition: at}):
                raise BrokerError(f"The broker does not confirm that we own {partition}.")
        except BrokerError as error:
            done.set_exception(error)
            return
        if forward_only and offset is not None and offset <= at.level:
            done.set_result(None)
            return
        timeout = 0 if offset is None else self._config.connection.drain_timeout
        self._commit_last(self._revoke_in_loop([partition], timeout))
        at = self.committer.committed[partition]
        refused: Mapping[Partition, BrokerError] = {}
        if offset is not None:
            wanted = Checkpoint(min(max(offset, span.start), span.end))
            try:
                if forward_only:
                    admin, limit = self._broker.admin(), self.committer.metadata_limit
                    wanted = skipped_to(wanted.level, at, partition, admin, limit)
                refused = self._consumer.commit({partition: wanted})
            except BrokerError as error:
                refused = {partition: error}
            if not refused:
                at = wanted
        self.committer.forget(partition)
        self._consumer.resume(partition)
        self._consumer.seek(partition, at.level)
        again = Assignment(
            partition=partition,
            offset=at.level,
            metadata=at.metadata,
            end=span.end,
            log_id=self._log_ids[partition],
        )
        self.assigned([again])
        proof = {partition: self._proofs.get(partition, 0.0)}
        self._loop.post(partial(self._loop.confirmed, proof))
        if refused:
            done.set_exception(refused[partition])
        else:
            done.set_result(None)

    def _serve_until(self, condition: Callable[[], object], timeout: float) -> None:
        """Serves requests, commits and confirms ownership, until `condition` or the timeout."""
        deadline = time.monotonic() + timeout
        while True:
            for _ in range(self._requests.qsize()):
                self._requests.get()()
            # Commits that queued up behind a slow one have become one.
            if self._is_commit_due:
                self._is_commit_due = False
                self.committer.flush(self._consumer)
            self._confirm()
            self.in_call_since = uptime()
            now = time.monotonic()
            if condition() or now >= deadline:
                return
            self.in_call_since = None
            with contextlib.suppress(queue.Empty):
                self._requests.get(timeout=min(deadline - now, _CONFIRM_EVERY))()
            self.in_call_since = uptime()
