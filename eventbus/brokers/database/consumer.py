"""One member of a group, which reads its partitions from the log."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from eventbus.brokers.base import (
    Assignment,
    BrokerError,
    BrokerUnavailable,
    Capabilities,
    FetchResult,
    Membership,
    MetadataTooLarge,
    OffsetRange,
    RebalanceListener,
)
from eventbus.brokers.database import catalog, groups, records
from eventbus.brokers.database.log import LockedLog, change_log
from eventbus.brokers.database.poller import Poller, Session
from eventbus.brokers.database.pool import ConnectionPool, LogConnection
from eventbus.brokers.offsets import report_jump, resume_at
from eventbus.clock import uptime
from eventbus.conf import Connection
from eventbus.core.records import Checkpoint, Partition, Record
from eventbus.troubles import Troubles

logger = logging.getLogger("eventbus.database")

_RECORDS_A_POLL = 1000
_RETRY_AFTER = 0.25


@dataclass
class _FetchPosition:
    """How far an owned partition has been read."""

    id: int
    position: int
    end: int
    polled_end: int | None = None
    """What the poller last said of the end. Only a change in it is news."""
    told_end: int | None = None
    last_read: tuple[int, int] | None = None
    """The offset and the time of the last record that was returned."""
    is_paused: bool = False
    confirmed_until: float = -math.inf


class DatabaseConsumer:
    """Queries only when the poller has news for it."""

    def __init__(
        self,
        pool: ConnectionPool,
        poller: Poller,
        connection: Connection,
        membership: Membership,
        listener: RebalanceListener,
        session_timeout: int,
    ) -> None:
        self._pool = pool
        self._poller = poller
        self._connection = connection
        self._membership = membership
        self._group = membership.group
        self._listener = listener
        self._wake = threading.Event()
        self._session = Session(membership.topics, session_timeout, self._wake)
        self._cursors: dict[Partition, _FetchPosition] = {}
        """In the order of their turns."""
        self._troubles = Troubles(logger)
        self._pid = os.getpid()
        self._checked_connects = -1
        self._joined_at = 0
        self._retry_at = 0.0
        self._has_joined = self._has_announced = self._is_closed = self._is_woken = False
        self._noticed_proof = -math.inf
        self._was_rolled_back = False
        """The database has lost records that were read, as in a failover to a late replica."""
        pool.add_user(self)

    def poll(self, timeout: float) -> list[FetchResult]:
        if self._is_closed:
            raise BrokerError(f"This consumer of {self._group} is closed.")
        deadline = time.monotonic() + timeout
        while True:
            self._wake.clear()
            self._session.used_at = uptime()
            if self._session.refusal is not None:
                raise self._session.refusal
            if time.monotonic() >= self._retry_at and (fetched := self._attempt()) is not None:
                return fetched
            now = time.monotonic()
            if self._has_new_proof() or self._is_woken or now >= deadline:
                self._is_woken = False
                return []
            until = min(deadline, self._retry_at) if now < self._retry_at else deadline
            self._wake.wait(until - now)

    def wake(self) -> None:
        self._is_woken = True
        self._wake.set()

    def commit(self, checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, BrokerError]:
        refused: dict[Partition, BrokerError] = {}
        limit = Capabilities.commit_metadata
        for partition, point in checkpoints.items():
            if partition not in self._cursors:
                refused[partition] = self._not_owned(partition)
            elif len(point.metadata) > limit:
                refused[partition] = MetadataTooLarge(
                    f"A commit carries at most {limit} characters."
                )
        wanted = {each: point for each, point in checkpoints.items() if each not in refused}

        def store(db: LogConnection) -> Sequence[Partition]:
            if not self._is_history_intact(db):
                return list(wanted)
            return groups.commit(db, self._group, self._session.member_id, wanted)

        try:
            stale = self._pool.write(store) if wanted else []
        except BrokerUnavailable as error:
            return refused | dict.fromkeys(wanted, error)
        if stale:
            self._session.must_rebalance = True
        return refused | {partition: self._not_owned(partition) for partition in stale}

    def confirm_ownership(self) -> dict[Partition, float]:
        self._session.used_at = uptime()
        until = self._session.confirmed_until
        if self._was_rolled_back:
            return {}
        renewed = [p for p, cursor in self._cursors.items() if cursor.confirmed_until < until]
        for partition in renewed:
            self._cursors[partition].confirmed_until = until
        return dict.fromkeys(renewed, until)

    def pause(self, partition: Partition) -> None:
        if cursor := self._cursors.get(partition):
            cursor.is_paused = True

    def resume(self, partition: Partition) -> None:
        if cursor := self._cursors.get(partition):
            cursor.is_paused = False

    def seek(self, partition: Partition, offset: int) -> None:
        if cursor := self._cursors.get(partition):
            cursor.position, cursor.told_end = offset, None

    def close(self) -> None:
        # In a forked child, the membership is the parent's.
        if self._is_closed or os.getpid() != self._pid:
            return
        self._is_closed = True
        try:
            self._revoke(list(self._cursors), lost=False)
        finally:
            self._poller.remove(self._session)
            if self._has_joined:
                # If this fails, the member expires.
                with contextlib.suppress(BrokerError):
                    self._leave()
            self._pool.remove_user(self)

    def _has_new_proof(self) -> bool:
        noticed, self._noticed_proof = self._noticed_proof, self._session.confirmed_until
        is_new = self._noticed_proof > noticed
        if is_new and not self._has_announced:
            # The other members may have had a heartbeat too.
            self._session.must_rebalance = True
        return is_new

    def _not_owned(self, partition: Partition) -> BrokerError:
        return BrokerError(f"This member of {self._group} does not own {partition}.")

    def _attempt(self) -> list[FetchResult] | None:
        """None if there is nothing to tell the caller."""
        try:
            if self._session.must_rebalance and self._rebalance():
                return []
            return self._fetch()
        except BrokerUnavailable as error:
            self._retry_at = time.monotonic() + _RETRY_AFTER
            line = f"{self._group} is waiting. {str(error).rstrip('.')}. Retrying."
            self._troubles.begin("log", line)
            return None

    # The group

    def _rebalance(self) -> bool:
        """Joins, gives up and claims as needed. Returns whether the listener was told anything."""
        before = (self._has_announced, set(self._cursors))
        self._session.must_rebalance = False
        try:
            self._follow_the_group()
        except BrokerUnavailable:
            self._session.must_rebalance = True
            raise
        self._troubles.end("log", f"{self._group} can use the log again.")
        return before != (self._has_announced, set(self._cursors))

    def _follow_the_group(self) -> None:
        if not self._has_joined:
            self._join()
        if self._session.must_evict:
            self._session.must_evict = False
            change_log(self._pool, groups.evict_expired)
        member_id, fresh = self._session.member_id, set[Partition]()
        seen = self._view()
        if self._was_rolled_back or not seen.is_member:
            self._start_again()
            return
        self._revoke([each for each in self._cursors if each not in seen.owned], lost=True)
        surplus, wanted = seen.changes()
        self._revoke([each for each in surplus if each in self._cursors], lost=False)

        def exchange(log: LockedLog) -> None:
            groups.release(log, self._group, member_id, surplus)
            fresh.update(groups.claim(log, self._membership, member_id))

        if surplus or wanted:
            change_log(self._pool, exchange)
            seen = self._view()
        self._assign([each for each in seen.owned if each not in self._cursors], seen, fresh)

    def _join(self) -> None:
        session, asked_at = self._session, uptime()

        def join(log: LockedLog) -> int:
            catalog.ensure(log, self._connection, self._membership.topics)
            groups.join(log, self._membership, session.member_id, session.timeout)
            return log.locked_at

        self._joined_at = change_log(self._pool, join)
        session.confirm(asked_at)
        self._has_joined = True
        self._poller.add(session)

    def _leave(self) -> None:
        leave = partial(groups.leave, member_id=self._session.member_id)
        change_log(self._pool, leave, even_if_moved=True)

    def _start_again(self) -> None:
        """Loses every partition. The next rebalance joins as a new member."""
        self._revoke(list(self._cursors), lost=True)
        self._leave()
        self._poller.remove(self._session)
        self._session = Session(self._membership.topics, self._session.timeout, self._wake)
        self._has_joined = self._was_rolled_back = False
        self._wake.set()

    def _view(self) -> groups.GroupView:
        def view(db: LogConnection) -> groups.GroupView:
            self._is_history_intact(db)
            return groups.view(db, self._membership, self._session.member_id)

        return self._pool.read(view)

    def _assign(
        self, partitions: Sequence[Partition], seen: groups.GroupView, fresh: set[Partition]
    ) -> None:
        assignments = [
            Assignment(
                partition=each,
                offset=resume_at(seen.commits[each].log_offset, seen.ranges[each]),
                metadata=seen.commits[each].metadata,
                end=seen.ranges[each].end,
                fresh=each in fresh,
            )
            for each in partitions
        ]
        moved = {
            each.partition: Checkpoint(each.offset)
            for each in assignments
            if each.offset != seen.commits[each.partition].log_offset
        }
        if moved:
            self._pool.write(lambda db: groups.commit(db, self._group, seen.member_id, moved))
        for each in assignments:
            partition = each.partition
            report_jump(
                logger, self._group, partition, seen.commits[partition].log_offset, each.offset
            )
            self._cursors[partition] = _FetchPosition(
                records.partition_id(partition), each.offset, each.end
            )
        if assignments or not (self._has_announced or seen.has_silent_members(self._joined_at)):
            self._has_announced = True
            self._listener.assigned(assignments)

    def _revoke(self, partitions: Sequence[Partition], *, lost: bool) -> None:
        if not partitions:
            return
        try:
            self._listener.revoked(partitions, lost=lost)
        finally:
            for partition in partitions:
                del self._cursors[partition]

    # Fetching

    def _fetch(self) -> list[FetchResult] | None:
        ready = self._ready()[: records.MOST_RANGES]
        if not ready:
            return None
        behind = {p: cursor for p in ready if (cursor := self._cursors[p]).position != cursor.end}
        found = self._pool.read(partial(self._read, behind)) if behind else {}
        if self._was_rolled_back:
            return []
        if behind:
            self._troubles.end("log", f"{self._group} can use the log again.")
        fetched = []
        for partition in ready:
            cursor = self._cursors[partition] = self._cursors.pop(partition)
            if batch := found.get(partition, []):
                cursor.position = batch[-1].offset + 1
                cursor.last_read = (batch[-1].offset, batch[-1].timestamp)
            if cursor.position == cursor.end:
                cursor.told_end = cursor.end
                fetched.append(FetchResult(partition, batch, cursor.end))
            elif batch:
                fetched.append(FetchResult(partition, batch))
        if not fetched:
            # It has only moved past a gap.
            self._wake.set()
        return fetched or None

    def _ready(self) -> list[Partition]:
        ready = []
        for partition, cursor in self._cursors.items():
            polled = self._poller.ends.get(cursor.id)
            if polled is not None and polled != cursor.polled_end:
                cursor.polled_end, cursor.end = polled, max(cursor.end, polled)
            if not (cursor.is_paused or cursor.position == cursor.end == cursor.told_end):
                ready.append(partition)
        return ready

    def _read(
        self, cursors: Mapping[Partition, _FetchPosition], db: LogConnection
    ) -> dict[Partition, list[Record]]:
        if not self._is_history_intact(db):
            return {}
        share = _RECORDS_A_POLL // len(cursors)
        ranges = {
            partition: OffsetRange(cursor.position, min(cursor.position + share, cursor.end))
            for partition, cursor in cursors.items()
        }
        found = records.read(db, ranges)
        for partition, cursor in cursors.items():
            if not found[partition] or found[partition][0].offset != cursor.position:
                del found[partition]
                self._pass_gap(db, partition, cursor)
        return found

    def _pass_gap(self, db: LogConnection, partition: Partition, cursor: _FetchPosition) -> None:
        """Moves to the next record. A gap is compaction's, unless it is outside the log."""
        span, following = records.locate(db, partition, cursor.position)
        inside = resume_at(cursor.position, span)
        report_jump(logger, self._group, partition, cursor.position, inside)
        cursor.position = following if inside == cursor.position else inside
        cursor.end = span.end

    def _is_history_intact(self, db: LogConnection) -> bool:
        """After each new connection, checks that the last records read are still the log's.

        If they are not, their offsets will be given to other records, which we would skip.
        """
        connects = self._pool.connects
        if connects == self._checked_connects or self._was_rolled_back:
            return not self._was_rolled_back
        read = {p: cursor.last_read for p, cursor in self._cursors.items() if cursor.last_read}
        if read and not records.are_unchanged(db, read):
            logger.error(
                'The database "%s" has lost records that %s had read, as after a failover or a '
                "restore. It goes on from its stored commits.",
                db.alias,
                self._group,
            )
            self._was_rolled_back = self._session.must_rebalance = True
        self._checked_connects = connects
        return not self._was_rolled_back
