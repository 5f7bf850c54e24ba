"""ISO 8601 durations in the forms that msgspec refuses."""

import re
from datetime import timedelta
from decimal import Decimal

_PART = r"(?:([+-]?\d{{1,18}}(?:\.\d{{1,18}})?){})?"
_DATE_PARTS = "".join(map(_PART.format, "YMWD"))
_TIME_PARTS = "".join(map(_PART.format, "HMS"))
_DURATION = re.compile(rf"([+-]?)P{_DATE_PARTS}(?:T(?=.){_TIME_PARTS})?", re.ASCII | re.IGNORECASE)
_DAY = 86_400


def parse_duration(text: str, *, has_fixed_years: bool) -> timedelta | None:
    """Reads weeks, zero months, and Java's sign on each part, as in "PT-1H-30M".

    Pydantic writes 365 days as a year. A month has no fixed length, so it gives None.
    """
    if not (match := _DURATION.fullmatch(text)) or not any(match.groups()[1:]):
        return None
    years, months, weeks, days, hours, minutes, seconds = (
        Decimal(part or 0) for part in match.groups()[1:]
    )
    if months or (years and not has_fixed_years):
        return None
    total = (365 * years + 7 * weeks + days) * _DAY + 3600 * hours + 60 * minutes + seconds
    try:
        return timedelta(microseconds=int(total * 10**6) * (-1 if match[1] == "-" else 1))
    except OverflowError:
        return None
