"""One subscriber's page."""

from collections import Counter
from typing import Any

from django.http import HttpRequest, HttpResponse

from eventbus.admin.charts import lag_chart, throughput_chart
from eventbus.admin.pages import BROKER_TIMEOUT, page, subscriber_or_404
from eventbus.admin.paging import ROWS_A_PAGE, numbered_page
from eventbus.operations.actions import rebuilds, reruns
from eventbus.operations.health.gathering import subscriber_snapshots
from eventbus.operations.health.rules import (
    catches_up_in,
    health_of,
    other_findings,
    partition_statuses,
    warnings,
)
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.health.stalls import wait_of
from eventbus.operations.health.status import HealthStatus
from eventbus.operations.health.tenants import largest_tenants
from eventbus.operations.reporting import history

_MOST_BLOCKERS = 6
_MOST_BUSY = 8
_MOST_DEFERRED = 10


def subscriber(request: HttpRequest, name: str) -> HttpResponse:
    config = subscriber_or_404(name)
    (snapshot,) = subscriber_snapshots([config], BROKER_TIMEOUT)
    health = health_of(snapshot)
    chosen = request.GET.get("period", "")
    if chosen not in history.PERIODS:
        chosen = "hour"
    period, database = history.PERIODS[chosen], config.connection.database
    points = history.load([config.group], period, snapshot.now, database)[config.group]
    busiest: Counter[str] = Counter()
    for report in snapshot.reports:
        busiest.update(report.busiest)
    tenants = largest_tenants(snapshot)
    return page(
        request,
        "subscriber",
        config.name,
        config=config,
        snapshot=snapshot,
        health=health,
        rebuild=rebuilds.recent_progress(snapshot),
        reruns=reruns.waiting_requests(snapshot.controls),
        findings=other_findings(snapshot, health),
        catch_up=catches_up_in(snapshot, health),
        warnings=warnings(snapshot),
        without_broker=[snapshot] if snapshot.broker_error else [],
        blockers=[(each, wait_of(each)) for each in snapshot.blockers[:_MOST_BLOCKERS]],
        unshown_blockers=len(snapshot.blockers[_MOST_BLOCKERS:]),
        deferred=snapshot.deferred[:_MOST_DEFERRED],
        tenants=[(each, f"{100 * each.waiting / tenants[0].waiting:.1f}%") for each in tenants],
        period=chosen,
        periods=history.PERIODS,
        lag_chart=lag_chart(points, period, snapshot.now, snapshot.jitter),
        throughput_chart=throughput_chart(points, period, snapshot.now),
        partitions=numbered_page(
            request, _partitions(snapshot, health.status), order="worst first"
        ),
        is_paused=snapshot.controls.pause_of(None) is not None,
        handlers=_handlers(snapshot),
        busiest=[
            (key, count, f"{100 * count / max(busiest.values()):.1f}%")
            for key, count in busiest.most_common(_MOST_BUSY)
        ],
        processes=sorted(snapshot.reports, key=lambda report: report.process),
    )


def _partitions(snapshot: SubscriberSnapshot, overall: HealthStatus) -> list[dict[str, Any]]:
    """Rows for the table: in order if they fit on one page, and otherwise worst first."""
    statuses = partition_statuses(snapshot, overall)
    partitions = list(snapshot.partitions)
    if len(partitions) > ROWS_A_PAGE:
        partitions.sort(key=lambda entry: (statuses[entry.partition].rank, -entry.lag))
    shared = (HealthStatus.DEAD_LETTERS, HealthStatus.DRAINING)
    return [
        {
            "entry": entry,
            # Parked rows are counted by subscriber, so this partition may have none.
            "status": None if statuses[entry.partition] in shared else statuses[entry.partition],
            "waited": snapshot.waited(entry),
            "reported": snapshot.owned.get(entry.partition),
            "owner": snapshot.owners.get(entry.partition),
            "is_paused": entry.partition in snapshot.controls.pauses,
            "seek": snapshot.controls.seeks.get(entry.partition),
        }
        for entry in partitions
    ]


def _handlers(snapshot: SubscriberSnapshot) -> list[dict[str, Any]]:
    """Rows for the table, summed over the live processes."""
    pools = {handler.name: handler.policy.pool for handler in snapshot.config.handlers}
    reported = snapshot.handlers
    rows = []
    for name in dict.fromkeys([*pools, *(stats.name for stats in reported)]):
        own = [stats for stats in reported if stats.name == name]
        row: dict[str, Any] = {
            field: sum(getattr(stats, field) for stats in own) if own else None
            for field in ("rate", "error_rate", "busy", "running", "failed")
        }
        calls = sum(stats.rate + stats.error_rate for stats in own)
        row["latency"] = row["busy"] / calls if calls else None
        rows.append(row | {"name": name, "pool": pools.get(name, "")})
    return rows
