"""One assignment of a partition, and the database work that the engine asks for it."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from eventbus.brokers.base import Assignment
from eventbus.clock import uptime
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.failure_reporter import FailureReporter
from eventbus.consumer.router import Router
from eventbus.core.commands import DeleteRows, LoadRows, Park, RecordFailure, StoreCommand
from eventbus.core.engine import Engine
from eventbus.core.work import LaneKey
from eventbus.store.claims import Claim
from eventbus.store.dead_letters import DeadLetterStore

Reply = Callable[[], None]
"""To be called on the engine's thread."""


class Executed(NamedTuple):
    replies: list[Reply]
    """To be called once the transaction has committed."""
    deferred: list[LoadRows]
    """Their rows cannot be decoded for now."""


class ClaimedPartition:
    """Several threads share it, and each field has one writer."""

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

        # Written by a repair, before it stores rows.
        self.was_repaired = False

        # Written by the store thread.
        self.has_rows = False
        self.running_elsewhere: set[LaneKey] = set()
        """The lanes that the engine has been told to wait for."""
        self.commands: deque[StoreCommand] = deque()
        self.gathers_until = 0.0

    @property
    def may_claim(self) -> bool:
        """False while the partition may be another member's, as after a freeze or an outage."""
        return not self.has_ended and uptime() < self.owned_until

    @property
    def may_have_rows(self) -> bool:
        """While it may, the store thread looks for operators' replays."""
        return self.has_rows or self.was_repaired

    def execute(
        self, commands: Sequence[StoreCommand], engine: Engine, reporter: FailureReporter
    ) -> Executed:
        """Runs the commands in a few statements: their parks, then deletes, and then loads.

        That keeps what their order means. A row is deleted only after its park, and a load may
        always see more than what came before it.
        """
        replies: list[Reply] = []
        parks = [each for each in commands if isinstance(each, Park)]
        if parks:
            self.has_rows = True
        self.store.park(delivery for park in parks for delivery in park.waiting)
        for each in commands:
            if isinstance(each, RecordFailure) and not self.store.record_failure(each):
                lane = each.delivery.lane
                replies.append(partial(engine.lane_released, self.partition, self.epoch, lane))
        for park in parks:
            if park.failed is not None:
                replies.append(partial(reporter.dead_lettered, self.store.dead_letter(park.failed)))
            replies.append(partial(engine.parked, park))
        deletes = [each for each in commands if isinstance(each, DeleteRows)]
        self.store.delete([delivery for each in deletes for delivery in each.deliveries])
        loads = [each for each in commands if isinstance(each, LoadRows)]
        pages = self.store.load(loads)
        replies += [
            partial(engine.loaded, each, pages[each.lane]) for each in loads if each.lane in pages
        ]
        return Executed(replies, [each for each in loads if each.lane not in pages])
