"""Reads groups' commits, through a member's own client where this process has one.

It takes a consumer of the group. The admin client's request for commits crashes the process when a
broker answers "not coordinator", as one does just after it starts: librdkafka issue 5040.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from confluent_kafka import Consumer, KafkaException, TopicPartition

from eventbus.brokers.forks import in_background
from eventbus.brokers.kafka.commits import Commit
from eventbus.brokers.kafka.errors import checked
from eventbus.brokers.kafka.private_api import CAN_SHARE_CONSUMER, call_as, member_epoch
from eventbus.core.records import Partition

_MEMBER_TIMEOUT = 0.5
_OUTSIDER_KEPT_FOR = 60.0


class MemberReader:
    """Lets other threads read commits through a member's client, while the member polls."""

    def __init__(self, client: Consumer) -> None:
        self.polling_thread = threading.get_ident()
        self._client: Consumer | None = client
        self._lock = threading.Lock()

    def read(self, asked: list[TopicPartition], timeout: float) -> list[TopicPartition] | None:
        """None if it has no answer in time: in a rebalance, a request waits behind the join."""

        def ask(client: Consumer) -> list[TopicPartition] | None:
            return client.committed(asked, timeout / 2) if member_epoch(client) > 0 else None

        if not (CAN_SHARE_CONSUMER and self._lock.acquire(timeout=timeout / 2)):
            return None
        try:
            client = self._client
            return None if client is None else call_as(self.polling_thread, lambda: ask(client))
        except KafkaException:
            return None
        finally:
            self._lock.release()

    def close(self) -> None:
        """Waits for a read that is under way. The client may then be closed."""
        with self._lock:
            self._client = None


class CommitReaders:
    """Thread-safe. For a group with no member here, it keeps an outsider, which never joins."""

    def __init__(self, make_outsider: Callable[[str], Consumer]) -> None:
        self._make_outsider = make_outsider
        self._members: dict[MemberReader, str] = {}
        self._outsiders: dict[str, tuple[Consumer, float]] = {}
        """Each with the time of its last use."""
        self._lock = threading.Lock()

    def add_member(self, group: str, member: MemberReader) -> None:
        with self._lock:
            self._members[member] = group
            self._drop_outsiders([group])

    def remove_member(self, member: MemberReader) -> None:
        with self._lock:
            del self._members[member]

    def prepare(self, groups: Iterable[str]) -> None:
        """Makes their outsiders now, so that all look for their coordinators at the same time."""
        for group in groups:
            if not self._member_of(group):
                self._outsider(group)

    def read(
        self, group: str, partitions: Sequence[Partition], timeout: float
    ) -> dict[Partition, Commit]:
        """Leaves out partitions without a commit. Raises `KafkaException`."""
        asked, deadline = [TopicPartition(*each) for each in partitions], time.monotonic() + timeout
        member = self._member_of(group)
        answers = member.read(asked, min(2 * _MEMBER_TIMEOUT, timeout)) if member else None
        if answers is None:
            outsider = self._outsider(group)
            try:
                answers = outsider.committed(asked, max(deadline - time.monotonic(), 0.01))
            finally:
                # Callbacks run only in a poll, and they bring the cause of a failure.
                outsider.poll(0)
                if self._member_of(group):
                    with self._lock:
                        self._drop_outsiders([group])
        return {
            Partition(each.topic, each.partition): Commit(
                each.offset, each.metadata or "", each.leader_epoch
            )
            for each in checked(answers)
            if each.offset >= 0
        }

    def _member_of(self, group: str) -> MemberReader | None:
        with self._lock:
            unused_since = time.monotonic() - _OUTSIDER_KEPT_FOR
            self._drop_outsiders([g for g, (_, at) in self._outsiders.items() if at < unused_since])
            return next((each for each, its in self._members.items() if its == group), None)

    def _outsider(self, group: str) -> Consumer:
        with self._lock:
            outsider, _ = self._outsiders.get(group, (None, 0.0))
        if outsider is None:
            # Not under the lock, since making a client may wait for a token.
            outsider = self._make_outsider(group)
        with self._lock:
            self._outsiders[group] = outsider, time.monotonic()
        return outsider

    def _drop_outsiders(self, groups: Iterable[str]) -> None:
        """Another thread may be reading, so each ends with its last reference. That can block."""
        if dropped := [self._outsiders.pop(each) for each in groups if each in self._outsiders]:
            in_background("kafka-close", dropped.clear)
