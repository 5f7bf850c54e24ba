"""How long a member of a Kafka group can be sure that it has not been evicted.

The client does not say when a heartbeat was answered. But Kafka accepts a commit only from a
current member, so an accepted commit proves membership as of the moment it was sent. Under the
classic protocol it also restarts the session. Under group.protocol=consumer only a heartbeat
does, and one has gone before it on the same connection, at most an interval earlier.
"""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Future

from eventbus.brokers.base import BrokerError, Membership
from eventbus.brokers.forks import in_background
from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.commits import Commit, Committer
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.clock import TRUSTED_SHARE, uptime
from eventbus.core.records import Partition

_RENEWALS = 5
"""How often a proof is renewed in the time that it lasts."""
_RETRY_SECONDS = 0.05
_DESCRIBE_TIMEOUT = 2.0
# For a broker that does not show its own. Unless it is told to, Kafka allows no less than 45 s.
_ASSUMED = {"session.timeout.ms": 10_000, "heartbeat.interval.ms": 1000}


class GroupSession:
    """The consumer tells it of polls, commits and assignments, all on one thread."""

    def __init__(self, settings: ClientSettings, admin: KafkaAdmin, membership: Membership) -> None:
        self._settings = settings
        self._admin = admin
        self._group, self._topics = membership.group, membership.topics
        self._poll_lasts = TRUSTED_SHARE * settings.max_poll_interval
        self._commit_lasts = self._proof_seconds({}) if settings.classic else None
        self._asking: Future[None] | None = None
        self._commits: dict[Partition, Commit] = {}
        """What the broker holds for each owned partition."""
        self._polled_at = uptime()
        self._proved_at = self._assigned_at = self._retry_at = self._reported_until = -math.inf

    def polled(self, began_at: float) -> None:
        """Call it after the poll: a rebalance that the poll serves may date from the one before."""
        self._polled_at = began_at

    def learn_timeouts(self) -> None:
        """Under group.protocol=consumer the broker sets them, and may have changed them."""
        if not self._settings.classic and (self._asking is None or self._asking.done()):
            self._asking = in_background("kafka-timeouts", self._ask_for_timeouts)

    def add(self, commits: Mapping[Partition, Commit]) -> None:
        self._commits |= commits
        # A process that was frozen may be given an assignment that has long since ended.
        self._assigned_at, self._reported_until = uptime(), -math.inf

    def remove(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            self._commits.pop(partition, None)

    def accepted(self, commits: Mapping[Partition, Commit], sent_at: float) -> None:
        self._proved_at = sent_at
        for partition in commits.keys() & self._commits.keys():
            self._commits[partition] = commits[partition]

    def confirm(self, commit: Committer) -> dict[Partition, float]:
        """See `Consumer.confirm_ownership`. With nothing new to commit, it repeats a commit."""
        if not self._commits or (commit_lasts := self._commit_lasts) is None:
            return {}
        renew_every = min(commit_lasts, self._poll_lasts) / _RENEWALS
        is_due = self._proved_at < max(self._assigned_at, uptime() - renew_every)
        if is_due and uptime() >= self._retry_at:
            partition = next(iter(self._commits))
            if commit({partition: self._commits[partition]}):
                # Its topic may be deleted or not allowed, so another topic's turn comes next.
                for each in [each for each in self._commits if each.topic == partition.topic]:
                    self._commits[each] = self._commits.pop(each)
                self._retry_at = uptime() + _RETRY_SECONDS
        if self._proved_at < self._assigned_at:
            return {}
        # A member that stops polling leaves its group by itself.
        until = min(self._proved_at + commit_lasts, self._polled_at + self._poll_lasts)
        if until < self._reported_until + renew_every / 2:
            return {}
        self._reported_until = until
        return dict.fromkeys(self._commits, until)

    def _ask_for_timeouts(self) -> None:
        try:
            found = self._admin.group_settings(self._group, self._topics[0], _DESCRIBE_TIMEOUT)
        except BrokerError:
            self._commit_lasts = self._commit_lasts or self._proof_seconds({})
        else:
            timing = {name.removeprefix("consumer."): ms for name, ms in found.items()}
            self._commit_lasts = self._proof_seconds(timing)

    def _proof_seconds(self, from_broker: Mapping[str, str]) -> float:
        """The session counts from the last heartbeat, which may be an interval before a commit."""
        timing = {**_ASSUMED, **self._settings.consumer(self._group), **from_broker}
        session, heartbeat = int(timing["session.timeout.ms"]), int(timing["heartbeat.interval.ms"])
        return TRUSTED_SHARE * max(session - heartbeat, session / 2) / 1000
