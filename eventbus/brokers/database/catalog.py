"""Topics, their settings and their partitions."""

import re
from collections.abc import Iterable, Mapping

from eventbus.brokers.base import BrokerError, OffsetRange, TopicSpec
from eventbus.brokers.database.log import LockedLog
from eventbus.brokers.database.pool import LogConnection, listed
from eventbus.conf import Connection, Topic
from eventbus.core.records import Partition
from eventbus.database.inserts import insert, upsert
from eventbus.models import LogCommit, LogPartition, LogTopic
from eventbus.models.log import log_key

DEFAULTS = {
    "cleanup.policy": "delete",
    "retention.ms": str(7 * 24 * 3_600_000),
    "delete.retention.ms": str(24 * 3_600_000),
}
"""The settings that have an effect here. Any other is only stored."""
_PARTITIONS = 8
_NAME = re.compile(r"[A-Za-z0-9._-]{1,500}")
_VALID = {
    "cleanup.policy": re.compile(r"(compact|delete)(, ?(compact|delete))?"),
    "retention.ms": re.compile(r"-1|[0-9]{1,19}"),
    "delete.retention.ms": re.compile(r"[0-9]{1,19}"),
}


def offset_ranges(db: LogConnection, topics: Iterable[str]) -> dict[Partition, OffsetRange]:
    names = {log_key(name): name for name in topics}
    rows = db.rows(
        "SELECT topic_id, number, start_offset, end_offset FROM eventbus_logpartition "
        f"WHERE topic_id IN {listed(names)}"
    )
    found = {Partition(names[topic], number): OffsetRange(*span) for topic, number, *span in rows}
    return dict(sorted(found.items()))


def describe(db: LogConnection, topics: Iterable[str]) -> dict[str, TopicSpec]:
    rows = list(LogTopic.objects.using(db.alias).filter(id__in=map(log_key, topics)))
    counts = partition_counts(offset_ranges(db, [row.name for row in rows]))
    return {
        row.name: TopicSpec(
            name=row.name, partitions=counts[row.name], replication=1, config=DEFAULTS | row.config
        )
        for row in rows
    }


def partition_counts(partitions: Iterable[Partition]) -> dict[str, int]:
    return {each.topic: each.number + 1 for each in sorted(partitions)}


def declared_spec(connection: Connection, name: str) -> TopicSpec:
    """What a topic gets when it appears on first use."""
    topics = {connection.prefixed(short): topic for short, topic in connection.topics.items()}
    topic = topics.get(name, Topic())
    config = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in topic.config.items()}
    return TopicSpec(name=name, partitions=topic.partitions or _PARTITIONS, config=config)


def check(name: str, config: Mapping[str, str]) -> None:
    if not _NAME.fullmatch(name):
        raise BrokerError(f"{name[:100]!r} cannot be the name of a topic.")
    for setting, value in config.items():
        if setting in _VALID and not _VALID[setting].fullmatch(value):
            raise BrokerError(f'The topic "{name}" cannot have {setting}={value}.')


def declare(log: LockedLog, spec: TopicSpec) -> None:
    """Makes the topic, or adds to its settings and partitions."""
    check(spec.name, spec.config)
    alias, topic_id = log.db.alias, log_key(spec.name)
    old = LogTopic.objects.using(alias).filter(id=topic_id).first()
    config = {**(old.config if old else {}), **spec.config}
    upsert(LogTopic, [LogTopic(id=topic_id, name=spec.name, config=config)], alias)
    count = len(offset_ranges(log.db, [spec.name]))
    added = [Partition(spec.name, number) for number in range(count, max(spec.partitions, 1))]
    partitions = [
        LogPartition(
            id=log_key(*each), topic_id=topic_id, number=each.number, sequence=log.sequence
        )
        for each in added
    ]
    insert(partitions, alias)
    # A group that has begun the topic reads a new partition from its beginning.
    begun = LogCommit.objects.using(alias).filter(partition_id=log_key(spec.name, 0))
    groups = begun.values_list("group_name", flat=True)
    insert([new_commit(group, each, 0) for group in groups for each in added], alias)
    log.regroup()


def new_commit(group: str, partition: Partition, offset: int) -> LogCommit:
    return LogCommit(
        id=log_key(group, *partition),
        group_id=log_key(group),
        group_name=group,
        partition_id=log_key(*partition),
        log_offset=offset,
    )


def ensure(
    log: LockedLog, connection: Connection, topics: Iterable[str]
) -> dict[Partition, OffsetRange]:
    """Creates those of the topics that do not exist. Returns the partitions of all."""
    names = set(topics)
    ranges = offset_ranges(log.db, names)
    if not (missing := names - {partition.topic for partition in ranges}):
        return ranges
    for name in missing:
        declare(log, declared_spec(connection, name))
    return offset_ranges(log.db, names)
