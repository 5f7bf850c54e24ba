"""Appends outbox rows to the database broker's log, each exactly once."""

from collections.abc import Iterable, Sequence

import msgspec

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, BrokerUnavailable, OutgoingRecord
from eventbus.brokers.database import DatabaseBroker
from eventbus.brokers.database.log import LogUnusable
from eventbus.conf import Connection
from eventbus.models import OutboxRow
from eventbus.outbox.channels import channel_of
from eventbus.outbox.lease import RelayLeaseHolder
from eventbus.outbox.sender import OutboxSender
from eventbus.outbox.table import OutboxTable, UnsentRow

decode_receipt = msgspec.msgpack.Decoder(list[tuple[int, int, str]]).decode
"""Gives the id, the lane and the event id of each outbox row on a receipt."""


def sender_for(connection: Connection, database: str, lease: RelayLeaseHolder) -> OutboxSender:
    broker = broker_for(connection)
    if isinstance(broker, DatabaseBroker):
        return LogSender(connection, database, lease, broker)
    return OutboxSender(connection, database, lease)


class LogSender(OutboxSender):
    """Appends a pass's rows in one transaction, on the relay's thread.

    The log may be in another database than the outbox, so that transaction cannot delete the rows.
    It stores a receipt for them instead. A relay that is new, or unsure whether its last append
    committed, first deletes the rows on the receipt.
    """

    poll_with_notify = 2.0

    def __init__(
        self, connection: Connection, database: str, lease: RelayLeaseHolder, broker: DatabaseBroker
    ) -> None:
        super().__init__(connection, database, lease)
        self._writer = broker.outbox_writer(channel_of(connection), database, lambda: lease.valid)
        self._outage: BrokerError | None = None
        """Why `recover` has failed in this pass."""

    def recover(self, table: OutboxTable) -> None:
        self._outage = None
        if self._writer.is_open:
            return
        try:
            receipts = self._writer.open()
        except BrokerUnavailable as error:
            self._outage = error
            return
        try:
            entries = {(row.id, row.lane, row.event_id) for row in self.delivered}
            entries.update(*map(decode_receipt, receipts))
            self.delivered = table.still_stored([_appended_row(*entry) for entry in entries])
        except BaseException:
            self._writer.close()
            raise

    def send(self, rows: Iterable[UnsentRow]) -> None:
        together: list[tuple[UnsentRow, OutgoingRecord]] = []
        alone: list[tuple[UnsentRow, OutgoingRecord]] = []
        stopped_lanes = set()
        for row in rows:
            if row.lane in stopped_lanes:
                continue
            try:
                record = self._record_of(row)
                self._writer.check(record)
            except LogUnusable:
                raise
            except BrokerError as error:
                stopped_lanes.add(row.lane)
                self.failed.append((row, error))
            else:
                # So that a bad row cannot have the others refused again with its batch.
                (alone if row.refused else together).append((row, record))
        for entry in alone:
            self._append([entry])
        if together:
            self._append(together)

    def abandon(self) -> None:
        super().abandon()
        self._writer.close()

    def _append(self, batch: Sequence[tuple[UnsentRow, OutgoingRecord]]) -> None:
        rows = [row for row, _ in batch]
        receipt = [(row.id, row.lane, row.event_id) for row in (*self.delivered, *rows)]
        records, error = [record for _, record in batch], self._outage
        try:
            if error is None and self._writer.append(records, msgspec.msgpack.encode(receipt)):
                self.delivered += rows
                return
        except LogUnusable:
            raise
        except BrokerError as raised:
            error = raised
        # Only a lane's first row may be marked as failed, since a failed row is retried first.
        firsts = {row.lane: row for row in reversed(rows)}
        self.failed = [entry for entry in self.failed if entry[0].lane not in firsts]
        if error is not None:
            self.failed += [(row, error) for row in firsts.values()]


def _appended_row(id: int, lane: int, event_id: str) -> UnsentRow:
    """As much of a row as it takes to delete it."""
    return UnsentRow(
        id, lane, "", None, b"", None, event_id, 0, False, OutboxRow.VERSION, None, None, False
    )
