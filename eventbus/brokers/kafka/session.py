"""How long a member of a Kafka group can be sure that it has not been evicted.

The client does not say when a heartbeat was answered. But Kafka accepts a commit only from a
current member, so an accepted commit proves membership as of the moment it was sent.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping

from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.settings import ClientSettings
from eventbus.brokers.kafka.starts import Commit
from eventbus.core.records import Checkpoint, Partition
from eventbus.ports.broker import Assignment, BrokerError
from eventbus.ports.clock import TRUSTED_SHARE, uptime

_RENEWALS = 5
"""In the time that one proof lasts."""
_RETRY_SECONDS = 0.05
_DESCRIBE_TIMEOUT = 2.0
# For a broker that does not show its own. Unless it is told to, Kafka allows no less than 45 s.
_ASSUMED = {"session.timeout.ms": 10_000, "heartbeat.interval.ms": 1000}


class GroupSession:
    """The consumer tells it of polls, commits and assignments, all on one thread."""

    def __init__(self, settings: ClientSettings, admin: KafkaAdmin, group: str) -> None:
        self._settings = settings
        self._admin = admin
        self._group = group
        self._poll_lasts = TRUSTED_SHARE * settings.max_poll_interval
        self._commits: dict[Partition, Checkpoint] = {}
        """What the broker holds for each owned partition."""
        self._polled_at = uptime()
        self._proved_at = self._assigned_at = self._retry_at = self._told = -math.inf

    def polled(self) -> None:
        self._polled_at = uptime()

    def add(self, assignments: Iterable[Assignment]) -> None:
        for each in assignments:
            self._commits[each.partition] = Checkpoint(each.offset, each.metadata)
        # A process that was frozen may be given an assignment that has long since ended.
        self._assigned_at, self._told = uptime(), -math.inf

    def remove(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            self._commits.pop(partition, None)

    def accepted(self, checkpoints: Mapping[Partition, Checkpoint], sent_at: float) -> None:
        if checkpoints:
            self._proved_at = sent_at
        for partition in checkpoints.keys() & self._commits.keys():
            self._commits[partition] = checkpoints[partition]

    def confirm(self, commit: Commit) -> dict[Partition, float]:
        """See `Consumer.confirm_ownership`. With nothing new to commit, it repeats a commit."""
        if not self._commits:
            return {}
        renew_every = min(self._commit_lasts, self._poll_lasts) / _RENEWALS
        is_due = self._proved_at < max(self._assigned_at, uptime() - renew_every)
        if is_due and uptime() >= self._retry_at:
            partition = next(iter(self._commits))
            if commit({partition: self._commits[partition]}):
                # Its topic may have been deleted, so another partition is tried next.
                self._commits[partition] = self._commits.pop(partition)
                self._retry_at = uptime() + _RETRY_SECONDS
        if self._proved_at < self._assigned_at:
            return {}
        # A member that stops polling leaves its group by itself.
        until = min(self._proved_at + self._commit_lasts, self._polled_at + self._poll_lasts)
        if until < self._told + renew_every / 2:
            return {}
        self._told = until
        return dict.fromkeys(self._commits, until)

    @functools.cached_property
    def _commit_lasts(self) -> float:
        """The session counts from the last heartbeat, which may be an interval before a commit."""
        timing = _ASSUMED | self._settings.consumer(self._group)
        if not self._settings.classic:
            # Under group.protocol=consumer, the broker decides.
            with contextlib.suppress(BrokerError):
                found = self._admin.group_settings(self._group, _DESCRIBE_TIMEOUT)
                timing |= {name.removeprefix("consumer."): ms for name, ms in found.items() if ms}
        session, heartbeat = int(timing["session.timeout.ms"]), int(timing["heartbeat.interval.ms"])
        return TRUSTED_SHARE * max(session - heartbeat, session / 2) / 1000
