"""All that reports, metrics and probes may know of a running subscriber."""

from dataclasses import dataclass

from eventbus.core.lifecycle import Lifecycle, followed_by
from eventbus.core.snapshot import EngineSnapshot
from eventbus.core.work import Run


class SubscriberState(Lifecycle):
    # Until the group's first assignment, which may be empty.
    JOINING = followed_by("RUNNING", "DRAINING")
    # Until a signal, or a failure with on_failure="stop".
    RUNNING = followed_by("DRAINING")
    # No event begins. Until those begun have finished, or DRAIN_TIMEOUT has passed.
    DRAINING = followed_by("LEAVING")
    # Until the broker thread has revoked every partition, committed and left the group.
    LEAVING = followed_by("STOPPED")
    STOPPED = followed_by()

    @property
    def is_stopping(self) -> bool:
        return self is not SubscriberState.RUNNING and self is not SubscriberState.JOINING


@dataclass(frozen=True, kw_only=True)
class ConsumerSnapshot:
    name: str
    group: str
    state: SubscriberState
    engine: EngineSnapshot
    troubles: list[str]
    """What it is waiting for, each as the rest of a sentence about the subscriber."""
    task_ids: dict[Run, str | None]
    """Of the runs that `engine` names."""
    passed_over: int
    """How many events no handler wanted."""
    unknown_types: dict[tuple[str, str], int]
    """Of those, the counts of types that no event class declares, by topic and type."""
