"""The points of the charts. A group never has more than 984 rows."""

import uuid
from collections.abc import Iterable
from typing import NamedTuple

from eventbus.database.inserts import upsert
from eventbus.models import Sample
from eventbus.models.console import group_id
from eventbus.operations.reporting.lag_samples import LagSample, Point


class Period(NamedTuple):
    seconds: int
    step: int


PERIODS = {
    "hour": Period(3600, 10),
    "day": Period(24 * 3600, 300),
    "week": Period(7 * 24 * 3600, 1800),
}
STEPS = [period.step for period in PERIODS.values()]


def record(readings: Iterable[LagSample], database: str) -> None:
    rows = [
        Sample(
            id=uuid.uuid5(group, f"{step}:{int(reading.now.at // step) % (seconds // step)}"),
            group_id=group,
            step=step,
            at=reading.now.at,
            lag=reading.peaks.get(step, reading.now.lag),
            arrived=reading.now.arrived,
            handled=reading.now.handled,
        )
        for reading in readings
        for group in [group_id(reading.group)]
        for seconds, step in PERIODS.values()
    ]
    upsert(Sample, rows, database)


def load(
    groups: Iterable[str], period: Period, now: float, database: str
) -> dict[str, list[Point]]:
    names = {group_id(group): group for group in groups}
    found: dict[str, list[Point]] = {group: [] for group in names.values()}
    rows = Sample.objects.using(database).filter(
        group_id__in=names, step=period.step, at__gt=now - period.seconds
    )
    for group, *point in rows.order_by("at").values_list("group_id", *Point.__struct_fields__):
        found[names[group]].append(Point(*point))
    return found


def prune(database: str, before: float) -> None:
    """Slots are reused, so this finds only the rows of groups that are gone."""
    Sample.objects.using(database).filter(at__lt=before).delete()
