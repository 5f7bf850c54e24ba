"""Makes backlogs take turns: those of a consumer's partitions, and those of a process's groups."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from eventbus.brokers.forks import PerProcess
from eventbus.brokers.kafka.messages import PartitionBatch
from eventbus.core.records import Partition

_TURN = 1.0
"""Long, since a pause throws away what has been prefetched."""
_FIRST_RECORD_WITHIN = 0.3
_RETRY_AFTER = 10.0
_LONGEST_WAIT = 1.0
"""A consumer has to go back to its commits and proofs."""
_STALLED_AFTER = 0.2


class BacklogTurns:
    """Lets one of the process's consumers at a time turn a backlog into records.

    Threads that all want the GIL get no more done than one. They would fetch far ahead of their
    handlers, and make every handler, commit and claim wait behind them all.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stalled_at = math.inf

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """Nobody waits for a turn that has stalled, as one does in a revoke's drain."""
        wait = 0 if time.monotonic() >= self._stalled_at else _LONGEST_WAIT
        if not self._lock.acquire(timeout=wait):
            yield
            return
        self._stalled_at = time.monotonic() + _STALLED_AFTER
        try:
            yield
        finally:
            self._stalled_at = math.inf
            self._lock.release()


backlog_turns = PerProcess(BacklogTurns)


class FetchTurns:
    """While a partition that is behind gets nothing, each turn's busiest one is made to rest.

    Each time that librdkafka's queue has been full, its next fetch lists the partitions in the same
    order. Kafka sends a batch that is larger than the fetch's limits only for the first of them
    that has records. So while we read more slowly than Kafka sends, the others' would never come.

    `behind` returns the partitions that have records to fetch, and that the caller has not paused.
    """

    def __init__(self, behind: Callable[[], set[Partition]]) -> None:
        self.resting: set[Partition] = set()
        """The consumer keeps these paused."""
        self._behind = behind
        self._unserved: set[Partition] = set()
        """Behind when this turn began, and given nothing since."""
        self._served: Counter[Partition] = Counter()
        self._full_at = self._ends_at = 0.0

    def polled(self, batches: Mapping[Partition, PartitionBatch], *, is_full: bool) -> None:
        """`is_full` means that the poll left messages in librdkafka's queue, or found it full."""
        for partition, batch in batches.items():
            self._served[partition] += batch.count
            self._unserved.discard(partition)
        now = time.monotonic()
        if is_full:
            self._full_at = now
        if is_full and now >= self._ends_at:
            behind = self._behind()
            if self._served and self._unserved & behind:
                self.resting.add(self._served.most_common(1)[0][0])
            else:
                self.resting.clear()
            self._begin(behind - self.resting, now, _TURN)
        elif self.resting and not is_full and not self._expects_records(now):
            self.resting.clear()
            # If nothing came, they wait for something else: a leader, or an open transaction.
            self._begin(set(), now, 0 if self._served else _RETRY_AFTER)

    def _expects_records(self, now: float) -> bool:
        return bool(self._unserved) and now < self._full_at + _FIRST_RECORD_WITHIN

    def _begin(self, unserved: set[Partition], now: float, seconds: float) -> None:
        self._unserved = unserved
        self._served.clear()
        self._ends_at = now + seconds
