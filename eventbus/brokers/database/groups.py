"""Who is in a group, who owns each partition, and what they have committed.

There is no leader. Each member works out its own share, gives up what it has too much of, and
claims only partitions that have no owner. A partition loses its owner only when that member lets
it go, or when the member's row is deleted because it has expired.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models import QuerySet
from django.db.models.expressions import RawSQL

from eventbus.brokers.base import Membership, OffsetRange, Start
from eventbus.brokers.database import catalog, records
from eventbus.brokers.database.log import LockedLog
from eventbus.brokers.database.pool import LogConnection, listed
from eventbus.core.records import Checkpoint, Partition
from eventbus.database.inserts import insert
from eventbus.models import LogCommit, LogMember
from eventbus.models.base import this_process
from eventbus.models.log import log_key

_COMMITS_A_STATEMENT = 200


@dataclass(frozen=True)
class GroupView:
    """A group as one of its members sees it, in that member's topics."""

    member_id: int
    members: Sequence[LogMember]
    """Oldest first."""
    ranges: Mapping[Partition, OffsetRange]
    commits: Mapping[Partition, LogCommit]

    @property
    def is_member(self) -> bool:
        return any(member.id == self.member_id for member in self.members)

    @property
    def owned(self) -> list[Partition]:
        return [each for each, commit in self.commits.items() if commit.owner == self.member_id]

    def has_silent_members(self, since: int) -> bool:
        """Whether another member has had no heartbeat since then, and so may be dead.

        A new member does not yet say that it gets nothing, or `--until-idle` would end too soon.
        """
        others = (member for member in self.members if member.id != self.member_id)
        return any(member.expires_at - member.session < since for member in others)

    def changes(self) -> tuple[list[Partition], list[Partition]]:
        """The partitions that this member should give up, and those that it should claim."""
        surplus, wanted = [], []
        for topic, count in catalog.partition_counts(self.ranges).items():
            readers = [member.id for member in self.members if topic in member.topics]
            share = count // len(readers) + (readers.index(self.member_id) < count % len(readers))
            owned = [each for each in self.owned if each.topic == topic]
            free = [each for each in self.ranges if each.topic == topic and self._is_free(each)]
            surplus += owned[share:]
            wanted += free[: max(share - len(owned), 0)]
        return surplus, wanted

    def _is_free(self, partition: Partition) -> bool:
        return partition not in self.commits or self.commits[partition].owner is None


def view(db: LogConnection, membership: Membership, member_id: int) -> GroupView:
    ranges = catalog.offset_ranges(db, membership.topics)
    commits = commits_in(db, membership.group, ranges)
    members = list(members_of(db, membership.group).order_by("joined"))
    return GroupView(member_id, members, ranges, commits)


def members_of(db: LogConnection, group: str) -> QuerySet[LogMember]:
    return LogMember.objects.using(db.alias).filter(group_id=log_key(group))


def commits_in(
    db: LogConnection, group: str, partitions: Collection[Partition]
) -> dict[Partition, LogCommit]:
    rows = LogCommit.objects.using(db.alias).filter(group_id=log_key(group))
    found = {row.partition_id: row for row in rows}
    return {p: found[id] for p in partitions if (id := records.partition_id(p)) in found}


def join(log: LockedLog, membership: Membership, member_id: int, session: int) -> None:
    members = members_of(log.db, membership.group)
    expires_at = RawSQL(f"{log.db.now} + {session:d}", [])
    if not members.filter(id=member_id).update(expires_at=expires_at):
        members.create(
            id=member_id,
            group_id=log_key(membership.group),
            group_name=membership.group,
            topics=list(membership.topics),
            holder=this_process(),
            joined=log.sequence,
            session=session,
            expires_at=expires_at,
        )
    log.regroup()


def leave(log: LockedLog, member_id: int) -> None:
    log.db.change(f"DELETE FROM eventbus_logmember WHERE id = {member_id:d}")
    _free_orphans(log)


def evict_expired(log: LockedLog) -> None:
    """The delete and a heartbeat lock the same row, so only one of them succeeds."""
    if log.db.change(f"DELETE FROM eventbus_logmember WHERE expires_at < {log.db.now}"):
        _free_orphans(log)


def _free_orphans(log: LockedLog) -> None:
    orphans = log.db.rows(
        "SELECT id FROM eventbus_logcommit "
        "WHERE owner IS NOT NULL AND owner NOT IN (SELECT id FROM eventbus_logmember)"
    )
    _set_owner(log, [id for (id,) in orphans], None)


def heartbeat(db: LogConnection, member_ids: Collection[int]) -> Collection[int]:
    """Renews the members in one statement. Returns those that have not been evicted."""
    where = f"WHERE id IN {listed(member_ids)}"
    renewed = db.change(f"UPDATE eventbus_logmember SET expires_at = {db.now} + session {where}")
    if renewed == len(member_ids):
        return member_ids
    return {id for (id,) in db.rows(f"SELECT id FROM eventbus_logmember {where}")}


def release(log: LockedLog, group: str, member_id: int, partitions: Collection[Partition]) -> None:
    commits = commits_in(log.db, group, partitions).values()
    _set_owner(log, [commit.id for commit in commits if commit.owner == member_id], None)


def claim(log: LockedLog, membership: Membership, member_id: int) -> set[Partition]:
    """Takes what the member lacks of its share. Returns the partitions that had no commit."""
    seen = view(log.db, membership, member_id)
    if not seen.is_member:
        return set()
    group, (_, wanted) = membership.group, seen.changes()
    begun = {partition.topic for partition in seen.commits}
    fresh = {
        partition: span for partition, span in seen.ranges.items() if partition not in seen.commits
    }
    commits = []
    for partition, span in fresh.items():
        start = "earliest" if partition.topic in begun else membership.start
        commits.append(
            catalog.new_commit(group, partition, _resolve(log.db, start, partition, span))
        )
    insert(commits, log.db.alias)
    _set_owner(log, [log_key(group, *partition) for partition in wanted], member_id)
    return set(fresh)


def _resolve(db: LogConnection, start: Start, partition: Partition, span: OffsetRange) -> int:
    if isinstance(start, datetime):
        return records.offset_at(db, partition, span, records.milliseconds(start))
    return span.end if start == "latest" else span.start


def _set_owner(log: LockedLog, commit_ids: Collection[int], owner: int | None) -> None:
    statement = f"UPDATE eventbus_logcommit SET owner = %s WHERE id IN {listed(commit_ids)}"
    log.db.change(statement, [owner])
    log.regroup()


def commit(
    db: LogConnection, group: str, member_id: int, checkpoints: Mapping[Partition, Checkpoint]
) -> list[Partition]:
    """Returns the partitions that it has refused, because the member no longer owns them.

    It opens no transaction, so a process that freezes here holds no lock.
    """
    items, stored = list(checkpoints.items()), 0
    for first in range(0, len(items), _COMMITS_A_STATEMENT):
        chunk = {
            log_key(group, *p): point for p, point in items[first : first + _COMMITS_A_STATEMENT]
        }
        offsets = " ".join(f"WHEN {id:d} THEN {point.level:d}" for id, point in chunk.items())
        texts = " ".join(f"WHEN {id:d} THEN %s" for id in chunk)
        stored += db.change(
            f"UPDATE eventbus_logcommit SET log_offset = CASE id {offsets} END, "
            f"metadata = CASE id {texts} END WHERE id IN {listed(chunk)} AND owner = {member_id:d}",
            [point.metadata for point in chunk.values()],
        )
    if stored == len(items):
        return []
    commits = commits_in(db, group, checkpoints)
    return [each for each in checkpoints if each not in commits or commits[each].owner != member_id]
