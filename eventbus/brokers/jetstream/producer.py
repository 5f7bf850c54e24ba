"""Pipelined publishing that keeps its order across broken connections."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from nats.aio.msg import Msg

from eventbus.brokers.base import BrokerError, BrokerUnavailable, DeliveryCallback, OutgoingRecord
from eventbus.brokers.forks import PerProcess
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.connection import (
    LONGEST_SILENCE,
    NatsConnection,
    NatsSession,
    NatsSettings,
    wait_and_clear,
)
from eventbus.brokers.jetstream.wire import encode
from eventbus.declare.options import NAME
from eventbus.troubles import Troubles

_QUEUE = 100_000
_IN_FLIGHT = 1000
_RETRY_SECONDS = 0.1
_decode_answer = msgspec.json.Decoder(api.ApiResponse).decode


class _Outgoing(NamedTuple):
    topic: str
    subject: str
    headers: dict[str, str]
    data: bytes
    report: DeliveryCallback
    deadline: float


class JetStreamProducer:
    def __init__(self, settings: NatsSettings, troubles: Troubles) -> None:
        self._pipeline = PerProcess(lambda: _PublishPipeline(settings, troubles))
        self._closed = False

    def send(self, record: OutgoingRecord, report: DeliveryCallback) -> None:
        topic = record.topic
        if self._closed:
            report(BrokerUnavailable("The producer is closed."))
        elif not all(NAME.fullmatch(token) for token in topic.split(".")):
            report(BrokerError(f"{topic!r} cannot begin a NATS subject."))
        elif record.partition:
            report(BrokerError(f'The topic "{topic}" has no partition {record.partition}.'))
        elif not self._pipeline.get().accept(record, report):
            report(BrokerUnavailable("Too many records are waiting to be sent to NATS."))

    def poll(self, timeout: float) -> None:
        if not self._closed:
            pipeline = self._pipeline.get()
            pipeline.report(lambda: bool(pipeline.reports), timeout)

    def flush(self, timeout: float) -> int:
        if (pipeline := self._pipeline.current) is None:
            return 0
        pipeline.report(lambda: not pipeline.unanswered, timeout)
        return len(pipeline.unanswered) + len(pipeline.reports)

    def close(self) -> None:
        self._closed = True
        if (pipeline := self._pipeline.current) is not None:
            self._pipeline.discard(pipeline)
            pipeline.close()


class _PublishPipeline:
    """On a new connection, sends all that is unanswered again, in order. NATS drops repeats."""

    def __init__(self, settings: NatsSettings, troubles: Troubles) -> None:
        self.unanswered: dict[int, _Outgoing] = {}
        self.reports: deque[tuple[DeliveryCallback, BrokerError | None]] = deque()
        self._timeout = settings.delivery_timeout
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._unsent: deque[int] = deque()
        self._heard_at = 0.0
        self._connection = NatsConnection(settings, troubles)
        self._work = asyncio.Event()
        asyncio.run_coroutine_threadsafe(self._run(), self._connection.loop)

    def accept(self, record: OutgoingRecord, report: DeliveryCallback) -> bool:
        deadline = time.monotonic() + self._timeout
        item = _Outgoing(record.topic, *encode(record), record.value or b"", report, deadline)
        with self._changed:
            if len(self.unanswered) >= _QUEUE:
                return False
            self.unanswered[number := next(self._numbers)] = item
            self._unsent.append(number)
            if len(self._unsent) == 1:
                self._connection.loop.call_soon_threadsafe(self._work.set)
        return True

    def report(self, enough: Callable[[], bool], timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(enough, timeout)
        while True:
            try:
                report, error = self.reports.popleft()
            except IndexError:
                return
            report(error)

    def close(self) -> None:
        self._connection.close()
        error = BrokerUnavailable("The producer was closed before NATS confirmed the record.")
        for number in list(self.unanswered):
            self._settle(number, error)
        self.report(lambda: True, 0)

    async def _run(self) -> None:
        while True:
            while not self.unanswered:
                # The timer keeps this task referenced, so it is not reported as destroyed at exit.
                await wait_and_clear(self._work, 3600)
            try:
                await self._serve(await self._connection.session())
            except BrokerError as error:
                with self._changed:
                    now = time.monotonic()
                    for number in [n for n, each in self.unanswered.items() if each.deadline < now]:
                        self._settle(number, error)
                    self._unsent = deque(self.unanswered)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, session: NatsSession) -> None:
        async with session.inbox(self._receive, self._work.set, ".*") as inbox:
            self._heard_at = time.monotonic()
            while not session.closed:
                now = time.monotonic()
                with self._changed:
                    in_flight = len(self.unanswered) - len(self._unsent)
                    oldest = next(iter(self.unanswered.values()), None)
                    count = min(_IN_FLIGHT - in_flight, len(self._unsent))
                    numbers = [self._unsent.popleft() for _ in range(count)]
                    batch = [(number, self.unanswered[number]) for number in numbers]
                if not in_flight:
                    self._heard_at = now
                elif now > self._heard_at + LONGEST_SILENCE:
                    await session.close()
                elif oldest and now > oldest.deadline:
                    break
                for number, item in batch:
                    await self._publish(session, number, item, inbox)
                await wait_and_clear(self._work, 0.5 if self.unanswered else 3600)
        raise session.interruption()

    async def _publish(
        self, session: NatsSession, number: int, item: _Outgoing, inbox: str
    ) -> None:
        # nats-py leaves the headers out of its own check, and the server would hang up.
        framing = len("NATS/1.0\r\n\r\n") + len(": \r\n") * len(item.headers)
        size = len(item.data) + framing + sum(map(len, itertools.chain(*item.headers.items())))
        if size > (limit := session.client.max_payload):
            line = f'The record for "{item.topic}" is too large: NATS takes {limit} bytes.'
            self._settle(number, BrokerError(line))
            self._work.set()
        else:
            await session.publish(item.subject, item.data, f"{inbox}.{number}", item.headers)

    async def _receive(self, message: Msg) -> None:
        number = int(message.subject.rpartition(".")[2])
        if (item := self.unanswered.get(number)) is None:
            return
        self._heard_at = time.monotonic()
        if not message.data:
            self._settle(number, BrokerError(f'The topic "{item.topic}" does not exist.'))
        # Any plain subscriber to the subject may answer too, and that is no confirmation.
        with contextlib.suppress(msgspec.DecodeError):
            answer = _decode_answer(message.data)
            if answer.error:
                self._settle(number, answer.error.error(f'write to "{item.topic}"'))
            elif answer.seq:
                self._settle(number, None)
        if self._unsent:
            self._work.set()

    def _settle(self, number: int, error: BrokerError | None) -> None:
        with self._changed:
            self.reports.append((self.unanswered[number].report, error))
            del self.unanswered[number]
            self._changed.notify_all()
