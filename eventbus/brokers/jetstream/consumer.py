"""One member of a group on JetStream. It owns each topic whose lease it holds."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Mapping

from eventbus.brokers.base import (
    Assignment,
    BrokerError,
    BrokerUnavailable,
    FetchResult,
    Membership,
    RebalanceListener,
)
from eventbus.brokers.jetstream.connection import Interrupted, NatsConnection, logger
from eventbus.brokers.jetstream.ownership import TopicOwnership
from eventbus.brokers.jetstream.pull_consumer import PullConsumer
from eventbus.brokers.jetstream.settings import Settings
from eventbus.core.records import Checkpoint, Partition
from eventbus.troubles import Troubles

_PATIENCE = 5.0


class JetStreamConsumer:
    def __init__(
        self,
        settings: Settings,
        troubles: Troubles,
        membership: Membership,
        listener: RebalanceListener,
    ) -> None:
        self._group = membership.group
        self._address = settings.address
        self._listener = listener
        self._changed = threading.Condition()
        self._link = NatsConnection(settings, troubles)
        seats = [
            TopicOwnership(self._link, settings, troubles, self._changed, membership, topic)
            for topic in dict.fromkeys(membership.topics)
        ]
        self._seats = {seat.partition: seat for seat in seats}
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
            self._changed.wait_for(self._has_news, timeout)
            for seat in self._seats.values():
                if seat.crash:
                    raise BrokerError(f"The consumer of {self._group} broke down.") from seat.crash
            lost = self._lost()
        self._release(lost, lost=True)
        with self._changed:
            gained = self._gained()
        if gained or self._must_announce():
            self._announced = True
            self._owned |= {each.partition: each for each in gained}
            self._listener.assigned(gained)
        with self._changed:
            return [feed.take() for feed in self._ready()]

    def commit(self, checkpoints: Mapping[Partition, Checkpoint]) -> dict[Partition, BrokerError]:
        refused: dict[Partition, BrokerError] = {}
        with self._changed:
            for partition, checkpoint in checkpoints.items():
                if not self._holds(partition):
                    line = f"This member of {self._group} does not own {partition}."
                    refused[partition] = BrokerError(line)
                elif feed := self._seats[partition].feed:
                    feed.finish(checkpoint)
                    if time.monotonic() > feed.confirmed_at + _PATIENCE:
                        line = f"NATS at {self._address} is not confirming acks."
                        refused[partition] = BrokerUnavailable(line)
        return refused

    def confirm_ownership(self) -> dict[Partition, float]:
        with self._changed:
            held = {p: self._seats[p].lease.trusted_until for p in self._owned if self._holds(p)}
        before, self._confirmed = self._confirmed, held
        return {each: until for each, until in held.items() if until != before.get(each)}

    def pause(self, partition: Partition) -> None:
        if partition in self._owned:
            self._paused.add(partition)

    def resume(self, partition: Partition) -> None:
        self._paused.discard(partition)

    def seek(self, partition: Partition, offset: int) -> None:
        with self._changed:
            if self._holds(partition):
                seat = self._seats[partition]
                seat.move(offset)
                self._changed.wait_for(lambda: seat.move_to is None, _PATIENCE)

    def close(self) -> None:
        if self._open_in != os.getpid():
            return
        self._open_in = None
        with contextlib.closing(self._link):
            try:
                self._release(self._lost(), lost=True)
                self._release(list(self._owned), lost=False)
            finally:
                with contextlib.suppress(Interrupted):
                    self._link.run(self._leave(), _PATIENCE)
                if any(seat.owes_acks for seat in self._seats.values()):
                    logger.warning(
                        "NATS did not confirm the last acks of %s, so some events may be "
                        "delivered again.",
                        self._group,
                    )

    async def _leave(self) -> None:
        await asyncio.gather(*(seat.leave() for seat in self._seats.values()))

    def _holds(self, partition: Partition) -> bool:
        if partition not in self._owned:
            return False
        seat = self._seats[partition]
        return seat.assignment is self._owned[partition] and seat.lease.is_held

    def _has_news(self) -> bool:
        crashed = any(seat.crash for seat in self._seats.values())
        changes = self._lost() or self._gained() or self._must_announce()
        return bool(crashed or self._ready() or changes)

    def _lost(self) -> list[Partition]:
        return [
            each for each, told in self._owned.items() if self._seats[each].assignment is not told
        ]

    def _gained(self) -> list[Assignment]:
        seats = [seat for partition, seat in self._seats.items() if partition not in self._owned]
        return [seat.assignment for seat in seats if seat.assignment and seat.lease.is_held]

    def _must_announce(self) -> bool:
        """A dead owner's lease is waited out first, as Kafka waits out a session."""
        return not self._announced and any(seat.stands_by for seat in self._seats.values())

    def _ready(self) -> list[PullConsumer]:
        return [
            feed
            for partition in self._owned
            if partition not in self._paused and self._holds(partition)
            if (feed := self._seats[partition].feed) and feed.has_news()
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
