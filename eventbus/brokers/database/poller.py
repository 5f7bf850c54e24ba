"""The one thread of a process that looks for news in the log, and sends every heartbeat."""

import logging
import math
import secrets
import threading
from collections.abc import Mapping, Sequence

from django.db import Error

from eventbus.brokers.database import groups
from eventbus.brokers.database.log import CHANNEL, LogUnusable, refusal
from eventbus.brokers.database.pool import ConnectionPool, LogConnection, unavailable
from eventbus.brokers.database.records import partition_id
from eventbus.clock import TRUSTED_SHARE, uptime
from eventbus.core.records import Partition
from eventbus.database.notifications import CommitListener
from eventbus.database.sqlite import serialize_sqlite_write
from eventbus.models.log import log_key
from eventbus.troubles import Troubles

logger = logging.getLogger("eventbus.database")

_HEARTBEATS_A_SESSION = 5
_LONGEST_HEARTBEAT_INTERVAL = 2.0
_POLL_WITHOUT_NOTIFY = 0.1
_RETRY_AFTER = 0.25
_ANSWER_TIMEOUT = 3.0
_STUCK_AFTER = 300.0
"""A consumer that has not been called for so long gets no heartbeats, as on Kafka."""


class Session:
    """One stay of a consumer in its group. The poller writes to it, and the consumer reads it."""

    def __init__(self, topics: Sequence[str], timeout: int, wake: threading.Event) -> None:
        self.member_id = secrets.randbits(63)
        self.topics = topics
        self.topic_ids = {log_key(topic) for topic in topics}
        self.timeout = timeout
        """In milliseconds."""
        self.wake = wake
        self.confirmed_until = -math.inf
        """By `uptime`. Until then nobody can evict the member, so its partitions stay its own."""
        self.used_at = uptime()
        self.must_rebalance = True
        self.must_evict = False
        """A member has expired. Consumers evict it, so that no heartbeat waits for the lock."""
        self.refusal: LogUnusable | None = None

    def confirm(self, asked_at: float) -> None:
        self.confirmed_until = asked_at + self.timeout / 1000 * TRUSTED_SHARE


class Poller:
    """Runs while it has sessions, on a connection of its own, and in no transaction.

    When idle, it makes two queries at each heartbeat, however many consumers there are.
    """

    def __init__(self, pool: ConnectionPool) -> None:
        self.ends: dict[int, int] = {}
        """The end offset of each partition, by its id."""
        self._ends_lock = threading.Lock()
        self._pool = pool
        self._lock = threading.Lock()
        self._sessions: frozenset[Session] = frozenset()
        """Replaced and never changed, so that any thread can read it without the lock."""
        self._is_running = False
        self._wake = threading.Event()
        self._troubles = Troubles(logger)
        self._db: LogConnection | None = None
        self._sequence = self._regrouped = -1
        self._next_heartbeat = self._evict_from = 0.0
        pool.watch(self._changed_here)
        self._listener = CommitListener(
            pool.alias, CHANNEL, self._wake, listen=True, logger=logger, who="the log's poller"
        )

    def add(self, session: Session) -> None:
        """Call it once the member's row exists."""
        with self._lock:
            self._sessions |= {session}
            self._next_heartbeat = min(self._next_heartbeat, uptime() + _interval([session]))
            self._wake.set()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="log-poller", daemon=True).start()

    def remove(self, session: Session) -> None:
        with self._lock:
            self._sessions -= {session}
            self._wake.set()

    def _changed_here(self, new_ends: Mapping[Partition, int]) -> None:
        """This process has committed a change. Its consumers need not wait for a poll."""
        with self._ends_lock:
            for partition, end in new_ends.items():
                # A poll may have seen a later append already, and no other would report it again.
                id = partition_id(partition)
                self.ends[id] = max(end, self.ends.get(id, 0))
        grown = {partition.topic for partition in new_ends}
        for session in self._sessions:
            if not grown.isdisjoint(session.topics):
                session.wake.set()
        if not self._listener.is_listening:
            self._wake.set()

    def _run(self) -> None:
        while sessions := self._sessions_or_end():
            try:
                self._db = self._db or LogConnection(self._pool.alias, _ANSWER_TIMEOUT)
                self._look(self._db, sessions)
                self._troubles.end("log", f'The log in the database "{self._pool.alias}" is back.')
                self._wait()
            except Exception as error:
                self._recover(error)

    def _wait(self) -> None:
        left = max(self._next_heartbeat - uptime(), 0)
        try:
            is_listening = self._listener.is_listening
            self._listener.wait(left if is_listening else min(left, _POLL_WITHOUT_NOTIFY))
        except Exception:
            self._listener.close()
            raise

    def _sessions_or_end(self) -> list[Session]:
        with self._lock:
            self._wake.clear()
            if not self._sessions:
                self._listener.close()
                self._disconnect()
                self._is_running = False
            return list(self._sessions)

    def _recover(self, error: Exception) -> None:
        # The first failure is often just a connection that the server dropped while idle.
        if self._sequence < 0:
            cause = unavailable(self._pool.alias, error) if isinstance(error, Error) else error
            self._troubles.begin("log", f"{str(cause).rstrip('.')}. Retrying.")
            self._wake.wait(_RETRY_AFTER)
        self._disconnect()

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
        # The next connection may lead to a server that knows less, so it reads everything again.
        self._db, self._sequence, self._regrouped = None, -1, -1

    def _look(self, db: LogConnection, sessions: Sequence[Session]) -> None:
        is_heartbeat_due = uptime() >= self._next_heartbeat
        if is_heartbeat_due:
            self._heartbeat(db, sessions)
        rows = db.rows(
            "SELECT l.version, l.moved_to, l.sequence, l.regrouped, "
            f"EXISTS(SELECT 1 FROM eventbus_logmember WHERE expires_at < {db.now}), "
            "p.id, p.topic_id, p.end_offset FROM eventbus_log l "
            f"LEFT JOIN eventbus_logpartition p ON p.sequence > {self._sequence:d}"
        )
        if not rows:
            return
        version, moved_to, sequence, regrouped, has_expired_members = rows[0][:5]
        with self._ends_lock:
            self.ends.update((id, end) for *_, id, _, end in rows if id is not None)
        grown = {topic_id for *_, topic_id, _ in rows}
        error = refusal(db.alias, version, moved_to)
        must_evict = bool(has_expired_members) and is_heartbeat_due and uptime() >= self._evict_from
        must_rebalance = must_evict or regrouped != self._regrouped
        # Taken anew: a session that was added during the query must not miss its news.
        for session in self._sessions:
            session.refusal = error
            if must_evict:
                session.must_evict = True
            if must_rebalance:
                session.must_rebalance = True
            if error or must_rebalance or session.topic_ids & grown:
                session.wake.set()
        self._sequence = sequence if sequence >= self._sequence else -1
        self._regrouped = regrouped

    def _heartbeat(self, db: LogConnection, sessions: Sequence[Session]) -> None:
        asked_at, interval = uptime(), _interval(sessions)
        live = {each.member_id: each for each in sessions if asked_at < each.used_at + _STUCK_AFTER}
        renewed = serialize_sqlite_write(db.alias, groups.heartbeat, db, live, first=True)
        if any(each.confirmed_until < uptime() for each in live.values()):
            # What kept our heartbeats back may have kept the others' too. Let them catch up.
            self._evict_from = uptime() + 2 * interval
        for member_id, session in live.items():
            if member_id in renewed:
                session.confirm(asked_at)
            else:
                session.must_rebalance = True
            session.wake.set()
        self._next_heartbeat = asked_at + interval


def _interval(sessions: Sequence[Session]) -> float:
    shortest = min(session.timeout for session in sessions) / 1000
    return min(shortest / _HEARTBEATS_A_SESSION, _LONGEST_HEARTBEAT_INTERVAL)
