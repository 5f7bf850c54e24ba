"""What the holder of a lease does before it consumes: set the durable up, and learn its debts."""

import asyncio
import uuid
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from eventbus.brokers.base import BrokerError, Membership
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.connection import LARGEST_BUFFER, Session, Settings, doze, logger
from eventbus.brokers.jetstream.lease import DurableLease
from eventbus.brokers.offsets import report_jump, report_restored, restored_offset, resume_at
from eventbus.core.records import Partition

_BUFFER_BYTES = 16 * 2**20
_ROLL_CALL = {"ack_wait": api.NANOSECONDS // 4, "max_ack_pending": 1}
_ROLL_CALL_PULL = 0.5
_STALLED_AFTER = 20


class Inheritance(NamedTuple):
    stream: api.Stream
    durable: api.Durable
    delivered: int
    unacked: Sequence[int]
    fresh: bool
    """The durable was made just now."""
    restored: bool
    """It was made at a saved commit, in place of one that had been deleted."""


def fitting(size: int, messages: int, total_bytes: int) -> int:
    """The buffer's size for messages like these."""
    return max(1, min(size, _BUFFER_BYTES * messages // total_bytes)) if total_bytes else size


async def create_durable(session: Session, topic: str, group: str, offset: int) -> api.Durable:
    config = {
        "deliver_policy": "by_start_sequence",
        "opt_start_seq": offset + 1,
        "ack_policy": "explicit",
        # Each +NXT is a waiting request of its own. The server never lets this change.
        "max_waiting": 2 * LARGEST_BUFFER,
    }
    return await api.put_durable(session, topic, group, config)


async def finish_restart(session: Session, lease: DurableLease, topic: str, group: str) -> None:
    """A durable cannot be moved, only replaced. The lease holds its place in between."""
    if (offset := lease.restart_at) is not None:
        span = (await api.existing_stream(session, topic)).span
        await api.delete_durable(session, topic, group)
        await create_durable(session, topic, group, start := resume_at(offset, span))
        await lease.plan_restart(None)
        report_jump(logger, group, Partition(topic, 0), offset, start)


class Takeover:
    """`attempt` may be interrupted any number of times, and goes on with what it has learnt.

    The server tells how many messages are unacked, but not which, and would redeliver them after
    newer ones. So new deliveries are stopped while it is made to name every one.
    """

    def __init__(self, settings: Settings, membership: Membership, topic: str) -> None:
        self._settings = settings
        self._membership = membership
        self._topic = topic
        self._group = membership.group
        self._start: int | None = None
        self._restored = False
        self._named: set[int] = set()
        self._debt: tuple[str, int] | None = None
        self._delivered = 0
        self._fruitless = 0
        self._mark = f"eventbus {uuid.uuid4().hex}"

    async def attempt(self, session: Session, lease: DurableLease) -> Inheritance:
        await finish_restart(session, lease, self._topic, self._group)
        stream, durable = await asyncio.gather(
            api.existing_stream(session, self._topic), self._look_up(session)
        )
        if durable is None:
            if self._start is None:
                self._start = await self._resolve_start(session, stream)
            durable = await self._create(session, stream, self._start)
        self._require_fit(durable.config)
        if (delivered := durable.delivered.stream_seq) > stream.span.end:
            # Either the stream has grown between the two answers, or it has lost its end.
            stream = await api.existing_stream(session, self._topic)
            if delivered > stream.span.end:
                await lease.plan_restart(delivered)
                return await self.attempt(session, lease)
        while (unacked := self._unacked(durable, stream)) is None:
            durable = await self._configure(session, durable, _ROLL_CALL)
            await self._call_the_roll(session, stream, durable.num_ack_pending)
            if (durable := await self._look_up(session)) is None:
                raise BrokerError(f"The durable consumer of {self._group} was deleted.")
        working = {
            "ack_wait": int(self._settings.ack_wait * api.NANOSECONDS),
            "max_ack_pending": self._membership.max_pending,
            # Tells it from a successor of the same name. Its time of creation shifts on a restart.
            "description": self._mark,
        }
        durable = await self._configure(session, durable, working)
        delivered = max([self._delivered, *self._named])
        return Inheritance(
            stream,
            durable,
            delivered,
            unacked,
            fresh=self._start is not None,
            restored=self._restored,
        )

    async def _look_up(self, session: Session) -> api.Durable | None:
        return await api.durable(session, self._topic, self._group)

    async def _create(self, session: Session, stream: api.Stream, start: int) -> api.Durable:
        """A durable that someone has deleted is made again at its saved commit, not at `start`."""
        partition = Partition(self._topic, 0)
        commits = await asyncio.to_thread(self._membership.saved_commits, [partition])
        if (saved := commits.get(partition)) is None:
            return await create_durable(session, self._topic, self._group, start)
        offset = restored_offset(saved, stream.created, stream.span)
        if not self._restored:
            self._restored = True
            report_restored(logger, self._group, partition, saved, stream.created, stream.span)
        return await create_durable(session, self._topic, self._group, offset)

    async def _resolve_start(self, session: Session, stream: api.Stream) -> int:
        start = self._membership.start
        if isinstance(start, datetime):
            return await api.offset_at(session, self._topic, stream.span, start)
        return stream.span.end if start == "latest" else stream.span.start

    def _require_fit(self, config: dict[str, Any]) -> None:
        unfit = ("deliver_subject", "filter_subject", "filter_subjects", "headers_only", "backoff")
        culprits = [name for name in unfit if config.get(name)]
        culprits += ["ack_policy"] if config.get("ack_policy") != "explicit" else []
        culprits += ["max_deliver"] if config.get("max_deliver", -1) > 0 else []
        if culprits:
            raise BrokerError(
                f"Its durable consumer was made elsewhere, and its {' and '.join(culprits)} could "
                "lose events. Delete it, or choose another with Subscriber(group=...)."
            )

    async def _configure(
        self, session: Session, durable: api.Durable, wanted: dict[str, Any]
    ) -> api.Durable:
        if wanted.items() <= durable.config.items():
            return durable
        config = durable.config | wanted
        # After a restart, nats-server 2.9 answers the first change with the durable as it was.
        await api.put_durable(session, self._topic, self._group, config)
        return msgspec.structs.replace(durable, config=config)

    def _unacked(self, durable: api.Durable, stream: api.Stream) -> Sequence[int] | None:
        """None while the roll is incomplete."""
        delivered = durable.delivered.stream_seq
        debt = (durable.created, durable.num_ack_pending)
        # nats-server 2.9 steps `delivered` back when a redelivery finds its pull gone.
        if debt != self._debt or delivered > self._delivered:
            # A late ack has changed the set, so the count no longer vouches for the names.
            self._debt, self._delivered, self._named = debt, delivered, set()
        if len(self._named) >= durable.num_ack_pending:
            return sorted(self._named)
        if self._fruitless < _STALLED_AFTER:
            return None
        logger.warning(
            'NATS does not say which events of "%s" %s left unfinished, so some will be repeated.',
            *(self._topic, self._group),
        )
        first = min([max(durable.ack_floor.stream_seq, stream.span.start) + 1, *self._named])
        return range(first, max([self._delivered, *self._named]) + 1)

    async def _call_the_roll(self, session: Session, stream: api.Stream, expected: int) -> None:
        size = fitting(self._settings.buffer_size, stream.state.messages, stream.state.bytes)
        before, over = len(self._named), asyncio.Event()
        batch = min(size, expected - before)

        async def receive(message: Msg) -> None:
            nonlocal batch
            if message.reply:
                self._named.add(api.read_ack_subject(message.reply)[1])
                batch -= 1
            if not (message.reply and batch):
                over.set()

        async with session.inbox(receive, over.set) as inbox:
            body = api.pull_body(batch, _ROLL_CALL_PULL)
            await session.publish(api.pull_subject(self._topic, self._group), body, inbox)
            await doze(over, 10 * _ROLL_CALL_PULL)
        if session.closed:
            raise session.interruption()
        if len(self._named) > before:
            self._fruitless = 0
        else:
            self._fruitless += 1
            await asyncio.sleep(_ROLL_CALL_PULL / 5)
