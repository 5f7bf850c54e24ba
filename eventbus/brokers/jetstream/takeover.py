"""Sets a durable up for its new owner, and finds the messages that the last one left unacked."""

import asyncio
import uuid
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from eventbus.brokers.base import BrokerError, Membership
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.connection import (
    LARGEST_BUFFER,
    NatsSession,
    NatsSettings,
    logger,
    wait_and_clear,
)
from eventbus.brokers.jetstream.lease import DurableLease
from eventbus.brokers.offsets import report_jump, report_restored, restored_offset, resume_at
from eventbus.core.records import Partition

_BUFFER_BYTES = 16 * 2**20
_REDELIVER_ONLY = {"ack_wait": api.NANOSECONDS // 4, "max_ack_pending": 1}
_REDELIVERY_PULL = 0.5
_STALLED_AFTER = 20


class TakeoverResult(NamedTuple):
    stream: api.Stream
    durable: api.Durable
    delivered: int
    unacked: Sequence[int]
    fresh: bool
    """The durable was made just now."""
    restored: bool
    """It was made at a saved commit, in place of one that had been deleted."""


def buffer_size_for(size: int, messages: int, total_bytes: int) -> int:
    """`size`, lowered so that a buffer of messages like these stays within `_BUFFER_BYTES`."""
    return max(1, min(size, _BUFFER_BYTES * messages // total_bytes)) if total_bytes else size


async def create_durable(session: NatsSession, topic: str, group: str, offset: int) -> api.Durable:
    config = {
        "deliver_policy": "by_start_sequence",
        "opt_start_seq": offset + 1,
        "ack_policy": "explicit",
        # Each +NXT is a waiting request of its own. The server never lets this change.
        "max_waiting": 2 * LARGEST_BUFFER,
    }
    return await api.put_durable(session, topic, group, config)


async def finish_restart(session: NatsSession, lease: DurableLease) -> None:
    """Replace the durable, which cannot be moved, at the offset that the lease has recorded."""
    if (offset := lease.restart_at) is not None:
        topic, group = lease.topic, lease.group
        span = (await api.existing_stream(session, topic)).span
        await api.delete_durable(session, topic, group)
        await create_durable(session, topic, group, start := resume_at(offset, span))
        await lease.plan_restart(None)
        report_jump(logger, group, Partition(topic, 0), offset, start)


class Takeover:
    """Finds which messages are unacked. An `attempt` that is interrupted keeps what it found.

    The server tells only how many, and would redeliver them after newer ones. So new deliveries
    are stopped until it has redelivered every one.
    """

    def __init__(self, settings: NatsSettings, membership: Membership, lease: DurableLease) -> None:
        self._settings = settings
        self._membership = membership
        self._lease = lease
        self._topic, self._group = lease.topic, lease.group
        self._start: int | None = None
        self._restored = False
        self._redelivered: set[int] = set()
        self._pending_state: tuple[str, int] | None = None
        self._delivered = 0
        self._empty_pulls = 0
        self._owner_tag = f"eventbus {uuid.uuid4().hex}"

    async def attempt(self, session: NatsSession) -> TakeoverResult:
        await finish_restart(session, self._lease)
        stream, durable = await asyncio.gather(
            api.existing_stream(session, self._topic), self._look_up(session)
        )
        if durable is None:
            if self._start is None:
                self._start = await self._resolve_start(session, stream)
            durable = await self._create(session, stream, self._start)
        self._require_safe_config(durable.config)
        if (delivered := durable.delivered.stream_seq) > stream.span.end:
            # Either the stream has grown between the two answers, or it has lost its end.
            stream = await api.existing_stream(session, self._topic)
            if delivered > stream.span.end:
                await self._lease.plan_restart(delivered)
                return await self.attempt(session)
        while (unacked := self._unacked(durable, stream)) is None:
            durable = await self._configure(session, durable, _REDELIVER_ONLY)
            await self._collect_redeliveries(session, stream, durable.num_ack_pending)
            if (durable := await self._look_up(session)) is None:
                raise BrokerError(f"The durable consumer of {self._group} was deleted.")
        working = {
            "ack_wait": int(self._settings.ack_wait * api.NANOSECONDS),
            "max_ack_pending": self._membership.max_pending,
            # Tells it from a successor of the same name. Its time of creation shifts on a restart.
            "description": self._owner_tag,
        }
        durable = await self._configure(session, durable, working)
        delivered = max([self._delivered, *self._redelivered])
        fresh = self._start is not None
        return TakeoverResult(stream, durable, delivered, unacked, fresh, self._restored)

    async def _look_up(self, session: NatsSession) -> api.Durable | None:
        return await api.durable(session, self._topic, self._group)

    async def _create(self, session: NatsSession, stream: api.Stream, start: int) -> api.Durable:
        """A durable that someone has deleted is made again at its saved commit, not at `start`."""
        partition = Partition(self._topic, 0)
        commits = await asyncio.to_thread(self._membership.saved_commits, [partition])
        if (saved := commits.get(partition)) is not None:
            start = restored_offset(saved, stream.created, stream.span)
            if not self._restored:
                self._restored = True
                report_restored(logger, self._group, partition, saved, stream.created, stream.span)
        return await create_durable(session, self._topic, self._group, start)

    async def _resolve_start(self, session: NatsSession, stream: api.Stream) -> int:
        start = self._membership.start
        if isinstance(start, datetime):
            return await api.offset_at(session, self._topic, stream.span, start)
        return stream.span.end if start == "latest" else stream.span.start

    def _require_safe_config(self, config: dict[str, Any]) -> None:
        unsafe = ("deliver_subject", "filter_subject", "filter_subjects", "headers_only", "backoff")
        culprits = [name for name in unsafe if config.get(name)]
        if config.get("ack_policy") != "explicit":
            culprits.append("ack_policy")
        if config.get("max_deliver", -1) > 0:
            culprits.append("max_deliver")
        if culprits:
            raise BrokerError(
                f"Its durable consumer was made elsewhere, and its {' and '.join(culprits)} could "
                "lose events. Delete it, or choose another with Subscriber(group=...)."
            )

    async def _configure(
        self, session: NatsSession, durable: api.Durable, wanted: dict[str, Any]
    ) -> api.Durable:
        if wanted.items() <= durable.config.items():
            return durable
        config = durable.config | wanted
        # After a restart, nats-server 2.9 answers the first change with the durable as it was.
        await api.put_durable(session, self._topic, self._group, config)
        return msgspec.structs.replace(durable, config=config)

    def _unacked(self, durable: api.Durable, stream: api.Stream) -> Sequence[int] | None:
        """The unacked sequences, or None until all have been redelivered."""
        delivered = durable.delivered.stream_seq
        pending_state = (durable.created, durable.num_ack_pending)
        # nats-server 2.9 steps `delivered` back when a redelivery finds its pull gone.
        if pending_state != self._pending_state or delivered > self._delivered:
            # A late ack has changed the set, so the count no longer shows that we have them all.
            self._pending_state, self._delivered, self._redelivered = (
                pending_state,
                delivered,
                set(),
            )
        if len(self._redelivered) >= durable.num_ack_pending:
            return sorted(self._redelivered)
        if self._empty_pulls < _STALLED_AFTER:
            return None
        logger.warning(
            f'NATS does not say which events of "{self._topic}" {self._group} left unfinished, '
            "so some will be repeated."
        )
        first = min([max(durable.ack_floor.stream_seq, stream.span.start) + 1, *self._redelivered])
        return range(first, max([self._delivered, *self._redelivered]) + 1)

    async def _collect_redeliveries(
        self, session: NatsSession, stream: api.Stream, expected: int
    ) -> None:
        size = buffer_size_for(
            self._settings.buffer_size, stream.state.messages, stream.state.bytes
        )
        before, over = len(self._redelivered), asyncio.Event()
        batch = min(size, expected - before)

        async def receive(message: Msg) -> None:
            nonlocal batch
            if message.reply:
                self._redelivered.add(api.read_ack_subject(message.reply)[1])
                batch -= 1
            if not (message.reply and batch):
                over.set()

        async with session.inbox(receive, over.set) as inbox:
            body = api.pull_body(batch, _REDELIVERY_PULL)
            await session.publish(api.pull_subject(self._topic, self._group), body, inbox)
            await wait_and_clear(over, 10 * _REDELIVERY_PULL)
        if session.closed:
            raise session.interruption()
        if len(self._redelivered) > before:
            self._empty_pulls = 0
        else:
            self._empty_pulls += 1
            await asyncio.sleep(_REDELIVERY_PULL / 5)
