"""The partitions that Kafka has given to a member, until it knows where to begin them."""

import math
import queue
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from functools import partial

from eventbus.brokers.base import BrokerError
from eventbus.brokers.forks import in_background
from eventbus.brokers.kafka.commits import Committer, Refusals
from eventbus.brokers.kafka.errors import KafkaUnreachable
from eventbus.brokers.kafka.starts import (
    LookUp,
    LookUpResult,
    PartitionStart,
    StartOffsets,
    report_added,
)
from eventbus.brokers.kafka.topic_watcher import TopicWatcher
from eventbus.core.records import Partition

_RETRY_SECONDS = 0.5
# After this, another member may have committed the partitions that a look-up found without one.
_STALE_AFTER = 2.0


class WaitingPartitions:
    """Runs look-ups on other threads, so that `poll` goes on serving the other partitions."""

    def __init__(self, starts: StartOffsets, watcher: TopicWatcher) -> None:
        self._starts = starts
        self._watcher = watcher
        self._group = starts.membership.group
        self._look_ups: dict[Partition, object] = {}
        """The look-up that counts for each partition: one from before a revoke does not."""
        self._running: list[Future[None]] = []
        self._results: queue.SimpleQueue[tuple[object, LookUpResult]] = queue.SimpleQueue()
        self._to_retry: set[Partition] = set()
        self._retry_at = math.inf
        self._failed: set[Partition] = set()

    def __bool__(self) -> bool:
        return bool(self._look_ups or self._to_retry)

    @property
    def is_looking_up(self) -> bool:
        return bool(self._look_ups)

    def add(self, partitions: Collection[Partition]) -> None:
        if partitions:
            token = object()
            self._look_ups |= dict.fromkeys(partitions, token)
            look_up = partial(self._look_up, token, sorted(partitions))
            self._running.append(in_background("kafka-look-up", look_up))

    def remove(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            self._look_ups.pop(partition, None)
            self._to_retry.discard(partition)
            self._failed.discard(partition)

    def take_ready(self, commit: Committer, owned: Collection[Partition]) -> list[PartitionStart]:
        """The partitions that can begin now. Each one's offset is the group's commit by then."""
        for finished in [each for each in self._running if each.done()]:
            self._running.remove(finished)
            finished.result()  # Only a bug ends a look-up with an exception, and poll raises it.
        if time.monotonic() >= self._retry_at:
            again, self._to_retry, self._retry_at = self._to_retry, set(), math.inf
            self.add(again)
        ready: list[PartitionStart] = []
        while not self._results.empty():
            taken = {*owned, *(start.assignment.partition for start in ready)}
            ready += self._settle(*self._results.get(), commit, taken)
        if ready and not self._failed:
            self._watcher.troubles.end(f"group {self._group}", f"{self._group} is consuming now.")
        return ready

    def _look_up(self, token: object, partitions: list[Partition]) -> None:
        unsettled = set(partitions)
        try:
            for result in LookUp(self._starts, partitions).run():
                unsettled -= {*result.starts, *result.failures}
                self._results.put((token, result))
        except BrokerError as error:
            self._results.put((token, LookUpResult(failures=dict.fromkeys(unsettled, error))))

    def _settle(
        self, token: object, result: LookUpResult, commit: Committer, owned: Collection[Partition]
    ) -> list[PartitionStart]:
        settled = {*result.starts, *result.failures}
        current = {each for each in settled if self._look_ups.get(each) is token}
        if not current:
            return []
        is_stale = time.monotonic() > result.made_at + _STALE_AFTER
        moves_other_members = bool(result.moves.keys() - settled)
        if (result.moves and current != settled) or (is_stale and moves_other_members):
            self.add(current)
            return []
        refused = commit({p: move for p, move in result.moves.items() if p not in owned})
        failures = {p: why for p, why in (result.failures | refused).items() if p in current}
        ready = {p: result.starts[p] for p in sorted(current) if p not in failures}
        self.remove(ready)
        self._retry_later(failures, is_idle=not (owned or ready))
        for start in ready.values():
            if start.report:
                start.report()
        report_added(self._group, ready.keys() & result.added)
        return list(ready.values())

    def _retry_later(self, failures: Refusals, is_idle: bool) -> None:
        for partition, error in sorted(failures.items()):
            if isinstance(error, KafkaUnreachable):
                self._watcher.check_now()
            # One failure is ordinary, while a group forms or a new topic finds its leaders.
            elif partition in self._failed:
                what = "start" if is_idle else f"start {partition}"
                line = f"{self._group} cannot {what} yet. {error} Retrying."
                self._watcher.troubles.begin(f"group {self._group}", line)
            del self._look_ups[partition]
            self._failed.add(partition)
            self._to_retry.add(partition)
            self._retry_at = min(self._retry_at, time.monotonic() + _RETRY_SECONDS)
