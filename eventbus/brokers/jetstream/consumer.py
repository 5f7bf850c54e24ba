"""One member of a group on JetStream. It owns each topic whose lease it holds."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

from eventbus.brokers.base import (
    Assignment,
    BrokerError,
    BrokerUnavailable,
    FetchResult,
    Membership,
    RebalanceListener,
    missing_topic_line,
)
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.connection import (
    Interrupted,
    NatsConnection,
    NatsSession,
    NatsSettings,
    NatsUnreachable,
    cancel,
    logger,
    race,
)
from eventbus.brokers.jetstream.lease import DurableLease, DurableLost
from eventbus.brokers.jetstream.pull_consumer import PullConsumer
from eventbus.brokers.jetstream.takeover import Takeover
from eventbus.core.records import Checkpoint, Partition
from eventbus.core.retry import backoff
from eventbus.troubles import Troubles

_TIMEOUT = 5.0


class JetStreamConsumer:
    def __init__(
        self,
        settings: NatsSettings,
        troubles: Troubles,
        membership: Membership,
        listener: RebalanceListener,
    ) -> None:
        self._group = membership.group
        self._address = settings.address
        self._listener = listener
        self._changed = threading.Condition()
        self._connection = NatsConnection(settings, troubles)
        self._topics = {
            Partition(name, 0): TopicOwnership(self._connection, self._changed, membership, name)
            for name in dict.fromkeys(membership.topics)
        }
        self._owned: dict[Partition, Assignment] = {}
        """What the listener has been told."""
        self._confirmed: dict[Partition, float] = {}
        self._paused: set[Partition] = set()
        self._announced = False
        self._open_in: int | None = os.getpid()

    def poll(self, timeout: float) -> list[FetchResult]:
        if self._open_in != os.getpid():
            raise BrokerError(f"This consumer of {self._group} is closed, or is another process's.")
        with self._changed:
            self._changed.wait_for(self._has_work, timeout)
            for topic in self._topics.values():
                if topic.crash:
                    raise BrokerError(f"The consumer of {self._group} broke down.") from topic.crash
            lost = self._lost()
        self._release(lost, lost=True)
        with self._changed:
            gained = self._gained()
        if gained or self._must_announce():
            self._announced = True
            self._owned |= {each.partition: each for each in gained}
            self._listener.assigned(gained)
        with self._changed:
            return [puller.take() for puller in self._ready()]

    def commit(self, checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, BrokerError]:
        refused: dict[Partition, BrokerError] = {}
        with self._changed:
            for partition, checkpoint in checkpoints.items():
                if not self._holds(partition):
                    line = f"This member of {self._group} does not own {partition}."
                    refused[partition] = BrokerError(line)
                elif puller := self._topics[partition].puller:
                    puller.finish(checkpoint)
                    if time.monotonic() > puller.confirmed_at + _TIMEOUT:
                        line = f"NATS at {self._address} is not confirming acks."
                        refused[partition] = BrokerUnavailable(line)
        return refused

    def confirm_ownership(self) -> dict[Partition, float]:
        with self._changed:
            trusted = {
                p: self._topics[p].lease.trusted_until for p in self._owned if self._holds(p)
            }
        before, self._confirmed = self._confirmed, trusted
        return {each: until for each, until in trusted.items() if until != before.get(each)}

    def pause(self, partition: Partition) -> None:
        if partition in self._owned:
            self._paused.add(partition)

    def resume(self, partition: Partition) -> None:
        self._paused.discard(partition)

    def seek(self, partition: Partition, offset: int) -> None:
        with self._changed:
            if self._holds(partition):
                topic = self._topics[partition]
                topic.move(offset)
                self._changed.wait_for(lambda: topic.move_to is None, _TIMEOUT)

    def close(self) -> None:
        if self._open_in != os.getpid():
            return
        self._open_in = None
        with contextlib.closing(self._connection):
            try:
                self._release(self._lost(), lost=True)
                self._release(list(self._owned), lost=False)
            finally:
                with contextlib.suppress(Interrupted):
                    self._connection.run(self._leave(), _TIMEOUT)
                if any(topic.owes_acks for topic in self._topics.values()):
                    logger.warning(
                        "NATS did not confirm the last acks of %s, so some events may be "
                        "delivered again.",
                        self._group,
                    )

    async def _leave(self) -> None:
        await asyncio.gather(*(topic.leave() for topic in self._topics.values()))

    def _holds(self, partition: Partition) -> bool:
        if partition not in self._owned:
            return False
        topic = self._topics[partition]
        return topic.assignment is self._owned[partition] and topic.lease.is_held

    def _has_work(self) -> bool:
        crashed = any(topic.crash for topic in self._topics.values())
        changes = self._lost() or self._gained() or self._must_announce()
        return bool(crashed or self._ready() or changes)

    def _lost(self) -> list[Partition]:
        return [
            each for each, told in self._owned.items() if self._topics[each].assignment is not told
        ]

    def _gained(self) -> list[Assignment]:
        topics = [self._topics[each] for each in self._topics if each not in self._owned]
        return [topic.assignment for topic in topics if topic.assignment and topic.lease.is_held]

    def _must_announce(self) -> bool:
        """Whether to tell the listener that we got nothing. A dead owner is waited out first."""
        return not self._announced and any(topic.stands_by for topic in self._topics.values())

    def _ready(self) -> list[PullConsumer]:
        return [
            puller
            for partition in self._owned
            if partition not in self._paused and self._holds(partition)
            if (puller := self._topics[partition].puller) and puller.has_result()
        ]

    def _release(self, partitions: list[Partition], *, lost: bool) -> None:
        try:
            if partitions:
                self._listener.revoked(partitions, lost=lost)
        finally:
            for partition in partitions:
                del self._owned[partition]
                self._confirmed.pop(partition, None)
                self._paused.discard(partition)


T = TypeVar("T")

_LOOK_EVERY = 0.5
_FIRST_RETRY, _SLOWEST_RETRY = 0.02, 1.0


class TopicOwnership:
    """Waits for one topic's lease and then consumes the topic, on the connection's loop.

    `changed` guards the public fields. Each time it gains the lease, `assignment` is a new object.
    """

    def __init__(
        self,
        connection: NatsConnection,
        changed: threading.Condition,
        membership: Membership,
        topic: str,
    ) -> None:
        self.lease = DurableLease(connection, topic, membership.group)
        self.assignment: Assignment | None = None
        self.puller: PullConsumer | None = None
        self.stands_by = False
        self.move_to: int | None = None
        self.crash: Exception | None = None
        self._connection = connection
        self._settings, self._troubles = connection.settings, connection.troubles
        self._changed = changed
        self._membership = membership
        self._topic, self._group = topic, membership.group
        self._subject = f"{self._group} {topic}"
        self._moved = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        connection.loop.call_soon_threadsafe(self._start)

    def move(self, offset: int) -> None:
        """Start a seek. It is called on the consumer's thread, with `changed` held."""
        self.move_to, self.puller = offset, None
        self._connection.loop.call_soon_threadsafe(self._moved.set)

    async def leave(self) -> None:
        """Gives up the lease only after the last ack, which the next owner must not repeat."""
        if puller := self.puller:
            puller.close()
        while self.assignment and (self.move_to is not None or self.owes_acks):
            await asyncio.sleep(0.01)
        await cancel(self._task)
        if self.lease.is_held:
            await self._retrying(lambda _: self.lease.release())

    @property
    def owes_acks(self) -> bool:
        return self.puller is not None and not self.puller.acks.is_settled

    def _start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            while True:
                while not await self._retrying(self._try_to_acquire):
                    await asyncio.sleep(_LOOK_EVERY)
                try:
                    await race(self.lease.keep(), self._hold())
                except DurableLost as error:
                    logger.warning("%s", error)
                with self._changed:
                    self.assignment = self.puller = self.move_to = None
                    self._changed.notify_all()
        except Exception as error:
            with self._changed:
                self.crash, self.assignment, self.puller = error, None, None
                self._changed.notify_all()

    async def _try_to_acquire(self, session: NatsSession) -> bool:
        topic = self._topic
        if (stream := await api.stream(session, topic)) is None:
            self._troubles.begin(f"topic {topic}", missing_topic_line(topic))
            return False
        self._troubles.end(f"topic {topic}", f'The topic "{topic}" is there now.')
        acquired = await self.lease.acquire(stream.config["num_replicas"])
        stands_by = not acquired and self.lease.owner_is_alive
        if stands_by and not self.stands_by:
            logger.info('Another process has "%s" for %s. Standing by.', topic, self._group)
        with self._changed:
            self.stands_by = stands_by
            self._changed.notify_all()
        return acquired

    async def _hold(self) -> None:
        while True:
            self._moved.clear()
            if (offset := self.move_to) is not None:
                await self._retrying(partial(self._plan_move, offset))
            takeover = Takeover(self._settings, self._membership, self.lease)
            taken = await self._retrying(takeover.attempt)
            puller = PullConsumer(self._settings, self._changed, self.lease, taken)
            with self._changed:
                if self.move_to != offset:
                    continue
                self.puller, self.move_to = puller, None
                self.assignment = self.assignment or puller.assignment
                self._changed.notify_all()
            with contextlib.closing(puller):
                serving = self._retrying(partial(puller.serve, began=self._recovered))
                await race(serving, self._until_moved())

    async def _plan_move(self, offset: int, _: NatsSession) -> None:
        await self.lease.plan_restart(offset)

    async def _until_moved(self) -> None:
        while self.move_to is None:
            await self._moved.wait()
            self._moved.clear()

    async def _retrying(self, work: Callable[[NatsSession], Awaitable[T]]) -> T:
        failures = 0
        while True:
            try:
                result = await work(await self._connection.session())
            except DurableLost:
                raise
            except Interrupted as error:
                logger.debug("%s", error)
                failures = 0
            except NatsUnreachable:
                pass  # The connection has logged it.
            except BrokerError as error:
                line = f'{self._group} cannot consume "{self._topic}". {error} Retrying.'
                self._troubles.begin(self._subject, line, kind=line)
            else:
                self._recovered()
                return result
            failures += 1
            await asyncio.sleep(backoff(failures, _FIRST_RETRY, _SLOWEST_RETRY))

    def _recovered(self) -> None:
        self._troubles.end(self._subject, f'{self._group} can consume "{self._topic}" now.')
