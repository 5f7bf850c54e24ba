"""The lease that lets only one relay at a time send a channel's rows."""

import math
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime, timedelta

from django.db import IntegrityError
from django.db.models import F, Q, QuerySet
from django.db.models.functions import Now

from eventbus.clock import uptime
from eventbus.database.waits import IDLE_TIMEOUT, short_read, short_transaction, short_update
from eventbus.models import RelayLease
from eventbus.models.base import this_process
from eventbus.outbox.channels import lease_keys, lease_of

# The holder stops trusting its lease this far into it, well before anyone else can take it.
_VALID_SHARE = 0.75
_RENEWAL_SHARE = 0.25
_CLOCK_JUMP = 600.0
"""An expiry that is off by more than so many seconds means that the database's clock jumped."""


class LeaseLost(Exception):
    """Another relay has taken over."""


class RelayLeaseHolder:
    """Acquires, renews and releases the lease. While it is `valid`, no other relay holds it.

    The holder times it by `uptime`, from before its query. Others go by the database's clock.
    """

    def __init__(self, channel: str, database: str, seconds: float) -> None:
        self._channel = channel
        self._database = database
        self._seconds = seconds
        self._token = uuid.uuid4()
        self._row = lease_of(channel, database)
        self._renewed_at = -math.inf
        self._seen_expiry: datetime | None = None
        self._seen_since = 0.0
        self.renew_every = seconds * _RENEWAL_SHARE

    @property
    def valid(self) -> bool:
        return uptime() < self.valid_until

    @property
    def valid_until(self) -> float:
        return self._renewed_at + self._seconds * _VALID_SHARE

    def acquire(self) -> bool:
        # Reading first keeps a standby from taking SQLite's write lock every second.
        if (is_available := self._condition_for_taking()) is None:
            return False
        asked_at, holder = uptime(), this_process()
        with self.transaction():
            available = self._row.filter(is_available)
            if not available.update(token=self._token, holder=holder, expires_at=self._expiry()):
                return False
        self._renewed_at = asked_at
        return True

    def renew_if_due(self) -> None:
        """Raises `LeaseLost`."""
        if (asked_at := uptime()) < self._renewed_at + self.renew_every:
            return
        with short_update(self._row) as row:
            self._renew(row)
        self._renewed_at = asked_at

    def transaction(self) -> AbstractContextManager[None]:
        """A transaction that the server ends as the lease runs out, if the relay freezes in it."""
        return short_transaction(self._database, min(math.ceil(self._seconds), IDLE_TIMEOUT))

    @contextmanager
    def fenced(self) -> Iterator[None]:
        """A transaction that can commit only while the lease is ours. Raises `LeaseLost`."""
        asked_at = uptime()
        with self.transaction():
            self.lock()
            yield
        self._renewed_at = asked_at

    def lock(self) -> None:
        """Renews the lease and locks its row until the transaction ends. Raises `LeaseLost`."""
        self._renew(self._row)

    def release(self) -> None:
        self._renewed_at = -math.inf
        with self.transaction():
            self._row.filter(token=self._token).update(token=None, expires_at=Now())

    def _renew(self, row: QuerySet[RelayLease]) -> None:
        if not row.filter(token=self._token).update(expires_at=self._expiry()):
            self._renewed_at = -math.inf
            raise LeaseLost

    def _condition_for_taking(self) -> Q | None:
        """The WHERE clause under which we may take the lease. None while another relay has it."""
        is_free = Q(token=None) | Q(token=self._token)
        with short_read(self._database):
            found = self._row.values_list("token", "expires_at", F("expires_at") - Now()).first()
        if found is None:
            self._create()
            return is_free
        token, expiry, left = found
        is_first_look = self._seen_expiry is None
        if expiry != self._seen_expiry:
            self._seen_expiry, self._seen_since = expiry, uptime()
        if token in (None, self._token):
            return is_free
        if is_first_look or abs(left.total_seconds()) < self._seconds + _CLOCK_JUMP:
            return Q(expires_at__lte=Now()) if left <= timedelta() else None
        # The database's clock has jumped, as MySQL's local time does for daylight saving.
        return Q(expires_at=expiry) if uptime() >= self._seen_since + self._seconds else None

    def _create(self) -> None:
        keys = lease_keys(self._channel)
        for key in keys:
            try:
                with self.transaction():
                    RelayLease.objects.using(self._database).create(channel=key, expires_at=Now())
                return
            except IntegrityError:
                # Another relay may have created it first.
                if self._row.exists():
                    return
                if key == keys[-1]:
                    raise

    def _expiry(self) -> object:
        return Now() + timedelta(seconds=self._seconds)
