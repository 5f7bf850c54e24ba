"""The time, for publishing and scheduling. Call it as `clock.now()`, so a test can replace it."""

from datetime import UTC, datetime

from django.conf import settings
from django.utils import timezone


def now() -> datetime:
    return datetime.now(UTC)


def for_database(time: datetime) -> datetime:
    """A project with `USE_TZ = False` stores naive times."""
    return time if settings.USE_TZ else timezone.make_naive(time, timezone.get_default_timezone())
