"""One assignment of a partition, and the database work that the engine asks for it."""

from collections import deque
from collections.abc import Callable
from functools import partial

from eventbus.brokers.base import Assignment
from eventbus.clock import uptime
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.failure_reporter import FailureReporter
from eventbus.consumer.router import Router
from eventbus.core.commands import DeleteRows, LoadRows, StoreCommand
from eventbus.core.engine import Engine
from eventbus.core.work import LaneKey
from eventbus.store.claims import Claim
from eventbus.store.dead_letters import DeadLetterStore

Reply = Callable[[], None]
"""To be called on the engine's thread."""


class ClaimedPartition:
    """Three threads share it, and each field has one writer."""

    def __init__(
        self, config: SubscriberConfig, router: Router, assignment: Assignment, epoch: int
    ) -> None:
        self.assignment = assignment
        self.partition = assignment.partition
        self.epoch = epoch
        self.claim = Claim(config.name, config.group, self.partition, config.connection.database)
        self.store = DeadLetterStore(self.claim, router)

        # Written by the loop.
        self.owned_until = 0.0
        self.has_ended = False

        # Written by the fence thread.
        self.running_in_workers: set[LaneKey] | None = None
        """Lanes whose tasks are running for an earlier owner. None until that is known."""

        # Written by the store thread.
        self.has_rows = False
        self.running_elsewhere: set[LaneKey] = set()
        """The lanes that the engine has been told to wait for."""
        self.commands: deque[StoreCommand] = deque()

    @property
    def may_claim(self) -> bool:
        """False while the partition may be another member's, as after a freeze or an outage."""
        return not self.has_ended and uptime() < self.owned_until

    def execute(
        self, command: StoreCommand, engine: Engine, reporter: FailureReporter
    ) -> list[Reply]:
        """Runs the command's queries. Call the replies once their transaction has committed.

        A load raises `RoutingDeferred` if its rows cannot be decoded for now.
        """
        if isinstance(command, DeleteRows):
            self.store.delete(command.deliveries)
            return []
        if isinstance(command, LoadRows):
            rows = self.store.load(command.lane, command.count, command.size)
            return [partial(engine.loaded, command, rows)]
        self.has_rows = True
        replies: list[Reply] = []
        if command.failed is not None:
            replies.append(partial(reporter.dead_lettered, self.store.dead_letter(command.failed)))
        self.store.park(command.waiting)
        return [*replies, partial(engine.parked, command)]
