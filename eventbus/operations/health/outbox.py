"""What waits in the outboxes, and the verdict on it. No lag shows an event that is still there."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from django.db import DatabaseError

from eventbus.conf import Connection, aliases, get_connection
from eventbus.models import OutboxRow
from eventbus.operations.health.status import Health, HealthStatus
from eventbus.outbox.status import OutboxStatus, UnsentGroup, outbox_statuses
from eventbus.text import counted, duration, first_line, printable

State = OutboxRow.State

_LATE_AFTER = 15.0


@dataclass(frozen=True)
class OutboxSummary:
    """One connection's outbox, in each database that has one."""

    connection: Connection
    statuses: Sequence[OutboxStatus] = ()
    error: str | None = None

    @property
    def groups(self) -> list[UnsentGroup]:
        return [group for status in self.statuses for group in status.groups]

    def feeds(self, connection: Connection) -> bool:
        """Whether its events go to the broker that `connection` reads."""
        own = self.connection
        return own.url == connection.url and (
            own.scheme != "database" or own.database == connection.database
        )

    def only(self, topics: Collection[str]) -> "OutboxSummary":
        statuses = [
            replace(status, groups=[group for group in status.groups if group.topic in topics])
            for status in self.statuses
        ]
        return replace(self, statuses=statuses)


def outbox_summary(connection: Connection) -> OutboxSummary:
    """The outbox may be in another database, whose outage is noted and not raised."""
    try:
        return OutboxSummary(connection, outbox_statuses(connection))
    except DatabaseError as error:
        return OutboxSummary(connection, error=first_line(error))


def outbox_summaries() -> list[OutboxSummary]:
    return [outbox_summary(get_connection(alias)) for alias in aliases()]


def outbox_health(summaries: Sequence[OutboxSummary]) -> Health | None:
    """The worst that can be said of these outboxes. None if their events are leaving in time."""
    statuses = [status for summary in summaries for status in summary.statuses]
    groups = [group for summary in summaries for group in summary.groups]
    if stranded := sum(status.depth for status in statuses if status.relay is None):
        return Health(
            HealthStatus.STOPPED,
            f"No relay is running, with {counted(stranded, 'event')} waiting in the outbox.",
            "Start one with manage.py consume, or manage.py eventbus relay.",
        )
    if failed := [group for group in groups if group.state == State.FAILED]:
        first = max(failed, key=lambda group: group.oldest_age)
        held = sum(status.held for status in statuses)
        behind = f", with {held:,} more held behind" if held else ""
        return Health(
            HealthStatus.STALLED,
            f"The broker has not taken {counted(sum(group.size for group in failed), 'event')} "
            f'from the outbox{behind}. For "{first.topic}": {printable(first.error, 300)}',
            "The relay keeps trying. Mend the cause, or discard them on the Outbox page.",
        )
    if error := next((summary.error for summary in summaries if summary.error), None):
        return Health(HealthStatus.UNKNOWN, f"The outbox cannot be read: {error}")
    oldest = max((group.oldest_age.total_seconds() for group in groups), default=0.0)
    if oldest >= _LATE_AFTER:
        return Health(
            HealthStatus.DRAINING,
            f"The relay has {counted(sum(group.size for group in groups), 'event')} left to send "
            f"from the outbox, and the oldest has waited {duration(oldest)}.",
            "If that does not fall, the relay's log will say what it waits for.",
        )
    return None
