"""The overview page and the schedules page."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from django.http import HttpRequest, HttpResponse

from eventbus.admin.charts import lag_chart
from eventbus.admin.pages import BROKER_TIMEOUT, page
from eventbus.conf import aliases, get_connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.models import MalformedSchedule
from eventbus.operations.actions.retention import HoldersQuery
from eventbus.operations.health.gathering import subscriber_snapshots
from eventbus.operations.health.outbox import outbox_health, outbox_summaries
from eventbus.operations.health.rules import catches_up_in, health_of, other_findings
from eventbus.operations.health.sagas import unmatched_counts
from eventbus.operations.health.schedules import ScheduleSummary, ScheduleSummaryQuery
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.health.status import Health, HealthStatus
from eventbus.operations.health.subscribers import known_subscribers
from eventbus.operations.health.tenants import largest_tenants
from eventbus.operations.reporting import history
from eventbus.operations.reporting.lag_samples import LagPoint
from eventbus.outbox.topics import schedule_topics
from eventbus.text import counted

_SPARKLINE = history.ChartPeriod(15 * 60, history.PERIODS["hour"].step)
_MOST_TENANTS = 3
_MOST_DAYS = 60
_MOST_MALFORMED = 20


def overview(request: HttpRequest) -> HttpResponse:
    connections = [get_connection(alias) for alias in aliases()]
    queries = [ScheduleSummaryQuery(each, BROKER_TIMEOUT) for each in connections]
    holders = HoldersQuery(BROKER_TIMEOUT)
    outboxes = outbox_summaries()
    found = subscriber_snapshots(known_subscribers(), BROKER_TIMEOUT, outboxes)
    points = _histories([each.config for each in found])
    rows = [_row(each, points[each.config.group]) for each in found]
    rows.sort(key=lambda row: row["health"].status.rank)
    upcoming, unmatched = [query.answer() for query in queries], unmatched_counts()
    return page(
        request,
        "overview",
        "Event bus",
        headline=_headline(rows, outbox_health(outboxes), upcoming, sagas=len(unmatched)),
        rows=rows,
        # One notice for each distinct error of a broker.
        without_broker=list(
            {each.broker_error: each for each in found if each.broker_error}.values()
        ),
        holders=holders.answer(),
        unmatched=unmatched.items(),
        outboxes=outboxes,
        outbox_health=outbox_health(outboxes),
        upcoming=upcoming,
        several_connections=len(connections) > 1,
    )


def _row(snapshot: SubscriberSnapshot, points: list[LagPoint]) -> dict[str, Any]:
    health = health_of(snapshot)
    is_behind = health.status is not HealthStatus.OK or snapshot.waiting > snapshot.jitter
    return {
        "snapshot": snapshot,
        "health": health,
        "findings": other_findings(snapshot, health),
        "catch_up": catches_up_in(snapshot, health),
        "tenants": largest_tenants(snapshot)[:_MOST_TENANTS] if is_behind else [],
        "sparkline": lag_chart(points, _SPARKLINE, snapshot.now, snapshot.jitter),
    }


def _headline(
    rows: Sequence[dict[str, Any]],
    outbox: Health | None,
    upcoming: Sequence[ScheduleSummary],
    sagas: int,
) -> str:
    """It says that all is OK only if the outbox, the schedulers and the sagas are too."""
    parts = []
    if unhealthy := sum(row["health"].status is not HealthStatus.OK for row in rows):
        parts.append(f"{unhealthy:,} of {counted(len(rows), 'subscriber')}")
    if outbox is not None:
        parts.append("the outbox")
    if any(each.health.status is not HealthStatus.OK for each in upcoming):
        parts.append("the scheduler")
    if sagas:
        parts.append(counted(sagas, "saga"))
    if parts:
        verb = "need" if max(unhealthy, sagas) > 1 or len(parts) > 1 else "needs"
        listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
        return f"{listed} {verb} a look".capitalize()
    if idle := sum(not row["snapshot"].reports for row in rows):
        return f"No consumer is running for {idle:,} of {counted(len(rows), 'subscriber')}"
    return "Every subscriber is OK" if rows else "No subscribers yet"


def _histories(configs: Sequence[SubscriberConfig]) -> dict[str, list[LagPoint]]:
    found: dict[str, list[LagPoint]] = {}
    for database in {config.connection.database for config in configs}:
        groups = [config.group for config in configs if config.connection.database == database]
        found |= history.load(groups, _SPARKLINE, time.time(), database)
    return found


def schedules(request: HttpRequest) -> HttpResponse:
    queries = [ScheduleSummaryQuery(get_connection(alias), BROKER_TIMEOUT) for alias in aliases()]
    sections = []
    for upcoming in (query.answer() for query in queries):
        days = list(upcoming.days.items())
        shown, later = days[:_MOST_DAYS], days[_MOST_DAYS:]
        most = max((count for _, count in shown), default=1)
        topics = [topic.name for topic in schedule_topics(upcoming.connection).values()]
        malformed = MalformedSchedule.objects.using(upcoming.connection.database)
        malformed = malformed.filter(topic__in=topics).defer("key", "value").order_by("-found_at")
        sections.append(
            {
                "upcoming": upcoming,
                "days": [(day, count, f"{100 * count / most:.1f}%") for day, count in shown],
                "later": sum(count for _, count in later),
                "malformed": malformed[:_MOST_MALFORMED],
            }
        )
    return page(
        request, "schedules", "Schedules", sections=sections, today=datetime.now(UTC).date()
    )
