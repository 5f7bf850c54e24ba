"""One assignment of a partition, as the threads that work for the loop see it."""

from collections import deque
from dataclasses import dataclass, field

from eventbus.brokers.base import Assignment
from eventbus.clock import uptime
from eventbus.core.commands import DeleteRows, LoadRows, Park
from eventbus.core.work import LaneKey
from eventbus.store.claims import Claim
from eventbus.store.dead_letters import DeadLetterStore

StoreCommand = Park | DeleteRows | LoadRows


@dataclass(eq=False)
class ClaimedPartition:
    epoch: int
    assignment: Assignment
    claim: Claim
    letters: DeadLetterStore

    # Written by the loop.
    owned_until: float = 0.0
    ended: bool = False

    # Written by the fencing thread.
    fenced: set[LaneKey] | None = None
    """Lanes whose Celery tasks are running for an earlier owner. None until that is known."""

    # The keeper's own.
    has_rows: bool = False
    busy: set[LaneKey] = field(default_factory=set)
    """The lanes that the engine has been told to wait for."""
    errands: deque[StoreCommand] = field(default_factory=deque)

    @property
    def may_claim(self) -> bool:
        """After a freeze or an outage it may be another's, and must not be taken from that one."""
        return not self.ended and uptime() < self.owned_until
