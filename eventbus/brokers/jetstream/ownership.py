"""A member's place at one topic: waiting for its lease, or holding it."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from eventbus.brokers.base import Assignment, BrokerError, Membership, missing_topic_line
from eventbus.brokers.jetstream import api
from eventbus.brokers.jetstream.connection import (
    Interrupted,
    NatsConnection,
    NatsUnreachable,
    Session,
    cancel,
    logger,
    race,
)
from eventbus.brokers.jetstream.lease import DurableLease, DurableLost
from eventbus.brokers.jetstream.pull_consumer import PullConsumer
from eventbus.brokers.jetstream.settings import Settings
from eventbus.brokers.jetstream.takeover import Takeover
from eventbus.core.records import Partition
from eventbus.core.retry import backoff
from eventbus.troubles import Troubles

T = TypeVar("T")

_LOOK_EVERY = 0.5
_FIRST_RETRY, _SLOWEST_RETRY = 0.02, 1.0


class TopicOwnership:
    """Its public fields are guarded by `changed`. Each tenure has its own `assignment` object."""

    def __init__(
        self,
        link: NatsConnection,
        settings: Settings,
        troubles: Troubles,
        changed: threading.Condition,
        membership: Membership,
        topic: str,
    ) -> None:
        self.partition = Partition(topic, 0)
        self.lease = DurableLease(link, topic, membership.group, settings.lease)
        self.assignment: Assignment | None = None
        self.feed: PullConsumer | None = None
        self.stands_by = False
        self.move_to: int | None = None
        self.crash: Exception | None = None
        self._link = link
        self._settings = settings
        self._troubles = troubles
        self._changed = changed
        self._membership = membership
        self._topic, self._group = topic, membership.group
        self._subject = f"{self._group} {topic}"
        self._moved = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        link.loop.call_soon_threadsafe(self._start)

    def move(self, offset: int) -> None:
        """For the consumer's thread, which holds `changed`."""
        self.move_to, self.feed = offset, None
        self._link.loop.call_soon_threadsafe(self._moved.set)

    async def leave(self) -> None:
        """Gives up the lease only after the last ack, which the next owner must not repeat."""
        if feed := self.feed:
            feed.close()
        while self.assignment and (self.move_to is not None or self.owes_acks):
            await asyncio.sleep(0.01)
        await cancel(self._task)
        if self.lease.is_held:
            await self._retrying(lambda _: self.lease.release())

    @property
    def owes_acks(self) -> bool:
        return self.feed is not None and not self.feed.ledger.is_settled

    def _start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            while True:
                while not await self._retrying(self._apply):
                    await asyncio.sleep(_LOOK_EVERY)
                try:
                    await race(self.lease.keep(), self._hold())
                except DurableLost as error:
                    logger.warning("%s", error)
                with self._changed:
                    self.assignment = self.feed = self.move_to = None
                    self._changed.notify_all()
        except Exception as error:
            with self._changed:
                self.crash, self.assignment, self.feed = error, None, None
                self._changed.notify_all()

    async def _apply(self, session: Session) -> bool:
        topic = self._topic
        if (stream := await api.stream(session, topic)) is None:
            self._troubles.begin(f"topic {topic}", missing_topic_line(topic))
            return False
        self._troubles.end(f"topic {topic}", f'The topic "{topic}" is there now.')
        acquired = await self.lease.acquire(stream.config["num_replicas"])
        stands_by = not acquired and self.lease.rival_is_alive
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
            takeover = Takeover(self._settings, self._membership, self._topic)
            left = await self._retrying(partial(takeover.attempt, lease=self.lease))
            feed = PullConsumer(
                self._settings, self._changed, self.lease, self.partition, self._group, left
            )
            with self._changed:
                if self.move_to != offset:
                    continue
                self.feed, self.move_to = feed, None
                self.assignment = self.assignment or feed.assignment
                self._changed.notify_all()
            with contextlib.closing(feed):
                serving = self._retrying(partial(feed.serve, began=self._recovered))
                await race(serving, self._until_moved())

    async def _plan_move(self, offset: int, _: Session) -> None:
        await self.lease.plan_restart(offset)

    async def _until_moved(self) -> None:
        while self.move_to is None:
            await self._moved.wait()
            self._moved.clear()

    async def _retrying(self, work: Callable[[Session], Awaitable[T]]) -> T:
        failures = 0
        while True:
            try:
                result = await work(await self._link.session())
            except DurableLost:
                raise
            except Interrupted as error:
                logger.debug("%s", error)
                failures = 0
            except NatsUnreachable:
                pass  # The link has said so.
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
