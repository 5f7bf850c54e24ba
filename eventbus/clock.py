"""The clocks: `uptime` for leases and ownership, and `now`, which tests can move, for dates."""

import functools
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone

TRUSTED_SHARE = 0.6
"""The share of a session or lease that its owner relies on. The rest is time to hand over."""

uptime: Callable[[], float] = functools.partial(
    time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
)
"""Seconds that never go back. Unlike `time.monotonic()`, they count while the machine sleeps."""


def now() -> datetime:
    return datetime.now(UTC)


def for_database(time: datetime | None = None) -> datetime:
    """`time`, by default now, as the project stores it: naive if `USE_TZ` is False."""
    time = time or now()
    return time if settings.USE_TZ else timezone.make_naive(time, timezone.get_default_timezone())


def since(stored: datetime) -> timedelta:
    """The time since a value of `for_database`, even across a change of daylight saving."""
    present, zone = now(), timezone.get_default_timezone()
    moments = [stored]
    if timezone.is_naive(stored):
        # In the hour that is repeated, a naive time names two moments.
        moments = [stored.replace(tzinfo=zone, fold=fold) for fold in (0, 1)]
    ages = [present - moment.astimezone(UTC) for moment in moments]
    return min((age for age in ages if age >= timedelta()), default=timedelta())
