"""One owner's traffic with one durable: messages in, in order; pulls and acks out."""

import asyncio
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from nats.aio.msg import Msg

from eventbus.brokers.base import Assignment, FetchResult, OffsetRange
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.buffers import FAST, PendingAcks, PullBuffer, Sequencer
from eventbus.brokers.jetstream.connection import (
    Interrupted,
    Session,
    Settings,
    cancel,
    doze,
    logger,
    race,
    spawn,
)
from eventbus.brokers.jetstream.lease import DurableLease, DurableLost
from eventbus.brokers.jetstream.takeover import Inheritance, fitting
from eventbus.brokers.jetstream.wire import decode
from eventbus.brokers.offsets import report_jump
from eventbus.core.records import Checkpoint, Partition, Record

_ACK_AND_NEXT = b"+NXT " + api.pull_body(1, FAST)
_CONFIRM_EVERY = 0.2
_REPAIRS_AT_ONCE = 500
_HEARTBEAT, _EXPIRED = "100", "408"


class PullConsumer:
    """`take`, `has_news` and `finish` are for the consumer's thread, which holds `changed`.

    The rest runs on the link's loop, and holds it wherever it touches the buffer or the ledger.
    """

    def __init__(
        self,
        settings: Settings,
        changed: threading.Condition,
        lease: DurableLease,
        partition: Partition,
        group: str,
        left: Inheritance,
    ) -> None:
        self.ledger = PendingAcks()
        self.confirmed_at = time.monotonic()
        self._changed = changed
        self._lease = lease
        self._partition = partition
        self._topic, self._group = partition.topic, group
        self._mark = left.durable.config["description"]
        self._largest = min(settings.buffer_size, left.durable.config["max_waiting"])
        self._touch_every = settings.ack_wait / 4
        self._order: Sequencer[tuple[Record, str]] = Sequencer(left.delivered, left.unacked)
        state, span = left.stream.state, left.stream.span
        self._buffer = PullBuffer(fitting(self._largest, state.messages, state.bytes), self._order)
        # The server may have stepped over deleted messages already, but not with its ack floor.
        expected = left.unacked[0] - 1 if left.unacked else left.durable.ack_floor.stream_seq
        if expected < span.start and not left.fresh:
            report_jump(logger, group, partition, expected, span.start)
        if self._order.next <= span.start:
            self._order.skip_to(span.start + 1)
        self.assignment = Assignment(
            partition=partition,
            offset=self._order.next - 1,
            end=max(span.end, self._order.next - 1),
            fresh=left.fresh and not left.restored,
            log_id=left.stream.created,
        )
        self._dispatched_below = self.assignment.offset
        self._loop = asyncio.get_running_loop()
        self._send_due, self._repair_due, self._confirm_due = (asyncio.Event() for _ in range(3))
        self._audit_due = self._caught_up = False
        self._told_end: int | None = None
        self._hole: range | None = None
        self._last_new = (-1, -1)
        """The number and sequence of the latest first delivery."""
        self._newest: Record | None = None
        self._server: str | None = None
        self._sent = 0
        """How many of the unconfirmed acks have left on this connection."""
        self._failure: Exception | None = None
        self._touch_at = time.monotonic() + self._touch_every
        self._old_below = self._order.delivered

    def has_news(self) -> bool:
        return bool(self._order.ready) or self._end() not in (None, self._told_end)

    def take(self) -> FetchResult:
        items, self._told_end = self._buffer.take(), self._end()
        records = [record for record, _ in items]
        if records:
            self.ledger.open.update((record.offset, subject) for record, subject in items)
            self._dispatched_below = records[-1].offset + 1
            self._buffer.size = fitting(self._largest, len(records), sum(r.size for r in records))
            if self._buffer.is_low or self._order.next <= self._order.delivered:
                self._loop.call_soon_threadsafe(self._send_due.set)
        return FetchResult(self._partition, records, self._told_end)

    def finish(self, checkpoint: Checkpoint) -> None:
        if self.ledger.is_settled:
            self.confirmed_at = time.monotonic()
        self.ledger.finish(checkpoint)
        if self.ledger.due:
            self._loop.call_soon_threadsafe(self._send_due.set)

    def close(self) -> None:
        """What it held is left to the next owner. Acks are still sent."""
        with self._changed:
            self._buffer.close()

    async def serve(self, session: Session, began: Callable[[], None]) -> None:
        """Until it raises. After anything but `DurableLost`, call it again."""
        with self._changed:
            self._buffer.restart()
            self.ledger.doubt(confirmed_too=session.server != self._server)
        self._server = session.server
        self._failure, self._last_new, self._sent = None, (-1, -1), 0
        delivered = self._order.delivered
        await self._require_same_log(session, await self._audit(session), delivered)
        began()
        async with session.inbox(self._receive, self._send_due.set) as inbox:
            await race(self._send(session, inbox), self._repair(session), self._confirm(session))

    async def _require_same_log(self, session: Session, span: OffsetRange, delivered: int) -> None:
        intact = await rolled_back_to(session, self._topic, span, delivered, self._newest)
        if intact is not None:
            with self._changed:
                offset = min(intact, next(iter(self.ledger.open), self._dispatched_below))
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
        order = self._order
        return order.next - 1 if self._caught_up and order.next > order.delivered else None

    async def _receive(self, message: Msg) -> None:
        self._send_due.set()
        if not message.reply:
            self._take_status(message.headers or {})
            return
        count, sequence, number, stamp, to_come = api.read_ack_subject(message.reply)
        record = decode(
            self._topic, sequence, stamp // 10**6, message.subject, message.headers, message.data
        )
        order = self._order
        with self._changed:
            self._buffer.arrived(time.monotonic())
            self._caught_up = not to_come
            if count == 1:
                # Two first deliveries in a row: nothing between them was sent, so nothing is there.
                if sequence > order.next and self._last_new == (number - 1, order.next - 1):
                    self._skip_to(sequence)
                self._last_new = number, sequence
            if order.was_settled(sequence):
                self._failure = DurableLost(f"NATS has forgotten acks of {self._group}.")
            elif sequence > self._dispatched_below:
                self._offer(record, message.reply)
            elif record.offset not in self.ledger.open:
                self.ledger.due.append(message.reply)

    def _take_status(self, headers: dict[str, str]) -> None:
        status, now = headers.get("Status"), time.monotonic()
        with self._changed:
            if status == _EXPIRED:
                self._buffer.expired(int(headers.get("Nats-Pending-Messages", 1)), now)
                self._audit_due |= not (self._caught_up or self._buffer.requested)
            elif status == _HEARTBEAT:
                self._buffer.expired(0, now)
                self._audit_due |= int(headers.get("Nats-Last-Stream", 0)) > self._order.delivered
            else:
                self._failure = Interrupted(f"NATS ended a pull: {headers.get('Description')}.")

    def _skip_to(self, sequence: int) -> None:
        if sequence > self._order.next:
            self._hole = self._hole or range(self._order.next, sequence)
            self._audit_due = True
            self._order.skip_to(sequence)

    async def _send(self, session: Session, inbox: str) -> None:
        pull_subject = api.pull_subject(self._topic, self._group)
        while True:
            now = time.monotonic()
            if self._failure or session.closed or now > self._buffer.lost_at:
                raise self._failure or session.interruption()
            if not self._lease.is_held:
                raise DurableLost(f"The lease of {self._group} has run out.")
            with self._changed:
                pull, acks = self._buffer.pull(now), self.ledger.send()
                asking = self._buffer.next_requests(len(acks), now)
                in_progress = self._in_progress(now) if now >= self._touch_at else []
                if self._audit_due or self._order.next <= self._order.delivered:
                    self._repair_due.set()
                if self.has_news():
                    self._changed.notify_all()
            if pull:
                await session.publish(pull_subject, api.pull_body(*pull), inbox)
            for subject in acks[:asking]:
                await session.publish(subject, _ACK_AND_NEXT, inbox)
            for subject in acks[asking:]:
                await session.publish(subject, b"+ACK")
            if acks:
                self._sent = len(self.ledger.unconfirmed)
                self._confirm_due.set()
            for subject in in_progress:
                await session.publish(subject, b"+WPI")
            await doze(self._send_due, min(self._buffer.lost_at, self._touch_at) - now)

    def _in_progress(self, now: float) -> list[str]:
        """The ack subjects of what has been here since before the last round."""
        old_below, self._old_below = self._old_below, self._order.delivered
        self._touch_at = now + self._touch_every
        held = [(record.offset, subject) for record, subject in self._order.held()]
        return [subject for at, subject in [*self.ledger.open.items(), *held] if at < old_below]

    async def _confirm(self, session: Session) -> None:
        while True:
            await self._confirm_due.wait()
            self._confirm_due.clear()
            if count := self._sent:
                # Acks are applied in order, so the answer to a repeat of the last covers them all.
                if await session.request(self.ledger.unconfirmed[count - 1], b"+ACK") is None:
                    raise session.interruption()
                with self._changed:
                    self.ledger.confirm(count)
                    self._sent -= count
                    self.confirmed_at = time.monotonic()
            await asyncio.sleep(_CONFIRM_EVERY)

    async def _repair(self, session: Session) -> None:
        """Reads what was lost straight from the stream, which also tells a loss from a deletion."""
        while True:
            await self._repair_due.wait()
            self._repair_due.clear()
            if self._audit_due:
                await self._audit(session)
            with self._changed:
                wanted, end = self._buffer.missing()[:_REPAIRS_AT_ONCE], self._order.delivered + 1
            reads = [spawn(api.message_from(session, self._topic, each)) for each in wanted]
            try:
                for sequence, read in zip(wanted, reads, strict=True):
                    self._mend(sequence, await read, end)
            finally:
                await cancel(*reads)

    def _mend(self, sequence: int, found: api.Stored | None, end: int) -> None:
        self._send_due.set()
        with self._changed:
            if found and found.seq == sequence:
                subject = api.ack_subject(self._topic, self._group, sequence)
                self._offer(found.record(self._topic), subject)
            elif sequence == self._order.next:
                self._skip_to(min(found.seq, end) if found else end)

    async def _audit(self, session: Session) -> OffsetRange:
        self._audit_due, hole = False, self._hole
        stream, durable = await asyncio.gather(
            api.stream(session, self._topic), api.durable(session, self._topic, self._group)
        )
        if stream is None or durable is None or durable.config.get("description") != self._mark:
            raise DurableLost(
                f'The durable {self._group} of "{self._topic}" was deleted or taken over.'
            )
        with self._changed:
            self._order.saw(durable.delivered.stream_seq)
            if not durable.num_pending or self._order.delivered >= stream.span.end:
                self._order.saw(stream.span.end)
                self._caught_up = True
        if hole:
            self._hole = None
            if hole.start <= stream.span.start:
                resumed = min(hole.stop - 1, stream.span.start)
                report_jump(logger, self._group, self._partition, hole.start - 1, resumed)
        self._send_due.set()
        return stream.span


_EPOCH = datetime.fromtimestamp(0, UTC)


async def rolled_back_to(
    session: Session, topic: str, span: OffsetRange, delivered: int, newest: Record | None
) -> int | None:
    """An offset below which the stream is as it was, or None if all of it is.

    It once reached `delivered`, and `newest` is the last record that was read from it.
    """
    if span.end >= delivered:
        if newest is None:
            return None
        found = await api.message(session, topic, seq=newest.offset + 1)
        if found is None or found.milliseconds == newest.timestamp:
            return None
    if newest is None:
        return span.start
    written = _EPOCH + timedelta(milliseconds=newest.timestamp)
    return await api.offset_at(session, topic, span, written)
