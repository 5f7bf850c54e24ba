"""A BACKEND written only with public names: a SQLite file, whose topics have one partition.

A member owns a topic while it holds a file lock, which ends with its process.
"""

import contextlib
import fcntl
import json
import math
import os
import sqlite3
import threading
import time

import msgspec

from eventbus.brokers import (
    Assignment,
    BrokerError,
    BrokerUnavailable,
    Capabilities,
    FetchResult,
    GroupPosition,
    OffsetRange,
    Partition,
    Record,
    TopicSpec,
)

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS topics (name PRIMARY KEY, config);
CREATE TABLE IF NOT EXISTS records (topic, number, record, PRIMARY KEY (topic, number));
CREATE TABLE IF NOT EXISTS commits (grp, topic, level, PRIMARY KEY (grp, topic));
"""


def connect(connection):
    return SqliteBroker(connection.address)


class SqliteBroker:
    """It is its own Admin."""

    capabilities = Capabilities(
        commit_metadata=0,
        loses_commits=False,
        compaction=False,
        seek_by_time=False,
        max_partitions=1,
    )

    def __init__(self, path):
        self._path = path

    def consumer(self, membership, listener):
        return SqliteConsumer(self, membership, listener)

    def producer(self):
        return SqliteProducer(self)

    def admin(self):
        return self

    @contextlib.contextmanager
    def transaction(self):
        with contextlib.closing(sqlite3.connect(self._path, timeout=60)) as database, database:
            database.executescript(f"PRAGMA synchronous = OFF; {SCHEMA} BEGIN IMMEDIATE;")
            yield database

    def query(self, statement, *values):
        with self.transaction() as database:
            return database.execute(statement, values).fetchall()

    def lock(self, group, topic):
        """Returns an open file that holds the lock, or None if someone else does."""
        file = open(f"{self._path}.{group}.{topic}.lock", "w")  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.close()
        return file

    def committed(self, group, topic):
        rows = self.query("SELECT level FROM commits WHERE grp = ? AND topic = ?", group, topic)
        return rows[0][0] if rows else None

    def commit(self, group, topic, level):
        self.query("REPLACE INTO commits VALUES (?, ?, ?)", group, topic, level)

    def offset_ranges(self, topics, timeout=0):
        rows = self.query(
            "SELECT name, (SELECT count(*) FROM records WHERE topic = name) FROM topics"
        )
        return {Partition(name, 0): OffsetRange(0, end) for name, end in rows if name in topics}

    def positions(self, groups, timeout):
        found = []
        for group, topics in groups.items():
            for partition, log in self.offset_ranges(topics).items():
                level = self.committed(group, partition.topic)
                lag = log.end - _inside(level, log)
                found.append(
                    GroupPosition(
                        group=group, partition=partition, offset_range=log, committed=level, lag=lag
                    )
                )
        return found

    def offsets_at(self, partitions, time, timeout):
        raise BrokerError("This broker cannot find offsets by time.")

    def read(self, ranges, timeout=0):
        statement = "SELECT record FROM records WHERE topic = ? AND number >= ? AND number < ?"
        return [
            msgspec.msgpack.decode(record, type=Record)
            for partition, wanted in ranges.items()
            for (record,) in self.query(statement, partition.topic, wanted.start, wanted.end)
        ]

    def set_offsets(self, group, offsets, timeout):
        for partition, offset in offsets.items():
            if (lock := self.lock(group, partition.topic)) is None:
                raise BrokerError(f"{group} has members. Stop its consumers first.")
            with lock:
                self.commit(group, partition.topic, offset)

    def describe_topics(self, topics, timeout):
        return {
            name: TopicSpec(name=name, partitions=1, replication=1, config=json.loads(config))
            for name, config in self.query("SELECT * FROM topics")
            if name in topics
        }

    def create_topic(self, spec, timeout):
        config = json.dumps({"cleanup.policy": "delete", **spec.config})
        try:
            self.query("INSERT INTO topics VALUES (?, ?)", spec.name, config)
        except sqlite3.IntegrityError:
            raise BrokerError(f'The topic "{spec.name}" already exists.') from None

    def alter_topic(self, spec, timeout):
        if not (found := self.describe_topics([spec.name], timeout)):
            raise BrokerError(f'The topic "{spec.name}" does not exist.')
        config = json.dumps({**found[spec.name].config, **spec.config})
        self.query("UPDATE topics SET config = ? WHERE name = ?", config, spec.name)


class SqliteProducer:
    def __init__(self, broker):
        self._broker = broker
        self._lock = threading.Lock()
        self._queue = []
        self._closed = False

    def send(self, record, report):
        if self._closed:
            report(BrokerUnavailable("The producer is closed."))
        elif len(record.value or b"") > 1_000_000:
            report(BrokerError("The record is too large."))
        else:
            with self._lock:
                self._queue.append((record, report))

    def poll(self, timeout):
        if not self._queue:
            time.sleep(min(timeout, 0.01))
        self.flush(timeout)

    def flush(self, timeout):
        with self._lock, self._broker.transaction() as database:
            queue, self._queue = self._queue, []
            outcomes = [(report, _append(database, record)) for record, report in queue]
        for report, error in outcomes:
            report(error)
        return 0

    def close(self):
        self._closed = True
        self.flush(0)


def _append(database, sent):
    topic = sent.topic
    if (
        sent.partition
        or not database.execute("SELECT 1 FROM topics WHERE name = ?", [topic]).fetchone()
    ):
        return BrokerError(f"{Partition(topic, sent.partition or 0)} does not exist.")
    last = "SELECT coalesce(max(number) + 1, 0) FROM records WHERE topic = ?"
    (offset,) = database.execute(last, [topic]).fetchone()
    size, now = len(sent.key or b"") + len(sent.value or b""), int(time.time() * 1000)
    record = Record(topic, 0, offset, sent.key, sent.value, list(sent.headers), now, size)
    row = topic, offset, msgspec.msgpack.encode(record)
    database.execute("INSERT INTO records VALUES (?, ?, ?)", row)
    return None


class SqliteConsumer:
    def __init__(self, broker, membership, listener):
        self._broker = broker
        self._membership = membership
        self._listener = listener
        self._locks, self._next, self._told_end = {}, {}, {}
        self._paused, self._unconfirmed = set(), set()
        self._has_joined = False
        self._open_in = os.getpid()

    def poll(self, timeout):
        if self._open_in != os.getpid():
            raise BrokerError("This consumer is closed.")
        deadline = time.monotonic() + timeout
        while True:
            logs = self._broker.offset_ranges(self._membership.topics)
            gained = [self._take(p, log) for p, log in logs.items() if self._try_to_lock(p)]
            if gained or not self._has_joined:
                self._has_joined = True
                self._listener.assigned(gained)
            active = self._next.keys() - self._paused
            results = [
                self._fetch(each, logs[each].end)
                for each in active
                if self._told_end.get(each) != logs[each].end
            ]
            if results or gained or time.monotonic() >= deadline:
                return results
            time.sleep(0.01)

    def commit(self, checkpoints):
        for partition in checkpoints.keys() & self._locks.keys():
            self._broker.commit(
                self._membership.group, partition.topic, checkpoints[partition].level
            )
        return {p: BrokerError(f"We do not own {p}.") for p in checkpoints if p not in self._locks}

    def confirm_ownership(self):
        confirmed, self._unconfirmed = self._unconfirmed, set()
        return dict.fromkeys(confirmed, math.inf)

    def pause(self, partition):
        self._paused.add(partition)

    def resume(self, partition):
        self._paused.discard(partition)

    def seek(self, partition, offset):
        self._next[partition] = offset
        self._told_end.pop(partition, None)

    def close(self):
        if self._open_in != os.getpid():
            return
        self._open_in = None
        try:
            if self._locks:
                self._listener.revoked(list(self._locks), lost=False)
        finally:
            while self._locks:
                self._locks.popitem()[1].close()

    def _try_to_lock(self, partition):
        if partition in self._locks:
            return False
        if lock := self._broker.lock(self._membership.group, partition.topic):
            self._locks[partition] = lock
        return lock is not None

    def _take(self, partition, log):
        group = self._membership.group
        level = self._broker.committed(group, partition.topic)
        is_latest = level is None and self._membership.start == "latest"
        offset = self._next[partition] = log.end if is_latest else _inside(level, log)
        self._broker.commit(group, partition.topic, offset)
        self._unconfirmed.add(partition)
        return Assignment(partition=partition, offset=offset, end=log.end, fresh=level is None)

    def _fetch(self, partition, end):
        start = self._next[partition]
        self._next[partition] = stop = min(start + 1000, end)
        self._told_end[partition] = end if stop == end else None
        records = self._broker.read({partition: OffsetRange(start, stop)})
        return FetchResult(partition, records, self._told_end[partition])


def _inside(level, log):
    return level if level is not None and level <= log.end else log.start
