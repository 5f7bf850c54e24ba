"""Sums up what is scheduled, and judges the schedulers, by the states that they last published."""

import contextlib
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import cached_property, partial

from django.db import DatabaseError

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.conf import Connection
from eventbus.core.records import Partition
from eventbus.models import Control
from eventbus.operations.health.gathering import BrokerQuery
from eventbus.operations.health.status import Health, HealthStatus
from eventbus.outbox.topics import schedule_topics
from eventbus.scheduler.database import pauses_of
from eventbus.scheduler.states import SchedulerState, scheduler_states, schedules_by_day
from eventbus.text import counted, duration

_CACHED_FOR = 4.0
_LEAST_TIMEOUT = 3.0
_STALE_AFTER = 15.0
_MISSED_REPORTS = 3


@dataclass(frozen=True, kw_only=True)
class ScheduleSummary:
    connection: Connection
    states: list[SchedulerState] = field(default_factory=list)
    unserved: list[Partition] = field(default_factory=list)
    """Partitions that hold schedules, and on which no scheduler has ever reported."""
    pauses: dict[str, Control] = field(default_factory=dict)
    """By schedule topic."""
    asked_at: float = 0.0
    error: BrokerError | None = None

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
    def overdue(self) -> int:
        """A lower bound while a scheduler is silent, since nobody is counting."""
        today, total = datetime.now(UTC).date(), 0
        for state in self.states:
            counts = [state.overdue]
            if self._is_silent(state):
                counts.append(sum(count for day, count in state.daily.items() if day < today))
                counts.append(bool(state.next_due and state.next_due.timestamp() < self.asked_at))
            total += max(counts)
        return total

    @property
    def silent_for(self) -> float | None:
        """Seconds since the oldest report, if that partition's scheduler has missed a few."""
        silent = filter(self._is_silent, self.states)
        return max((self.asked_at - each.reported_at.timestamp() for each in silent), default=None)

    @property
    def health(self) -> Health:
        return self.findings[0]

    @cached_property
    def findings(self) -> list[Health]:
        """All that applies, worst first. There is always one."""
        found = filter(None, (self._stopped(), self._late(), self._unknown(), self._paused()))
        return list(found) or [Health(HealthStatus.OK, self._progress())]

    def _is_silent(self, state: SchedulerState) -> bool:
        return self.asked_at - state.reported_at.timestamp() > _MISSED_REPORTS * state.report_every

    def _stopped(self) -> Health | None:
        advice = "Start one with manage.py consume, or manage.py eventbus scheduler."
        if self.silent_for:
            reason = f"No scheduler has reported for {duration(self.silent_for)}"
            if (count := sum(map(self._is_silent, self.states))) < len(self.states):
                reason += f" on {count:,} of {len(self.states):,} partitions"
            return Health(HealthStatus.STOPPED, f"{reason}, so schedules are not firing.", advice)
        if self.unserved:
            reason = f"{self.unserved[0]} holds schedules, and no scheduler has reported on it."
            return Health(HealthStatus.STOPPED, reason, advice)
        return None

    def _late(self) -> Health | None:
        firing = [s for s in self.states if not (s.paused or self._is_silent(s))]
        if not (late := sum(s.overdue for s in firing if s.topic not in self.pauses)):
            return None
        reason = f"The scheduler is running, but is late with {counted(late, 'schedule')}."
        advice = "Unless it is catching up, its log will say what it cannot send."
        return Health(HealthStatus.STALLED, reason, advice)

    def _unknown(self) -> Health | None:
        if self.error is None or time.time() - self.asked_at <= _STALE_AFTER:
            return None
        # A project that schedules nothing has no reason to be allowed to see the topics.
        is_wanted = any(topic.configured for topic in schedule_topics(self.connection).values())
        if not (is_wanted or self.states or isinstance(self.error, BrokerUnavailable)):
            return None
        reason = "The schedules cannot be read from the broker."
        if self.asked_at:
            reason += f" These figures are {duration(time.time() - self.asked_at)} old."
        return Health(HealthStatus.UNKNOWN, reason)

    def _paused(self) -> Health | None:
        if not self.pauses:
            return None
        (topic, pause), *others = self.pauses.items()
        by = f" by {pause.asked_by}" if pause.asked_by else ""
        reason = f'"{topic}" was paused{by} {duration(time.time() - pause.asked_at)} ago'
        if others:
            reason += f", like {counted(len(others), 'other topic')}"
        if self.overdue:
            reason += f", with {counted(self.overdue, 'schedule')} overdue now"
        advice = "Nothing fires until manage.py eventbus scheduler --resume."
        return Health(HealthStatus.PAUSED, f"{reason}.", advice)

    def _progress(self) -> str:
        if self.error is not None and not self.states:
            return "The schedules cannot be read from the broker, and none is known of."
        if any(state.state == "loading" for state in self.states):
            return "A scheduler is still reading its topic, so there may be more."
        if self.states:
            return f"A scheduler is serving {counted(len(self.states), 'partition')}."
        return "Nothing has been scheduled."


_cache: dict[Connection, ScheduleSummary] = {}


class ScheduleSummaryQuery:
    """Asks the broker in the background. That takes a new client, so answers are cached."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self._last = _cache.get(connection) or ScheduleSummary(connection=connection)
        is_due = time.time() - self._last.asked_at > _CACHED_FOR
        ask = partial(_ask_broker, connection)
        self._query = BrokerQuery(connection, ask, timeout) if is_due else None

    def answer(self) -> ScheduleSummary:
        """A pause comes from the database, so it is shown at once, and with the broker down."""
        summary = self._last
        if self._query is not None:
            try:
                summary = self._query.answer()
            except BrokerError as error:
                summary = replace(summary, error=error)
        with contextlib.suppress(DatabaseError):
            summary = replace(summary, pauses=pauses_of(summary.connection))
        return summary


def _ask_broker(connection: Connection, timeout: float) -> ScheduleSummary:
    timeout = max(timeout, _LEAST_TIMEOUT)
    names = [topic.name for topic in schedule_topics(connection).values()]
    logs = broker_for(connection).admin().offset_ranges(names, timeout)
    states = scheduler_states(connection, timeout)
    served = {Partition(state.topic, state.partition) for state in states}
    unserved = sorted(p for p, log in logs.items() if log.end > log.start and p not in served)
    # Cached here, so that an answer that comes too late for one page serves the next.
    _cache[connection] = ScheduleSummary(
        connection=connection, states=states, unserved=unserved, asked_at=time.time()
    )
    return _cache[connection]
