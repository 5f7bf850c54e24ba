"""Which one relay may send a database's rows."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.db import connections, transaction
from django.db.models import Q
from django.db.models.functions import Now

from eventbus.models import RelayLease

# The holder stops trusting its lease this far into it, well before anyone else can take it.
_TRUSTED_PART = 0.75
_RENEWED_AT = 0.25


class LeaseLost(Exception):
    """Another relay has taken over."""


class Lease:
    """While `valid`, no other relay holds it. Only the database's clock is compared with others."""

    def __init__(self, channel: str, database: str, seconds: float) -> None:
        self._channel = channel
        self._database = database
        self._seconds = seconds
        self._token = uuid.uuid4()
        self._row = RelayLease.objects.using(database).filter(channel=channel)
        self._renewed = float("-inf")
        self.renew_every = seconds * _RENEWED_AT

    @property
    def valid(self) -> bool:
        return self.seconds_left > 0

    @property
    def seconds_left(self) -> float:
        return self._renewed + self._seconds * _TRUSTED_PART - time.monotonic()

    def acquire(self) -> bool:
        available = self._row.filter(
            Q(expires_at__lte=Now()) | Q(token=None) | Q(token=self._token)
        )
        # Reading first keeps a standby from taking SQLite's write lock every second.
        if not available.exists():
            if self._row.exists():
                return False
            vacant = RelayLease(channel=self._channel, expires_at=Now())
            RelayLease.objects.using(self._database).bulk_create([vacant], ignore_conflicts=True)
        asked, holder = time.monotonic(), f"{socket.gethostname()[:200]}:{os.getpid()}"
        if not available.update(token=self._token, holder=holder, expires_at=self._expiry()):
            return False
        self._renewed = asked
        return True

    def keep(self) -> None:
        """Renews it when that is due. Raises `LeaseLost`."""
        if time.monotonic() >= self._renewed + self.renew_every:
            self._renewed = self._renew()

    @contextmanager
    def fenced(self) -> Iterator[None]:
        """A transaction that can commit only while the lease is ours. Raises `LeaseLost`."""
        connection = connections[self._database]
        outermost = not connection.in_atomic_block
        with transaction.atomic(self._database):
            if outermost and connection.vendor == "postgresql":
                # A relay frozen in here must not keep the lease's row locked.
                with connection.cursor() as cursor:
                    limit = max(1, int(self._seconds * 1000))
                    cursor.execute(f"SET LOCAL idle_in_transaction_session_timeout = {limit}")
            asked = self._renew()
            yield
        self._renewed = asked

    def release(self) -> None:
        self._renewed = float("-inf")
        self._row.filter(token=self._token).update(token=None, expires_at=Now())

    def _renew(self) -> float:
        asked = time.monotonic()
        if not self._row.filter(token=self._token).update(expires_at=self._expiry()):
            self._renewed = float("-inf")
            raise LeaseLost
        return asked

    def _expiry(self) -> object:
        return Now() + timedelta(seconds=self._seconds)
