"""Sums up what is scheduled, from the states that the schedulers last published."""

import time
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import partial

from eventbus.brokers.base import BrokerError
from eventbus.conf import Connection
from eventbus.operations.health.gathering import BrokerQuery
from eventbus.scheduler.states import (
    REPORT_EVERY,
    SchedulerState,
    scheduler_states,
    schedules_by_day,
)

_CACHED_FOR = 10.0


@dataclass(frozen=True, kw_only=True)
class ScheduleSummary:
    connection: Connection
    states: list[SchedulerState] = field(default_factory=list)
    asked_at: float = 0.0
    error: str | None = None

    @property
    def days(self) -> dict[date, int]:
        return schedules_by_day(self.states)

    @property
    def total(self) -> int:
        return sum(self.days.values())

    @property
    def due_today(self) -> int:
        """Includes those that are overdue."""
        today = datetime.now(UTC).date()
        return sum(count for day, count in self.days.items() if day <= today)

    @property
    def silent_for(self) -> float | None:
        """Seconds since the oldest report, if that partition's scheduler has missed two."""
        times = [self.asked_at - state.reported_at.timestamp() for state in self.states]
        return max(times) if times and max(times) > 2.5 * REPORT_EVERY else None

    @property
    def is_loading(self) -> bool:
        return any(state.state == "loading" for state in self.states)


_cache: dict[Connection, ScheduleSummary] = {}


class ScheduleSummaryQuery:
    """Asks the broker in the background. That takes a new client, so answers are cached."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self._last = _cache.get(connection) or ScheduleSummary(connection=connection)
        is_due = time.time() - self._last.asked_at > _CACHED_FOR
        ask = partial(scheduler_states, connection)
        self._query = BrokerQuery(connection, ask, timeout) if is_due else None

    def answer(self) -> ScheduleSummary:
        if self._query is None:
            return self._last
        try:
            summary = replace(self._last, states=self._query.answer(), asked_at=time.time())
        except BrokerError as error:
            return replace(self._last, error=str(error))
        _cache[summary.connection] = summary
        return summary
