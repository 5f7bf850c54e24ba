"""The tables of the database broker. docs/reference/stored-formats.md describes them.

Times are milliseconds since the epoch, by the database's clock. Names are looked up by a hash,
because MySQL's usual collations take "Shop" and "shop" for the same.
"""

import hashlib
import json

from django.db import models

from eventbus.models.base import Table


def log_key(*parts: str | int) -> int:
    """A signed 64-bit hash of names and numbers. It is stored, so it must never change."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


class Log(Table):
    """The one row that every append, and every change to a topic or a group, locks first."""

    VERSION = 1

    id = models.SmallIntegerField(primary_key=True, default=1)
    version = models.SmallIntegerField(default=VERSION)
    sequence = models.BigIntegerField(default=0)
    """Counts the transactions that have held the lock."""
    locked_at = models.BigIntegerField(default=0)
    """The time that the last of them gave to its records. It never falls."""
    regrouped = models.BigIntegerField(default=0)
    """The `sequence` at which members, owners or the number of partitions last changed."""
    moved_to = models.TextField(blank=True)
    """The URL, without its login, of the broker that has replaced this log."""


class LogTopic(Table):
    id = models.BigIntegerField(primary_key=True)
    """`log_key(name)`"""
    name = models.CharField(max_length=500)
    config = models.JSONField()
    """The settings that were given, under Kafka's names."""


class LogPartition(Table):
    """It holds the offsets from `start_offset` up to but not including `end_offset`."""

    id = models.BigIntegerField(primary_key=True)
    """`log_key(topic, number)`"""
    topic_id = models.BigIntegerField(db_index=True)
    number = models.IntegerField()
    start_offset = models.BigIntegerField(default=0)
    end_offset = models.BigIntegerField(default=0)
    sequence = models.BigIntegerField()
    """The log's `sequence` when `end_offset` last changed."""

    compacted_below = models.BigIntegerField(default=0)
    """Below this offset, each key has one record."""
    tombstones_below = models.BigIntegerField(default=0)
    tombstones_since = models.BigIntegerField(default=0)
    """Since this time, no tombstone below `tombstones_below` has had a record before it."""


class LogRecord(Table):
    """One record. It is never updated."""

    pk = models.CompositePrimaryKey("partition_id", "log_offset")
    partition_id = models.BigIntegerField()
    log_offset = models.BigIntegerField()
    written_at = models.BigIntegerField()
    record_key = models.BinaryField(null=True)
    value = models.BinaryField(null=True)
    headers = models.BinaryField()
    """MessagePack: a map of names to bytes or nil, or an array of pairs if a name is repeated."""


class LogMember(Table):
    """A consumer in a group. Once it has expired, any other may delete it and take its share."""

    id = models.BigIntegerField(primary_key=True)
    """Random, and new each time that the consumer joins."""
    group_id = models.BigIntegerField(db_index=True)
    """`log_key(group)`"""
    group_name = models.TextField()
    topics = models.JSONField()
    holder = models.CharField(max_length=255)
    """Its host and process id, for display."""
    joined = models.BigIntegerField()
    """The log's `sequence` when it joined."""
    session = models.IntegerField()
    """The milliseconds for which a heartbeat lasts."""
    expires_at = models.BigIntegerField()


class LogCommit(Table):
    """A group's commit in one partition. Retention spares the records from `log_offset` on."""

    id = models.BigIntegerField(primary_key=True)
    """`log_key(group, topic, number)`"""
    group_id = models.BigIntegerField(db_index=True)
    group_name = models.TextField()
    partition_id = models.BigIntegerField(db_index=True)
    log_offset = models.BigIntegerField()
    metadata = models.TextField(blank=True)
    owner = models.BigIntegerField(null=True)
    """The only member that may commit here."""


class LogReceipt(Table):
    """The outbox rows that a relay has appended, and may not have deleted from its outbox yet."""

    id = models.BigIntegerField(primary_key=True)
    """`log_key(channel, service, the outbox's database alias)`"""
    channel_id = models.BigIntegerField()
    """`log_key(channel)`"""
    token = models.BigIntegerField()
    """Random, and new at each append. Only the relay that knows it may append next."""
    outbox_rows = models.BinaryField()
    """A MessagePack array of [row id, lane, event id]."""
