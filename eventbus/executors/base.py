"""What an executor implements."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from eventbus.core.records import Partition
from eventbus.core.work import LaneKey, Outcome, Progress, Run

Report = Callable[[Outcome | Progress], None]
"""Posts to the subscriber's loop. Any thread may call it; it never waits."""

HUNG_AFTER = 10.0
"""Seconds of running after which a handler without a `timeout` is reported as hung."""


class Executor(Protocol):
    """Runs one subscriber's handlers of one kind. Every run gets exactly one `Outcome`.

    Every call comes from the subscriber's loop, and must not wait.
    """

    def submit(self, runs: Sequence[Run]) -> None: ...

    def recall(self, run: Run) -> None:
        """Starts no more of `run`. If none of it has started, its outcome is `done=0`."""

    def watch(self, now: float) -> None:
        """Called many times a second while any run is open. `now` is `time.monotonic()`."""

    def close(self) -> None: ...


class Fence(Protocol):
    """Of an executor whose runs can outlive the process that sent them.

    Called off the loop: it may wait, and raises if it cannot tell.
    """

    def claim_all(self, partitions: Sequence[Partition]) -> dict[Partition, set[LaneKey]]:
        """From now on no earlier owner's run can start. Returns the lanes still running."""

    def still_running(
        self, lanes: Mapping[Partition, set[LaneKey]]
    ) -> dict[Partition, set[LaneKey]]:
        """Which of the lanes that `claim_all` returned are still running."""
