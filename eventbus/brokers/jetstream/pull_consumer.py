"""Pulls one durable's messages in order, and sends its acks."""

import asyncio
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from nats.aio.msg import Msg

from eventbus.brokers.base import Assignment, FetchResult, OffsetRange
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.buffers import SHORTEST_EXPIRY, PendingAcks, PullBuffer, Sequencer
from eventbus.brokers.jetstream.connection import (
    Interrupted,
    NatsSession,
    NatsSettings,
    cancel,
    logger,
    race,
    spawn,
    wait_and_clear,
)
from eventbus.brokers.jetstream.lease import DurableLease, DurableLost
from eventbus.brokers.jetstream.takeover import TakeoverResult, buffer_size_for
from eventbus.brokers.jetstream.wire import decode
from eventbus.brokers.offsets import report_jump
from eventbus.core.records import Checkpoint, Partition, Record

_ACK_AND_NEXT = b"+NXT " + api.pull_body(1, SHORTEST_EXPIRY)
_EPOCH = datetime.fromtimestamp(0, UTC)
_CONFIRM_EVERY = 0.2
_REPAIRS_AT_ONCE = 500
_HEARTBEAT, _EXPIRED = "100", "408"


class PullConsumer:
    """`take`, `has_result` and `finish` are for the consumer's thread, which holds `changed`.

    The rest runs on the connection's loop, and holds it to touch the buffer or the acks.
    """

    def __init__(
        self,
        settings: NatsSettings,
        changed: threading.Condition,
        lease: DurableLease,
        taken: TakeoverResult,
    ) -> None:
        self.acks = PendingAcks()
        self.confirmed_at = time.monotonic()
        self._changed = changed
        self._lease = lease
        self._partition = Partition(lease.topic, 0)
        self._topic, self._group = lease.topic, lease.group
        self._owner_tag = taken.durable.config["description"]
        self._largest = min(settings.buffer_size, taken.durable.config["max_waiting"])
        self._touch_every = settings.ack_wait / 4
        self._sequencer: Sequencer[tuple[Record, str]] = Sequencer(taken.delivered, taken.unacked)
        state, span = taken.stream.state, taken.stream.span
        self._buffer = PullBuffer(
            buffer_size_for(self._largest, state.messages, state.bytes), self._sequencer
        )
        # The server may have stepped over deleted messages already, but not with its ack floor.
        expected = taken.unacked[0] - 1 if taken.unacked else taken.durable.ack_floor.stream_seq
        if expected < span.start and not taken.fresh:
            report_jump(logger, self._group, self._partition, expected, span.start)
        if self._sequencer.next <= span.start:
            self._sequencer.skip_to(span.start + 1)
        self.assignment = Assignment(
            partition=self._partition,
            offset=self._sequencer.next - 1,
            end=max(span.end, self._sequencer.next - 1),
            fresh=taken.fresh and not taken.restored,
            log_id=taken.stream.created,
        )
        self._dispatched_below = self.assignment.offset
        self._loop = asyncio.get_running_loop()
        self._send_due, self._repair_due, self._confirm_due = (asyncio.Event() for _ in range(3))
        self._check_due = self._caught_up = False
        self._told_end: int | None = None
        self._skipped: range | None = None
        self._last_new = (-1, -1)
        """The number and sequence of the latest first delivery."""
        self._newest: Record | None = None
        self._server: str | None = None
        self._sent = 0
        """How many of the unconfirmed acks have left on this connection."""
        self._failure: Exception | None = None
        self._touch_at = time.monotonic() + self._touch_every
        self._old_below = self._sequencer.delivered

    def has_result(self) -> bool:
        return bool(self._sequencer.ready) or self._end() not in (None, self._told_end)

    def take(self) -> FetchResult:
        items, self._told_end = self._buffer.take(), self._end()
        records = [record for record, _ in items]
        if records:
            self.acks.open.update((record.offset, subject) for record, subject in items)
            self._dispatched_below = records[-1].offset + 1
            self._buffer.size = buffer_size_for(
                self._largest, len(records), sum(r.size for r in records)
            )
            if self._buffer.is_low or self._sequencer.next <= self._sequencer.delivered:
                self._loop.call_soon_threadsafe(self._send_due.set)
        return FetchResult(self._partition, records, self._told_end)

    def finish(self, checkpoint: Checkpoint) -> None:
        if self.acks.is_settled:
            self.confirmed_at = time.monotonic()
        self.acks.finish(checkpoint)
        if self.acks.due:
            self._loop.call_soon_threadsafe(self._send_due.set)

    def close(self) -> None:
        """Leave the buffered messages to the next owner. Acks are still sent."""
        with self._changed:
            self._buffer.close()

    async def serve(self, session: NatsSession, began: Callable[[], None]) -> None:
        """Pull and ack until it raises. After anything but `DurableLost`, call it again."""
        with self._changed:
            self._buffer.restart()
            self.acks.resend(confirmed_too=session.server != self._server)
        self._server = session.server
        self._failure, self._last_new, self._sent = None, (-1, -1), 0
        delivered = self._sequencer.delivered
        await self._require_same_log(session, await self._check_durable(session), delivered)
        began()
        async with session.inbox(self._receive, self._send_due.set) as inbox:
            await race(self._send(session, inbox), self._repair(session), self._confirm(session))

    async def _require_same_log(
        self, session: NatsSession, span: OffsetRange, delivered: int
    ) -> None:
        """Go back if the stream, which once reached `delivered`, has lost or replaced its end."""
        newest, intact_below = self._newest, span.start
        if span.end >= delivered:
            if newest is None:
                return
            found = await api.message(session, self._topic, seq=newest.offset + 1)
            if found is None or found.milliseconds == newest.timestamp:
                return
        if newest is not None:
            written = _EPOCH + timedelta(milliseconds=newest.timestamp)
            intact_below = await api.offset_at(session, self._topic, span, written)
        with self._changed:
            offset = min(intact_below, next(iter(self.acks.open), self._dispatched_below))
        await self._lease.plan_restart(offset)
        raise DurableLost(
            f'NATS has lost events of "{self._topic}", as after a power cut or a restore. '
            f"{self._group} goes back to offset {offset}."
        )

    def _offer(self, record: Record, subject: str) -> None:
        if self._newest is None or record.offset > self._newest.offset:
            self._newest = record
        self._buffer.offer(record.offset + 1, (record, subject))

    def _end(self) -> int | None:
        sequencer = self._sequencer
        return (
            sequencer.next - 1 if self._caught_up and sequencer.next > sequencer.delivered else None
        )

    async def _receive(self, message: Msg) -> None:
        self._send_due.set()
        if not message.reply:
            self._take_status(message.headers or {})
            return
        count, sequence, number, stamp, to_come = api.read_ack_subject(message.reply)
        record = decode(
            self._topic, sequence, stamp // 10**6, message.subject, message.headers, message.data
        )
        sequencer = self._sequencer
        with self._changed:
            self._buffer.arrived(time.monotonic())
            self._caught_up = not to_come
            if count == 1:
                # Two first deliveries in a row: nothing between them was sent, so nothing is there.
                if sequence > sequencer.next and self._last_new == (number - 1, sequencer.next - 1):
                    self._skip_to(sequence)
                self._last_new = number, sequence
            if sequencer.was_settled(sequence):
                self._failure = DurableLost(f"NATS has forgotten acks of {self._group}.")
            elif sequence > self._dispatched_below:
                self._offer(record, message.reply)
            elif record.offset not in self.acks.open:
                self.acks.due.append(message.reply)

    def _take_status(self, headers: dict[str, str]) -> None:
        status, now = headers.get("Status"), time.monotonic()
        with self._changed:
            if status == _EXPIRED:
                self._buffer.expired(int(headers.get("Nats-Pending-Messages", 1)), now)
                self._check_due |= not (self._caught_up or self._buffer.requested)
            elif status == _HEARTBEAT:
                self._buffer.expired(0, now)
                self._check_due |= (
                    int(headers.get("Nats-Last-Stream", 0)) > self._sequencer.delivered
                )
            else:
                self._failure = Interrupted(f"NATS ended a pull: {headers.get('Description')}.")

    def _skip_to(self, sequence: int) -> None:
        if sequence > self._sequencer.next:
            self._skipped = self._skipped or range(self._sequencer.next, sequence)
            self._check_due = True
            self._sequencer.skip_to(sequence)

    async def _send(self, session: NatsSession, inbox: str) -> None:
        pull_subject = api.pull_subject(self._topic, self._group)
        while True:
            now = time.monotonic()
            if self._failure or session.closed or now > self._buffer.lost_at:
                raise self._failure or session.interruption()
            if not self._lease.is_held:
                raise DurableLost(f"The lease of {self._group} has run out.")
            with self._changed:
                pull, due = self._buffer.pull(now), self.acks.send()
                asking = self._buffer.next_requests(len(due), now)
                in_progress = self._in_progress(now) if now >= self._touch_at else []
                if self._check_due or self._sequencer.next <= self._sequencer.delivered:
                    self._repair_due.set()
                if self.has_result():
                    self._changed.notify_all()
            if pull:
                await session.publish(pull_subject, api.pull_body(*pull), inbox)
            for subject in due[:asking]:
                await session.publish(subject, _ACK_AND_NEXT, inbox)
            for subject in due[asking:]:
                await session.publish(subject, b"+ACK")
            if due:
                self._sent = len(self.acks.unconfirmed)
                self._confirm_due.set()
            for subject in in_progress:
                await session.publish(subject, b"+WPI")
            await wait_and_clear(self._send_due, min(self._buffer.lost_at, self._touch_at) - now)

    def _in_progress(self, now: float) -> list[str]:
        """The ack subjects of messages kept so long that the server must be told to wait."""
        old_below, self._old_below = self._old_below, self._sequencer.delivered
        self._touch_at = now + self._touch_every
        buffered = [(record.offset, subject) for record, subject in self._sequencer.buffered()]
        return [subject for at, subject in [*self.acks.open.items(), *buffered] if at < old_below]

    async def _confirm(self, session: NatsSession) -> None:
        while True:
            await self._confirm_due.wait()
            self._confirm_due.clear()
            if count := self._sent:
                # Acks are applied in order, so the answer to a repeat of the last covers them all.
                if await session.request(self.acks.unconfirmed[count - 1], b"+ACK") is None:
                    raise session.interruption()
                with self._changed:
                    self.acks.confirm(count)
                    self._sent -= count
                    self.confirmed_at = time.monotonic()
            await asyncio.sleep(_CONFIRM_EVERY)

    async def _repair(self, session: NatsSession) -> None:
        """Reads what was lost straight from the stream, which also tells a loss from a deletion."""
        while True:
            await self._repair_due.wait()
            self._repair_due.clear()
            if self._check_due:
                await self._check_durable(session)
            with self._changed:
                wanted, end = (
                    self._buffer.missing()[:_REPAIRS_AT_ONCE],
                    self._sequencer.delivered + 1,
                )
            reads = [spawn(api.message_from(session, self._topic, each)) for each in wanted]
            try:
                for sequence, read in zip(wanted, reads, strict=True):
                    self._fill_gap(sequence, await read, end)
            finally:
                await cancel(*reads)

    def _fill_gap(self, sequence: int, found: api.StoredMessage | None, end: int) -> None:
        self._send_due.set()
        with self._changed:
            if found and found.seq == sequence:
                subject = api.ack_subject(self._topic, self._group, sequence)
                self._offer(found.record(self._topic), subject)
            elif sequence == self._sequencer.next:
                self._skip_to(min(found.seq, end) if found else end)

    async def _check_durable(self, session: NatsSession) -> OffsetRange:
        """Raise unless the durable is still ours, and learn how far it has delivered."""
        self._check_due, skipped = False, self._skipped
        stream, durable = await asyncio.gather(
            api.stream(session, self._topic), api.durable(session, self._topic, self._group)
        )
        if (
            stream is None
            or durable is None
            or durable.config.get("description") != self._owner_tag
        ):
            line = f'The durable {self._group} of "{self._topic}" was deleted or taken over.'
            raise DurableLost(line)
        with self._changed:
            self._sequencer.saw(durable.delivered.stream_seq)
            if not durable.num_pending or self._sequencer.delivered >= stream.span.end:
                self._sequencer.saw(stream.span.end)
                self._caught_up = True
        if skipped:
            self._skipped = None
            if skipped.start <= stream.span.start:
                resumed = min(skipped.stop - 1, stream.span.start)
                report_jump(logger, self._group, self._partition, skipped.start - 1, resumed)
        self._send_due.set()
        return stream.span
