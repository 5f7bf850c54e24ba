"""What is recorded of a simulation: a list of these, in the order in which they happened."""

from typing import NamedTuple

from eventbus.core.lifecycle import Lifecycle
from tests.simulation.scenario import Task


class Call:
    """One call of a handler. `epochs` names the assignment that each task was sent under."""

    def __init__(self, tasks, epochs, *, fenced=False):
        self.tasks = tasks
        self.epochs = epochs
        self.fenced = fenced
        """It is a Celery task, so a new owner can always find out that it is running."""

    def __repr__(self):
        return repr(
            [(*task, f"epoch {e}") for task, e in zip(self.tasks, self.epochs, strict=True)]
        )


class Dispatched(NamedTuple):
    """An engine has made a run."""

    at: float
    consumer: int
    tasks: list[Task]


class Started(NamedTuple):
    call: Call


class Ended(NamedTuple):
    call: Call
    succeeded: bool


class Usurped(NamedTuple):
    """The next owner began before this one could say which lanes it was still running."""

    epoch: int


class Evicted(NamedTuple):
    """The group has not heard from this assignment's owner for a whole session."""

    epoch: int


class Stored(NamedTuple):
    task: Task


class Buried(NamedTuple):
    task: Task
    holds_lane: bool


class Forgotten(NamedTuple):
    task: Task


class Discarded(NamedTuple):
    task: Task


class Committed(NamedTuple):
    partition: int
    level: int
    metadata: str


class Measured(NamedTuple):
    """What an engine has in memory for one partition."""

    unfinished: int
    unfinished_bytes: int
    buffered: int
    lanes: int
    """Not counting those that wait for an earlier owner."""


class Changed(NamedTuple):
    """The state of a partition, a lane or a circuit breaker, at an input or in `Engine.step`."""

    before: Lifecycle
    after: Lifecycle
    in_step: bool


class Mended(NamedTuple):
    """Poison and hangs end here, long after every other trouble."""

    waiting: list[Task]
    """Unhandled, though nothing is wrong with their lanes."""


class Finished(NamedTuple):
    leftovers: list[str]
