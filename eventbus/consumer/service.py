"""Runs one subscriber on three threads: its loop, its broker thread and its store thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from django.db import DatabaseError, InterfaceError

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, GroupPosition
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.loop import EngineLoop
from eventbus.consumer.snapshot import ConsumerSnapshot, SubscriberState
from eventbus.core.records import Partition
from eventbus.database.retrying import close_connections
from eventbus.declare.errors import ConfigurationError
from eventbus.processes.supervisor import ServiceGaveUp
from eventbus.store.dead_letters import has_operator_requests

T = TypeVar("T")

_TIMEOUT = 5.0


class SubscriberService:
    """`run` blocks until the subscriber has stopped. Any thread may call the rest."""

    def __init__(self, config: SubscriberConfig) -> None:
        self.config = config
        self.loop = EngineLoop(config)
        self.is_paused: Callable[[Partition], bool] = lambda partition: False
        """What an operator has paused does not count against being idle."""
        self._crash: BaseException | None = None

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def is_stopping(self) -> bool:
        return self.loop.state.is_stopping

    def run(self) -> None:
        loop = self.loop
        loop.open_journal()
        self._start("store", loop.store.run)
        self._start("broker", self._run_broker_thread)
        try:
            while loop.state is not SubscriberState.STOPPED and self._crash is None:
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

    def snapshot(self) -> Future[ConsumerSnapshot]:
        """It stays unresolved while the loop is stalled."""
        return self._ask(self.loop.snapshot)

    def positions(self) -> list[GroupPosition]:
        config = self.config
        admin = broker_for(config.connection).admin()
        return admin.positions({config.group: list(config.topics)}, _TIMEOUT)

    def is_idle(self) -> bool:
        """Whether nothing is left to do, in memory, in the broker or in the database."""
        try:
            if not self._is_loop_idle():
                return False
            config, positions = self.config, self.positions()
            return (
                {each.partition.topic for each in positions} == set(config.topics)
                and not any(each.lag and not self.is_paused(each.partition) for each in positions)
                and not has_operator_requests(
                    config.group, config.topics, config.connection.database
                )
                and self._is_loop_idle()
            )
        except (BrokerError, DatabaseError, InterfaceError, TimeoutError):
            close_connections()
            return False

    def _is_loop_idle(self) -> bool:
        return self._ask(lambda: self.loop.commit_if_idle(self.is_paused)).result(_TIMEOUT)

    def _ask(self, question: Callable[[], T]) -> Future[T]:
        """Calls `question` on the loop's thread."""
        answer: Future[T] = Future()

        def respond() -> None:
            try:
                answer.set_result(question())
            except Exception as error:
                answer.set_exception(error)

        self.loop.post(respond)
        return answer

    def _run_broker_thread(self) -> None:
        self.loop.broker.run()
        self.loop.post(self.loop.left)

    def _start(self, role: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._crash = error
                self.loop.post(lambda: None)

        threading.Thread(target=guarded, name=f"{self.name}-{role}", daemon=True).start()
