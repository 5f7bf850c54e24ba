"""Charts as SVG paths, in a box of 1,000 by 100 that the page stretches to fit."""

from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import groupby, pairwise
from typing import NamedTuple

from django.utils import timezone
from django.utils.dateformat import format as format_date

from eventbus.operations.reporting.history import ChartPeriod
from eventbus.operations.reporting.lag_samples import LagPoint
from eventbus.text import per_second

Series = list[tuple[float, float]]

_WIDTH, _HEIGHT = 1000, 100
_SHORTEST = 6
"""The fewest steps that a chart spans, however short the history is."""
_MISSED_STEPS = 3.5
_MOST_TOOLTIPS = 90


class ChartLine(NamedTuple):
    name: str
    line: str
    area: str


class ChartTooltip(NamedTuple):
    x: str
    width: str
    value: str
    """The highest of the figures in `text`, by which the script finds a peak."""
    text: str


class Chart(NamedTuple):
    lines: list[ChartLine]
    levels: list[str]
    """The labels of the vertical axis, from the top down."""
    times: list[str]
    tooltips: list[ChartTooltip]
    highest: str
    """The text of the highest point's tooltip."""


def lag_chart(
    points: Sequence[LagPoint], period: ChartPeriod, now: float, noise: float
) -> Chart | None:
    """The axis reaches well above `noise`, so that a harmless lag looks small."""
    lags: Series = [(point.at, point.lag) for point in points]
    return _chart({"waiting": lags}, period, now, lambda value: f"{value:,.0f}", 4 * noise)


def throughput_chart(points: Sequence[LagPoint], period: ChartPeriod, now: float) -> Chart | None:
    # Two points can fall either side of a step's edge, too close together to give a rate.
    spaced = list(points[:1])
    for point in points[1:]:
        if point.at - spaced[-1].at >= period.step / 2:
            spaced.append(point)

    def rates(total: Callable[[LagPoint], int]) -> Series:
        return [(b.at, max(0, total(b) - total(a)) / (b.at - a.at)) for a, b in pairwise(spaced)]

    series = {"handled": rates(lambda p: p.handled), "arriving": rates(lambda p: p.arrived)}
    return _chart(series, period, now, per_second, 0)


def _chart(
    series: dict[str, Series],
    period: ChartPeriod,
    now: float,
    show: Callable[[float], str],
    least: float,
) -> Chart | None:
    first = next(iter(series.values()))
    if len(first) < 2:
        return None
    end = max(first[-1][0], now - period.step)
    start = min(first[0][0], end - _SHORTEST * period.step)
    top = _round_up(max(least, *(value for values in series.values() for _, value in values)))

    def x(at: float) -> float:
        return _WIDTH * (at - start) / (end - start)

    def chart_line(name: str, values: Series) -> ChartLine:
        line = area = ""
        for run in _unbroken(values, period.step):
            path = " ".join(f"{x(at):.1f},{_HEIGHT * (1 - value / top):.1f}" for at, value in run)
            line += f"M{path}h0"
            area += f"M{x(run[0][0]):.1f},{_HEIGHT} {path} {x(run[-1][0]):.1f},{_HEIGHT}Z"
        return ChartLine(name, line, area)

    def height(index: int) -> float:
        return max(values[index][1] for values in series.values())

    def text(index: int) -> str:
        figures = (f"{show(values[index][1])} {name}" for name, values in series.items())
        return f"{_interval(first[index][0], period.step)}: {', '.join(figures)}"

    # The chart is cut into equal columns, and each has the tooltip of its highest point.
    columns = max(1, min(_MOST_TOOLTIPS, round((end - start) / period.step)))
    width = _WIDTH / columns
    tooltips = []
    for column, indexes in groupby(range(len(first)), lambda i: round(x(first[i][0]) / width)):
        peak = max(indexes, key=height)
        left = f"{(column - 0.5) * width:.1f}"
        tooltips.append(ChartTooltip(left, f"{width:.1f}", f"{height(peak):.2f}", text(peak)))

    pattern = _axis_format(start, end)
    return Chart(
        lines=[chart_line(name, values) for name, values in series.items()],
        levels=[show(top).replace(".0", ""), show(top / 2).replace(".0", ""), "0"],
        times=[_clock(at, pattern) for at in (start, (start + end) / 2, end)],
        tooltips=tooltips,
        highest=text(max(reversed(range(len(first))), key=height)),
    )


def _axis_format(start: float, end: float) -> str:
    if end - start > 3 * 24 * 3600:
        return "D j M"
    if _clock(start, "z") != _clock(end, "z"):
        return "j M H:i"
    return "H:i" if end - start > 300 else "H:i:s"


def _interval(at: float, step: int) -> str:
    """A point stands for the time from its step's start until `at`."""
    if step < 60:
        return _clock(at, "D j M H:i:s")
    since, until = _clock(at - at % step, "D j M H:i"), _clock(at, "H:i")
    return since if since.endswith(until) else f"{since} to {until}"


def _unbroken(values: Series, step: int) -> list[Series]:
    """Splits the series where samples are missing, so that the chart shows a gap."""
    runs: list[Series] = []
    for value in values:
        if not runs or value[0] - runs[-1][-1][0] > _MISSED_STEPS * step:
            runs.append([])
        runs[-1].append(value)
    return runs


def _round_up(value: float) -> int:
    """Rounds up to a number whose half is round too."""
    magnitude = 10 ** len(str(int(value))) // 10 or 1
    tops = (magnitude * factor for factor in (2, 4, 6, 8, 10))
    return int(next(top for top in tops if top >= value))


def _clock(at: float, pattern: str) -> str:
    return format_date(datetime.fromtimestamp(at, timezone.get_current_timezone()), pattern)
