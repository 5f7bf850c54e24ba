"""Stores the points of the lag charts. Rows are reused, so a group has at most 984."""

import uuid
from collections.abc import Iterable
from typing import NamedTuple

from eventbus.database.inserts import upsert
from eventbus.models import Sample
from eventbus.models.console import group_id
from eventbus.operations.reporting.lag_samples import LagPoint, LagSample


class ChartPeriod(NamedTuple):
    seconds: int
    step: int


PERIODS = {
    "hour": ChartPeriod(3600, 10),
    "day": ChartPeriod(24 * 3600, 300),
    "week": ChartPeriod(7 * 24 * 3600, 1800),
}
STEPS = [period.step for period in PERIODS.values()]


def record(samples: Iterable[LagSample], database: str) -> None:
    rows = []
    for sample in samples:
        group, point = group_id(sample.group), sample.latest
        for seconds, step in PERIODS.values():
            slot = int(point.at // step) % (seconds // step)
            rows.append(
                Sample(
                    id=uuid.uuid5(group, f"{step}:{slot}"),
                    group_id=group,
                    step=step,
                    at=point.at,
                    lag=sample.peaks.get(step, point.lag),
                    arrived=point.arrived,
                    handled=point.handled,
                )
            )
    upsert(Sample, rows, database)


def load(
    groups: Iterable[str], period: ChartPeriod, now: float, database: str
) -> dict[str, list[LagPoint]]:
    names = {group_id(group): group for group in groups}
    found: dict[str, list[LagPoint]] = {group: [] for group in names.values()}
    rows = Sample.objects.using(database).filter(
        group_id__in=names, step=period.step, at__gt=now - period.seconds
    )
    columns = "group_id", "at", "lag", "arrived", "handled"
    for group, *point in rows.order_by("at").values_list(*columns):
        found[names[group]].append(LagPoint(*point))
    return found


def prune(database: str, before: float) -> None:
    """Deletes old points. Since rows are reused, only groups that are gone have any."""
    Sample.objects.using(database).filter(at__lt=before).delete()
