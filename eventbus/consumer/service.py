"""A subscriber as a service: its loop, its feeder and its keeper, on three threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from django.db import DatabaseError, InterfaceError

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, GroupPosition
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.loop import EngineLoop
from eventbus.core.engine import Engine
from eventbus.core.records import Partition
from eventbus.database.retrying import close_connections
from eventbus.declare.errors import ConfigurationError
from eventbus.processes.supervisor import ServiceGaveUp
from eventbus.store.dead_letters import has_operator_requests

T = TypeVar("T")

_TIMEOUT = 5.0


class SubscriberService:
    def __init__(self, config: SubscriberConfig) -> None:
        self.config = config
        self.loop = EngineLoop(config)
        self.is_paused: Callable[[Partition], bool] = lambda partition: False
        """What an operator has paused does not count against being idle."""
        self._feeding = True
        self._crash: BaseException | None = None

    @property
    def name(self) -> str:
        return self.config.name

    def run(self) -> None:
        loop = self.loop
        self._start("keeper", loop.keeper.run)
        self._start("feeder", self._feed)
        try:
            while self._feeding and self._crash is None and not loop.gave_up:
                loop.turn()
        finally:
            loop.close()
        if isinstance(self._crash, BrokerError | ConfigurationError):
            raise ServiceGaveUp(str(self._crash))
        if self._crash is not None:
            raise self._crash
        if loop.stopped_by is not None:
            raise ServiceGaveUp(loop.stopped_by)

    def stop(self) -> None:
        self.loop.post(self.loop.stop)

    def ask(self, question: Callable[[EngineLoop], T]) -> Future[T]:
        """Runs `question` on the loop's thread, the only one that may look at the engine."""
        answer: Future[T] = Future()

        def respond() -> None:
            try:
                answer.set_result(question(self.loop))
            except Exception as error:
                answer.set_exception(error)

        self.loop.post(respond)
        return answer

    def positions(self) -> list[GroupPosition]:
        config = self.config
        admin = broker_for(config.connection).admin()
        return admin.positions({config.group: list(config.topics)}, _TIMEOUT)

    def is_idle(self) -> bool:
        try:
            if not self._has_nothing_in_hand():
                return False
            config, positions = self.config, self.positions()
            return (
                {each.partition.topic for each in positions} == set(config.topics)
                and not any(each.lag and not self.is_paused(each.partition) for each in positions)
                and not has_operator_requests(
                    config.group, config.topics, config.connection.database
                )
                and self._has_nothing_in_hand()
            )
        except (BrokerError, DatabaseError, InterfaceError, TimeoutError):
            close_connections()
            return False

    def _has_nothing_in_hand(self) -> bool:
        def look(loop: EngineLoop) -> bool:
            if idle := loop.joined and (loop.engine.is_idle or self._rests_paused(loop.engine)):
                loop.commit_soon()
            return idle

        return self.ask(look).result(_TIMEOUT)

    def _rests_paused(self, engine: Engine) -> bool:
        return any(map(self.is_paused, engine.owned)) and all(
            engine.is_drained(partition)
            if self.is_paused(partition)
            else owner.claimed and not (owner.lanes or owner.released or owner.acks)
            for partition, owner in engine.owned.items()
        )

    def _feed(self) -> None:
        self.loop.feeder.run()
        self.loop.post(lambda: setattr(self, "_feeding", False))

    def _start(self, role: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._crash = error
                self.loop.post(lambda: None)

        threading.Thread(target=guarded, name=f"{self.name}-{role}", daemon=True).start()
