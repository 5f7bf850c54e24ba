"""The relay, which moves committed rows from the outbox to the broker.

Each pass renews the lease (`lease`), reads the oldest rows (`table`), sends them (`sender`), and
deletes those that the broker has confirmed. An idle relay waits for a commit (`wakeups`).
"""

import contextlib
import logging
import threading
import time

from django.db import Error, connections, reset_queries

from eventbus.brokers import broker_for
from eventbus.brokers.database.log import LogUnusable
from eventbus.conf import Connection, aliases, get_connection
from eventbus.database.notifications import CommitListener
from eventbus.database.waits import is_lock_timeout, own_connection, use_own_connections
from eventbus.outbox.channels import channel_of, has_outbox, home_database, outbox_databases
from eventbus.outbox.journal import RelayRecorder
from eventbus.outbox.lease import LeaseLost, RelayLeaseHolder
from eventbus.outbox.log_sender import sender_for
from eventbus.outbox.status import stuck_rows_in
from eventbus.outbox.table import OutboxTable, UnsentRow
from eventbus.outbox.wakeups import outbox_listener
from eventbus.processes.supervisor import Service, ServiceGaveUp
from eventbus.text import first_line
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.relay")

OVERDUE_AFTER = 3.0
_POLL_WITHOUT_NOTIFY = 0.1
_STANDBY_POLL = 1.0
_WAIT_AFTER_LOCK = 0.25
_NO_OUTBOX_POLL = 10.0
_FAILED_CHECK_INTERVAL = 1.0
_LOCK_CHECK_INTERVAL = 1.0
_ORPHAN_CHECK_INTERVAL = 15.0
_GIVE_UP_AFTER_ATTEMPTS = 5


def relays() -> list[Service]:
    """A relay for each connection and each database that may hold its events."""
    return [
        Relay(connection, database)
        for connection in map(get_connection, aliases())
        for database in outbox_databases(connection)
    ]


class Relay:
    """The service for one outbox. Any number may run: only the holder of the lease sends."""

    def __init__(self, connection: Connection, database: str | None = None) -> None:
        self._connection = connection
        self._database = database = database or home_database(connection)
        self._is_home_database = database == home_database(connection)
        self._lease = RelayLeaseHolder(channel_of(connection), database, connection.relay_lease)
        self._table = OutboxTable(channel_of(connection), database, self._lease)
        self._sender = sender_for(connection, database, self._lease)
        self._recorder: RelayRecorder | None = None
        self._stopping = threading.Event()
        self._has_lease = False
        self._is_failing = False
        """The last pass ended in an error of the database."""
        self._may_have_more = False
        """The last pass marked new rows as failed, so the next read may find rows beyond them."""
        self._next_failed_check = self._next_orphan_check = self._next_lock_check = 0.0
        self._troubles = Troubles(logger, repeat_after=REMINDER)

    @property
    def name(self) -> str:
        if (self._connection.alias, self._database) == ("default", "default"):
            return "The relay"
        return f'The relay of "{self._connection.alias}" on the database "{self._database}"'

    def run(self) -> None:
        use_own_connections()
        capabilities = broker_for(self._connection).capabilities
        if self._connection.relay_transactions and not capabilities.fencing:
            self._warn("fence", "ignores RELAY_TRANSACTIONS: this broker has no transactions.")
        listen = self._connection.outbox_notify
        listener = outbox_listener(self._database, self._stopping, listen=listen)
        expired = "could not renew its lease in time, and has stopped sending."
        self._sender.producer.start_guard(self.name, lambda: self._warn("lease", expired))
        if self._connection.journal_days:
            self._recorder = RelayRecorder(self._connection)
        try:
            while not self._stopping.is_set():
                try:
                    self._run_once_and_wait(listener)
                except LeaseLost:
                    logger.warning("%s was too slow, and another has taken over.", self.name)
                    self._stop_sending()
                except LogUnusable as error:
                    raise ServiceGaveUp(str(error)) from error
                except Error as error:
                    self._back_off(error)
                reset_queries()
        finally:
            self._stopping.set()
            listener.close()
            with contextlib.suppress(Error, LeaseLost):
                self.close()
            self._sender.producer.close()
            if self._recorder:
                self._recorder.close()

    def stop(self) -> None:
        self._stopping.set()

    def is_idle(self) -> bool:
        """Whether the outbox is empty, whoever emptied it. A stuck row is work left undone.

        Raises `ServiceGaveUp` if all that is left waits for rows that the broker keeps refusing.
        """
        with contextlib.ExitStack() as stack:
            # The caller's connection may be the pool's, and nothing bounds its waits.
            if not connections[self._database].in_atomic_block:
                stack.enter_context(own_connection(self._database))
            try:
                if self._lacks_outbox() or self._table.is_empty():
                    return True
                self._explain_stuck_row()
            except Error as error:
                self._warn("idle", f"cannot tell whether it is idle: {first_line(error)}")
            return False

    def run_once(self) -> int:
        """One pass, on the caller's thread and in its transaction. Returns how many rows it sent.

        It sends nothing while another relay holds the lease. `close()` gives the lease back.
        """
        self._may_have_more = False
        if not self._acquire_or_renew_lease():
            return 0
        table, sender = self._table, self._sender
        if self._is_failing:
            table.check_readable()
        now = time.monotonic()
        if now >= self._next_lock_check:
            if table.recheck_locks():
                # Updates to these lanes' failed rows were skipped while they were locked.
                self._next_orphan_check = 0
            self._next_lock_check = time.monotonic() + _LOCK_CHECK_INTERVAL
        sender.recover(table)
        sender.wait(0)
        sent = self._record_reports()
        retries = self._check_stuck_rows(now)
        sender.send(retries + table.ready(sender.saturated_topics()))
        return sent + self._record_reports()

    def drain(self) -> int:
        """Makes passes until one sends nothing, then closes. Returns how many rows were sent."""
        total = 0
        try:
            while True:
                sent = self.run_once()
                self._sender.wait(self._connection.publish_timeout)
                sent += self._record_reports()
                if not sent:
                    return total
                total += sent
        finally:
            self.close()

    def close(self) -> None:
        """Records what has been sent, and lets another relay take over at once."""
        if not self._has_lease:
            return
        try:
            self._sender.wait(min(OVERDUE_AFTER, self._lease.renew_every))
            self._record_reports()
        finally:
            self._stop_sending()
        self._lease.release()

    def _check_stuck_rows(self, now: float) -> list[UnsentRow]:
        """Tends the rows that are not ready, when that is due. Returns those to retry now."""
        table, sender = self._table, self._sender
        if now < min(self._next_orphan_check, self._next_failed_check):
            return []
        if not table.has_stuck_rows():
            # Only this relay makes such rows, and it then asks for a check.
            self._next_orphan_check = self._next_failed_check = now + _ORPHAN_CHECK_INTERVAL
            return []
        if now >= self._next_orphan_check:
            self._next_orphan_check = now + _ORPHAN_CHECK_INTERVAL
            table.release_orphans()
            table.retry_stranded(sender.in_flight)
        table.drop_discarded(sender.in_flight)
        retries = table.due(sender.topics_retrying_refused())
        self._next_failed_check = 0 if retries else now + _FAILED_CHECK_INTERVAL
        return retries

    def _lacks_outbox(self) -> bool:
        return not (self._is_home_database or has_outbox(self._database))

    def _explain_stuck_row(self) -> None:
        for row in stuck_rows_in(self._connection, self._database, 1):
            cause = f'Row {row.id}, "{row.event_type}" for "{row.topic}", is stuck: {row.error}'
            if self._table.is_all_refused(_GIVE_UP_AFTER_ATTEMPTS):
                raise ServiceGaveUp(
                    f"The outbox cannot be emptied. {cause} Remove the cause, or discard the row "
                    "in the admin."
                )
            self._warn("idle", f"is not idle. {cause}")

    def _run_once_and_wait(self, listener: CommitListener) -> None:
        if not self._has_lease and self._lacks_outbox():
            connections[self._database].close()
            self._stopping.wait(_NO_OUTBOX_POLL)
            return
        sent = self.run_once()
        if self._is_failing:
            self._is_failing = False
            logger.info("%s can use its database again.", self.name)
        if sent or self._may_have_more:
            return
        if not self._has_lease:
            listener.close()
            self._stopping.wait(min(_STANDBY_POLL, self._lease.renew_every))
        elif self._sender.expects_reports:
            self._sender.wait(0.05)
        else:
            default = (
                self._sender.poll_with_notify if listener.is_listening else _POLL_WITHOUT_NOTIFY
            )
            listener.wait(min(self._connection.relay_poll or default, self._lease.renew_every))

    def _back_off(self, error: Error) -> None:
        self._is_failing = True
        if is_lock_timeout(error):
            # The connection is sound, and the lease may be too.
            self._warn(
                "lock",
                "is waiting for another transaction's lock on the outbox or on its lease, and "
                f"will retry: {first_line(error)}",
            )
            self._stopping.wait(_WAIT_AFTER_LOCK)
            return
        self._stop_sending()
        self._warn("database", f"cannot use its database, and will retry: {first_line(error)}")
        with contextlib.suppress(Error):
            connections[self._database].close()
        self._stopping.wait(_STANDBY_POLL)

    def _acquire_or_renew_lease(self) -> bool:
        if self._has_lease and not self._lease.valid:
            # Before anything that may block: another relay may be sending by now.
            self._stop_sending()
        if self._has_lease:
            self._lease.renew_if_due()
        elif self._lease.acquire():
            self._sender.delivered = self._table.still_stored(self._sender.delivered)
            self._has_lease = True
            self._next_failed_check = self._next_orphan_check = 0
            self._table.retry_all()
            logger.debug("%s is now the one that sends.", self.name)
        else:
            # The new holder decides what happens to these.
            self._sender.delivered.clear()
        return self._has_lease

    def _stop_sending(self) -> None:
        self._has_lease = False
        self._sender.abandon()

    def _record_reports(self) -> int:
        """Deletes delivered rows and marks failed or late ones. Returns the number deleted."""
        sender = self._sender
        locked = self._table.remove(sender.delivered)
        sent = len(sender.delivered) - len(locked)
        if self._recorder:
            kept = {row.id for row in locked}
            self._recorder.sent([row for row in sender.delivered if row.id not in kept])
        sender.delivered = locked
        if sender.failed:
            self._may_have_more |= any(not row.stuck for row, _ in sender.failed)
            self._table.fail(sender.failed)
            self._next_failed_check = 0
            for topic, error in {row.topic: error for row, error in sender.failed}.items():
                self._warn(topic, f'could not send to "{topic}", and will retry: {error}')
            sender.failed.clear()
        if late := sender.overdue(OVERDUE_AFTER):
            no_answer = (
                f"No answer from {self._connection.address} yet: it is unreachable, or the topic "
                "does not exist."
            )
            self._table.set_overdue(late, no_answer)
            self._next_failed_check = 0
            for topic in {row.topic for row in late}:
                self._warn(topic, f'is waiting to send to "{topic}". {no_answer}')
        return sent

    def _warn(self, subject: str, text: str) -> None:
        self._troubles.begin(subject, f"{self.name} {text}")
