"""One subscriber's page."""

from collections import Counter
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse

from eventbus.admin.charts import lag_chart, throughput_chart
from eventbus.admin.pages import BROKER_TIMEOUT, page, plan_or_404
from eventbus.operations.health.lag import subscriber_snapshots
from eventbus.operations.health.rules import Status, judge, judge_partitions, warnings
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.reporting import history

_PARTITIONS_A_PAGE = 50
_MOST_BLOCKERS = 6
_MOST_BUSY = 8


def subscriber(request: HttpRequest, name: str) -> HttpResponse:
    plan = plan_or_404(name)
    (standing,) = subscriber_snapshots([plan], BROKER_TIMEOUT)
    verdict = judge(standing)
    chosen = request.GET.get("period", "")
    period = history.PERIODS[chosen := chosen if chosen in history.PERIODS else "hour"]
    points = history.load([plan.group], period, standing.now, plan.connection.database)[plan.group]
    busiest: Counter[str] = Counter()
    for report in standing.reports:
        busiest.update(report.busiest)
    partitions = Paginator(_partitions(standing, verdict.status), _PARTITIONS_A_PAGE)
    return page(
        request,
        "subscriber",
        plan.name,
        plan=plan,
        standing=standing,
        verdict=verdict,
        warnings=warnings(standing),
        silent=[standing] if standing.broker_error else [],
        blockers=standing.blockers[:_MOST_BLOCKERS],
        period=chosen,
        periods=history.PERIODS,
        lag_chart=lag_chart(points, period, standing.now, standing.jitter),
        throughput_chart=throughput_chart(points, period, standing.now),
        partitions=partitions.get_page(request.GET.get("page")),
        is_paused=standing.controls.pause_of(None) is not None,
        handlers=_handlers(standing),
        busiest=[
            (key, count, f"{100 * count / max(busiest.values()):.1f}%")
            for key, count in busiest.most_common(_MOST_BUSY)
        ],
        processes=sorted(standing.reports, key=lambda report: report.process),
    )


def _partitions(standing: SubscriberSnapshot, overall: Status) -> list[dict[str, Any]]:
    """In their own order while they fit on a page, and otherwise worst first."""
    statuses = judge_partitions(standing, overall)
    places = list(standing.places)
    if len(places) > _PARTITIONS_A_PAGE:
        places.sort(key=lambda place: (statuses[place.partition].rank, -place.lag))
    shared = (Status.DEAD_LETTERS, Status.DRAINING)
    return [
        {
            "place": place,
            # These are said once, above: the partition itself may have no such rows.
            "status": None if statuses[place.partition] in shared else statuses[place.partition],
            "waited": standing.waited(place),
            "holding": standing.holdings.get(place.partition),
            "owner": standing.owners.get(place.partition),
            "is_paused": place.partition in standing.controls.pauses,
            "seek": standing.controls.seeks.get(place.partition),
        }
        for place in places
    ]


def _handlers(standing: SubscriberSnapshot) -> list[dict[str, Any]]:
    """Summed over the live processes."""
    pools = {handler.name: handler.rules.pool for handler in standing.plan.handlers}
    reported = [figures for report in standing.reports for figures in report.handlers]
    rows = []
    for name in dict.fromkeys([*pools, *(figures.name for figures in reported)]):
        own = [figures for figures in reported if figures.name == name]
        row: dict[str, Any] = {
            field: sum(getattr(figures, field) for figures in own) if own else None
            for field in ("rate", "error_rate", "busy", "running", "failed")
        }
        calls = own and row["rate"] + row["error_rate"]
        row["latency"] = row["busy"] / calls if calls else None
        rows.append(row | {"name": name, "pool": pools.get(name, "")})
    return rows
