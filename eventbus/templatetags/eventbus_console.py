"""Template filters that format the console's figures. An unknown figure is shown as a dash."""

import re
import time
from datetime import datetime, timedelta

from django import template
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe

from eventbus import text as wording

register = template.Library()
register.filter(wording.counted)

_DASH = "\N{EN DASH}"
_INNER_DOT = re.compile(r"\.(?=[^\W\d])")
_DURATION = re.compile(r"\b(\d{1,3} (?:d|h|min|s)\b(?: \d\d? (?:h|min|s)\b)?)")


@register.filter
def number(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else _DASH


@register.filter
def duration(value: object) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return wording.duration(value) if isinstance(value, int | float) else _DASH


@register.filter
def dotted(name: str) -> SafeString:
    """Lets a long name wrap at its dots."""
    return format_html_join(mark_safe("<wbr>."), "{}", ((part,) for part in _INNER_DOT.split(name)))


@register.filter
def prose(text: str) -> SafeString:
    """Lets a sentence wrap inside a dotted name, and never inside a duration."""
    pieces = (
        (format_html('<span class="eb-whole">{}</span>', piece) if index % 2 else dotted(piece),)
        for index, piece in enumerate(_DURATION.split(text))
    )
    return format_html_join("", "{}", pieces)


@register.filter
def latency(seconds: float | None) -> str:
    return _DASH if seconds is None else wording.latency(seconds)


@register.filter
def rate(value: object) -> str:
    return wording.per_second(value) if isinstance(value, int | float) else _DASH


@register.filter
def ago(moment: datetime | float | None) -> str:
    """ "5 s ago", or "in 5 s" for a time in the future."""
    if moment is None:
        return _DASH
    seconds = time.time() - (moment.timestamp() if isinstance(moment, datetime) else moment)
    return f"{duration(seconds)} ago" if seconds > -1 else f"in {duration(-seconds)}"


@register.filter
def due(moment: datetime) -> str:
    """ "in 5 s", or "queued" once the time has come."""
    return ago(moment) if moment.timestamp() - time.time() >= 1 else "queued"
