"""A week of history, as the charts show it."""

import re
import time
from datetime import UTC, datetime

import pytest

from eventbus.admin.charts import lag_chart
from eventbus.operations.health.subscribers import subscriber_named
from eventbus.operations.reporting.history import PERIODS
from eventbus.operations.reporting.lag_samples import LagPoint
from tests.operations.conftest import CONSOLE
from tests.operations.histories import store_a_week

NOW = datetime(2030, 1, 10, 12, tzinfo=UTC).timestamp()


def history(period, peak_at):
    """Nine waiting throughout, but for one point."""
    times = range(int(NOW) - period.seconds + period.step - 5, int(NOW), period.step)
    return [LagPoint(at, 12_500 if n == peak_at else 9, 0, 0) for n, at in enumerate(times)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hour", "Thu 10 Jan 11:16:55: 12,500 waiting"),
        ("day", "Wed 9 Jan 20:25 to 20:29: 12,500 waiting"),
        ("week", "Sat 5 Jan 14:30 to 14:59: 12,500 waiting"),
    ],
)
def test_a_peak_has_a_tooltip_with_its_date_and_time(name, text):
    assert lag_chart(history(PERIODS[name], 101), PERIODS[name], NOW, 0).highest == text


@pytest.mark.parametrize("name", PERIODS)
def test_no_peak_falls_between_tooltips(name):
    for peak_at in (0, 1, 2, 3, 4, 100, 101, 287):
        chart = lag_chart(history(PERIODS[name], peak_at), PERIODS[name], NOW, 0)
        points = re.findall(r"([\d.]+),([\d.]+)", chart.lines[0].line)
        x = float(min(points, key=lambda point: float(point[1]))[0])
        (tooltip,) = [each for each in chart.tooltips if "12,500" in each.text]
        assert -0.2 <= x - float(tooltip.x) <= float(tooltip.width) + 0.2


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("hour", ["11:00", "11:30", "11:59"]),
        ("day", ["9 Jan 12:04", "10 Jan 00:02", "10 Jan 11:59"]),
        ("week", ["Thu 3 Jan", "Mon 7 Jan", "Thu 10 Jan"]),
    ],
)
def test_an_axis_that_spans_days_has_dates(name, times):
    assert lag_chart(history(PERIODS[name], 0), PERIODS[name], NOW, 0).times == times


def test_a_short_peak_is_still_on_the_weeks_chart(shop, operator):
    shop.declare()
    store_a_week(subscriber_named("shop"), peak_at=time.time() - 4 * 86_400)
    page = operator.get(f"{CONSOLE}subscribers/shop/?period=week").content.decode()
    assert re.search(r"Highest on \w+ \d+ \w+ [\d: to]+: 12,500 waiting", page)
