"""The relay: it moves committed rows from the outbox to the broker."""

import contextlib
import logging
import threading
import time

from django.db import Error, connections

from eventbus.brokers import broker_for
from eventbus.conf import Connection, aliases, get_connection
from eventbus.database.waits import is_lock_timeout, own_connection, use_own_connections
from eventbus.outbox.channels import channel_of, has_outbox, home_database, outbox_databases
from eventbus.outbox.lease import LeaseLost, RelayLeaseHolder
from eventbus.outbox.sender import OutboxSender
from eventbus.outbox.status import stuck_rows_in
from eventbus.outbox.table import OutboxTable
from eventbus.outbox.wakeups import Wakeups, can_notify
from eventbus.processes.supervisor import Service, ServiceGaveUp
from eventbus.text import first_line
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus.relay")

OVERDUE_AFTER = 3.0
_POLL_WITH_NOTIFY = 0.5
_POLL_WITHOUT = 0.1
_STANDBY_POLL = 1.0
_WAIT_AFTER_LOCK = 0.25
_NO_OUTBOX_POLL = 10.0
_LOOK_AT_FAILED_EVERY = 1.0
_LOOK_AT_LOCKS_EVERY = 1.0
_LOOK_FOR_ORPHANS_EVERY = 15.0
_HOPELESS_AFTER_ATTEMPTS = 5


def relays() -> list[Service]:
    """One for each connection and each database that may hold its events."""
    return [
        Relay(connection, database)
        for connection in map(get_connection, aliases())
        for database in outbox_databases(connection)
    ]


class Relay:
    """A row is deleted only on its delivery report. Of any number of relays, one is sending."""

    def __init__(self, connection: Connection, database: str | None = None) -> None:
        self._connection = connection
        self._database = database = database or home_database(connection)
        self._optional = database != home_database(connection)
        self._lease = RelayLeaseHolder(channel_of(connection), database, connection.relay_lease)
        self._backlog = OutboxTable(channel_of(connection), database, self._lease)
        self._courier = OutboxSender(connection, database, self._lease)
        self._stopping = threading.Event()
        self._leading = False
        self._is_failing = False
        """The last pass ended in an error of the database."""
        self._made_way = False
        """The last pass set fresh rows aside as failed, and others may be waiting behind them."""
        self._look_at_failed = self._look_for_orphans = self._look_at_locks = 0.0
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
            self._complain("fence", "ignores RELAY_TRANSACTIONS: this broker has no transactions.")
        listen = self._connection.outbox_notify and can_notify(self._database)
        wakeups = Wakeups(self._database, self._stopping, listen=listen)
        self._courier.producer.start_guard(self.name, self._report_expiry)
        try:
            while not self._stopping.is_set():
                try:
                    self._turn(wakeups)
                except LeaseLost:
                    logger.warning("%s was too slow, and another has taken over.", self.name)
                    self._stand_down()
                except Error as error:
                    self._back_off(error)
                connections[self._database].queries_log.clear()
        finally:
            self._stopping.set()
            wakeups.close()
            with contextlib.suppress(Error, LeaseLost):
                self.close()
            self._courier.producer.close()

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
                if (self._optional and not has_outbox(self._database)) or self._backlog.is_empty():
                    return True
                self._explain_wait()
            except Error as error:
                self._complain("idle", f"cannot tell whether it is idle: {first_line(error)}")
            return False

    def run_once(self) -> int:
        """One pass, on the caller's thread and in its transaction. Returns how many rows it sent.

        It sends nothing while another relay holds the lease. `close()` gives the lease back.
        """
        self._made_way = False
        if not self._lead():
            return 0
        backlog, courier = self._backlog, self._courier
        if self._is_failing:
            backlog.check_readable()
        if (now := time.monotonic()) >= self._look_at_locks:
            if backlog.look_at_locks():
                # What was to be written about their failed rows has been passed over.
                self._look_for_orphans = 0
            self._look_at_locks = time.monotonic() + _LOOK_AT_LOCKS_EVERY
        courier.wait(0)
        sent = self._settle()
        retries = []
        if now >= self._look_for_orphans:
            self._look_for_orphans = now + _LOOK_FOR_ORPHANS_EVERY
            backlog.release_orphans()
            backlog.retry_forgotten(courier.sending)
        if now >= self._look_at_failed:
            backlog.drop_discarded(courier.sending)
            retries = backlog.due(courier.topics_on_trial())
            self._look_at_failed = 0 if retries else now + _LOOK_AT_FAILED_EVERY
        courier.send(retries + backlog.ready(courier.jammed_topics()))
        return sent + self._settle()

    def drain(self) -> int:
        """Makes passes until one sends nothing, then closes. Returns how many rows were sent."""
        total = 0
        try:
            while True:
                sent = self.run_once()
                self._courier.wait(self._connection.publish_timeout)
                if not (sent := sent + self._settle()):
                    return total
                total += sent
        finally:
            self.close()

    def close(self) -> None:
        """Records what has been sent, and lets another relay take over at once."""
        if not self._leading:
            return
        try:
            self._courier.wait(min(OVERDUE_AFTER, self._lease.renew_every))
            self._settle()
        finally:
            self._stand_down()
        self._lease.release()

    def _explain_wait(self) -> None:
        for row in stuck_rows_in(self._connection, self._database, 1):
            cause = f'Row {row.id}, "{row.event_type}" for "{row.topic}", is stuck: {row.error}'
            if self._backlog.is_all_refused(_HOPELESS_AFTER_ATTEMPTS):
                raise ServiceGaveUp(
                    f"The outbox cannot be emptied. {cause} Remove the cause, or discard the row "
                    "in the admin."
                )
            self._complain("idle", f"is not idle. {cause}")

    def _report_expiry(self) -> None:
        self._complain("lease", "could not renew its lease in time, and has stopped sending.")

    def _turn(self, wakeups: Wakeups) -> None:
        if not self._leading and self._optional and not has_outbox(self._database):
            connections[self._database].close()
            self._stopping.wait(_NO_OUTBOX_POLL)
            return
        sent = self.run_once()
        if self._is_failing:
            self._is_failing = False
            logger.info("%s can use its database again.", self.name)
        if sent or self._made_way:
            return
        if not self._leading:
            wakeups.close()
            self._stopping.wait(min(_STANDBY_POLL, self._lease.renew_every))
        elif self._courier.expects_reports:
            self._courier.wait(0.05)
        else:
            default = _POLL_WITH_NOTIFY if wakeups.is_listening else _POLL_WITHOUT
            wakeups.wait(min(self._connection.relay_poll or default, self._lease.renew_every))

    def _back_off(self, error: Error) -> None:
        self._is_failing = True
        if is_lock_timeout(error):
            # The connection is sound, and the lease may be too.
            self._complain(
                "lock",
                "is waiting for another transaction's lock on the outbox or on its lease, and "
                f"will retry: {first_line(error)}",
            )
            self._stopping.wait(_WAIT_AFTER_LOCK)
            return
        self._stand_down()
        self._complain("database", f"cannot use its database, and will retry: {first_line(error)}")
        with contextlib.suppress(Error):
            connections[self._database].close()
        self._stopping.wait(_STANDBY_POLL)

    def _lead(self) -> bool:
        if self._leading and not self._lease.valid:
            # Before anything that may block: another relay may be sending by now.
            self._stand_down()
        if self._leading:
            self._lease.keep()
        elif self._lease.acquire():
            self._courier.delivered = self._backlog.still_stored(self._courier.delivered)
            self._leading = True
            self._look_at_failed = self._look_for_orphans = 0
            self._backlog.retry_all()
            logger.debug("%s is now the one that sends.", self.name)
        else:
            # The new holder decides what happens to these.
            self._courier.delivered.clear()
        return self._leading

    def _stand_down(self) -> None:
        self._leading = False
        self._courier.abandon()

    def _settle(self) -> int:
        courier = self._courier
        locked = self._backlog.remove(courier.delivered)
        sent = len(courier.delivered) - len(locked)
        courier.delivered = locked
        if courier.failed:
            self._made_way |= any(not row.stuck for row, _ in courier.failed)
            self._backlog.fail(courier.failed)
            self._look_at_failed = 0
            for topic, error in {row.topic: error for row, error in courier.failed}.items():
                self._complain(topic, f'could not send to "{topic}", and will retry: {error}')
            courier.failed.clear()
        if late := courier.overdue(OVERDUE_AFTER):
            silence = (
                f"No answer from {self._connection.address} yet: it is unreachable, or the topic "
                "does not exist."
            )
            self._backlog.set_overdue(late, silence)
            for topic in {row.topic for row in late}:
                self._complain(topic, f'is waiting to send to "{topic}". {silence}')
        return sent

    def _complain(self, subject: str, complaint: str) -> None:
        self._troubles.begin(subject, f"{self.name} {complaint}")
