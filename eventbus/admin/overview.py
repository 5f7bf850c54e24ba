"""The overview page and the schedules page."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from django.http import HttpRequest, HttpResponse

from eventbus.admin.charts import lag_chart
from eventbus.admin.outbox import outbox_figures
from eventbus.admin.pages import BROKER_TIMEOUT, page
from eventbus.conf import aliases, get_connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.models import MalformedSchedule
from eventbus.operations.actions.retention import HoldersQuery
from eventbus.operations.health.gathering import subscriber_snapshots
from eventbus.operations.health.rules import HealthStatus, health_of
from eventbus.operations.health.schedules import ScheduleSummaryQuery
from eventbus.operations.health.subscribers import known_subscribers
from eventbus.operations.reporting import history
from eventbus.operations.reporting.lag_samples import LagPoint
from eventbus.outbox.topics import schedule_topics

_SPARKLINE = history.ChartPeriod(15 * 60, history.PERIODS["hour"].step)
_MOST_DAYS = 60
_MOST_MALFORMED = 20


def overview(request: HttpRequest) -> HttpResponse:
    connections = [get_connection(alias) for alias in aliases()]
    queries = [ScheduleSummaryQuery(each, BROKER_TIMEOUT) for each in connections]
    holders = HoldersQuery(BROKER_TIMEOUT)
    found = subscriber_snapshots(known_subscribers(), BROKER_TIMEOUT)
    points = _histories([each.config for each in found])
    rows: list[dict[str, Any]] = [
        {
            "snapshot": each,
            "health": health_of(each),
            "sparkline": lag_chart(points[each.config.group], _SPARKLINE, each.now, each.jitter),
        }
        for each in found
    ]
    rows.sort(key=lambda row: row["health"].status.rank)
    return page(
        request,
        "overview",
        "Event bus",
        rows=rows,
        unhealthy=len([row for row in rows if row["health"].status is not HealthStatus.OK]),
        # One notice for each distinct error of a broker.
        without_broker=list(
            {each.broker_error: each for each in found if each.broker_error}.values()
        ),
        holders=holders.answer(),
        **outbox_figures(),
        upcoming=[query.answer() for query in queries],
        several_connections=len(connections) > 1,
    )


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
