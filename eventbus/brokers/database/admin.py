"""Looking at the log, and changing its topics and groups."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from eventbus.brokers.base import BrokerError, GroupPosition, OffsetRange, TopicSpec
from eventbus.brokers.database import catalog, records
from eventbus.brokers.database.groups import commits_in, evict_expired, members_of
from eventbus.brokers.database.log import LockedLog, change_log, refusal
from eventbus.brokers.database.pool import ConnectionPool, LogConnection, listed
from eventbus.brokers.offsets import position
from eventbus.core.records import Checkpoint, Partition, Record
from eventbus.database.inserts import upsert
from eventbus.models import Log, LogCommit
from eventbus.models.log import log_key

_OFFSETS_A_READ = 1000


@dataclass(frozen=True)
class LiveMember:
    group: str
    holder: str
    """Its host and process id."""


class DatabaseAdmin:
    """Besides `Admin`, it can list all that the log holds, forget a group, and mark a move."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool

    def offset_ranges(self, topics: Sequence[str], timeout: float) -> dict[Partition, OffsetRange]:
        return self._pool.read(lambda db: catalog.offset_ranges(db, topics), timeout)

    def positions(self, groups: Mapping[str, Sequence[str]], timeout: float) -> list[GroupPosition]:
        def read(db: LogConnection) -> list[GroupPosition]:
            # The commits first, so that none is past the end that is read after it.
            rows = db.rows(
                "SELECT l.version, l.moved_to, c.group_id, c.partition_id, c.log_offset "
                "FROM eventbus_log l LEFT JOIN eventbus_logcommit c "
                f"ON c.group_id IN {listed(map(log_key, groups))}"
            )
            if rows and (error := refusal(db.alias, *rows[0][:2])):
                raise error
            commits = {(group_id, id): offset for *_, group_id, id, offset in rows}
            ranges = catalog.offset_ranges(db, {name for each in groups.values() for name in each})
            found = []
            for group, names in groups.items():
                group_id = log_key(group)
                for partition, span in ranges.items():
                    if partition.topic in names:
                        committed = commits.get((group_id, records.partition_id(partition)))
                        found.append(position(group, partition, span, committed))
            return found

        return self._pool.read(read, timeout)

    def offsets_at(
        self, partitions: Sequence[Partition], time: datetime, timeout: float
    ) -> dict[Partition, int]:
        def read(db: LogConnection) -> dict[Partition, int]:
            ranges = catalog.offset_ranges(db, {each.topic for each in partitions})
            at = records.milliseconds(time)
            return {p: records.offset_at(db, p, ranges[p], at) for p in partitions if p in ranges}

        return self._pool.read(read, timeout)

    def read(self, ranges: Mapping[Partition, OffsetRange], timeout: float) -> list[Record]:
        def read(db: LogConnection) -> list[Record]:
            found = []
            for partition, span in sorted(ranges.items()):
                held, offset = records.locate(db, partition, span.start)
                offset, end = max(offset, held.start), min(span.end, held.end)
                while offset < end:
                    part = OffsetRange(offset, min(offset + _OFFSETS_A_READ, end))
                    batch = records.read(db, {partition: part})[partition]
                    found += batch
                    offset = (
                        batch[-1].offset + 1 if batch else records.locate(db, partition, offset)[1]
                    )
            return found

        return self._pool.read(read, timeout)

    def set_offsets(self, group: str, offsets: Mapping[Partition, int], timeout: float) -> None:
        def move(log: LockedLog) -> None:
            evict_expired(log)
            if members_of(log.db, group).exists():
                raise BrokerError(f"{group} has members. Stop its consumers first.")
            ranges = catalog.offset_ranges(log.db, {each.topic for each in offsets})
            if unknown := offsets.keys() - ranges.keys():
                raise BrokerError(f"{min(unknown)} does not exist.")
            # A group has a commit in every partition of a topic, or in none.
            begun = commits_in(log.db, group, ranges)
            starts = {each: span.start for each, span in ranges.items() if each not in begun}
            commits = [catalog.new_commit(group, *item) for item in {**starts, **offsets}.items()]
            upsert(LogCommit, commits, log.db.alias)

        change_log(self._pool, move, timeout)

    def describe_topics(self, topics: Sequence[str], timeout: float) -> dict[str, TopicSpec]:
        return self._pool.read(lambda db: catalog.describe(db, topics), timeout)

    def create_topic(self, spec: TopicSpec, timeout: float) -> None:
        def create(log: LockedLog) -> None:
            if catalog.offset_ranges(log.db, [spec.name]):
                raise BrokerError(f'The topic "{spec.name}" already exists.')
            catalog.declare(log, spec)

        change_log(self._pool, create, timeout)

    def alter_topic(self, spec: TopicSpec, timeout: float) -> None:
        def alter(log: LockedLog) -> None:
            if not catalog.offset_ranges(log.db, [spec.name]):
                raise BrokerError(f'The topic "{spec.name}" does not exist.')
            catalog.declare(log, spec)

        change_log(self._pool, alter, timeout)

    def topic_names(self, timeout: float) -> list[str]:
        rows = self._pool.read(lambda db: db.rows("SELECT name FROM eventbus_logtopic"), timeout)
        return sorted(name for (name,) in rows)

    def commits(self, timeout: float) -> dict[str, dict[Partition, Checkpoint]]:
        """Every group's commits, with their metadata."""
        return self._pool.read(_all_commits, timeout)

    def members(self, timeout: float) -> list[LiveMember]:
        """The consumers of every group whose sessions have not expired."""
        return self._pool.read(_live_members, timeout)

    def forget(self, group: str, keep: Collection[str], timeout: float) -> list[str]:
        """Deletes the group's commits, except in `keep` and in the topics that its members read.

        Returns the topics in which it no longer holds records back.
        """

        def forget(log: LockedLog) -> list[str]:
            evict_expired(log)
            kept = set(keep).union(*(each.topics for each in members_of(log.db, group)))
            gone = [p for p in _all_commits(log.db).get(group, {}) if p.topic not in kept]
            ids = listed(log_key(group, *partition) for partition in gone)
            log.db.change(f"DELETE FROM eventbus_logcommit WHERE id IN {ids}")
            return sorted({partition.topic for partition in gone})

        return change_log(self._pool, forget, timeout, even_if_moved=True)

    def require_usable(self, timeout: float) -> None:
        """Raises `LogUnusable` if the log has moved, or has a newer format."""
        self.positions({}, timeout)

    def moved_to(self, timeout: float) -> str:
        """The URL that `mark_moved` has stored, or an empty string."""
        rows = self._pool.read(lambda db: db.rows("SELECT moved_to FROM eventbus_log"), timeout)
        return str(rows[0][0]) if rows else ""

    def mark_moved(self, url: str, timeout: float) -> None:
        """Once this returns, nothing is appended or consumed here, and no lag is reported.

        It raises `BrokerError` while any group has a member. An empty `url` takes the mark away.
        """
        scheme, separator, rest = url.partition("://")
        without_secrets = scheme + separator + rest.rpartition("@")[2].partition("?")[0]

        def mark(log: LockedLog) -> None:
            evict_expired(log)
            if url and (members := _live_members(log.db)):
                first = members[0]
                raise BrokerError(
                    f"{first.group} is being consumed by {first.holder}. Stop it first."
                )
            Log.objects.using(log.db.alias).update(moved_to=without_secrets)

        change_log(self._pool, mark, timeout, even_if_moved=True)


def _all_commits(db: LogConnection) -> dict[str, dict[Partition, Checkpoint]]:
    rows = db.rows(
        "SELECT c.group_name, t.name, p.number, c.log_offset, c.metadata FROM eventbus_logcommit c "
        "JOIN eventbus_logpartition p ON p.id = c.partition_id "
        "JOIN eventbus_logtopic t ON t.id = p.topic_id"
    )
    found: dict[str, dict[Partition, Checkpoint]] = {}
    for group, topic, number, offset, metadata in sorted(rows):
        found.setdefault(group, {})[Partition(topic, number)] = Checkpoint(offset, metadata)
    return found


def _live_members(db: LogConnection) -> list[LiveMember]:
    query = f"SELECT group_name, holder FROM eventbus_logmember WHERE expires_at >= {db.now}"
    return [LiveMember(*row) for row in sorted(db.rows(query))]
