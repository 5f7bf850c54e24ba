"""The time, for publishing and scheduling. Call it as `clock.now()`, so a test can replace it."""

from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone


def now() -> datetime:
    return datetime.now(UTC)


def for_database(time: datetime) -> datetime:
    """A project with `USE_TZ = False` stores naive times."""
    return time if settings.USE_TZ else timezone.make_naive(time, timezone.get_default_timezone())


def since(stored: datetime) -> timedelta:
    """The time that has passed since one from `for_database`, across a change of the clocks too."""
    present, zone = now(), timezone.get_default_timezone()
    moments = [stored]
    if timezone.is_naive(stored):
        # In the hour that is repeated, a naive time names two moments.
        moments = [stored.replace(tzinfo=zone, fold=fold) for fold in (0, 1)]
    ages = [present - moment.astimezone(UTC) for moment in moments]
    return min((age for age in ages if age >= timedelta()), default=timedelta())
