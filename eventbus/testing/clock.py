"""Time that a test can move forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any
from unittest import mock

from django.utils import timezone

from eventbus import clock


class _LikeDatetime(type):
    """Its classes make and recognise plain datetimes, for code that says `timezone.datetime`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> datetime:
        return datetime(*args, **kwargs)  # noqa: DTZ001

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, datetime)


class Clock:
    """The real time, plus what has been skipped."""

    def __init__(self) -> None:
        self.skipped = 0.0
        """Seconds. It is also the engines' time, so a retry never comes due by itself."""

    def now(self, tz: tzinfo | None = UTC) -> datetime:
        return datetime.now(tz) + timedelta(seconds=self.skipped)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """`timezone.now()` moves too, however it was imported, since `at=` starts from it."""
        shifted: Any = _LikeDatetime("datetime", (datetime,), {"now": staticmethod(self.now)})
        with (
            mock.patch.object(clock, "now", self.now),
            mock.patch.object(timezone, "datetime", shifted),
        ):
            yield
