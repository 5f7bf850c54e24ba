"""One active owner for each durable, by compare-and-set on a key-value bucket."""

import asyncio
import contextlib
import uuid

import msgspec

from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.connection import NatsConnection, NatsSession
from eventbus.clock import TRUSTED_SHARE, uptime

_BUCKET = "eventbus-owners"
_STREAM = f"KV_{_BUCKET}"
_VERSION = 1
_RENEWALS = 5


class LeaseRecord(msgspec.Struct, frozen=True):
    version: int
    owner: str | None = None
    seconds: float = 0
    restart_at: int | None = None
    """The durable is being made anew at this offset. Whoever owns it next finishes the job."""


class DurableLost(BrokerError):
    """The durable is no longer ours, or no longer the one that we took over."""


class DurableLease:
    """The holder times the lease from before its write, and others from after seeing that write.

    So the holder always gives up first, and no two machines' clocks are compared.
    """

    def __init__(self, connection: NatsConnection, topic: str, group: str) -> None:
        self.topic, self.group = topic, group
        self.seconds = connection.settings.lease
        self.restart_at: int | None = None
        self.owner_is_alive = False
        self._connection = connection
        self._name = f'{group} on "{topic}"'
        self._subject = f"$KV.{_BUCKET}." + f"{topic}/{group}".replace(".", "=")
        self._me = uuid.uuid4().hex
        self._revision = 0
        self._seen_at: float | None = None
        self._valid_until = 0.0
        self._writing = asyncio.Lock()

    @property
    def is_held(self) -> bool:
        return uptime() < self._valid_until

    @property
    def trusted_until(self) -> float:
        """Early enough to hand running lanes over before another process takes the lease."""
        return self._valid_until - self.seconds * (1 - TRUSTED_SHARE)

    async def acquire(self, replicas: int) -> bool:
        session = await self._connection.session("leases")
        revision, claim = await self._read(session)
        if not revision and await api.stream(session, _STREAM) is None:
            await _create_bucket(session, replicas)
        if revision != self._revision or self._seen_at is None:
            self.owner_is_alive = self._seen_at is not None
            self._revision, self._seen_at = revision, uptime()
        if claim.owner not in (None, self._me) and uptime() < self._seen_at + claim.seconds:
            return False
        self.restart_at = claim.restart_at
        return await self._try_to_write(session, self._me)

    async def keep(self) -> None:
        """Renews it until it raises `DurableLost`."""
        while True:
            await asyncio.sleep(self.seconds / _RENEWALS)
            try:
                async with asyncio.timeout(self._valid_until - uptime()):
                    await self._renew()
            except TimeoutError:
                line = f"The lease of {self._name} could not be renewed in time."
                raise DurableLost(line) from None

    async def plan_restart(self, offset: int | None) -> None:
        """Record where the durable must be recreated, so that a crash cannot lose its place."""
        self.restart_at = offset
        await self._write(self._me)

    async def release(self) -> None:
        self._valid_until = 0.0
        with contextlib.suppress(DurableLost):
            await self._write(None)

    async def _renew(self) -> None:
        while True:
            try:
                return await self._write(self._me)
            except DurableLost:
                raise
            except BrokerError:
                await asyncio.sleep(0.1)

    async def _write(self, owner: str | None) -> None:
        async with self._writing:
            session = await self._connection.session("leases")
            while True:
                if self.is_held and await self._try_to_write(session, owner):
                    return
                # Our own last write may have arrived, though its answer did not.
                revision, claim = await self._read(session)
                if claim.owner != self._me:
                    self._valid_until = 0.0
                    raise DurableLost(f"Another process owns {self._name}.")
                self._revision = revision
                if await self._try_to_write(session, owner):
                    return

    async def _try_to_write(self, session: NatsSession, owner: str | None) -> bool:
        claim, began = LeaseRecord(_VERSION, owner, self.seconds, self.restart_at), uptime()
        headers = {"Nats-Expected-Last-Subject-Sequence": str(self._revision)}
        data = await session.request(self._subject, msgspec.json.encode(claim), headers)
        if data is None:
            raise BrokerUnavailable(f'The bucket "{_BUCKET}" does not answer.')
        answer = msgspec.json.decode(data, type=api.ApiResponse)
        if answer.error and answer.error.err_code == api.WRONG_LAST_SEQUENCE:
            return False
        if answer.error:
            raise answer.error.error(f"store the lease of {self._name}")
        self._revision, self._seen_at = answer.seq, None
        self._valid_until = began + self.seconds if owner else 0.0
        return True

    async def _read(self, session: NatsSession) -> tuple[int, LeaseRecord]:
        stored = await api.message(session, _STREAM, last_by_subj=self._subject)
        if stored is None or not stored.data:  # Deleting a key leaves an empty message.
            return stored.seq if stored else 0, LeaseRecord(_VERSION)
        with contextlib.suppress(msgspec.DecodeError):
            if (claim := msgspec.json.decode(stored.data, type=LeaseRecord)).version == _VERSION:
                return stored.seq, claim
        raise BrokerError(f'The lease of {self._name} in "{_BUCKET}" is not of version {_VERSION}.')


async def _create_bucket(session: NatsSession, replicas: int) -> None:
    config = {
        "name": _STREAM,
        "subjects": [f"$KV.{_BUCKET}.>"],
        "max_msgs_per_subject": 1,
        "discard": "new",
        "allow_rollup_hdrs": True,
        "storage": "file",
        "num_replicas": replicas,
    }
    await api.put_stream(session, "create", config)
