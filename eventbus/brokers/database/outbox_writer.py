"""The relay's way into the log: each append stores a receipt, and shuts out earlier relays."""

import secrets
from collections.abc import Callable, Sequence

from eventbus.brokers.base import BrokerUnavailable, OutgoingRecord
from eventbus.brokers.database.log import LockedLog, change_log
from eventbus.brokers.database.pool import ConnectionPool
from eventbus.brokers.database.records import Appender
from eventbus.models import LogReceipt
from eventbus.models.log import log_key

_EMPTY = b"\x90"


class OutboxWriter:
    """Appends only if nobody, itself included, has appended under its name without its knowing.

    One thread uses it. `name` is the channel, the service and the outbox's database.
    """

    def __init__(
        self,
        pool: ConnectionPool,
        appender: Appender,
        name: tuple[str, str, str],
        is_current: Callable[[], bool],
    ) -> None:
        self.check = appender.check
        self._pool = pool
        self._appender = appender
        self._id = log_key(*name)
        self._channel_id = log_key(name[0])
        self._is_current = is_current
        self._token: int | None = None

    @property
    def is_open(self) -> bool:
        return self._token is not None

    def open(self) -> list[bytes]:
        """Shuts out every earlier writer of this name. Returns the channel's last receipts.

        Those of other names are included, since two services may share one outbox.
        """
        token = secrets.randbits(63)

        def take_over(log: LockedLog) -> list[bytes]:
            receipts = LogReceipt.objects.using(log.db.alias).filter(channel_id=self._channel_id)
            if not receipts.filter(id=self._id).update(token=token):
                receipts.create(
                    id=self._id, channel_id=self._channel_id, token=token, outbox_rows=_EMPTY
                )
            return [bytes(each) for each in receipts.values_list("outbox_rows", flat=True)]

        self._pool.add_user(self)
        receipts = change_log(self._pool, take_over)
        self._token = token
        return receipts

    def append(self, records: Sequence[OutgoingRecord], receipt: bytes) -> bool:
        """Appends all or none. After False or `BrokerUnavailable`, only `open` can tell which."""
        if (token := self._token) is None:
            return False
        next_token = secrets.randbits(63)

        def append(log: LockedLog) -> bool:
            statement = (
                f"UPDATE eventbus_logreceipt SET token = {next_token:d}, outbox_rows = %s "
                f"WHERE id = {self._id:d} AND token = {token:d}"
            )
            if not (self._is_current() and log.db.change(statement, [receipt])):
                return False
            self._appender.append(log, records)
            return True

        try:
            self._token = next_token if change_log(self._pool, append) else None
        except BrokerUnavailable:
            self._token = None
            raise
        return self.is_open

    def close(self) -> None:
        self._token = None
        self._pool.remove_user(self)
