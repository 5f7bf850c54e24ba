"""What an executor implements. The rest of eventbus knows no more about any of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from eventbus.conf import Connection
from eventbus.core.records import Partition
from eventbus.core.work import LaneKey, Outcome, PoolSize, Progress, Run
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.handlers import Handler
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.tracing.context import Unit

Report = Callable[[Outcome | Progress], None]
"""Posts to the subscriber's loop. Any thread may call it; it never waits."""

InlineCall = Callable[[Unit, int], object]
"""Calls a handler on the present thread, given how often `RetryScheduled` has been raised."""

HUNG_AFTER = 10.0
"""Seconds of running after which a handler without a `timeout` is reported as hung."""


@dataclass(eq=False)
class RetryScheduled(Exception):
    """An `InlineCall` has failed, and its executor would retry it without telling the engine."""

    when: datetime | float
    """A time, or seconds from now."""
    error: BaseException


class Fence(Protocol):
    """Keeps the runs that a partition's earlier owners have sent apart from ours.

    Except for `fenced_out`, it is called off the loop: it may wait, and raises if it cannot tell.
    """

    def claim_all(self, partitions: Sequence[Partition]) -> dict[Partition, set[LaneKey]]:
        """From now on no earlier owner's run can start. Returns the lanes still running."""

    def still_running(
        self, lanes: Mapping[Partition, set[LaneKey]]
    ) -> dict[Partition, set[LaneKey]]:
        """Which of the lanes that `claim_all` returned are still running."""

    def fenced_out(self) -> set[Partition]:
        """The partitions whose claims were overwritten or lost, and not yet made again.

        It includes those that have rightly moved on, so ask the broker before claiming one again.
        """


class Executor(ABC):
    """Runs one subscriber's handlers of one kind. Every run gets exactly one `Outcome`.

    The subscriber's loop calls an instance's methods, so none of them may wait.
    """

    fence: Fence | None = None
    """For runs that happen in other processes, and so may outlive this one."""

    direct_handlers: Collection[str] = ()
    """Those that it can call with a run's `events`."""

    @abstractmethod
    def __init__(
        self, handlers: Sequence[Handler], connection: Connection, group: str, report: Report
    ) -> None: ...

    @staticmethod
    @abstractmethod
    def pool_size(subscriber: SubscriberOptions) -> PoolSize: ...

    @staticmethod
    @abstractmethod
    def inline(handler: Handler, connection: Connection) -> InlineCall:
        """The handler as the `bus` fixture calls it. The call may return a future."""

    @staticmethod
    def check(handlers: Sequence[Handler], connection: Connection) -> Iterable[ConfigurationError]:
        """For Django's system checks. It connects to nothing."""
        return ()

    @staticmethod
    def busy_workers(handlers: Sequence[Handler], connection: Connection, group: str) -> set[str]:
        """The other processes that are running the group's runs. Raises `ConnectionError`."""
        return set()

    @abstractmethod
    def submit(self, runs: Sequence[Run]) -> None: ...

    @abstractmethod
    def cancel(self, run: Run) -> None:
        """Skips the run's unstarted calls. If none has started, its outcome is `done=0`."""

    def watch(self, now: float) -> None:  # noqa: B027
        """Called many times a second while any run is open. `now` is `time.monotonic()`."""

    @abstractmethod
    def close(self) -> None: ...

    def trouble(self) -> str | None:
        """What keeps it from working, as the rest of a sentence about the subscriber."""
        return None

    def task_id(self, run: Run) -> str | None:
        """The id by which an operator can find the run in another system."""
        return None
