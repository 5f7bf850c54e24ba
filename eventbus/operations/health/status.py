"""The verdicts that a subscriber, an outbox or a scheduler can get."""

from enum import StrEnum
from typing import NamedTuple


class HealthStatus(StrEnum):
    """Worst first."""

    STOPPED = "stopped"
    STALLED = "stalled"
    BACKING_OFF = "backing_off"
    FALLING_BEHIND = "falling_behind"
    DEAD_LETTERS = "dead_letters"
    UNKNOWN = "unknown"
    PAUSED = "paused"
    REWOUND = "rewound"
    DEFERRED = "deferred"
    DRAINING = "draining"
    OK = "ok"

    @property
    def label(self) -> str:
        return "OK" if self is HealthStatus.OK else self.value.replace("_", " ").capitalize()

    @property
    def rank(self) -> int:
        return list(HealthStatus).index(self)


class Health(NamedTuple):
    status: HealthStatus
    reason: str
    advice: str = ""
