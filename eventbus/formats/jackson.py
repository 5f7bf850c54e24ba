"""Times, dates and durations as Jackson 2 writes them by default: as numbers and arrays."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from msgspec import inspect as types

from eventbus.formats.jsontext import Number, non_finite

_EPOCH = datetime.fromtimestamp(0, UTC)
# As milliseconds, a smaller number lies between 1966 and 1973. It is more likely a `long` that
# holds seconds than a java.util.Date.
_FEWEST_MILLISECONDS = 10**11


def from_jackson(value: Any, kind: types.Type) -> Any:
    """`value` as the field's type, or as it is if Jackson writes no such thing that way."""
    try:
        match kind:
            case types.DateTimeType():
                return _datetime(value)
            case types.DateType() if _are_parts(value, 3, 3):
                return date(*value)
            case types.TimeType():
                return _time(value)
            case types.TimeDeltaType():
                return _duration(value)
            case types.FloatType():
                return non_finite(value)
    except (ValueError, ArithmeticError):
        pass
    return value


def _datetime(value: Any) -> Any:
    if isinstance(value, Number):  # Instant, OffsetDateTime or ZonedDateTime
        seconds = Decimal(value.digits)
        # Jackson writes whole seconds, a point and nanoseconds, so "-2.25" is 2 s back, 0.25 s on.
        microseconds = int(abs(seconds) % 1 * 10**6)
        return _EPOCH + timedelta(seconds=int(seconds), microseconds=microseconds)
    if type(value) is int and (value == 0 or abs(value) >= _FEWEST_MILLISECONDS):
        return _EPOCH + timedelta(milliseconds=value)  # java.util.Date
    if _are_parts(value, 5, 7):  # LocalDateTime
        return datetime.combine(date(*value[:3]), _local_time(*value[3:]))
    return value


def _time(value: Any) -> Any:
    if _are_parts(value, 2, 4):  # LocalTime
        return _local_time(*value)
    if isinstance(value, list) and _are_parts(value[:-1], 2, 4) and isinstance(value[-1], str):
        offset = datetime.strptime(value[-1], "%z").tzinfo  # OffsetTime
        return _local_time(*value[:-1]).replace(tzinfo=offset)
    return value


def _duration(value: Any) -> Any:
    # A Duration always has a point. A whole number is a `long`, which may count anything.
    if isinstance(value, Number):
        return timedelta(seconds=int(seconds := Decimal(value.digits))) + timedelta(
            microseconds=int(seconds % 1 * 10**6)
        )
    return timedelta(0) if value == 0 else value


def _local_time(hour: int, minute: int, second: int = 0, nanosecond: int = 0) -> time:
    return time(hour, minute, second, nanosecond // 1000)


def _are_parts(value: Any, fewest: int, most: int) -> bool:
    return (
        isinstance(value, list)
        and fewest <= len(value) <= most
        and all(type(part) is int for part in value)
    )
